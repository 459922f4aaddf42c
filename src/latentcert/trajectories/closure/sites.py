"""What closure fits at each site of a representation, and how that is stored as a bundle."""

from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any, Self

import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats, Json, prefixed
from latentcert.checks.ridge import Affine, Probe
from latentcert.checks.spectrum import Spectrum
from latentcert.inputs.forest import Word
from latentcert.inputs.state import State
from latentcert.trajectories.closure.maps import STILL, ActionMap, Design, ErrorMetric
from latentcert.trajectories.closure.probing import Probes
from latentcert.trajectories.closure.settings import ErrorKind
from latentcert.trajectories.closure.subspace import Subspace

_KINDS = ("action", "random", "translation", "shared", "direct", "undo", "held_out")

Maps = dict[str, dict[Word, ActionMap]]
"""Fitted maps by their kind, and then by the word of actions that each predicts."""


@dataclass(frozen=True)
class Scales:
    """The typical sizes of a site's training rows, against which its errors are measured."""

    norm: float
    """The RMS length of the starts."""
    spread: float
    """The RMS distance of the starts from their mean."""
    displacement: float
    """The RMS length of a step."""
    rounding: float
    """The error that the dtype alone can put in a start."""
    variance: float
    """The variance of the scored actions' endpoints, summed over coordinates."""
    repeat_radius: float
    """A test start this near a known start is a repeat of it."""
    source_rank: int
    """The number of dimensions that the starts span."""
    least_share: float
    """A relative error divides by at least this share of the action's step size."""
    step_sizes: dict[str, float]
    """The RMS length of each action's steps."""

    def metric(self, kind: ErrorKind) -> ErrorMetric:
        """The relative error or the NRMSE, on this site's scales."""
        return ErrorMetric(kind, STILL * self.displacement, self.variance, self.least_share, self.step_sizes)


@dataclass(frozen=True)
class SiteFit:
    """Everything fitted at one site: its scales, maps and probes."""

    scales: Scales
    left_out: dict[str, str]
    """Actions that are not scored, with the reason."""
    maps: Maps
    """The maps by kind: `action`, `random`, `translation`, `shared` (the empty word), `direct`, `undo`, `held_out`."""
    target_means: dict[str, Floats]
    """The mean training endpoint of each scored action, in sorted order."""
    probes: Probes | None = None
    """The linear probes, if the data has a state."""
    subspace: Subspace | None = None
    """The part of the site that is tested, unless it all is. The other fields are in its coordinates."""
    subspace_variance: float | None = None
    """The subspace's share of the site's variance."""
    starts: tuple[Array, Spectrum] | None = None
    """The training starts' row numbers and principal axes, kept only until the probes have used them."""

    @cached_property
    def scored(self) -> list[str]:
        """The actions that the claims judge, in sorted order."""
        return list(self.target_means)

    def map(self, action: str, kind: str = "action") -> ActionMap:
        """One action's fitted map, or with `kind` its `random` or `translation` control."""
        return self.maps[kind][action,]

    @property
    def state(self) -> State | None:
        """The variables that the probes read, if the data has a state."""
        return self.probes.space.state if self.probes else None


@dataclass(frozen=True)
class Fitted:
    """Everything that a closure study fits before it opens the test rows, at all of its sites."""

    primary: str
    """The name of the site that the claims are about."""
    sites: dict[str, SiteFit]
    labels: list[str]
    """The states of `train` and `dev`, sorted."""
    scaffold: str | None
    """The wording of inverse prompts that did best on `dev`."""
    model: str | None
    """What made the representations, where that is known."""
    dev_patches: dict[str, pl.DataFrame]
    """By site: the patches on `dev` that chose the primary site."""
    dev_predictions: dict[str, Array]
    """What a live predictor made of the `dev` walks on which the probe for predictions was chosen."""
    directions: Floats | None
    """The directions (width, k) that the study gave for its subspace, if any."""

    @property
    def subspaces(self) -> dict[str, Subspace]:
        """The subspace of each site that has one."""
        return {site: fit.subspace for site, fit in self.sites.items() if fit.subspace}

    def to_bundle(self) -> Bundle:
        """The fit as the arrays, tables and facts that a run stores."""
        table = _ArrayTable()
        facts = {
            "primary": self.primary,
            "labels": self.labels,
            "scaffold": self.scaffold,
            "model": self.model,
            "sites": {site: _site_facts(fit, table) for site, fit in self.sites.items()},
        }
        return Bundle(
            table.arrays
            | prefixed("predicted", self.dev_predictions)
            | ({} if self.directions is None else {"directions": self.directions}),
            {f"patches/{site}": rows for site, rows in self.dev_patches.items()},
            facts,
        )

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        """Read a fit back from the bundle that `to_bundle` made."""
        facts = bundle.facts
        return cls(
            facts["primary"],
            {site: _site_fit(stored, bundle.arrays) for site, stored in facts["sites"].items()},
            facts["labels"],
            facts["scaffold"],
            facts["model"],
            {name.removeprefix("patches/"): rows for name, rows in bundle.tables.items()},
            bundle.under("predicted"),
            bundle.arrays.get("directions"),
        )


class _ArrayTable:
    """Collects arrays for storing, under numbers. An array that several maps share is stored once."""

    def __init__(self) -> None:
        """Start with no arrays."""
        self.arrays: dict[str, Array] = {}
        self._names: dict[int, str] = {}

    def put(self, array: Array) -> str:
        """Add an array unless it is there already, and return its name."""
        name = self._names.setdefault(id(array), str(len(self._names)))
        self.arrays[name] = array
        return name

    def put_fields(self, record: Any) -> dict[str, str | None] | None:
        """Add each array of a dataclass, and return their names by field. None gives None."""
        if record is None:
            return None
        values = {field.name: getattr(record, field.name) for field in fields(record)}
        return {name: None if array is None else self.put(array) for name, array in values.items()}


def _site_facts(fit: SiteFit, table: _ArrayTable) -> dict[str, Json]:
    """One site's fit as JSON, in which arrays are replaced by their names in `table`."""
    probes = fit.probes
    return {
        "scales": asdict(fit.scales),
        "left_out": fit.left_out,
        "target_means": {action: table.put(mean) for action, mean in fit.target_means.items()},
        "probes": {name: table.put_fields(probe) for name, probe in probes.fitted.items()} if probes else {},
        "probe_penalties": probes.penalties if probes else {},
        **({"state": probes.space.state.to_facts(), "quantities": probes.quantities()} if probes else {}),
        **(
            {"subspace": table.put_fields(fit.subspace), "subspace_variance": fit.subspace_variance}
            if fit.subspace
            else {}
        ),
        "maps": [
            {
                "kind": kind,
                "word": list(word),
                "penalty": fitted.penalty,
                "rank": fitted.rank,
                "rows": fitted.rows,
                "dev_errors": fitted.dev_errors,
                "displacement": table.put_fields(fitted.displacement),
                "design": table.put_fields(fitted.design),
            }
            for kind, maps in fit.maps.items()
            for word, fitted in maps.items()
        ],
    }


def _site_fit(facts: dict[str, Json], arrays: dict[str, Array]) -> SiteFit:
    """Rebuild one site's fit from its stored JSON and the arrays that this names."""

    def fetched(names: dict[str, str | None]) -> dict[str, Any]:
        """The stored array for each field's name."""
        return {field: None if name is None else arrays[name] for field, name in names.items()}

    maps: dict[str, dict[Word, ActionMap]] = {kind: {} for kind in _KINDS}
    for stored in facts["maps"]:
        maps[stored["kind"]][tuple(stored["word"])] = ActionMap(
            Affine(**fetched(stored["displacement"])),
            Design(**fetched(stored["design"])) if stored["design"] else None,
            *(stored[name] for name in ("penalty", "rank", "rows", "dev_errors")),
        )
    probes = None
    if "state" in facts:
        state, fitted = State.from_facts(facts["state"]), {n: Probe(**fetched(a)) for n, a in facts["probes"].items()}
        probes = Probes.from_facts(state, facts.get("quantities"), fitted, facts["probe_penalties"])
    return SiteFit(
        Scales(**facts["scales"]),
        facts["left_out"],
        maps,
        fetched(facts["target_means"]),
        probes,
        Subspace(**fetched(facts["subspace"])) if "subspace" in facts else None,
        facts.get("subspace_variance"),
    )
