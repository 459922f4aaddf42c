"""The execution certificate's claims, its stages in order, and what a sweep of budgets adds."""

from collections.abc import Iterator

import numpy as np

from latentcert.audit.cell import SHARED_GATES, Cell, Method, Outcome, Summary
from latentcert.audit.execution.attributes import attribute_access, check_probes, sensitivity
from latentcert.audit.execution.beliefs import beliefs
from latentcert.audit.execution.design import design
from latentcert.audit.execution.fit import check_checkpoint, check_fit
from latentcert.audit.execution.fusion import Fusion, checks_passed
from latentcert.audit.execution.performance import Performance, mse, oracle
from latentcert.audit.execution.table import table_error
from latentcert.audit.figures import Claimed, Near, Stage
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.verdicts import Rule

_TEST = "test"
_BELIEF_CLAIMS = ("fusion_closure", "ordered_execution", "off_diagonal")


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    entities = {part: cell.bundle("loaded", part).tables["entities"] for part in cell.parts}
    counts = {part: {"entities": table.height, "groups": table["group"].n_unique()} for part, table in entities.items()}
    cell.check_parts(
        {part: found | {"words": len(cell.bundle("loaded", part).under("observed"))} for part, found in counts.items()},
        {column: {part: table[column] for part, table in entities.items()} for column in ("entity", "group")},
    )
    fitted, development, dev = cell.bundle("fitted"), Stage(), Performance(cell, "dev")
    trained = bool(fitted.facts["compilers"])
    check_fit(cell, development)
    design(cell, development)
    oracle(Performance(cell, "fit"), development)
    oracle(dev, development)
    check_checkpoint(cell, development)
    probes = check_probes(cell) if trained else {}
    if "table/values" in fitted.arrays and fitted.facts["executor"] == "own":
        development.as_stored.add("table.error")
    elif "table/values" in fitted.arrays:
        development.measure("table.error", table_error(fitted, cell.bundle("loaded", "train")))
    if trained and cell.unseal == "never":
        development.metrics |= {f"dev.{name}": value for name, value in Fusion(dev, *beliefs(dev)).figures().items()}
    replayed = {name.rsplit("/", 2)[0] for name in fitted.arrays if name.endswith("/mlp/w1")}
    development.measure("checks.passed", checks_passed(development))
    yield DEVELOPMENT, development
    if _TEST not in entities:
        return

    stage, test = Stage(claimed=Claimed.of(cell.bundle("scored", _TEST).facts)), Performance(cell, _TEST)
    oracle(test, stage)
    sensitivity(test, stage)
    if (commutators := test.commutators(test.true)) is not None:
        stage.measure("true_commutator.rms", Near(np.sqrt(mse(commutators).mean()), 1e-12))
    cell.about("fitted").equal("whether it holds compilers", trained, cell.protocol["compiler_updates"] > 0)
    if trained:
        attribute_access(test, probes, stage)
        fusion = Fusion(test, *beliefs(test))
        stage.metrics |= fusion.figures()
        fusion.check(stage, ordered=test.isolates_order())
    else:
        for claim in ("attribute_access", *_BELIEF_CLAIMS):
            stage.untestable(claim, "compilers")
    stage.measure("checks.passed", checks_passed(development, stage))
    cell.findings.verified("Stored networks replayed in NumPy: {}.", len(replayed))
    yield _TEST, stage


def _summary(cells: list[Outcome]) -> Summary:
    protocols = [cell.identity["protocol"] for cell in cells]
    if len({(protocol["executor"], protocol["executor_updates"]) for protocol in protocols}) < 2:
        return Summary()
    curves: dict[str, dict[int, list[float]]] = {}
    for cell, protocol in zip(cells, protocols, strict=True):
        for words in ("fit", "dev", "test"):
            if (metric := f"oracle.nmse.{words}") in cell.metrics:
                curve = curves.setdefault(f"{protocol['executor']}.{words}", {})
                curve.setdefault(protocol["executor_updates"], []).append(cell.figure(metric))
    found, gate = Stage(), cells[0].identity["gates"]["oracle_nmse"]
    for name, curve in curves.items():
        medians = {budget: float(np.median(curve[budget])) for budget in sorted(curve)}
        for budget, median in medians.items():
            found.measure(f"sweep.{name}.{budget}", median)
        if name.endswith(".fit"):
            continue
        before = max((budget for budget, median in medians.items() if median >= gate), default=None)
        after = min((budget for budget in medians if before is None or budget > before), default=None)
        found.measure(f"crossing.{name}.after", after)
        found.measure(f"crossing.{name}.before", None if after is None else before)
    return Summary(found.metrics)


EXECUTION = Method(
    rules={
        "design": Rule(DEVELOPMENT),
        "attribute_access": Rule(_TEST),
        "oracle_development": Rule(DEVELOPMENT),
        "oracle_execution": Rule(_TEST),
        **dict.fromkeys(_BELIEF_CLAIMS, Rule(_TEST, after=("oracle_execution",))),
        "execution": Rule(_TEST, after=("oracle_execution",), parts=_BELIEF_CLAIMS),
    },
    sealed=(_TEST,),
    gates=SHARED_GATES | {"oracle_nmse": 0.8, "attribute_r2": 0.8, "information_floor": 0.001},
    stages=_stages,
    summary=_summary,
)
