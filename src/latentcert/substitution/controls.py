"""The controls: what each sensor explains of the test responses, once the hollow ways to agree are taken away.

Each control keeps those before it, so that two confounds cannot cover for each other. Each fits kernel ridge afresh on
`train` and `dev`, from both panels straight to the responses, since a confound may have taken the chart for itself.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import scipy

from latentcert.checks.arrays import LARGEST_VALUE, Array, Floats
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.splits import given_labels
from latentcert.method import OPEN_PARTS, Parts
from latentcert.substitution.checks import STRATA, group_numbers
from latentcert.substitution.compilers import RIDGES, Form, Ridge, best_setting, designs
from latentcert.substitution.lookalikes import kinds, squared_distances, with_copies_joined
from latentcert.substitution.screening import Screen, holds_no_level, present_mean
from latentcert.substitution.settings import SubstitutionProtocol

_MOST_KNOWN, _MOST_TESTED, _MOST_TARGETS = 600, 1_000, 32
_TYPICAL, _NEAREST = 0.7, 0.1
_UNUSUAL = 1.5
"""A distance is unusual this many robust SDs over the median one."""
_SHRINKAGE = 5.0
"""A stratum of this many entities gets a scale halfway between its own and the common one."""
_UNPENALISED = 1e3
"""Columns of this size in a design are as good as free of the penalty."""
_FILLINGS = 20
_ROUNDING, _CONSTANT = 1e-8, 1e-13


@dataclass(frozen=True, eq=False)
class Sample:
    """Known or test entities, with their responses to the bridge in units of each feature's SD among entities."""

    rows: Array
    """Each one's place in the evidence."""
    entities: pl.DataFrame
    strata: Floats
    """(entities, 1 + levels): a column of ones, and one that marks each stratum, such as a category."""
    responses: Floats
    """(entities, queries, features); NaN where lost."""
    again: Floats
    """Another repeat of them, likewise."""
    large: Array
    """Which entities are large, and so keep responses that are outside the screen's limits."""

    def take(self, chosen: Array) -> Self:
        """The sample of the entities that a boolean mask chooses."""
        arrays = {name: getattr(self, name)[chosen] for name in ("rows", "strata", "responses", "again", "large")}
        return replace(self, entities=self.entities.filter(chosen), **arrays)


class _Fit(NamedTuple):
    """A sensor's kernel ridge under one control, as the known entities chose it."""

    gain: float
    """Its mean gain on the known entities, with each group left out in turn."""
    form: Form
    penalty: float
    rank: int
    ridge: Ridge
    test: Floats
    """The form's design of the test entities, without the strata."""


class Experiment:
    """Predicting what is left of the test responses, beyond their levels and what the strata of `known` foretell."""

    def __init__(self, known: Sample, test: Sample) -> None:
        self.known, self.test = known, test
        self._solver = np.linalg.pinv(known.strata, rtol=_ROUNDING)
        # A stratum that no known entity has, such as a session held out whole, is averaged over its test entities.
        unknown = test.strata - test.strata @ self._solver @ known.strata
        left, sizes, _ = np.linalg.svd(unknown, full_matrices=False)
        self._unseen = left[:, sizes > _ROUNDING]
        self.scored = np.square(self._unseen).sum(axis=1) < 1 - _ROUNDING
        """The test entities that have another of their stratum to be compared with."""
        flat = known.responses.reshape(len(known.rows), -1)
        effects = self._solver @ _completed(flat, known.strata @ self._solver)
        self.left_known = _levelled(known.responses - (known.strata @ effects).reshape(known.responses.shape))
        baseline = (test.strata @ effects).reshape(test.responses.shape)
        self.left_test = self._beyond(test.responses - baseline)
        # A response with no other repeat stands in for it, and so counts as repeatable whole.
        self._left_again = self._beyond(np.where(np.isnan(test.again), test.responses, test.again) - baseline)

    def _beyond(self, offsets: Floats) -> Floats:
        """Offsets of the test entities, flat, less their unseen strata and their levels. A lost response is 0."""
        if self._unseen.size:
            flat = np.where(np.isnan(self.test.responses), np.nan, offsets).reshape(len(offsets), -1)
            hat = self._unseen @ self._unseen.T
            offsets = offsets - (hat @ _completed(flat, hat)).reshape(offsets.shape)
        return _levelled(np.where(np.isnan(self.test.responses), np.nan, offsets))

    def typical(self) -> "Experiment":
        """The experiment without the entities that are unusually far from the median: 30% of the known, at most."""
        samples, median, distances, mostly_lost = (self.known, self.test), np.median(self.left_known, axis=0), [], []
        recorded = ~np.isnan(self.known.responses).all(axis=0).ravel()
        for sample, left, variance in zip(samples, (self.left_known, self.left_test), self._variances(), strict=True):
            lost = np.isnan(sample.responses).reshape(left.shape)
            squares = present_mean(np.where(lost, np.nan, np.square(left - median)), axis=1)[:, 0]
            distances.append(np.sqrt(squares / np.where(variance > _ROUNDING, variance, np.nan)))
            mostly_lost.append(sample.large | (2 * lost[:, recorded].sum(axis=1) > recorded.sum()))
        # An entity that is alone in its stratum has no distance. It stays, and has no say in what is usual.
        mated = ~np.isnan(distances[0])
        if not mated.any():
            return self
        # A category whose members differ widely is no failure, so each stratum has a scale of its own.
        logs = np.log(distances[0][mated] + (distances[0][mated].mean() or 1.0) / 100)
        scales = Ridge.of(self.known.strata[mated])
        # A response that is large, or mostly lost, is far from typical, whatever the rest of it is.
        known, test = (
            np.where(lost, LARGEST_VALUE, each / np.exp(scales.predict(sample.strata, logs - logs.mean(), _SHRINKAGE)))
            for sample, each, lost in zip(samples, distances, mostly_lost, strict=True)
        )
        usual = np.sort(known[mated])
        unusual = np.median(usual) + _UNUSUAL * scipy.stats.median_abs_deviation(usual, scale="normal")
        # One limit serves both samples, or the fit would be tested on entities of a sort that it never saw.
        limit = max(unusual, usual[math.ceil(_TYPICAL * len(usual)) - 1])
        return Experiment(self.known.take(~(known > limit)), self.test.take(~(test > max(limit, np.fmin.reduce(test)))))

    def _variances(self) -> tuple[Floats, Floats]:
        """The variance of each known and each test entity about its stratum's mean, in units of an entity's own.

        It is 1 − 1/m for the m entities that the mean is of, since it leans towards them, and 1 + 1/m for any other.
        """
        known, test = (np.square(each.strata @ self._solver).sum(axis=1) for each in (self.known, self.test))
        unseen = np.square(self._unseen).sum(axis=1)
        return 1 - known, np.where(unseen > _ROUNDING, 1 - unseen, 1 + test)

    def unfamiliar(self, known: Floats, test: Floats, earlier: "Experiment") -> tuple["Experiment", list[Array]]:
        """The experiment in which copies share a group, and the known entities to leave out for each test entity.

        Those are its own group and its nearest tenth. `known` and `test` are designs of a sensor's evidence, and
        `earlier` is the last experiment that has no kinds.
        """
        samples, count = (self.known, self.test), len(self.known.rows)
        kindless = Experiment(
            replace(self.known, strata=earlier.known.strata[self.known.rows]),
            replace(self.test, strata=earlier.test.strata[self.test.rows]),
        )
        # Nothing is left of an entity that is alone in its stratum, so all such would look alike.
        mated = np.concatenate(self._variances()) > _ROUNDING
        among = np.flatnonzero(mated) if mated.sum() > 1 else np.arange(len(mated))
        within = self._squares(known, test, among)
        across = within if kindless.strata == self.strata else kindless._squares(known, test, among)
        groups = with_copies_joined(pl.concat(each.entities["group"] for each in samples), among, across, within)
        numbers, squares = groups.rank("dense").to_numpy(), np.full((len(groups), len(groups)), np.inf)
        squares[np.ix_(among, among)] = within
        near = squares[count:, :count].argsort(axis=1, kind="stable").argsort(axis=1) < math.ceil(_NEAREST * count)
        omitted = [np.flatnonzero(row) for row in near | (numbers[count:, None] == numbers[:count])]
        joined = (
            replace(each, entities=each.entities.with_columns(names))
            for each, names in zip(samples, (groups[:count], groups[count:]), strict=True)
        )
        return Experiment(*joined), omitted

    def _squares(self, known: Floats, test: Floats, among: Array) -> Floats:
        """The squared distances between some entities. Copies are near in response and in evidence, so both count."""
        samples = self.known, self.test
        seen = np.vstack([known[self.known.rows], test[self.test.rows]])
        seen -= np.vstack([each.strata for each in samples]) @ self._solver @ seen[: len(self.known.rows)]
        lost = np.isnan(np.concatenate([each.responses for each in samples])).reshape(len(seen), -1)
        left = np.where(lost, np.nan, np.vstack([self.left_known, self.left_test]))
        return squared_distances(seen[among]) + squared_distances(left[among])

    @property
    def groups(self) -> int:
        """The number of known groups."""
        return self.known.entities["group"].n_unique()

    @property
    def strata(self) -> int:
        """The number of means that the known entities must give, before they can teach anything else."""
        return round(float(np.trace(self.known.strata @ self._solver)))

    def fit(self, candidates: dict[Form, tuple[Floats, Floats]]) -> _Fit:
        """A sensor's form, penalty and rank that gain most on the known entities, each group left out in turn."""
        targets, groups = self.left_known @ self._axes, group_numbers(self.known.entities)
        strata = _UNPENALISED * self.known.strata
        mates = (groups[:, None] != groups) @ self.known.strata
        judged = ~np.any((self.known.strata > 0) & (mates == 0), axis=1)
        baseline = np.square(self._means.left_out(targets, groups, [1.0])[0, judged]).sum(axis=0)

        def tried(form: Form, known: Floats, test: Floats) -> _Fit:
            """One form, at its best penalty and rank."""
            ridge = Ridge.of(np.hstack([strata, known[self.known.rows]]))
            errors = np.square(ridge.left_out(targets, groups, RIDGES)[:, judged]).sum(axis=1)
            gain, best, rank = best_setting((baseline - errors) / max(judged.sum(), 1))
            return _Fit(gain, form, RIDGES[best], rank, ridge, test[self.test.rows])

        return max((tried(form, *each) for form, each in candidates.items()), key=lambda made: made.gain)

    def terms(self, fit: _Fit, omitted: list[Array] | None) -> pl.DataFrame:
        """For each test entity, a fit's `gain` in squared error, what is `repeatable`, and whether it is `copied`.

        Both the fit and the baseline that it must beat are made without the known entities that are `omitted` for it.
        """
        axes, scored, shape = self._axes[:, : fit.rank], self.scored, self.test.responses.shape
        strata, targets = _UNPENALISED * self.test.strata, self.left_known @ axes
        design, shift = np.hstack([strata, fit.test]), np.zeros_like(self.left_test)
        if omitted is not None:
            shift = self._means.predict_without(strata, self.left_known, 1.0, omitted)
            predicted = fit.ridge.predict_without(design, targets, fit.penalty, omitted) - shift @ axes
            sizes = self.known.strata.sum(axis=0)
            emptied = ([self.known.strata[gone].sum(axis=0) for gone in omitted] == sizes) & (sizes > 0)
            scored = scored & ~np.any(emptied & (self.test.strata > 0), axis=1)
        else:
            predicted = fit.ridge.predict(design, targets, fit.penalty)
        decoded, shift = (self._beyond(each.reshape(shape)) for each in (predicted @ axes.T, shift))
        first, again = self.left_test - shift, self._left_again - shift
        gain, repeatable = np.sum(decoded * (2 * first - decoded), axis=1), np.sum(first * again, axis=1)
        copied = pl.col("group").is_in(self.known.entities["group"].to_list())
        rows = self.test.entities.with_columns(gain=gain, repeatable=np.maximum(repeatable, 0.0), copied=copied)
        return rows.filter(scored)

    @cached_property
    def _axes(self) -> Floats:
        """The leading principal axes of what is left of the known responses. The fits predict the scores on them."""
        return Spectrum.of(Matrix.of(self.left_known)).axes[:, :_MOST_TARGETS]

    @cached_property
    def _means(self) -> Ridge:
        """The baseline, as a regression on the strata alone."""
        return Ridge.of(_UNPENALISED * self.known.strata)


def run_controls(protocol: SubstitutionProtocol, parts: Parts, screen: Screen) -> tuple[pl.DataFrame, pl.DataFrame]:
    """One fold's tables `controls`, with each test entity's terms, and `refits`, with what each fit was."""
    candidates = {}
    for modality, new in parts["test_evidence"].under("evidence").items():
        seen = np.concatenate([parts[name].arrays[f"evidence/{modality}"] for name in OPEN_PARTS])
        made = designs(_spread(seen, _MOST_KNOWN), _spread(new, _MOST_TESTED))
        candidates[modality] = {form: (known, test) for form, known, test in made}
    terms, refits = [], []
    experiments = _experiments(*_samples(protocol, parts, screen))
    kindless = experiments.get("within_category", experiments["explained"])
    for modality, forms in sorted(candidates.items()):
        fits = {control: experiment.fit(forms) for control, experiment in experiments.items()}
        # Copies are looked for in the view of the evidence that would profit from them.
        apart, omitted = experiments["typical"].unfamiliar(*forms[Form(fits["typical"].form.view, "linear")], kindless)
        fits["unfamiliar"] = apart.fit(forms)
        distinct = apart.groups / experiments["typical"].groups
        for control, experiment in (experiments | {"unfamiliar": apart}).items():
            fit = fits[control]
            rows = experiment.terms(fit, omitted if control == "unfamiliar" else None)
            terms.append(rows.with_columns(control=pl.lit(control), modality=pl.lit(modality)))
            # The groups of `unfamiliar` have their copies joined already.
            groups = apart.groups if experiment is apart else round(experiment.groups * distinct)
            free = max(groups - experiment.strata, 1)
            how = {"ridge": fit.penalty, "rank": fit.rank, "free": free, "gain": fit.gain}
            refits.append({"control": control, "modality": modality} | fit.form._asdict() | how)
    return pl.concat(terms), pl.DataFrame(refits)


def _experiments(known: Sample, test: Sample) -> dict[str, Experiment]:
    """The experiment of each control, by name. That of `unfamiliar` follows from the last, and the sensor."""
    both = pl.concat([known.entities, test.entities])
    given = given_labels(both, STRATA)
    labels = [both[name].rank("dense").fill_null(0).to_numpy().astype(np.int64) for name in given]

    def within(*factors: Array) -> Experiment:
        """The experiment with a stratum for each combination of these factors, which number all entities.

        They are crossed, since a day may act on each category in its own way, and failed readings show neither.
        """
        cells = np.unique(np.column_stack(factors), axis=0, return_inverse=True)[1].reshape(-1, 1)
        marks = np.hstack([np.ones((both.height, 1)), cells == np.unique(cells)])
        ours, theirs = np.split(marks, [len(known.rows)])
        return Experiment(replace(known, strata=ours), replace(test, strata=theirs))

    experiments = {"explained": Experiment(known, test)}
    if labels:
        experiments["within_category"] = within(*labels)
    responses = np.concatenate([known.responses, test.responses])
    kind = kinds(squared_distances((responses - present_mean(responses, axis=1)).reshape(both.height, -1)))
    return experiments | {"typical": within(kind, *labels).typical()}


def _samples(protocol: SubstitutionProtocol, parts: Parts, screen: Screen) -> tuple[Sample, Sample]:
    """The known entities, which are those of `train` and `dev`, and the test ones, as one stratum."""
    bridge, held = np.array(protocol.in_bridge(parts["train"].facts["queries"])), parts["test_responses"]
    opened = _spread(np.concatenate([parts[name].arrays["responses"] for name in OPEN_PARTS]), _MOST_KNOWN)
    measured = _spread(held.arrays["responses"], _MOST_TESTED)
    again = _spread(held.arrays["repeated"], _MOST_TESTED) if "repeated" in held.arrays else np.nan * measured
    large = [screen.large(each, bridge) for each in (opened[:, bridge], measured)]
    known, measured, again = (screen(each, bridge) for each in (opened[:, bridge], measured, again))
    mean = present_mean(known)
    spread = np.sqrt(present_mean(np.square(known - mean).reshape(-1, known.shape[2])))[0]
    varies = screen.live & (spread > _CONSTANT * np.abs(mean).max(axis=(0, 1)))
    gain = np.divide(1.0, spread, out=np.zeros_like(spread), where=varies)
    known, measured, again = ((each - mean) * gain for each in (known, measured, again))
    # Taking a level from a response that lacks it would put the level in, for any sensor that feels it to explain.
    known[:, holds_no_level(known) & varies] = np.nan
    # A response that no known entity has cannot be foretold.
    measured[:, np.isnan(known).all(axis=0)] = np.nan

    def sample(entities: pl.DataFrame, responses: Floats, repeated: Floats, is_large: Array) -> Sample:
        """The sample of those of the entities that the responses are of."""
        count = len(responses)
        chosen = entities[evenly_spaced(entities.height, count)]
        return Sample(np.arange(count), chosen, np.ones((count, 1)), responses, repeated, is_large)

    opened_entities = pl.concat(parts[name].tables["entities"] for name in OPEN_PARTS)
    return sample(opened_entities, known, known, large[0]), sample(held.tables["entities"], measured, again, large[1])


def _spread(values: Floats, most: int) -> Floats:
    """At most so many of the entities' values, evenly spread."""
    return np.asarray(values[evenly_spaced(len(values), most)])


def _levelled(offsets: Floats) -> Floats:
    """Offsets (entities, queries, features) less each feature's mean over the queries, flat. A lost one is 0."""
    return np.nan_to_num(offsets - present_mean(offsets, axis=1)).reshape(len(offsets), -1)


def _completed(values: Floats, hat: Floats) -> Floats:
    """Values (entities, columns) with each NaN replaced by its stratum's mean, which the projection `hat` gives.

    The overall mean would not do: it would leave a trace of the stratum, for a sensor that knows only that to explain.
    """
    lost, whole = np.isnan(values), np.nan_to_num(values)
    columns = lost.any(axis=0)
    for _ in range(_FILLINGS if columns.any() else 0):
        whole[:, columns] = np.where(lost[:, columns], hat @ whole[:, columns], whole[:, columns])
    return whole
