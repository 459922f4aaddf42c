"""The exact S5 carrier: a synthetic representation on which every action is a linear map."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import scipy.linalg
from pydantic import Field

from latentcert.builtin.finite.stress import summarise_stress
from latentcert.builtin.finite.trees import grow_trees, with_algebra
from latentcert.builtin.finite.worlds import symmetric
from latentcert.closure.cost import Variety, closure_cost
from latentcert.closure.settings import ClosureProtocol
from latentcert.dynamics.parts import forest_part, require_site
from latentcert.method.contract import SPLITS, Outcome, Summary
from latentcert.numerics.seeds import stream
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Bundle
from latentcert.schema.study import Seed, SourceSettings
from latentcert.sources.base import Inventory, Source
from latentcert.work.digests import fingerprints
from latentcert.work.scheduler import Scheduler

_VERSION = 1
_SITE = "carrier"
_ITEMS, _WIDTH, _FOLDS = 5, 64, 3
_TRAIN_CONTEXTS, _HELD_CONTEXTS = 8, 4
_SKEW_NORM = 16.0


class CarrierSettings(SourceSettings):
    """Permutation matrices of S5 and a context that no action changes, embedded in 64 dimensions."""

    split: Literal["folds", "parity"] = "folds"
    """Hold out a third of the states, or all the odd permutations."""
    fold: int = Field(default=0, ge=0, lt=_FOLDS)
    """Which third is held out."""
    embedding: Seed = 0
    """Which random orthogonal embedding is used."""
    stress: Literal["none", "warp", "conjugacy"] = "none"
    """`warp` curves every observation; `conjugacy` rotates the held-out ones."""
    strength: float = Field(default=0.0, ge=0, le=100)
    """Of the stress."""
    tree_paths: int = Field(default=18, ge=1, le=90)
    """Of the 90 two-step paths, how many each source gets."""


class Carrier(Source[CarrierSettings, ClosureProtocol]):
    settings_type = CarrierSettings
    generated = True
    # Choosing a rank would filter out the very noise that the stress curves are to show.
    protocol_defaults = {"sources": "roots", "error": "nrmse", "penalties": [1e-10], "ranks": ["full"]}

    def _states(self, part: str) -> Array:
        order = stream(self.seed, "carrier-states").permutation(len(symmetric(_ITEMS).states))
        if self.settings.split == "parity":
            held = np.linalg.det(_permutation_matrices()[order]) < 0
        else:
            held = np.arange(len(order)) % _FOLDS == self.settings.fold
        fitting = order[~held]
        dev = len(fitting) // 10
        return {"train": fitting[dev:], "dev": fitting[:dev], "test": order[held]}[part]

    def _contexts(self, part: str) -> Floats:
        """The vertices of a regular simplex; for `test`, random points inside it."""
        vertices = scipy.linalg.helmert(_TRAIN_CONTEXTS).T
        if part != "test":
            return vertices
        return stream(self.seed, "carrier-contexts").dirichlet(np.ones(_TRAIN_CONTEXTS), _HELD_CONTEXTS) @ vertices

    def inventory(self, scheduler: Scheduler) -> Inventory[ClosureProtocol]:
        require_site(self.protocol.site, [_SITE])
        world, settings = symmetric(_ITEMS), self.settings
        tree = 1 + len(world.actions) + settings.tree_paths
        counts = {}
        for part in SPLITS:
            states = len(self._states(part))
            contexts = _HELD_CONTEXTS if part == "test" else _TRAIN_CONTEXTS
            counts[part] = {"observations": states * contexts * tree, "units": states}
        stress = f"{settings.stress}|{settings.strength}" if settings.strength and settings.stress != "none" else ""
        items = [f"carrier|{self.seed}|{settings.embedding}|{stress}|{state}" for state in self._states("test")]
        variety = Variety(len(world.actions), scores=len(world.states))
        return Inventory(
            identity={"generator": _VERSION},
            protocol=with_algebra(self.protocol, world),
            counts=counts,
            fingerprints=fingerprints(items),
            cost=closure_cost(self.protocol, self.reads, variety, counts, [_WIDTH]),
            notes=["The data is synthetic: it calibrates the test, and says nothing of any learned model."],
        )

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        world, contexts = symmetric(_ITEMS), self._contexts(part)
        starts = np.repeat(self._states(part), len(contexts))
        names = [f"{world.states[state]}-{index % len(contexts)}" for index, state in enumerate(starts)]
        trees = grow_trees(world, starts, names, self.settings.tree_paths, stream(self.seed, "carrier-paths", part))
        states = _permutation_matrices().reshape(len(world.states), -1)[trees.state]
        observed = self._observe(np.hstack([states, contexts[trees.root % len(contexts)]]), held=part == "test")
        return forest_part(trees.table, {_SITE: observed}, {_SITE: float(np.finfo(np.float64).eps)})

    def _observe(self, carrier: Floats, held: bool) -> Floats:
        settings, size = self.settings, carrier.shape[1]
        rng = stream(settings.embedding, "carrier-embedding")
        observed = carrier @ np.linalg.qr(rng.standard_normal((_WIDTH, size)))[0].T
        if settings.stress == "warp":
            left, right, inner = rng.standard_normal((3, size, _WIDTH)) / np.sqrt(size)
            return observed + settings.strength * (carrier @ left * (carrier @ right) + np.tanh(carrier @ inner))
        if settings.stress == "conjugacy" and held:
            square = rng.standard_normal((_WIDTH, _WIDTH))
            skew = (square - square.T) * _SKEW_NORM / np.linalg.norm(square - square.T)
            return observed @ scipy.linalg.expm(settings.strength * skew).T
        return observed

    @classmethod
    def summarise(cls, outcomes: Sequence[Outcome]) -> Summary:
        return summarise_stress(outcomes)


def _permutation_matrices() -> Floats:
    """(states, 5, 5)"""
    return np.eye(_ITEMS)[[[int(digit) - 1 for digit in state] for state in symmetric(_ITEMS).states]]
