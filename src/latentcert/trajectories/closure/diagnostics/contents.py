"""Diagnostics of what a representation holds: what can be read from a subspace, and which sparse features carry it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.check import all_pass
from latentcert.checks.exhibits import Row, Table
from latentcert.checks.reasons import number
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.forest import Forest, take
from latentcert.inputs.state import UNSEEN, State, Variable
from latentcert.method import OPEN_PARTS, Explanation, NotApplicable
from latentcert.trajectories.availability import reading_losses
from latentcert.trajectories.closure.diagnostics.context import DiagnosticContext, done, finding
from latentcert.trajectories.closure.probing import Probes
from latentcert.trajectories.closure.subspace import Subspace
from latentcert.trajectories.probes import Candidates, read_state, score

_MOST_ROWS = 6_000
_LAST_ACTION = "the last action"
_LEAST_ZEROS = 0.75
"""A site is sparse if this share of its training values is exactly zero."""
_CARRIED, _MOST_FEATURES, _MOST_NAMED = 0.9, 10, 3


@dataclass(frozen=True)
class Contents:
    """How well a linear probe reads each variable, and the last action, from a subspace and from its whole site."""

    rows: list[tuple[str, float, float, float]]
    """Each one's name, its score in the subspace and in the whole site, and that of the best constant."""
    held: list[str]
    """The names of those that the subspace holds, by the gates of `state_available`."""

    @classmethod
    def of(cls, context: DiagnosticContext, subspace: Subspace) -> Self:
        """Fit the probes on `train`, and choose and score them on `dev`."""
        train, dev = (Forest(context.opened.parts[name], False) for name in OPEN_PARTS)
        if not dev.steps():
            raise NotApplicable("It needs steps in dev.")
        samples = [_sample(forest, forest.ordinary & (forest.parent >= 0)) for forest in (train, dev)]
        whole = [take(forest.at(context.site), rows) for forest, rows in zip((train, dev), samples, strict=True)]
        tables = train.table[samples[0]], dev.table[samples[1]]
        inside = _scores(context, tables, [subspace.coordinates(each) for each in whole])
        outside, gates = _scores(context, tables, whole), context.cell.gates
        rows = [(name, own, outside[name][0], constant) for name, (own, constant) in inside.items()]
        held = [
            n for n, own, _, constant in rows if own >= max(gates.probe, 1 - (1 - gates.probe_gain) * (1 - constant))
        ]
        return cls(rows, held)

    @property
    def instead(self) -> str | None:
        """What the subspace holds in place of the whole state, in words. None if no variable is seen to be lacking."""
        held = [name in self.held for name, *_ in self.rows if not name.startswith(_LAST_ACTION)]
        if all(held):
            return None
        return "only a part of your state" if any(held) else "something other than your state"

    @property
    def sentence(self) -> str:
        """A sentence on what the subspace holds and what it does not, with the scores."""
        held, lacking = (
            [f"{name} ({number(own, 2)})" for name, own, *_ in self.rows if (name in self.held) is side]
            for side in (True, False)
        )
        if not self.rows:
            return "Nothing that could be read from it varies on dev."
        if not held or not lacking:
            return f"On dev, a linear probe {'reads' if held else 'cannot read'} {_few(held or lacking)} from it."
        return f"On dev, a linear probe reads {_few(held)} from it, but not {_few(lacking)}."

    @property
    def metrics(self) -> dict[str, float | None]:
        """Each score in the subspace, as `reads.<name>`."""
        return {"reads." + name.replace(_LAST_ACTION, "last_action").strip('"'): own for name, own, *_ in self.rows}

    @property
    def table(self) -> Table:
        """The table of all the scores."""
        return Table(
            name="subspace-contents",
            title="What the subspace holds",
            caption="A linear probe's accuracy for a label, or R² for a number, on dev rows that end a step.",
            columns=["what is read", "from the subspace", "from the whole site", "by a constant"],
            rows=[[name.strip('"'), *scores] for name, *scores in self.rows],
        )


def subspace_contents(context: DiagnosticContext) -> Explanation:
    """Say how well each variable of the state, and the last action, can be read from the study's subspace."""
    if context.fitted.sites[context.site].subspace is None:
        raise NotApplicable("The study is not in a subspace.")
    assert context.fit.subspace is not None
    contents, findings = Contents.of(context, context.fit.subspace), []
    passed = "test" in context.opened.earlier and all_pass(context.found.checks["state_available"])
    if contents.instead and not passed:
        text = f"The subspace holds {contents.instead}. {contents.sentence}"
        findings.append(finding(0.9, text, "Give other variables as the state, to learn what else it holds."))
    return done(contents.sentence, contents.metrics, contents.table, findings=findings)


def _sample(forest: Forest, wanted: Array) -> Array:
    """An even sample of the rows that a mask marks."""
    rows = np.flatnonzero(wanted)
    return rows[evenly_spaced(len(rows), _MOST_ROWS)]


def _few(names: list[str]) -> str:
    """The first few of some phrases as a list in words, with a count of the others."""
    shown = [*names[:_MOST_NAMED], *([f"{len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else [])]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def _scores(
    context: DiagnosticContext, tables: tuple[pl.DataFrame, pl.DataFrame], rows: list[Floats]
) -> dict[str, tuple[float, float]]:
    """By name, the score on `dev` of a probe of each variable and of the last action, and that of a constant.

    `tables` and `rows` are the observations and the representations of `train` and then `dev`.
    """
    scores, spectrum = {}, Spectrum.of(Matrix.of(rows[0]))

    def read(state: State, truth: list[Floats]) -> Floats:
        """What the best probe of these encoded values reads on `dev`."""
        probe, _ = Candidates.of(state, spectrum, truth[0]).best([(Matrix.of(rows[1]), truth[1])])
        return read_state(state, probe, rows[1])

    if probes := context.fit.probes:
        space = probes.space
        states = [space.state.encode(table) for table in tables]
        truth, linear = space.embed(states[1]), space.embed(read(space.state, states))
        for place, quantity in enumerate(space.quantities):
            own, is_label = space.owner == place, quantity.kind == "label"
            if is_label and (states[1][:, quantity.variables[0]] == UNSEEN).mean() > context.cell.gates.unseen_labels:
                continue  # No probe could read labels that are new, whatever the subspace holds.
            readings = [linear[:, own]]
            if quantity.kind not in ("label", "number"):  # An angle may be held as its cosine and sine.
                columns = [space.embed(each)[:, own] for each in states]
                readings.append(read(State((Variable(""),) * int(own.sum())), columns))
            *losses, constant, whole = (each.sum() for each in reading_losses(truth[:, own], readings, is_label))
            if constant > 0:
                scores[space.called(place)] = float(1 - min(losses) / whole), float(1 - constant / whole)
    parts = [name for name in tables[0].columns if name == "action" or name.startswith("action_")]
    for name in parts:
        variable = Variable.of(tables[0][name])
        taken = [variable.encode(table[name])[:, None] for table in tables]
        own, constant = (
            score(variable, each, taken[1][:, 0])
            for each in (read(State((variable,)), taken)[:, 0], np.full(len(taken[1]), variable.commonest))
        )
        if own is not None and constant is not None and constant < 1:
            scores[_LAST_ACTION + (f".{name.removeprefix('action_')}" if len(parts) > 1 else "")] = (
                own,
                max(constant, 0.0),
            )
    return scores


def sparse_features(context: DiagnosticContext) -> Explanation:
    """Name the features of a sparse site, such as a sparse autoencoder's, that carry each variable and the subspace.

    A feature's share is the covariance of its own term with the whole reading, over that reading's variance.
    """
    train, fit = Forest(context.opened.parts["train"], False), context.fitted.sites[context.site]
    array, rows = train.at(context.site), _sample(train, train.ordinary)
    first = take(array, rows[evenly_spaced(len(rows), 200)])
    if (zeros := float((first == 0).mean())) < _LEAST_ZEROS:
        raise NotApplicable(f"It is for sparse features, of which at least {_LEAST_ZEROS:.0%} are zero in a row.")
    sample, table, named = Matrix.of(array, rows), list[Row](), []
    for what, weights in _readings(fit.probes, fit.subspace):
        shares = _shares(sample, weights)
        order = np.argsort(-shares, kind="stable")[:_MOST_FEATURES]
        order = order[shares[order] > 0]
        order = order[: np.searchsorted(np.cumsum(shares[order]), _CARRIED) + 1]
        active = _active(sample, order)
        table += [[what.strip('"'), int(f), float(shares[f]), float(a)] for f, a in zip(order, active, strict=True)]
        if len(order):
            named.append(f"{what} by {', '.join(map(str, order))} ({min(shares[order].sum(), 1):.0%})")
    if not named:
        raise NotApplicable("It needs a state or a subspace that varies.")
    caption = (
        f"Features are the site's columns, counted from 0. For each reading, these are the fewest that make up "
        f"{_CARRIED:.0%} of its variance on train, and at most {_MOST_FEATURES}. The network need not use them."
    )
    columns = ["what is carried", "feature", "share", "share of rows where it is active"]
    return done(
        f"The features that carry most: {'; '.join(named[:_MOST_NAMED])}.",
        {"zeros": zeros},
        Table(name="sparse-features", title="The features that carry it", caption=caption, columns=columns, rows=table),
    )


def _readings(probes: Probes | None, subspace: Subspace | None) -> Iterator[tuple[str, Floats]]:
    """The name and the weights (width, k), on the whole site, of the subspace and of each variable's probe."""
    if subspace is not None:
        if not subspace.rank:
            return
        yield "the subspace", subspace.reader
    if probes is not None:
        for place, (quantity, columns) in enumerate(zip(probes.space.quantities, probes.columns(), strict=True)):
            weights = probes.fitted["true"].weights[:, columns]
            if quantity.kind == "label":  # What is added to every label's score changes no reading.
                weights = weights - weights.mean(axis=1, keepdims=True)
            yield probes.space.called(place), weights if subspace is None else subspace.reader @ weights


def _shares(rows: Matrix, weights: Floats) -> Floats:
    """Each column's share of the variance of rows · weights. The shares sum to 1, or are all 0 if it is constant."""
    mean, shares = rows.mean(), np.zeros(rows.width)
    for block in rows.slices():
        centred = rows.read(block) - mean
        shares += (centred.T @ (centred @ weights) * weights).sum(axis=1)
    return shares / shares.sum() if shares.sum() > 0 else 0 * shares


def _active(rows: Matrix, features: Array) -> Floats:
    """The share of the rows in which each of these columns is not zero."""
    return np.concatenate([rows.read(block)[:, features] != 0 for block in rows.slices()]).mean(axis=0)
