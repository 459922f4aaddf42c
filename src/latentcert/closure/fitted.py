"""What a closure study fits, and how that is stored."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import polars as pl

from latentcert.closure.maps import ActionMap, Design
from latentcert.closure.scales import Scales
from latentcert.closure.sites import SiteFit
from latentcert.closure.subspace import Subspace
from latentcert.dynamics.forest import Word
from latentcert.dynamics.state import State
from latentcert.numerics.probes import Probe
from latentcert.numerics.ridge import Affine
from latentcert.schema.base import Array, Floats, Json
from latentcert.schema.bundle import Bundle, prefixed

_KINDS = ("action", "random", "translation", "shared", "direct", "undo")


@dataclass(frozen=True)
class Fitted:
    primary: str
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
    """What a live predictor made of the `dev` walks that chose the reader."""
    directions: Floats | None = None
    """Those that the study gave for its subspace."""

    @property
    def subspaces(self) -> dict[str, Subspace]:
        return {site: fit.subspace for site, fit in self.sites.items() if fit.subspace}

    def to_bundle(self) -> Bundle:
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
    """Numbers arrays as they come. Maps that share a decomposition store its axes once."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._names: dict[int, str] = {}

    def put(self, array: Array) -> str:
        name = self._names.setdefault(id(array), str(len(self._names)))
        self.arrays[name] = array
        return name

    def put_fields(self, record: Any) -> dict[str, str | None] | None:
        if record is None:
            return None
        values = {field.name: getattr(record, field.name) for field in fields(record)}
        return {name: None if array is None else self.put(array) for name, array in values.items()}


def _site_facts(fit: SiteFit, table: _ArrayTable) -> dict[str, Json]:
    return {
        "scales": asdict(fit.scales),
        "left_out": fit.left_out,
        "target_means": {action: table.put(mean) for action, mean in fit.target_means.items()},
        "probes": {name: table.put_fields(probe) for name, probe in fit.probes.items()},
        "probe_penalties": fit.probe_penalties,
        **({"state": fit.state.to_facts()} if fit.state else {}),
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
    def fetched(names: dict[str, str | None]) -> dict[str, Any]:
        return {field: None if name is None else arrays[name] for field, name in names.items()}

    maps: dict[str, dict[Word, ActionMap]] = {kind: {} for kind in _KINDS}
    for stored in facts["maps"]:
        maps[stored["kind"]][tuple(stored["word"])] = ActionMap(
            Affine(**fetched(stored["displacement"])),
            Design(**fetched(stored["design"])) if stored["design"] else None,
            *(stored[name] for name in ("penalty", "rank", "rows", "dev_errors")),
        )
    return SiteFit(
        Scales(**facts["scales"]),
        facts["left_out"],
        maps,
        fetched(facts["target_means"]),
        {name: Probe(**fetched(names)) for name, names in facts["probes"].items()},
        facts["probe_penalties"],
        State.from_facts(facts["state"]) if "state" in facts else None,
        Subspace(**fetched(facts["subspace"])) if "subspace" in facts else None,
        facts.get("subspace_variance"),
    )
