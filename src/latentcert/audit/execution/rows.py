"""Recomputes execution's rows of evidence: the oracle's errors, the executed beliefs and the attributes' probes."""

import itertools
from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.execution.fit import Network, coordinates, execute, patched, program, responses
from latentcert.audit.figures import Stage
from latentcert.audit.findings import close, settle_table
from latentcert.audit.inference import codes, ratio, stream
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.probes import Labelled, Probe, score, settle_probe
from latentcert.audit.ridge import rows_of, spans
from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.records import Origin

ATTRIBUTE_PREFIX = "attribute_"
Factor = tuple[Floats, Floats]
"""Each entity's centre and information."""
SCORES = ("energy", "squared_error", "commutator_error")
Probes = dict[tuple[int, str], Probe]
"""Probes, by the number of their representation and by attribute."""


def mse(values: Floats) -> Floats:
    """The mean square along the last axis."""
    return np.mean(values**2, axis=-1)


def share_of(numerator: float, denominator: float) -> float | None:
    """The ratio of two numbers; None unless the denominator is positive."""
    return numerator / denominator if denominator > 0 else None


class Performance:
    """One part's entities performing one list of words: their true responses, and the executor's."""

    def __init__(self, cell: Cell, name: str) -> None:
        """Reads the part and the evidence for the list of words `fit`, `dev` or `test`."""
        part, stage = ("test", "test") if name == "test" else ("dev", DEVELOPMENT)
        self.cell, self.name, self.words = cell, name, cell.protocol[f"{name}_words"]
        self.part, self.fitted = cell.bundle("loaded", part), cell.bundle("fitted")
        self.evidence, self.here = cell.bundle("scored", stage), cell.about("scored", stage)
        self.entities = self.part.tables["entities"]
        self.true = responses(self.fitted, self.part, self.words)

    def execute(self, call: str, theta: Floats) -> Floats:
        """The executor's responses at these coordinates. A user's executor's are read from the named call."""
        if self.fitted.facts["executor"] != "own":
            return execute(self.fitted, self.part, self.words, theta)
        stored = self.evidence.under(f"{self.name}/{call}")
        self.here.require(close(stored["theta"], theta, 1e-8), f"{self.name}/{call}/theta is not as recomputed")
        return stored["responses"].astype(np.float64)

    def commutators(self, response: Floats) -> Floats | None:
        """Each word's readout minus its reverse's, side by side; None if no word has its reverse."""
        lengths = [
            self.part.arrays[f"scored/{word}"].sum() * len(self.part.facts["observables"]) for word in self.words
        ]
        readouts = dict(zip(self.words, np.split(response, np.cumsum(lengths)[:-1], axis=-1), strict=True))
        found = [readouts[a] - readouts[b] for a, b in self._reversals()]
        return np.concatenate(found, axis=-1) if found else None

    def _reversals(self) -> list[tuple[str, str]]:
        """The pairs of words that are each other's reverse."""
        return [(a, b) for a, b in itertools.combinations(self.words, 2) if a.split() == b.split()[::-1]]

    def isolates_order(self) -> bool:
        """Whether every word shares its tail with its reverse, and differs from it in order alone."""
        actions, scored = self.part.under("actions"), self.part.under("scored")
        slack = 1e-6 * max(np.abs(actions[word]).max() for word in self.words)

        def alike(a: str, b: str) -> bool:
            """Whether two words have the same scored tail, and the same actions in another order."""
            steps = np.flatnonzero(scored[a])
            if not np.array_equal(steps, np.flatnonzero(scored[b])):
                return False
            # Inputs after the last scored step cannot reach the readout.
            first, second = (actions[word][: steps[-1] + 1] for word in (a, b))
            same_tail = close(first[steps], second[steps], slack, 0)
            return same_tail and close(np.sort(first, axis=0), np.sort(second, axis=0), slack, 0)

        return all(alike(a, b) for a, b in self._reversals())

    def frame(self, columns: Mapping[str, Floats]) -> pl.DataFrame:
        """A table of the entities and their groups, with these columns."""
        return self.entities.select("entity", "group").with_columns(**columns)

    def settle(self, name: str, mine: pl.DataFrame, **wider: Floats) -> pl.DataFrame:
        """Compares a recomputed table with the stored one. `wider` gives some columns a slack of their own."""
        # A rollout feeds its rounding back at every step, so its figures get more room than a sum's.
        floats = [column for column in mine if column.dtype.is_float()]
        slack = {column.name: 1e-7 * np.abs(column.to_numpy()) + 1e-12 for column in floats}
        return settle_table(name, self.evidence.tables, mine, slack | wider, self.here)


_ORACLE_CHECKS: tuple[tuple[str, str, Origin], ...] = (
    ("nmse_against_mean", "blind", "ours"),
    ("nmse_against_centre", "centre", "paper"),
)


def oracle(performance: Performance, stage: Stage) -> None:
    """Recomputes the executor's errors at the true coordinates, and adds their metrics and checks."""
    theta = coordinates(performance.fitted, performance.part)
    predicted = performance.execute("oracle", np.vstack([theta, np.zeros(theta.shape[1])]))
    guesses = {"oracle": predicted[:-1], "centre": predicted[-1], "blind": performance.true.mean(axis=0)}
    table = performance.settle(
        f"oracle_{performance.name}", performance.frame({key: mse(x - performance.true) for key, x in guesses.items()})
    )
    error, centre, blind = (table[key].to_numpy().mean() for key in guesses)
    for key, control in (("centre", centre), ("blind", blind), ("nmse", min(centre, blind))):
        stage.measure(f"oracle.{key}.{performance.name}", share_of(error, control))
    if performance.name != "fit":
        claim, number = ("oracle_development", "1") if performance.name == "dev" else ("oracle_execution", "2")
        gate = performance.cell.gates["oracle_nmse"]
        groups, errors = codes(performance.entities["group"]), table["oracle"].to_numpy()
        for name, key, origin in _ORACLE_CHECKS:
            control = table[key].to_numpy()
            interval = ratio(errors, control, groups).interval() if performance.name == "test" else None
            value = share_of(error, control.mean())
            stage.check(claim, name, value, "<", gate, origin, {"check": number}, interval=interval)


def attributes(entities: pl.DataFrame) -> list[str]:
    """The sorted names of the entities' true attributes."""
    return sorted(name.removeprefix(ATTRIBUTE_PREFIX) for name in entities.columns if name.startswith(ATTRIBUTE_PREFIX))


def neighbours(entities: pl.DataFrame, attribute: str) -> tuple[Array, Array]:
    """The pairs of entities that are adjacent in one attribute, and equal in all others: the lower, and the upper."""
    others = entities.select(ATTRIBUTE_PREFIX + name for name in attributes(entities) if name != attribute)
    fixed, values = (
        others.to_numpy().reshape(entities.height, others.width),
        entities[ATTRIBUTE_PREFIX + attribute].to_numpy(),
    )
    order = np.lexsort([values, *fixed.T])
    lower, upper = order[:-1], order[1:]
    adjacent = (fixed[lower] == fixed[upper]).all(axis=1) & (values[lower] != values[upper])
    return lower[adjacent], upper[adjacent]


def _factor(kind: str, output: Floats, rank: int) -> Factor:
    """Decodes a compiler's output into each entity's centre and information matrix."""
    centre, rest = output[:, :rank], output[:, rank:]
    gains = np.exp(3 * np.tanh(rest / 3))
    if kind == "diagonal":
        return centre, gains[:, :, None] ** 2 * np.eye(rank)
    columns = rest.shape[1] // (rank + 1)
    root = rest[:, columns:].reshape(len(output), rank, columns) * gains[:, None, :columns]
    return centre, root @ root.transpose(0, 2, 1)


def _corners(rank: int) -> Floats:
    """The quadrature nodes of a standard normal belief with `rank` coordinates."""
    if rank <= 5:
        return np.array(list(itertools.product((-1.0, 1.0), repeat=rank)))
    return np.sqrt(rank) * np.vstack([-np.eye(rank), np.eye(rank)])


def _covariance(factors: list[Factor]) -> Floats:
    """Each entity's posterior covariance, from the unit prior and these factors."""
    information = np.sum([each for _, each in factors], axis=0)
    return np.linalg.inv(np.eye(information.shape[1]) + information)


def _nodes(factors: list[Factor]) -> Floats:
    """The quadrature nodes of each entity's posterior: (entities, nodes, rank)."""
    covariance = _covariance(factors)
    mean = covariance @ sum(information @ centre[:, :, None] for centre, information in factors)
    return (mean + np.linalg.cholesky(covariance) @ _corners(covariance.shape[1]).T).transpose(0, 2, 1)


def _scores(performance: Performance, executed: Floats) -> Floats:
    """Each entity's energy score, squared error and commutator error, from responses of (entities or 1, nodes, D)."""
    true, nodes = performance.true, executed.transpose(1, 0, 2)
    miss = np.mean([np.linalg.norm(node - true, axis=1) for node in nodes], axis=0)
    width = np.mean([np.linalg.norm(executed - node[:, None], axis=2).mean(axis=1) for node in nodes], axis=0)
    error = executed.mean(axis=1) - true
    commutators = performance.commutators(error)
    ordered = np.full(len(true), np.nan) if commutators is None else mse(commutators)
    return np.array([(miss - width / 2) / np.sqrt(true.shape[1]), mse(error), ordered])


def _donors(performance: Performance, modality: str) -> Array:
    """For each entity, the other entity whose evidence in a modality replaces its own; -1 if there is none."""
    entities, evidence = performance.entities, performance.part.arrays[f"evidence/{modality}"]
    count, groups = entities.height, entities["group"].to_list()
    draws = stream(performance.cell.seed, "wrong", modality).random(count)
    matched = entities.select(
        pl.repeat(0, count), *(ATTRIBUTE_PREFIX + name for name in performance.cell.protocol["match_on"] or [])
    )
    alike = np.unique(evidence.reshape(count, -1), axis=0, return_inverse=True)[1].ravel().tolist()
    pools: dict[object, list[int]] = {}
    for entity, values in enumerate(matched.rows()):
        pools.setdefault(values, []).append(entity)
    donors = np.full(count, -1)
    for pool in pools.values():
        places: dict[str | int, list[int]] = {}
        for place, entity in enumerate(pool):
            for key in (groups[entity], alike[entity]):
                places.setdefault(key, []).append(place)
        for entity in pool:
            # The draw is stepped past the few places that are barred, so no list of candidates is made.
            barred = np.union1d(places[groups[entity]], places[alike[entity]])
            if candidates := len(pool) - len(barred):
                draw = int(draws[entity] * candidates)
                donors[entity] = pool[draw + np.searchsorted(barred - np.arange(len(barred)), draw, side="right")]
    return donors


def _wrong(performance: Performance, full: list[Factor]) -> Floats:
    """The scores of the fused belief with one modality's evidence from a wrong entity, averaged over modalities."""
    found = []
    for number, name in enumerate(performance.part.facts["modalities"]):
        donors = _donors(performance, name)
        swapped = [*full[:number], (full[number][0][donors], full[number][1][donors]), *full[number + 1 :]]
        found.append(
            np.where(donors >= 0, _scores(performance, performance.execute(f"wrong.{name}", _nodes(swapped))), np.nan)
        )
    return np.nansum(found, axis=0) / np.isfinite(found).sum(axis=0)


def beliefs(performance: Performance) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Replays the compilers, and recomputes the tables `beliefs` and `information`."""
    fitted, rank, names = performance.fitted, performance.fitted.facts["rank"], performance.part.facts["modalities"]
    evidence = [patched(performance.part.arrays[f"evidence/{name}"], fitted, n) for n, name in enumerate(names)]

    def compiled(kind: str) -> list[Floats]:
        """The outputs of each modality's "full" or "diagonal" compiler on its evidence."""
        networks = [Network(fitted, f"{kind}/{number}") for number in range(len(names))]
        return [network.mlp(network.gru("gru", x)) for network, x in zip(networks, evidence, strict=True)]

    full, diagonal = ([_factor(kind, output, rank) for output in compiled(kind)] for kind in ("full", "diagonal"))
    sets = {f"modality.{name}": [factor] for name, factor in zip(names, full, strict=True)} | {"fused": full}
    nodes = {"prior": _corners(rank)[None]} | {row: _nodes(factors) for row, factors in sets.items()}
    nodes |= {"diagonal": _nodes(diagonal), "point": np.mean(compiled("point"), axis=0)[:, None]}
    scores = {row: _scores(performance, performance.execute(row, theta)) for row, theta in nodes.items()}
    scores["wrong"] = _wrong(performance, full)
    direct = Network(fitted, "direct")
    summary = np.hstack([direct.gru(f"gru{number}", x) for number, x in enumerate(evidence)])
    scores["direct"] = _scores(
        performance, program(direct, fitted, performance.part, performance.words, summary)[:, None]
    )
    rows = [
        performance.frame(dict(zip(SCORES, each, strict=True))).with_columns(row=pl.lit(row))
        for row, each in scores.items()
    ]

    columns = {f"trace.{row}": np.trace(_covariance(factors), axis1=1, axis2=2) for row, factors in sets.items()}
    eigenvalues = np.linalg.eigvalsh(np.sum([information for _, information in full], axis=0))
    true = performance.commutators(performance.true)
    columns["least_information"] = eigenvalues[:, 0]
    columns["commutator"] = np.full(len(performance.true), np.nan) if true is None else mse(true)
    information = performance.settle(
        "information", performance.frame(columns), least_information=1e-13 * eigenvalues[:, -1]
    )
    return performance.settle("beliefs", pl.concat(rows)), information


def _representations(fitted: Bundle, part: Bundle) -> list[Floats]:
    """The last GRU state of each modality's compiler, and then all of them side by side."""
    states = [
        Network(fitted, f"full/{number}").gru("gru", patched(part.arrays[f"evidence/{name}"], fitted, number))
        for number, name in enumerate(part.facts["modalities"])
    ]
    return [*states, np.hstack(states)]


def _values(part: Bundle, attribute: str) -> Floats:
    """The entities' true values of an attribute, as a column."""
    return part.tables["entities"].select(ATTRIBUTE_PREFIX + attribute).to_numpy().astype(np.float64)


def check_probes(cell: Cell) -> Probes:
    """Refits the probe of each attribute from each representation, and returns the checked probes."""
    fitted, train, dev = cell.bundle("fitted"), cell.bundle("loaded", "train"), cell.bundle("loaded", "dev")
    probes = {}
    for number, (known, held) in enumerate(zip(*(_representations(fitted, p) for p in (train, dev)), strict=True)):
        span = spans(rows_of(known, np.arange(len(known))))
        for place, attribute in enumerate(attributes(train.tables["entities"])):
            name = f"probe/{number}/{place}"
            stored = Probe(**fitted.under(name), labels=None)
            selection, here = Labelled(held, np.arange(len(held)), _values(dev, attribute)), cell.about("fitted")
            probes[number, attribute] = settle_probe(
                stored, span, _values(train, attribute), selection, here.about(name)
            )
    return probes


def attribute_access(performance: Performance, probes: Probes, stage: Stage) -> None:
    """Adds the checks of `attribute_access`: each attribute can be read from the modalities together."""
    if not probes:
        stage.untestable("attribute_access", "attribute_r2", origin="ours")
        return
    names = [f"modality.{name}" for name in performance.part.facts["modalities"]] + ["together"]
    states = _representations(performance.fitted, performance.part)
    mine = pl.concat(
        performance.entities.select("entity").with_columns(
            representation=pl.lit(names[number]),
            attribute=pl.lit(attribute),
            true=_values(performance.part, attribute)[:, 0],
            read=probe.read(states[number])[:, 0],
        )
        for (number, attribute), probe in probes.items()
    )
    blur = np.concatenate([probe.blur(states[number]) for (number, _), probe in probes.items()])
    for rows in performance.settle("probes", mine, read=blur).partition_by("representation", "attribute"):
        name, attribute = rows.select("representation", "attribute").row(0)
        r2 = score(rows.select("true").to_numpy(), rows.select("read").to_numpy())
        stage.measure(f"probe.{name}.{attribute}", r2)
        if name == "together":
            gate = performance.cell.gates["attribute_r2"]
            true, read, scope = rows["true"].to_numpy(), rows["read"].to_numpy(), {"attribute": attribute}
            spread = (true - true.mean()) ** 2
            interval = ratio(spread - (read - true) ** 2, spread, codes(performance.entities["group"])).interval()
            stage.check("attribute_access", "attribute_r2", r2, ">=", gate, "ours", scope, interval=interval)


def sensitivity(performance: Performance, stage: Stage) -> None:
    """Records how far the true responses differ between entities that are adjacent in each attribute."""
    for attribute in attributes(performance.entities):
        lower, upper = neighbours(performance.entities, attribute)
        if len(lower):
            stage.measure(
                f"sensitivity.{attribute}", np.sqrt(np.mean((performance.true[lower] - performance.true[upper]) ** 2))
            )
