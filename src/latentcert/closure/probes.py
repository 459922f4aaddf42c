"""Fitting one site's probes: of the state as a whole, or of each variable with a reader of predictions."""

from dataclasses import replace

import numpy as np

from latentcert.closure.endpoints import Endpoints
from latentcert.closure.sites import SiteFit
from latentcert.dynamics.forest import Forest, Moves, Word, all_rows, take
from latentcert.dynamics.readers import Labelled, fit_probes, true_and_permuted
from latentcert.numerics.probes import fit_probe
from latentcert.numerics.seeds import evenly_spaced
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Floats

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
