"""What the pipeline asks of a source."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

from pydantic import AfterValidator, Field

from latentcert.checks.arrays import Array, Bundle, Json
from latentcert.errors import InputError
from latentcert.inputs.arrays import split_pick
from latentcert.inputs.files import codec_name
from latentcert.inputs.splits import SHARES
from latentcert.inputs.tables.cells import IGNORED
from latentcert.method import Cell, Cost, Outcome, P, Parts, Summary
from latentcert.study import SourceSettings
from latentcert.workers.scheduler import Scheduler

IN_MEMORY = "memory:"
FITTED = "fitted"

S = TypeVar("S", bound=SourceSettings)


@dataclass(frozen=True)
class Coincidences:
    """Fingerprints that fresh data may share by chance, so that they show a look only together."""

    fingerprints: Array
    needed: int


@dataclass(frozen=True)
class Inventory(Generic[P]):
    """What a source says before the freeze: hashes and counts. It may read the test part to hash and check it."""

    identity: Json
    """Hashes of the inputs, or a generator's version. With the settings and `part_digests`, it fixes the data."""
    protocol: P
    """The protocol, with whatever the data or the world settles filled in."""
    counts: dict[str, dict[str, int]]
    """Part → what it holds, such as `{"observations": 900}`."""
    fingerprints: Array
    """The uint64 by which the test observations are known in the record of looks."""
    cost: Cost
    part_digests: dict[str, str] = field(default_factory=dict)
    """Where they are known beforehand, each part's bundle digest. The pipeline holds the source to them."""
    provenance: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    methods: str = ""
    """What to add to the methods paragraph, such as that the user's own model was judged."""
    subject: str = ""
    """What is on trial, for the report's first screen, where only the source knows."""
    coincidences: Sequence[Coincidences] = ()
    """The fingerprints that fresh data may share by chance, and so are no evidence singly."""
    all_seen: bool = False
    """Whether the observations of `train` are judged too, as with folds, so that loading it spends the look."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """The width of each site, where that is known before anything is loaded."""


@dataclass(frozen=True)
class OwnCode:
    """A user's function that a source puts on trial, and where a run stores what it answered."""

    name: str
    """What messages call it, such as "predictor"."""
    stages: tuple[str, ...]
    """The stages that call it: `FITTED`, the development stage, or a sealed part."""
    answers: tuple[str, ...]
    """Patterns of the names of the arrays, and of the `table/column`s, that hold its answers in those stages."""


class Source(ABC, Generic[S, P]):
    """The data of a study, in parts: `train`, `dev` and the sealed ones.

    No fit or score gets a sealed part before the pipeline opens it, and logs that. An inventory may `load` one to hash
    and check it, and an export to write it.
    """

    settings_type: ClassVar[type[SourceSettings]]
    protocol_defaults: ClassVar[Mapping[str, Json]] = {}
    """Protocol settings that suit this source. The study's own win."""
    exportable: ClassVar[bool] = True
    """False where the data already is the user's own files."""
    generated: ClassVar[bool] = False
    """Whether a part is quickly made from small settings, so that a sweep's workers may each make their own."""
    own_code: ClassVar[OwnCode | None] = None

    def __init__(self, settings: S, protocol: P, seed: int, attachments: Mapping[str, Any]) -> None:
        self.settings = settings
        self.protocol = protocol
        self.seed = seed
        self.attachments = attachments

    def locate(self, setting: str) -> tuple[Any, str]:
        """The file or the object in memory that a path setting stands for, and its name for messages."""
        if setting.startswith(IN_MEMORY):
            name = setting.removeprefix(IN_MEMORY)
            if name not in self.attachments:
                raise InputError(
                    f"This study's {name} was given in Python, and is in no file. Repeat that call, or write a "
                    "finished run's data as files with `latentcert export RUN DIR`."
                )
            return self.attachments[name], name
        file, key = split_pick(Path(setting))
        return Path(setting), ":".join([file.name, *([key] if key else [])])

    @abstractmethod
    def inventory(self, scheduler: Scheduler) -> Inventory[P]:
        """Check the inputs, and describe them. The pipeline then sets `protocol` to the inventory's."""

    @abstractmethod
    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """Make one part of the data, in the form that the certificate takes."""

    def as_read_earlier(self, part: str, scheduler: Scheduler) -> Bundle | None:
        """The part as earlier releases read it, where today's is made of the same rows but reads them better."""
        return None

    def live_model(self) -> Any:
        """The model that the certificate may call: a user's own code, or a language model. None if there is none."""
        return None

    def sampled_answers(self, cell: Cell[P, Any], scheduler: Scheduler) -> Bundle | None:
        """What the user's own code answers to a fixed sample of training rows, by which a study's digest knows it."""
        return None

    def comparable_answers(self, cell: Cell[P, Any], now: Bundle, earlier: Bundle) -> list[tuple[Array, Array]] | None:
        """Pairs of what the user's code answered to the same questions, in one stage of this and an earlier release.

        None where both releases ask alike, so that arrays of the same name and shape are such pairs.
        """
        return None

    def export(self, folder: Path) -> dict[str, Json] | None:
        """Write files that need no part loaded, and return their `[source]` table. None: export the parts."""
        return None

    @classmethod
    def write(cls, parts: Parts, protocol: P, folder: Path) -> dict[str, Json]:
        """Write parts as the files that a `files` source reads, and return the `[source]` table that names them."""
        raise NotImplementedError

    @classmethod
    def prepare(cls, sources: Sequence[Self], scheduler: Scheduler) -> None:
        """Do the heavy work that several cells share, such as training. It touches no sealed row."""

    @classmethod
    def preparing_seconds(cls, sources: Sequence[Self]) -> float:
        """Roughly how long `prepare` takes on two cores. No cell's own cost includes it."""
        return 0.0

    @classmethod
    def summarise(cls, outcomes: Sequence[Outcome]) -> Summary:
        """The events, metrics and figures that this source draws from all the finished cells of a sweep."""
        return Summary()


Shares = Annotated[list[Annotated[int, Field(ge=1, le=10**6)]], Field(min_length=3, max_length=3)]


class TableSettings(SourceSettings):
    """The `[source]` settings of every source that reads a user's tables."""

    incidental: ClassVar[tuple[str, ...]] = ("columns", "ignore", "encoding")

    columns: dict[str, str] = {}
    """Your column names → ours, such as `{ "Subject ID" = "entity" }`."""
    ignore: list[str] = []
    """Columns to leave out, in every table."""
    encoding: Annotated[str, AfterValidator(codec_name)] | None = None
    """Of every text table, such as `windows-1251`. Default: UTF-8, UTF-16, UTF-32 or Windows-1252, as each fits."""
    shares: Shares = list(SHARES)
    """The proportions of groups in train, dev and test, where no `split` column says."""

    @property
    def renamed(self) -> dict[str, str]:
        """What each column is to be read as: one of our names, or `IGNORED`."""
        return self.columns | dict.fromkeys(self.ignore, IGNORED)
