"""The claim `state_available`: fitting a site's probes, and checking them in each stratum."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.check import ChecksAndMetrics, check, untestable
from latentcert.checks.reasons import number
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.ridge import fit_probe
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.forest import Forest, Moves, Word, all_rows, take
from latentcert.trajectories.closure.evidence import Endpoints, SiteEvidence, read_score
from latentcert.trajectories.closure.settings import ClosureCell
from latentcert.trajectories.closure.sites import SiteFit
from latentcert.trajectories.probes import (
    NO_STATE,
    Labelled,
    Readings,
    availability_checks,
    fit_probes,
    on_rows,
    true_and_permuted,
)

MOST_WALKS = 2_000


def with_pooled_probes(fit: SiteFit, train: Forest, dev: Forest, site: str, labels: list[str], seed: int) -> SiteFit:
    states, dev_states = train.states(labels), dev.states(labels)
    if states is None or dev_states is None:
        return fit
    rows, dev_rows = np.flatnonzero(train.ordinary), np.flatnonzero(dev.ordinary)
    spectrum, held = Spectrum.of(Matrix.of(train.at(site), rows)), Matrix.of(dev.at(site), dev_rows)
    probes = {
        name: fit_probe(spectrum, truth, held, dev_states[dev_rows])
        for name, truth in true_and_permuted(states[rows], seed).items()
    }
    return replace(
        fit,
        probes={name: probe for name, (probe, _) in probes.items()},
        probe_penalties={name: penalty for name, (_, penalty) in probes.items()},
    )


def with_variable_probes(endpoints: Endpoints, train: Forest, dev: Forest, site: str, seed: int) -> SiteFit:
    """`endpoints` predicts the `dev` walks, by which the reader is chosen."""
    rows, dev_rows = np.flatnonzero(train.ordinary), np.flatnonzero(dev.ordinary)
    if (state := train.fitted_state(rows)) is None:
        return endpoints.fit
    truth, dev_states = state.encode(train.table)[rows], state.encode(dev.table)
    natural = Matrix.of(dev.at(site), dev_rows), dev_states[dev_rows]
    candidates, chosen = fit_probes(state, Matrix.of(train.at(site), rows), truth, natural, seed)
    chosen["reader"] = candidates.best(_true_and_predicted(endpoints, dev, site, dev_states))
    return replace(
        endpoints.fit,
        probes={name: probe for name, (probe, _) in chosen.items()},
        probe_penalties={name: penalties for name, (_, penalties) in chosen.items()},
        state=state,
    )


def _true_and_predicted(endpoints: Endpoints, dev: Forest, site: str, states: Floats) -> list[Labelled]:
    """A barely regularised probe would misread a good prediction that lies slightly off the data."""
    samples, array = [], dev.at(site)
    for length, use, walks in ((1, "one_step", dev.walks(1)), (2, "two_step", dev.paths())):
        sample = sampled_walks(endpoints.fit, dev, walks, length)
        ends = [endpoints.observed(take(array, moves.start), word, moves, use) for word, moves in sample.items()]
        if predicted := [end for end in ends if end is not None]:
            targets = all_rows(sample.values(), length)[:, -1]
            samples += [
                (Matrix.of(array, targets), states[targets]),
                (Matrix.of(np.vstack(predicted)), states[targets]),
            ]
    return samples


def sampled_walks(fit: SiteFit, forest: Forest, walks: dict[Word, Moves], length: int) -> dict[Word, Moves]:
    """Those of the scored actions, thinned. A live predictor's answers on `dev` are recorded in this order."""
    scored = set(fit.scored)
    rows = all_rows((moves for word, moves in walks.items() if set(word) <= scored), length)
    return forest.by_word(rows[evenly_spaced(len(rows), MOST_WALKS)])


Stratum = dict[str, str] | None
ProbeChecks = Callable[[SiteEvidence, pl.DataFrame, Stratum], ChecksAndMetrics]


def state_checks(evidence: SiteEvidence, probe_checks: ProbeChecks, every_stratum: bool) -> ChecksAndMetrics:
    """With `every_stratum`, each of `train` must be among the held rows too, so that leaving one out gains nothing."""
    if (rows := evidence.tables.get("probe")) is None:
        return [untestable("probe", NO_STATE)], {}
    held, train = evidence.evaluation.held, evidence.evaluation.known[0]
    checks, metrics = probe_checks(evidence, rows, None)
    for column in evidence.cell.protocol.strata:
        tags = held.table[column].gather(rows["row"])
        for value in tags.drop_nulls().unique().sort():
            stratum, figures = probe_checks(evidence, rows.filter(tags.eq_missing(value)), {column: value})
            checks += stratum
            metrics[f"probe.{column}.{value}"] = figures["probe.accuracy"]
        trained = set(train.table[column].filter(train.ordinary).drop_nulls().unique()) if every_stratum else set()
        for value in sorted(trained - set(tags.drop_nulls().unique())):
            absent = f'No test row has {column} "{value}", which protocol.strata gates. Hold some out.'
            checks.append(untestable("probe", absent, {column: value}, "ours"))
    return checks, metrics


def pooled_probe_checks(evidence: SiteEvidence, rows: pl.DataFrame, stratum: Stratum) -> ChecksAndMetrics:
    score, control = read_score(rows, "read"), read_score(rows, "permuted_read")
    lacks = "The state does not vary on the test rows. Hold out more states."
    gated = partial(check, origin="ours" if stratum else "paper", scope=stratum, lacks=lacks)
    unread = f"A linear probe cannot read the state{on_rows(stratum)}"
    chance = f"The probe reads the state{on_rows(stratum)} no better than one fitted on shuffled states"
    checks = [
        gated("probe", score, ">=", evidence.cell.gates.probe, measure="probe score", fails=unread),
        gated("probe_over_permuted", score, ">", control, measure="score against shuffled states", fails=chance),
    ]
    return checks, {"probe.accuracy": score, "probe.control": control}


def variable_probe_checks(evidence: SiteEvidence, rows: pl.DataFrame, stratum: Stratum) -> ChecksAndMetrics:
    state, cell = evidence.state, evidence.cell
    readings = Readings.of(state, rows, evidence.evaluation.held.units[rows["row"].to_numpy()])
    return availability_checks(state, gated_variables(evidence), readings, cell.gates, cell.seed, stratum)


def gated_variables(evidence: SiteEvidence) -> Array:
    return evidence.evaluation.held.gated_variables(evidence.state, evidence.truth)


_NONE = "No part of the representation is closed: affine maps predict no direction from itself and its like"
_ADVICE = "Try another site or more steps of the rarest action, and bring columns of very different sizes to one scale."


def subspace_checks(fit: SiteFit) -> ChecksAndMetrics:
    """For `informative`."""
    if fit.subspace is None:
        return [], {}
    made = check(
        "subspace_rank",
        fit.subspace.rank,
        ">=",
        1,
        origin="ours",
        measure="closed dimensions",
        fails=_NONE,
        advice=_ADVICE,
    )
    return [made], {"subspace.rank": fit.subspace.rank, "subspace.variance": fit.subspace_variance}


def described(fit: SiteFit) -> str:
    assert fit.subspace is not None and fit.subspace_variance is not None
    return (
        f"{fit.subspace.rank} of {len(fit.subspace.reader)} dimensions, which account for "
        f"{number(100 * fit.subspace_variance, 2)}% of the variance"
    )


def subspace_caveat(cell: ClosureCell, fit: SiteFit) -> dict[str, str]:
    if fit.subspace is None:
        return {}
    how = "found on the training rows" if cell.protocol.subspace == "closed" else "that the study gave"
    return {
        "subspace": f"The claims are about a subspace {how} ({described(fit)}), and not about the whole representation."
    }
