"""Takes an execution cell through its stages, and sums up a sweep."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from latentcert.audit.cell import SHARED_GATES, Cell, Method, Outcome, Rule, Summary
from latentcert.audit.execution.checks import Beliefs, attribute_access, describe_responses, design, oracle
from latentcert.audit.execution.fit import check_chart, check_choices
from latentcert.audit.execution.rows import Performance
from latentcert.audit.figures import Claimed, Stage, agrees, passes_by_value
from latentcert.audit.ledger import DEVELOPMENT

_TEST = "test"
_PARTS, _PAPER_PARTS = ("fusion_closure", "ordered_execution"), ("belief_form", "off_diagonal")
_GATES = {"oracle_nmse": 0.8, "fusion_gain": 0.98, "commutator_error": 0.5, "attribute_r2": 0.8}


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    """Recomputes an execution cell, and yields each stage with its name."""
    entities = {part: cell.bundle("loaded", part).tables["entities"] for part in cell.parts}
    counts = {part: {"entities": table.height, "groups": table["group"].n_unique()} for part, table in entities.items()}
    cell.check_parts(
        {part: found | {"words": len(cell.bundle("loaded", part).under("observed"))} for part, found in counts.items()},
        {column: {part: table[column] for part, table in entities.items()} for column in ("entity", "group")},
    )
    development, dev = Stage(claimed=Claimed.of(cell.bundle("scored", DEVELOPMENT).facts)), Performance(cell, "dev")
    check_chart(cell, development)
    design(cell, development)
    oracle(Performance(cell, "fit"), development)
    oracle(dev, development)
    check_choices(cell, development)
    trained = bool(cell.bundle("fitted").facts["compilers"])
    if trained and cell.unseal == "never":
        Beliefs(dev, development)
    development.measure("checks.passed", _checks_passed(development))
    yield DEVELOPMENT, development
    if _TEST not in entities:
        return

    stage, test = Stage(claimed=Claimed.of(cell.bundle("scored", _TEST).facts)), Performance(cell, _TEST)
    oracle(test, stage)
    describe_responses(test, stage)
    if trained:
        attribute_access(test, stage)
        beliefs = Beliefs(test, stage)
        beliefs.fusion_closure()
        beliefs.order_and_form()
    else:
        for claim in ("attribute_access", *_PARTS, *_PAPER_PARTS):
            stage.untestable(claim, "compilers")
    stage.measure("checks.passed", _checks_passed(development, stage))
    yield _TEST, stage


def _checks_passed(*stages: Stage) -> int:
    """How many of the paper's numbered checks pass in all their parts, each by its value alone."""
    outcomes: dict[str, list[bool | None]] = {}
    for stage in stages:
        for claim, checks in stage.checks.items():
            for check in (check for check in checks if "check" in check.scope):
                # A ratio of equal scores lies on its gate, so the stored last digits decide.
                stored = stage.claimed.check(claim, check.name, check.scope).get("value")
                settled = replace(check, value=stored) if agrees(stored, check.value) else check
                outcomes.setdefault(check.scope["check"], []).append(passes_by_value(settled))
    return sum(map(all, outcomes.values()))


def _summary(cells: list[Outcome]) -> Summary:
    """Recomputes a sweep's median oracle error by executor and budget, and the budget at which it crosses the gate."""
    protocols = [cell.identity["protocol"] for cell in cells]
    settings = [(protocol["executor"], protocol["executor_updates"]) for protocol in protocols]
    if len(set(settings)) < 2:
        return Summary()
    sealed = {setting for cell, setting in zip(cells, settings, strict=True) if not cell.opened}
    curves: dict[tuple[str, str], dict[int, list[float]]] = {}
    for cell, (executor, budget) in zip(cells, settings, strict=True):
        for words in ("fit", "dev") if (executor, budget) in sealed else ("fit", "dev", "test"):
            if (metric := f"oracle.nmse.{words}") in cell.metrics:
                curves.setdefault((executor, words), {}).setdefault(budget, []).append(cell.figure(metric))
    found, gate = Stage(), cells[0].identity["gates"]["oracle_nmse"]
    for (executor, words), curve in curves.items():
        medians = {budget: float(np.median(curve[budget])) for budget in sorted(curve)}
        for budget, median in medians.items():
            found.measure(f"sweep.{executor}.{words}.{budget}", median)
        if words == "fit":
            continue
        before = max((budget for budget in medians if medians[budget] >= gate), default=None)
        after = min((budget for budget in medians if before is None or budget > before), default=None)
        found.measure(f"crossing.{executor}.{words}.after", after)
        found.measure(f"crossing.{executor}.{words}.before", None if after is None else before)
    return Summary(found.metrics)


EXECUTION = Method(
    rules={
        "design": Rule(DEVELOPMENT),
        "attribute_access": Rule(_TEST),
        "oracle_development": Rule(DEVELOPMENT),
        "oracle_execution": Rule(_TEST),
        **dict.fromkeys(_PARTS + _PAPER_PARTS, Rule(_TEST, after=("oracle_execution",))),
        "execution": Rule(_TEST, after=("oracle_execution",), parts=_PARTS, paper_parts=_PAPER_PARTS),
    },
    sealed=(_TEST,),
    gates=SHARED_GATES | _GATES | {"information_floor": 0.001},
    stages=_stages,
    summary=_summary,
)
