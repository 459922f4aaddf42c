"""Closure's trials for `calibrate`, on a run's own `train` and `dev` trees at its primary site, split afresh."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import numpy as np

from latentcert.checks.arrays import Floats, norms
from latentcert.inputs.forest import Forest, lengths, take
from latentcert.inputs.state import state_columns
from latentcert.method import Method, Null, Parts, Power, TrialResult, Trials, claims_of, trial_result
from latentcert.trajectories.calibration import PERMUTED_ACTIONS, REMEMBERED_ACTIONS, ForestTrials, PlantedSystem
from latentcert.trajectories.closure.evidence import endpoints_for
from latentcert.trajectories.closure.fitting import fit_site, forests, sampled_walks
from latentcert.trajectories.closure.settings import ClosureCell, OpenedClosure
from latentcert.trajectories.closure.sites import Fitted, SiteFit

_WHOLE = "A pass is SUPPORTED in every part of closure that such data can test."


@dataclass(frozen=True)
class _Steps:
    """A sample of single steps: their starts, predicted and natural ends, and the predictions' error."""

    starts: Floats
    predicted: Floats
    ends: Floats
    error: float | None

    @classmethod
    def of(
        cls, cell: ClosureCell, fit: SiteFit, held: Forest, site: str, recorded: Floats | None = None
    ) -> Self | None:
        """Sample a part's steps, or give None if it has no scored ones.

        They are predicted by a live predictor's `recorded` answers, else by stored predictions, else by the fitted
        maps.
        """
        if not (sample := sampled_walks(fit, held, held.walks(1), 1)):
            return None
        array, endpoints, metric = held.at(site), endpoints_for(fit, held, None), fit.scales.metric(cell.protocol.error)
        starts, ends = ([take(array, moves.rows[:, end]) for moves in sample.values()] for end in (0, 1))
        predicted: list[Any] = (
            [endpoints.observed(h, *walks) for h, walks in zip(starts, sample.items(), strict=True)]
            if recorded is None
            else np.split(recorded, np.cumsum([len(h) for h in starts])[:-1])
        )
        each = (
            metric.error(norms(guess - end), lengths(array, moves), word)
            for (word, moves), guess, end in zip(sample.items(), predicted, ends, strict=True)
        )
        errors = [error for error in each if error is not None]
        return cls(np.vstack(starts), np.vstack(predicted), np.vstack(ends), fmean(errors) if errors else None)


class _ClosureTrials(ForestTrials):
    """The null and power trials on forests, with closure's way to judge a trial and to plant a system."""

    def site(self, opened: OpenedClosure) -> str:
        """The name of the run's primary site."""
        site: str = opened.fitted.facts["primary"]
        return site

    def forests(self, opened: OpenedClosure) -> tuple[Forest, Forest]:
        """The run's `train` and `dev`, in the coordinates of its subspaces."""
        parts = forests(opened.cell, opened.parts, Fitted.from_bundle(opened.fitted).subspaces)
        return parts["train"], parts["dev"]

    def fresh_cell(self, opened: OpenedClosure, trial: int) -> ClosureCell:
        """The cell of one trial: the run's own, without its declared algebra, target noise or subspace."""
        # What the study knows of its actions is not true of permuted or planted ones.
        unknown: dict[str, Any] = {"commuting": None, "inverses": None, "matched_pairs": None, "target_noise": 0.0}
        # The trees are in the subspace's coordinates already.
        unknown["subspace"] = "whole"
        return replace(super().fresh_cell(opened, trial), protocol=opened.cell.protocol.model_copy(update=unknown))

    def result(self, method: Method[Any, Any], judged: OpenedClosure, whole: bool) -> TrialResult:
        """Whether a trial passed `one_step` and, with `whole`, every part of the headline that its data can test."""
        claims, test = claims_of(method, judged.earlier), forests(judged.cell, judged.parts, {})["test"]
        asked = {
            "one_step": True,
            "state_available": whole and state_columns(test.table),
            "composition": whole and test.paths(),
        }
        # Each action is tested apart, so the rarest decides whether the split is large enough.
        scored, steps = Fitted.from_bundle(judged.fitted).sites[self.site(judged)].scored, test.steps()
        units = [len(np.unique(test.units[steps[action].start])) if action in steps else 0 for action in scored]
        fewest = min(units, default=len(np.unique(test.units)))
        return trial_result([claims[name] for name in asked if asked[name]], fewest, judged.cell.gates.min_units)

    def system(self, opened: OpenedClosure) -> tuple[PlantedSystem | None, float | None]:
        """An exact system like the one that the run's model predicts, and that model's one-step error on `dev`."""
        cell, fitted, site = opened.cell, Fitted.from_bundle(opened.fitted), self.site(opened)
        (train, dev), fit = self.forests(opened), fitted.sites[site]
        on_dev = _Steps.of(cell, fit, dev, site, fitted.dev_predictions.get("one_step"))
        if (steps := on_dev or _Steps.of(cell, fit, train, site)) is None:
            return None, None
        system = PlantedSystem.of(train, site, steps.starts, steps.predicted, steps.ends)
        return system, on_dev.error if on_dev else None

    def error(self, opened: OpenedClosure, cell: ClosureCell, parts: Parts) -> float | None:
        """The one-step `dev` error of maps fitted afresh on these made-up parts."""
        site, trees = self.site(opened), forests(cell, parts, {})
        fit = fit_site(cell, trees["train"], trees["dev"], site, scaffold=None, idle=())
        steps = _Steps.of(cell, fit, trees["dev"], site)
        return steps.error if steps else None

    def noise_scale(self, opened: OpenedClosure, system: PlantedSystem) -> float:
        """The factor on a planted system's noise levels: its step length for a relative error, and otherwise 1."""
        return system.step if opened.cell.protocol.error == "relative" else 1.0


_TRIALS = _ClosureTrials()
TRIALS = Trials(
    nulls=(
        Null("permuted", f"{PERMUTED_ACTIONS} A pass is one_step SUPPORTED, which closure needs.", _TRIALS.permuted),
        Null(
            "remembered_action",
            f"{REMEMBERED_ACTIONS} {_WHOLE} Without states, no check can tell such a code from dynamics.",
            _TRIALS.remembered,
        ),
    ),
    power=Power(
        "The same trees carry an exact system with the spectrum and the step length that the run's model explains, "
        f"plus isotropic noise as a share of its RMS. Where the run has states, so has the system. {_WHOLE} "
        "At the run's own noise, the system's one-step error on dev is the run's.",
        _TRIALS.power,
        _TRIALS.noises,
    ),
)
