"""What a rollout study fits, and how that is stored."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from latentcert.dynamics.actions import ActionCode
from latentcert.dynamics.readers import Chosen
from latentcert.dynamics.state import State
from latentcert.numerics.charts import Standardiser
from latentcert.numerics.probes import Probe
from latentcert.numerics.ridge import Affine
from latentcert.rollout.frames import Frames
from latentcert.rollout.linear import LinearDynamics
from latentcert.schema.base import Array
from latentcert.schema.bundle import Bundle, prefixed


@dataclass(frozen=True)
class Fitted:
    site: str
    sizes: dict[str, float]
    """The training steps' `spread`, `displacement` and `rounding`."""
    frames: Frames
    code: ActionCode
    dynamics: LinearDynamics
    state: State | None
    probes: Chosen
    """`true`, `permuted` and `reader`, where there is a state."""
    dev_predictions: dict[str, Array] = field(default_factory=dict)
    """The windows that a user's model predicted on `dev`, by which the reader was chosen."""

    def to_bundle(self) -> Bundle:
        records: dict[str, Any] = {"frames": self.frames, "actions": self.code.standardiser}
        records |= {f"map/{index}": fitted for index, fitted in enumerate(self.dynamics.maps)}
        records |= {f"probe/{name}": probe for name, (probe, _) in self.probes.items()}
        arrays = {
            f"{name}/{each.name}": array
            for name, record in records.items()
            for each in (fields(record) if record else ())
            if (array := getattr(record, each.name)) is not None
        }
        facts = {
            "site": self.site,
            "sizes": self.sizes,
            "actions": self.code.names,
            "scale": self.dynamics.scale,
            "map_penalties": self.dynamics.penalties,
            "state": self.state and self.state.to_facts(),
            "probe_penalties": {name: penalties for name, (_, penalties) in self.probes.items()},
        }
        return Bundle(arrays | prefixed("predicted", self.dev_predictions), facts=facts)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        facts, standardiser = bundle.facts, bundle.under("actions")
        maps = [Affine(**bundle.under(f"map/{index}")) for index in range(len(facts["map_penalties"]))]
        return cls(
            facts["site"],
            facts["sizes"],
            Frames(**bundle.under("frames")),
            ActionCode(facts["actions"], Standardiser(**standardiser) if standardiser else None),
            LinearDynamics(facts["scale"], maps, facts["map_penalties"], not standardiser),
            State.from_facts(facts["state"]) if facts["state"] else None,
            {
                name: (Probe(**bundle.under(f"probe/{name}"), labels=None), penalties)
                for name, penalties in facts["probe_penalties"].items()
            },
            bundle.under("predicted"),
        )
