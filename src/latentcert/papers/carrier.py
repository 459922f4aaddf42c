"""The closure source `carrier`: an exactly linear representation of S5, to calibrate the test under known stresses."""

from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import Literal

import numpy as np
import scipy.linalg
from pydantic import Field

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.exhibits import Figure, Gate, Lines, Panel, Series
from latentcert.checks.records import Seed, Verdict
from latentcert.checks.resampling import spearman, stream
from latentcert.inputs.fingerprints import fingerprints
from latentcert.inputs.forest import forest_part, require_site
from latentcert.inputs.source import Inventory, Source
from latentcert.method import SPLITS, Outcome, Summary
from latentcert.papers.worlds import grow_trees, symmetric, with_algebra
from latentcert.stored.records import Diagnostic
from latentcert.study import SourceSettings
from latentcert.trajectories.closure.cost import Variety, closure_cost
from latentcert.trajectories.closure.settings import ClosureProtocol
from latentcert.workers.scheduler import Scheduler

_ERRORS = {"one_step": "one_step.nrmse", "two_step": "composition.nrmse"}
_GATED = ("one_step", "composition", "commutativity", "inverse", "closure")
_REPRODUCED = (*_ERRORS.values(), "inverse.nrmse", "commutativity.auroc", "probe.accuracy")
_TOLERANCE, _TOLERANCE_FLOOR = 0.05, 1e-6
_DETECTED_SHARE = 24 / 30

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
    """The strength of the stress."""
    tree_paths: int = Field(default=18, ge=1, le=90)
    """Of the 90 two-step paths, how many each source gets."""


class Carrier(Source[CarrierSettings, ClosureProtocol]):
    """A closure source whose representation is exactly linear, unless it is deliberately warped or rotated."""

    settings_type = CarrierSettings
    generated = True
    # Choosing a rank would filter out the very noise that the stress curves are to show.
    protocol_defaults = {"sources": "roots", "error": "nrmse", "penalties": [1e-10], "ranks": ["full"]}

    def _states(self, part: str) -> Array:
        """The numbers of the states from which a part's trees start."""
        order = stream(self.seed, "carrier-states").permutation(len(symmetric(_ITEMS).states))
        if self.settings.split == "parity":
            held = np.linalg.det(_permutation_matrices()[order]) < 0
        else:
            held = np.arange(len(order)) % _FOLDS == self.settings.fold
        fitting = order[~held]
        dev = len(fitting) // 10
        return {"train": fitting[dev:], "dev": fitting[:dev], "test": order[held]}[part]

    def _contexts(self, part: str) -> Floats:
        """A part's context vectors: the vertices of a regular simplex, or for `test` random points inside it."""
        vertices = scipy.linalg.helmert(_TRAIN_CONTEXTS).T
        if part != "test":
            return vertices
        return stream(self.seed, "carrier-contexts").dirichlet(np.ones(_TRAIN_CONTEXTS), _HELD_CONTEXTS) @ vertices

    def inventory(self, scheduler: Scheduler) -> Inventory[ClosureProtocol]:
        """Give the protocol the algebra of S5, and describe the parts without generating them."""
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
            cost=closure_cost(self.protocol, variety, counts, [_WIDTH]),
            notes=["The data is synthetic: it calibrates the test, and says nothing of any learned model."],
        )

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """Generate one part: a tree of words from each start state in each context, with its representations."""
        world, contexts = symmetric(_ITEMS), self._contexts(part)
        starts = np.repeat(self._states(part), len(contexts))
        names = [f"{world.states[state]}-{index % len(contexts)}" for index, state in enumerate(starts)]
        trees = grow_trees(world, starts, names, self.settings.tree_paths, stream(self.seed, "carrier-paths", part))
        states = _permutation_matrices().reshape(len(world.states), -1)[trees.state]
        observed = self._observe(np.hstack([states, contexts[trees.root % len(contexts)]]), held=part == "test")
        return forest_part(trees.table, {_SITE: observed}, {_SITE: float(np.finfo(np.float64).eps)})

    def _observe(self, carrier: Floats, held: bool) -> Floats:
        """Embed carrier vectors in 64 dimensions and apply the stress. Conjugacy affects only `held` ones."""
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
        """The stress curves and the agreement between embeddings, over a sweep's cells."""
        return summarise_stress(outcomes)


def _permutation_matrices() -> Floats:
    """The permutation matrix of each state of S5: (states, 5, 5)."""
    return np.eye(_ITEMS)[[[int(digit) - 1 for digit in state] for state in symmetric(_ITEMS).states]]


def summarise_stress(outcomes: Sequence[Outcome]) -> Summary:
    """Summarise a sweep of the carrier: error against each stress, and agreement between embeddings."""
    summary = Summary()
    opened = [o for o in outcomes if all(name in o.result.metrics for name in _ERRORS.values())]
    folds = [o for o in opened if o.source.split == "folds"]
    plain = [o for o in folds if o.source.stress == "none"]
    if any(o.protocol.target_noise for o in plain):
        noisy_seeds = {o.replicate for o in plain if o.protocol.target_noise}
        plain = [o for o in plain if o.replicate in noisy_seeds]
    families = {name: [o for o in folds if o.source.stress == name] for name in ("warp", "conjugacy")}
    curves = [
        _add_curve(summary, "noise", plain, lambda o: o.protocol.target_noise, fmean),
        *(_add_curve(summary, name, cells, lambda o: o.source.strength, median) for name, cells in families.items()),
    ]
    if panels := [panel for panel in curves if panel]:
        caption = (
            "Noise is in the training targets (means over seeds); the others show medians over embeddings and folds."
        )
        summary.exhibits.append(Figure(name="stress", title="Error against strength", caption=caption, panels=panels))
    if parity := [o for o in opened if o.source.split == "parity"]:
        summary.metrics["stress.parity.passed"] = fmean(not _fails(o) for o in parity)
    if all(families.values()):
        summary.diagnostics["structured_stress"] = _stress_diagnostic(list(families.values()))
    _add_reproduction(summary, [o for o in folds if o.source.stress == "none" and not o.protocol.target_noise])
    return summary


def _fails(outcome: Outcome) -> bool:
    """Whether any of a cell's gated claims is not SUPPORTED."""
    return any(outcome.result.claims[name].verdict != Verdict.SUPPORTED for name in _GATED)


def _add_curve(
    summary: Summary,
    name: str,
    cells: Sequence[Outcome],
    strength: Callable[[Outcome], float],
    centre: Callable[[list[float]], float],
) -> Panel | None:
    """Add one stress's errors and pass rates by strength to the summary, and return a panel that plots the errors.

    With fewer than two strengths, nothing is added and there is no panel.
    """
    strengths = sorted({strength(cell) for cell in cells})
    if len(strengths) < 2:
        return None
    series = []
    for steps, metric in _ERRORS.items():
        errors = [centre([c.result.metrics[metric] for c in cells if strength(c) == s]) for s in strengths]
        summary.metrics |= {f"stress.{name}.{steps}.{s:g}": error for s, error in zip(strengths, errors, strict=True)}
        summary.metrics[f"stress.{name}.{steps}.spearman"] = spearman(strengths, errors)
        series.append(Series(name=steps.replace("_", " "), x=strengths, values=list(errors)))
    for level in strengths:
        summary.metrics[f"stress.{name}.passed.{level:g}"] = fmean(not _fails(c) for c in cells if strength(c) == level)
    gate = Gate(label="gate", value=cells[0].gates.one_step_error)
    return Lines(title=name.capitalize(), x_axis="strength", axis="NRMSE", series=series, gates=[gate])


def _stress_diagnostic(families: Sequence[Sequence[Outcome]]) -> Diagnostic:
    """The diagnostic of whether at least 80% of the cells at each stress's highest strength fail a gate."""
    strongest = []
    for cells in families:
        highest = max(cell.source.strength for cell in cells)
        strongest += [cell for cell in cells if cell.source.strength == highest]
    failed = sum(map(_fails, strongest))
    detected = failed / len(strongest) >= _DETECTED_SHARE
    return Diagnostic(
        status="done",
        label="STRUCTURED_STRESS_DETECTED" if detected else "STRUCTURED_CALIBRATION_LIMITED",
        summary=f"{failed} of the {len(strongest)} most strongly stressed cells fail a gate; detection needs 80%.",
        metrics={"failed": failed, "cells": len(strongest)},
    )


def _add_reproduction(summary: Summary, clean: Sequence[Outcome]) -> None:
    """Add to the summary how often other embeddings give the first one's verdicts, and its figures to 5%."""
    first = {(o.seed, o.source.fold): o for o in reversed(clean)}
    pairs = [(first[o.seed, o.source.fold].result, o.result) for o in clean if first[o.seed, o.source.fold] is not o]
    if pairs:
        summary.metrics["reproduction.agrees"] = fmean(
            all(a.claims[name].verdict == b.claims[name].verdict for name in a.claims)
            and all(_agrees(a.metrics.get(name), b.metrics.get(name)) for name in _REPRODUCED)
            for a, b in pairs
        )


def _agrees(first: float | None, other: float | None) -> bool:
    """Whether two figures are equal to 5%, or are both absent, as in a study that names no inverses."""
    if first is None or other is None:
        return first is other
    return abs(first - other) <= max(_TOLERANCE * abs(first), _TOLERANCE_FLOOR)
