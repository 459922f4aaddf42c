"""Fitting an execution study: the chart, the executor, and then each sensor's compiler and the probes of them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Floats, Json, prefixed
from latentcert.checks.check import all_pass
from latentcert.checks.ridge import fit_probe
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.execution.checks import oracle_checks
from latentcert.execution.claims import ExecutionCell
from latentcert.execution.design import design_checks
from latentcert.execution.evaluation import Compilers, energy_score, representations
from latentcert.execution.executors import fit_executor
from latentcert.execution.gaps import Filler, with_words_filled
from latentcert.execution.networks import one_thread
from latentcert.execution.parts import (
    as_patches,
    attribute_names,
    attribute_values,
    evidence_of,
    evidence_scaling,
    filled_evidence,
    is_sensed,
    merge_bundles,
    script_of,
)
from latentcert.execution.readout_chart import ReadoutChart, stored_chart
from latentcert.execution.ridge_compiler import fit_ridge
from latentcert.execution.tabulating import instrument, with_table
from latentcert.execution.training import KINDS, CompilerTraining, step_scaling, train_compilers
from latentcert.method import Parts
from latentcert.workers.devices import find_device
from latentcert.workers.scheduler import Scheduler

_CLEARLY = 0.9
"""A GRU replaces the ridge compiler only with a score under this share of its, as `dev` also chose the checkpoint."""


@one_thread()
def fit(cell: ExecutionCell, parts: Parts, scheduler: Scheduler) -> Bundle:
    """Fit the chart and the executor, and then the compilers and their probes if the development checks pass."""
    find_device(scheduler.device)
    protocol, dev = cell.protocol, parts["dev"]
    train = with_words_filled(parts["train"], protocol.fit_words)
    chart = ReadoutChart.chosen(train, dev, protocol.fit_words, protocol.chart_rank)
    facts: dict[str, Json] = {
        "fit_words": protocol.fit_words,
        "primitives": protocol.primitives,
        "readout": max(script_of(train, protocol.fit_words).readouts),
        "rank": chart.rank,
        "corners": protocol.compiler == "gru",
        "compilers": {},
        **({"history": protocol.history} if protocol.history > 1 else {}),
    }
    frame = Bundle(chart.arrays, facts=facts)
    frame.arrays.update(step_scaling(train, frame))

    fitted, rows = fit_executor(frame, train, dev, cell, scheduler)

    development = design_checks(protocol, train, dev) + oracle_checks(rows, cell.gates, "dev")
    if not protocol.compiler_updates or not (cell.unseal == "always" or all_pass(development)):
        return fitted
    kinds = KINDS
    if protocol.compiler == "gru":
        fitted, kinds = with_table(fitted, train, cell, scheduler), (*KINDS, "direct")
    fitted = fit_compilers(kinds, fitted, train, dev, cell, scheduler)
    return merge_bundles(fitted, Bundle(_fit_probes(fitted, train, dev)))


def fit_compilers(
    kinds: Sequence[str], fitted: Bundle, train: Bundle, dev: Bundle, cell: ExecutionCell, scheduler: Scheduler
) -> Bundle:
    """Add compilers of these kinds to a fitted bundle, trained on `train` and chosen on `dev`.

    The kind "full" comes first, here or in an earlier call, since it decides which sensors get a GRU.
    """
    if "full" in kinds:
        fitted = merge_bundles(fitted, Bundle(evidence_units(train)))
        fitted = _choose_compilers(fitted, train, dev, cell, scheduler)
    families = [fitted.facts["compilers"][name] for name in train.facts["modalities"]]
    with_gru = [number for number, family in enumerate(families) if family == "gru"]
    wanted = {f"{kind}/{n}": (kind, [n]) for kind in kinds if kind in ("diagonal", "point") for n in with_gru}
    wanted |= {"direct": ("direct", with_gru)} if "direct" in kinds else {}
    trainings = {name: compiler_training(*each, fitted, train, dev, cell) for name, each in wanted.items()}
    return merge_bundles(fitted, train_compilers(trainings, scheduler))


def evidence_units(train: Bundle) -> dict[str, Array]:
    """The arrays that fill the gaps in each modality's evidence, and those that standardise it."""
    arrays: dict[str, Array] = {}
    for number, measured in enumerate(evidence_of(train)):
        arrays |= prefixed(f"filler/{number}", vars(Filler.of(measured.reshape(len(measured), -1))))
    return arrays | evidence_scaling(filled_evidence(train, Bundle(arrays)))


def _choose_compilers(fitted: Bundle, train: Bundle, dev: Bundle, cell: ExecutionCell, scheduler: Scheduler) -> Bundle:
    """Add each sensor's `full` compiler: a GRU if the protocol asks for one, and else the better on `dev`.

    A GRU is tried only on evidence of several steps, since it has nothing to add on one.
    """
    names, chart = train.facts["modalities"], stored_chart(fitted)
    if cell.protocol.compiler == "gru":
        trainings = {f"full/{n}": compiler_training("full", [n], fitted, train, dev, cell) for n in range(len(names))}
        chosen = Bundle(facts={"compilers": dict.fromkeys(names, "gru")})
        return merge_bundles(fitted, train_compilers(trainings, scheduler), chosen)

    fitted = merge_bundles(fitted, Bundle(facts={"compilers": dict.fromkeys(names, "ridge")}))
    theta, groups = [chart.coordinates(part) for part in (train, dev)], train.tables["entities"]["group"].to_numpy()
    evidence = [filled_evidence(part, fitted) for part in (train, dev)]
    for number, (seen, held) in enumerate(zip(*evidence, strict=True)):
        rows, others = (is_sensed(part)[number] for part in (train, dev))
        ridge = fit_ridge(seen[rows], theta[0][rows], groups[rows], (held[others], theta[1][others]))
        fitted.arrays.update(prefixed(f"ridge/{number}", ridge))

    rivals = {n: _CLEARLY * _dev_score(fitted, dev, n) for n, seen in enumerate(evidence[0]) if seen.shape[1] > 1}
    trainings = {
        f"full/{n}": replace(compiler_training("full", [n], fitted, train, dev, cell), rival=rival)
        for n, rival in rivals.items()
    }
    trained = train_compilers(trainings, scheduler)
    for number, rival in rivals.items():
        families = Bundle(facts={"compilers": fitted.facts["compilers"] | {names[number]: "gru"}})
        other = merge_bundles(fitted, Bundle(prefixed(f"full/{number}", trained.under(f"full/{number}"))), families)
        if _dev_score(other, dev, number) < rival:
            fitted = other
    return fitted


def _dev_score(fitted: Bundle, dev: Bundle, number: int) -> float:
    """The loss on `dev` that a GRU would report for one sensor's belief, with the chart in the executor's place."""
    chart, rows = stored_chart(fitted), is_sensed(dev)[number]
    nodes = Compilers(fitted, dev).nodes("full", [number])[rows] * fitted.arrays["chart/scales"]
    true = chart.filled_responses(dev)[rows]
    inside = chart.chart(true)
    # One more coordinate holds the distance from the chart, on which every node lies.
    target: Floats = np.column_stack([inside, np.linalg.norm(true - chart.chart.decode(inside), axis=1)])
    weights = np.full(nodes.shape[1], 1 / nodes.shape[1])
    return float(energy_score(np.pad(nodes, ((0, 0), (0, 0), (0, 1))), weights, target).sum() * target.shape[1] ** 0.5)


def compiler_training(
    kind: str, numbers: Sequence[int], fitted: Bundle, train: Bundle, dev: Bundle, cell: ExecutionCell
) -> CompilerTraining:
    """The training of one network of this kind on these modalities, with the entities that any of them sensed."""
    protocol, chart = cell.protocol, stored_chart(fitted)
    examples: dict[str, Array] = {}
    for split, part in (("train", train), ("dev", dev)):
        evidence, rows = as_patches(filled_evidence(part, fitted), fitted), is_sensed(part)[list(numbers)].any(axis=0)
        examples |= {f"{split}/evidence/{number}": evidence[number][rows] for number in numbers}
        examples[f"{split}/responses"] = chart.filled_responses(part)[rows]
    through = instrument(fitted, train, through_chart=protocol.compiler == "auto")
    columns = min(protocol.information_rank or chart.rank, chart.rank)
    return CompilerTraining(
        kind, through, Bundle(examples), protocol.compiler_updates, protocol.compiler_rate, columns, cell.seed
    )


def _fit_probes(fitted: Bundle, train: Bundle, dev: Bundle) -> dict[str, Array]:
    """Fit a linear probe of each true attribute from each representation, as arrays `probe/<number>/<number>/…`."""
    names = attribute_names(train.tables["entities"])
    if not names:
        return {}
    arrays: dict[str, Array] = {}
    truths = [attribute_values(part.tables["entities"], names) for part in (train, dev)]
    states = zip(representations(fitted, train).values(), representations(fitted, dev).values(), strict=True)
    for number, (seen, held) in enumerate(states):
        spectrum = Spectrum.of(Matrix.of(seen))
        for column in range(len(names)):
            probe, _ = fit_probe(spectrum, truths[0][:, [column]], Matrix.of(held), truths[1][:, [column]])
            stored = {"centre": probe.centre, "weights": probe.weights, "bias": probe.bias}
            arrays |= prefixed(f"probe/{number}/{column}", stored)
    return arrays
