"""The claims `informative` and `state_available`, and the linear probes that read the state."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.checks.check import ChecksAndMetrics, Interval, Metrics, check, untestable
from latentcert.checks.findings import Findings
from latentcert.checks.records import Check
from latentcert.checks.resampling import figure_interval, stream
from latentcert.checks.ridge import PENALTIES, PENALTY_WITHOUT_DEV, Probe, discriminants, regressions
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.checks.verdicts import DEVELOPMENT, Rule
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import State, Variable
from latentcert.trajectories.settings import StateGates

Labelled = tuple[Matrix, Floats]
"""Representations, and the states that should be read from them."""
Chosen = dict[str, tuple[Probe, list[float]]]
"""Probes by name, each with its variables' penalties."""

INFORMATIVE = Rule(
    "informative",
    "Does the representation vary, and move, by more than rounding?",
    "Starts vary, and steps move them, by more than the rounding noise.",
    DEVELOPMENT,
)
STATE_AVAILABLE = Rule(
    "state_available",
    "Can a linear probe read the state?",
    "A linear probe reads the state from unseen rows.",
    "test",
)
NO_STATE = "There are no state labels. Add a state column, or state_* columns."

_PENALTIES = PENALTIES[::-1]
_LARGEST_LOSS = 4.0
_SLACK = 0.25, 1e-4
_TIE, _ROUNDING = 1e-6, 1e-12
_CONSTANT = 1e-12
_LARGEST_RATIO = 1e18
_LAST_ACTION_SHARE = 0.95


@dataclass(frozen=True)
class Candidates:
    """One probe of the whole state for each penalty, from the largest down."""

    state: State
    probes: list[Probe]

    @classmethod
    def of(cls, state: State, spectrum: Spectrum, truth: Floats) -> Self:
        """Fit a probe of `truth` at every penalty: ridge regression for numbers, and discriminants for labels."""
        numeric = [index for index, variable in enumerate(state) if variable.labels is None]
        numbers = regressions(spectrum, truth[:, numeric]) if numeric else None
        labels = {i: discriminants(spectrum, truth[:, i]) for i in range(len(state)) if i not in numeric}
        probes = []
        for penalty in _PENALTIES:
            parts = {index: at(penalty) for index, at in labels.items()}
            if numbers:
                fit = numbers(penalty)
                parts |= {i: Probe(fit.centre, fit.weights[:, [k]], fit.bias[[k]], None) for k, i in enumerate(numeric)}
            ordered = [parts[index] for index in range(len(state))]
            weights, bias = np.hstack([p.weights for p in ordered]), np.concatenate([p.bias for p in ordered])
            probes.append(Probe(spectrum.mean, weights, bias, None))
        return cls(state, probes)

    def unshrunk(self, rows: Matrix, truth: Floats) -> Self:
        """The candidates with each number's reading stretched until the truth has slope 1 on it, over these rows.

        A penalty then only turns the reading away from faint directions, and cannot hide predictions that grow.
        """
        numeric = np.array([variable.labels is None for variable in self.state])
        columns = np.repeat(numeric, self.state.widths)
        weights = np.stack([probe.weights[:, columns] for probe in self.probes])
        together, alone = np.zeros((2, len(weights), numeric.sum()))
        for block in rows.slices():
            read = (rows.read(block) - self.probes[0].centre) @ weights
            together, alone = together + (read * truth[block][:, numeric]).sum(axis=1), alone + np.square(read).sum(1)
        slopes = np.ones((len(weights), len(columns)))
        slopes[:, columns] = np.divide(together, alone, out=np.ones_like(alone), where=alone > _ROUNDING * rows.rows)
        stretched = [replace(p, weights=p.weights * slope) for p, slope in zip(self.probes, slopes, strict=True)]
        return replace(self, probes=stretched)

    def losses(self, samples: Iterable[Labelled]) -> Floats:
        """Each candidate's summed loss on each variable, (penalties, variables), with wild rows capped."""
        total = np.zeros((len(self.probes), len(self.state)))
        for rows, truth in samples:
            for block in rows.slices():
                h = rows.read(block)
                for sums, probe in zip(total, self.probes, strict=True):
                    losses = self.state.losses(read_state(self.state, probe, h), truth[block])
                    sums += np.minimum(losses, _LARGEST_LOSS).sum(axis=0)
        return total

    def best(self, samples: Sequence[Labelled], predicted: Sequence[Labelled] = ()) -> tuple[Probe, list[float]]:
        """The probe with the least loss on each variable, and its penalties. A tie goes to the most regularised.

        Of those that read the true `samples` about as well as the best, it is the one that best reads any `predicted`.
        """
        chosen = np.full(len(self.state), _PENALTIES.index(PENALTY_WITHOUT_DEV))
        if count := sum(rows.rows for rows, _ in samples):
            losses = self.losses(samples) / count
            if more := sum(rows.rows for rows, _ in predicted):
                is_close = losses <= losses.min(axis=0) * (1 + _SLACK[0]) + _SLACK[1]
                losses = np.where(is_close, losses + self.losses(predicted) / more, np.inf)
            chosen = np.argmax(losses <= losses.min(axis=0) * (1 + _TIE) + _ROUNDING, axis=0)
        weights, bias = np.empty_like(self.probes[0].weights), np.empty_like(self.probes[0].bias)
        for index, probe in enumerate(self.probes):
            columns = np.repeat(chosen, self.state.widths) == index
            weights[:, columns], bias[columns] = probe.weights[:, columns], probe.bias[columns]
        return Probe(self.probes[0].centre, weights, bias, None), [_PENALTIES[index] for index in chosen]


def fit_probes(state: State, rows: Matrix, truth: Floats, dev: Labelled, seed: int) -> tuple[Candidates, Chosen]:
    """Fit the state's probe `true` and its control `permuted`, with penalties chosen on `dev`.

    The candidates for `true` are returned too, so that the reader of predictions can be chosen among them.
    """
    spectrum = Spectrum.of(rows)
    candidates = {name: Candidates.of(state, spectrum, each) for name, each in true_and_permuted(truth, seed).items()}
    return candidates["true"], {name: each.best([dev]) for name, each in candidates.items()}


def true_and_permuted(states: Array, seed: int) -> dict[str, Array]:
    """The targets of a probe and of its control: the states as they are, and shuffled among the rows."""
    return {"true": states, "permuted": states[stream(seed, "permuted-labels").permutation(len(states))]}


def read_state(state: State, probe: Probe, h: Floats) -> Floats:
    """Read the state from representations with a probe: (rows, width) → (rows, variables).

    The probe has one score for each number, and one for each value of each label, in the variables' order.
    """
    read, edges = np.empty((len(h), len(state))), np.cumsum([0, *state.widths])
    # Thousands of labels would make the scores far larger than the rows.
    for block in row_blocks(len(h), 8 * max(probe.weights.shape)):
        scores = probe(h[block])
        for index, variable in enumerate(state):
            own = scores[:, edges[index] : edges[index + 1]]
            read[block, index] = own[:, 0] if variable.labels is None else own.argmax(axis=1)
    return read


@dataclass(frozen=True)
class Readings:
    """The true states of held-out rows, beside what the probe and its control read from them."""

    truth: Floats
    read: Floats
    permuted: Floats
    """The readings of the control, which was fitted on shuffled states."""
    units: Array

    @classmethod
    def of(cls, state: State, rows: pl.DataFrame, units: Array) -> Self:
        """Collect the readings from the `state`, `read` and `permuted_read` columns of a table of evidence."""
        truth, read, permuted = (state.from_columns(name, rows) for name in ("state", "read", "permuted_read"))
        return cls(truth, read, permuted, units)


def availability_checks(
    state: State, gated: Array, rows: Readings, gates: StateGates, seed: int, stratum: Mapping[str, str] | None = None
) -> ChecksAndMetrics:
    """Check that a linear probe reads each `gated` variable: score ≥ its gate, and score > the control's.

    A label must also beat always answering its commonest value. The metrics `probe.accuracy` and `probe.control` are
    those of the variable that is read worst.
    """
    checks: list[Check] = []
    metrics: Metrics = {}
    figures = []
    for is_gated, (variable, truth, read, permuted) in zip(
        gated, state.each(rows.truth, rows.read, rows.permuted), strict=True
    ):
        ours, control = score(variable, read, truth), score(variable, permuted, truth)
        if len(state) > 1:
            metrics[f"probe.{variable.name}"] = ours
        if not is_gated:
            continue
        scope, called = {**(stratum or {}), **state.scope(variable)}, state.called(variable)
        unseen = ~variable.known(truth)
        metrics["probe.left_out.unseen"] = max(metrics.get("probe.left_out.unseen") or 0, int(unseen.sum()))
        if unseen.sum() > gates.unseen_labels * len(truth):
            lacks = (
                f"{unseen.mean():.0%} of the test rows have a label of {called} that no training row has. "
                "Give the state as several variables, each with a few labels that recur."
            )
            checks.append(untestable("probe", lacks, scope, "ours"))
            continue
        figures += [] if ours is None else [(ours, control)]
        lacks = f"{called[0].upper()}{called[1:]} does not vary on the test rows. Hold out more states."
        gate = partial(check, origin="ours" if stratum else "paper", scope=scope, lacks=lacks, form=variable.score_form)
        where = on_rows(stratum)
        interval = score_interval(variable, read, truth, rows.units, seed)
        chance = f"The probe reads {called}{where} no better than one fitted on shuffled states"
        checks += [
            gate(
                "probe",
                ours,
                ">=",
                gates.probe,
                measure=f"probe {variable.score_name}",
                fails=f"A linear probe cannot read {called}{where}",
                advice="" if variable.labels else "If it is an angle, give its cosine and sine instead.",
                interval=interval,
            ),
            gate(
                "probe_over_permuted",
                ours,
                ">",
                control,
                measure=f"{variable.score_name} against shuffled states",
                fails=chance,
            ),
        ]
        if variable.labels is not None and not stratum:
            gain, interval = _gain_over_majority(read, truth, ~unseen, rows.units, seed)
            fails = f"The probe reads {called} little better than always answering its commonest label"
            checks.append(
                gate(
                    "probe_gain",
                    gain,
                    ">=",
                    gates.probe_gain,
                    origin="ours",
                    measure="gain over the commonest label",
                    fails=fails,
                    interval=interval,
                )
            )
    ours, control = min(figures, key=lambda pair: pair[0], default=(None, None))
    return checks, {"probe.accuracy": ours, "probe.control": control} | metrics


def score(variable: Variable, read: Floats, truth: Floats) -> float | None:
    """How well one variable is read: R², or accuracy on the labels that training has. None with nothing to read."""
    known = variable.known(truth)
    if not known.any():
        return None
    if variable.labels is not None:
        return float(np.mean(read[known] == truth[known]))
    return float(1 - np.square(read - truth).mean() / truth.var()) if truth.var() > _CONSTANT else None


def score_interval(variable: Variable, read: Floats, truth: Floats, units: Array, seed: int) -> Interval:
    """The 95% bootstrap interval, over units, of one variable's accuracy or R²."""
    if variable.labels is not None:
        known = variable.known(truth)
        return figure_interval(np.divide, [(read == truth) & known, known], units, seed)

    def r2(errors: Floats, squares: Floats, total: Floats, count: Floats) -> Floats:
        """R² from sums of squared errors, squared truths, truths and rows. NaN where the truth is constant."""
        scatter = squares - total**2 / count
        return np.where(scatter > _CONSTANT * count, 1 - errors / scatter, np.nan)

    centred = truth - truth.mean() if len(truth) else truth
    return figure_interval(r2, [np.square(read - truth), np.square(centred), centred, np.ones(len(truth))], units, seed)


def _gain_over_majority(
    read: Floats, truth: Floats, known: Array, units: Array, seed: int
) -> tuple[float | None, Interval]:
    """A label probe's gain over the commonest label, (accuracy − majority) / (1 − majority), and its interval."""
    commonest = np.bincount(truth[known].astype(np.int64), minlength=1).argmax()
    wrong, others = known & (read != truth), known & (truth != commonest)
    if not others.any():
        return None, None
    return 1 - wrong.sum() / others.sum(), figure_interval(lambda a, b: 1 - a / b, [wrong, others], units, seed)


def on_rows(stratum: Mapping[str, str] | None) -> str:
    """A phrase that names a stratum, such as ' on the "far" rows of tag_range', or nothing without one."""
    return "".join(f' on the "{value}" rows of {column}' for column, value in (stratum or {}).items())


def informative_checks(gates: StateGates, spread: float, displacement: float, rounding: float) -> ChecksAndMetrics:
    """Check that the starts' spread and the steps' length, each divided by the rounding noise, exceed the gate."""

    def over_rounding(name: str, size: float, what: str) -> Check:
        """The check that one size is more than `rounding_ratio` times the rounding noise."""
        ratio = min(size / rounding, _LARGEST_RATIO) if rounding else 0.0
        fails = f"{what} by no more than rounding"
        return check(
            f"{name}_over_rounding",
            ratio,
            ">",
            gates.rounding_ratio,
            origin="ours",
            measure=f"{name} ÷ rounding",
            fails=fails,
            advice="Check the site, and the dtype.",
        )

    checks = [
        over_rounding("spread", spread, "The starts differ"),
        over_rounding("displacement", displacement, "Steps move the representation"),
    ]
    return checks, {"displacement.rms": displacement, "displacement.rounding": rounding}


def add_last_action(state: State, gated: Array, train: Forest, held: Forest, found: Findings) -> None:
    """Record in `found` how often the last discrete action alone names the state, with a caveat from 95%."""
    if held.inputs is not None:
        return
    names = [variable.name for variable, is_gated in zip(state, gated, strict=True) if is_gated]

    def outcomes(forest: Forest) -> pl.DataFrame:
        """Each step's action, and the gated variables of the state that it led to."""
        return forest.table.filter(forest.ordinary & (forest.parent >= 0)).select("action", *names)

    counted, rows = outcomes(train).group_by("action", *names).len(), outcomes(held)
    commonest = counted.sort(-pl.col("len").cast(pl.Int64), *names).unique("action", keep="first")
    named = rows.join(commonest, on=["action", *names], how="semi")
    share = found.metrics["last_action.accuracy"] = named.height / rows.height if rows.height else None
    if share is not None and share >= _LAST_ACTION_SHARE:
        found.caveats["last_action"] = (
            f"The last action alone names the state in {share:.0%} of the test rows, so a model that only copies it "
            "would pass: this is no evidence that a state is tracked."
        )
