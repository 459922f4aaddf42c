"""The source `pendulum`: a damped pendulum under random torques, seen through a synthetic representation."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial

import numpy as np
import polars as pl
from pydantic import Field

from latentcert.checks.arrays import Bundle, Floats
from latentcert.checks.resampling import stream
from latentcert.inputs.fingerprints import fingerprints
from latentcert.inputs.forest import Forest, bare_forest, forest_part, require_site
from latentcert.inputs.source import Inventory, Source
from latentcert.method import Cost, P
from latentcert.study import SourceSettings
from latentcert.trajectories.planning.settings import PlanningProtocol
from latentcert.trajectories.planning.source import planning_cost, settled
from latentcert.trajectories.rollout.cost import rollout_cost
from latentcert.trajectories.rollout.settings import RolloutProtocol, require_starts
from latentcert.workers.scheduler import Scheduler

_VERSION = 1
_SITE = "latent"
_SHARES = {"train": 3, "dev": 1, "test": 1}
_WIDTH, _NUISANCES = 16, 4
_TIME_STEP, _SUBSTEPS, _DAMPING = 0.05, 5, 0.1


class PendulumSettings(SourceSettings):
    """A pendulum's angle and speed, mixed with columns of pure noise into 16 dimensions."""

    episodes: int = Field(default=40, ge=1, le=100_000)
    """The number of episodes in `test`, and in `dev`. Three times as many are in `train`."""
    steps: int = Field(default=40, ge=1, le=1_000)
    """The number of steps in each episode."""
    swing: float = Field(default=2.0, gt=0, le=3)
    """The largest starting angle, in radians. The wider the swing, the less linear it is."""
    torque: float = Field(default=0.5, ge=0, le=10)
    """What an action of 1 exerts, as a share of gravity's largest pull. At 0 the actions do nothing."""
    noise: float = Field(default=0.02, ge=0, le=100)
    """The SD of the noise on every dimension."""


class _Pendulum(Source[PendulumSettings, P]):
    """A source that simulates episodes of a pendulum, and mixes its state with noise into latents."""

    settings_type = PendulumSettings
    generated = True

    def _inventory(
        self, protocol: P, cost: Callable[[Mapping[str, Mapping[str, int]], list[int]], Cost]
    ) -> Inventory[P]:
        """Describe the parts without simulating."""
        settings = self.settings
        counts = {
            part: {"observations": share * settings.episodes * (settings.steps + 1), "units": share * settings.episodes}
            for part, share in _SHARES.items()
        }
        world = f"pendulum|{self.seed}|{settings.swing}|{settings.torque}"
        return Inventory(
            identity={"generator": _VERSION},
            protocol=protocol,
            counts=counts,
            fingerprints=fingerprints(f"{world}|{episode}" for episode in range(settings.episodes)),
            cost=cost(counts, [_WIDTH]),
            notes=["The data is synthetic: it shows the test, and says nothing of any learned model."],
        )

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """Simulate one part's episodes, with their torques, states and latents."""
        count, frames = _SHARES[part] * self.settings.episodes, self.settings.steps + 1
        # Each episode has its own stream, so that it is the same however many there are.
        draws = np.stack([stream(self.seed, "pendulum", part, each).uniform(-1, 1, frames) for each in range(count)])
        states = self._simulate(self.settings.swing * draws[:, 0], draws[:, 1:]).reshape(-1, 2)
        rng, (episode, step) = stream(self.seed, "pendulum-noise", part), np.divmod(np.arange(len(states)), frames)
        mixed = np.hstack([states, rng.standard_normal((len(states), _NUISANCES))]) @ self._mixing
        names = pl.Series([f"{part}-{each:06d}" for each in episode])
        table = pl.DataFrame(
            {
                "id": names + "/" + pl.Series(step).cast(pl.String).str.zfill(4),
                "parent": np.where(step > 0, np.arange(len(states)) - 1, -1),
                "action_torque": pl.Series(draws.ravel()).set(pl.Series(step == 0), None),
                "state_angle": states[:, 0],
                "state_speed": states[:, 1],
                "group": names,
                "unit": names,
            }
        )
        latents = mixed + self.settings.noise * rng.standard_normal(mixed.shape)
        return forest_part(table, {_SITE: latents}, {_SITE: float(np.finfo(np.float64).eps)})

    @cached_property
    def _mixing(self) -> Floats:
        """The random matrix with orthonormal rows that takes the state and the nuisances to the latents."""
        return np.linalg.qr(stream(self.seed, "pendulum-mixing").standard_normal((_WIDTH, 2 + _NUISANCES)))[0].T

    def _simulate(self, angle: Floats, actions: Floats) -> Floats:
        """Swing pendulums from rest by semi-implicit Euler steps. Returns angle and speed: (episodes, frames, 2)."""
        speed = np.zeros_like(angle)
        frames = [np.column_stack([angle, speed])]
        for action in actions.T:
            for _ in range(_SUBSTEPS):
                speed = speed + _TIME_STEP * (self.settings.torque * action - np.sin(angle) - _DAMPING * speed)
                angle = angle + _TIME_STEP * speed
            frames.append(np.column_stack([angle, speed]))
        return np.stack(frames, axis=1)


class Pendulum(_Pendulum[RolloutProtocol]):
    """The pendulum as a source of rollout."""

    def inventory(self, scheduler: Scheduler) -> Inventory[RolloutProtocol]:
        """Check that the episodes are long enough for the protocol, and describe the parts."""
        require_site(self.protocol.site, [_SITE])
        one = pl.DataFrame({"parent": np.arange(-1, self.settings.steps)})
        require_starts(bare_forest(one), self.protocol, "the pendulum")
        return self._inventory(self.protocol, partial(rollout_cost, self.protocol, 2))


class PlannedPendulum(_Pendulum[PlanningProtocol]):
    """The pendulum as a source of planning."""

    def inventory(self, scheduler: Scheduler) -> Inventory[PlanningProtocol]:
        """Check that the training episodes pose the task, and describe the parts."""
        require_site(self.protocol.site, [_SITE])
        protocol = settled(self.protocol, Forest(self.load("train", scheduler), False), [0, 1], simulated=False)
        return self._inventory(protocol, partial(planning_cost, protocol, False))
