"""Refits an execution cell's chart, and holds the facts of its fit to the protocol and the evidence."""

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near, Stage
from latentcert.audit.findings import close
from latentcert.audit.probes import check_axes, check_standardiser
from latentcert.checks.arrays import Bundle, Floats


def readouts(part: Bundle, words: list[str]) -> Floats:
    """The observations at the words' scored steps: (entities, steps, observables)."""
    pieces = [part.arrays[f"observed/{word}"][:, 1:][:, part.arrays[f"scored/{word}"]] for word in words]
    return np.concatenate(pieces, axis=1).astype(np.float64)


def responses(fitted: Bundle, part: Bundle, words: list[str]) -> Floats:
    """Each entity's true response to the words: its standardised readouts, side by side."""
    values = (readouts(part, words) - fitted.arrays["readout/mean"]) * fitted.arrays["readout/gain"]
    return values.reshape(len(values), -1)


def coordinates(fitted: Bundle, part: Bundle) -> Floats:
    """Each entity's exact coordinates in the stored chart; NaN for one with a lost readout."""
    centred = responses(fitted, part, fitted.facts["fit_words"]) - fitted.arrays["chart/mean"]
    return centred @ fitted.arrays["chart/axes"] / fitted.arrays["chart/scales"]


def check_chart(cell: Cell, stage: Stage) -> None:
    """Refits the standardiser and the chart from train, and records the chart's rank and residual."""
    train, fitted, here = cell.bundle("loaded", "train"), cell.bundle("fitted"), cell.about("fitted")
    arrays, words, most = fitted.arrays, cell.protocol["fit_words"], cell.protocol["chart_rank"]
    rank, profiles = arrays["chart/axes"].shape[1], responses(fitted, train, words)
    here.equal("the fact fit_words", fitted.facts["fit_words"], words)
    here.equal("the fact rank", fitted.facts["rank"], rank)
    here.require(most == "auto" or rank <= most, f"the chart has {rank} axes, and chart_rank is {most}")
    stage.measure("chart.rank", rank)
    observed = np.concatenate(readouts(train, words))
    if np.isnan(observed).any():
        here.on_trust("The chart and its standardiser: they were fitted after lost training readouts were filled in.")
        stage.as_stored.add("chart.residual")
        return
    with here.verifying("Response charts and standardisers refitted from train: {}."):
        check_standardiser("readout", observed, arrays, here, flat=1)
        scores = check_axes("chart", profiles, rank if most == "auto" else most, arrays, here)
        here.require(close(arrays["chart/scales"], scores.std(axis=0), 0, 1e-7), "chart/scales is not the refit's")
    centred = profiles - arrays["chart/mean"]
    missed = np.linalg.norm(centred - scores @ arrays["chart/axes"].T)
    stage.measure("chart.residual", Near(missed / np.linalg.norm(centred), 1e-12))


def check_choices(cell: Cell, stage: Stage) -> None:
    """Checks that the executor and compilers are of kinds that are due, and that the executor scores as recorded."""
    facts, here, protocol = cell.bundle("fitted").facts, cell.about("fitted"), cell.protocol
    here.on_trust("The training of executors and compilers, and what dev chose among them and among the chart's ranks.")
    asked = "own" if cell.identity["inputs"].get("executor") is not None else protocol["executor"]
    kind = facts["executor"]
    here.require(kind in (("state_space", "step") if asked == "auto" else (asked,)), f"the executor is not {asked}")
    updates, recorded = 0, facts["state_space"]
    if kind in ("step", "program"):
        updates, recorded = min(facts["checkpoints"], key=lambda each: np.inf if each[1] is None else each[1])
    here.equal("the executor's checkpoint", facts["updates"], updates)
    if kind != "own":
        found = stage.metrics.get("oracle.nmse.dev")
        same = close(np.array(recorded, float), np.array(found, float), 1e-12, 1e-6)
        here.require(same, f"the chosen executor's dev NMSE is {recorded}, recomputed as {found}")

    learnt = {
        "executor.updates": updates or None,
        "executor.state_space": facts["state_space"],
        "table.error": facts.get("table", {}).get("error"),
    }
    for name, fact in learnt.items():
        stage.as_stored.add(name)
        cell.about("scored", "development").equal(f"metric {name}", stage.claimed.metrics.get(name), fact)

    ready = cell.unseal == "always" or all(map(stage.passes, stage.checks))
    due = cell.bundle("loaded", "train").facts["modalities"] if ready and protocol["compiler_updates"] else []
    here.equal("the list of modalities with compilers", sorted(facts["compilers"]), due)
    allowed = {"gru"} if protocol["compiler"] == "gru" else {"gru", "ridge"}
    here.require(set(facts["compilers"].values()) <= allowed, "a compiler is of a kind that the protocol rules out")
