"""The claims that rest on what a probe or a model answers: `state_available`, `behaviour` and `causal_use`."""

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.closure.forest import Forest, joined
from latentcert.audit.closure.rows import states_in
from latentcert.audit.figures import Near, Stage
from latentcert.audit.findings import Findings
from latentcert.audit.inference import Paired
from latentcert.audit.probes import score
from latentcert.audit.tables import close
from latentcert.schema.claim import Origin

_BY_DEPTH = ("0_actions", "1_action", "2_actions", "3_or_more_actions")
_DONORS = ("target", "wrong", "map", "translation")


def state_available(stage: Stage, cell: Cell, part: Forest, table: pl.DataFrame, train: Forest | None = None) -> None:
    if table.is_empty():
        stage.untestable("state_available", "probe")
        return

    def judge(rows: pl.DataFrame, origin: Origin, scope: dict[str, str]) -> tuple[float | None, float | None]:
        true, control = (score(states_in(rows, "state"), states_in(rows, name)) for name in ("read", "permuted_read"))
        stage.check("state_available", "probe", true, ">=", cell.gates["probe"], origin, scope)
        gate = None if control is None else Near(control, 1e-12)
        stage.check("state_available", "probe_over_permuted", true, ">", gate, origin, scope)
        return true, control

    for name, value in zip(("accuracy", "control"), judge(table, "paper", {}), strict=True):
        stage.measure(f"probe.{name}", value)
    for column in cell.protocol["strata"]:
        tags = part.text(column).gather(table["row"])
        for tag in tags.drop_nulls().unique().sort():
            stage.measure(f"probe.{column}.{tag}", judge(table.filter(tags == tag), "ours", {column: tag})[0])
        if train is not None:
            for tag in sorted(set(train.text(column).filter(train.plain).drop_nulls()) - set(tags.drop_nulls())):
                stage.untestable("state_available", "probe", {column: tag}, "ours")


def check_answers(part: Forest, here: Findings) -> None:
    logits = part.bundle.arrays.get("answer_logits")
    if logits is not None and logits.size:
        largest = pl.Series(part.bundle.facts["answers"]).gather(logits.argmax(axis=1))
        here.require(largest.eq_missing(part.table["model_answer"]).all(), "a model_answer is not the largest logit")


def choose_scaffold(train: Forest, dev: Forest) -> str | None:
    part = dev if dev.table.height else train
    names = train.text("tag_scaffold").drop_nulls().unique().sort()
    return max(names, key=lambda name: part.accuracy(np.flatnonzero(part.in_scaffold(name))) or 0.0, default=None)


def behaviour(stage: Stage, cell: Cell, test: Forest) -> None:
    rows = np.flatnonzero(test.plain & test.text("answer").is_not_null().to_numpy())
    if not test.has_answers or not len(rows):
        stage.untestable("behaviour", "accuracy")
        return
    by_depth = pl.Series(_BY_DEPTH).gather(test.depth.clip(max=3))
    conditions = test.text("tag_condition").fill_null(by_depth).gather(rows)
    for condition in conditions.unique().sort():
        accuracy = test.accuracy(rows[(conditions == condition).to_numpy()])
        origin: Origin = "paper" if condition in _BY_DEPTH else "ours"
        stage.measure(f"behaviour.{condition}", accuracy)
        stage.check("behaviour", "accuracy", accuracy, ">=", cell.gates["behaviour"], origin, {"condition": condition})
    stage.measure("behaviour.accuracy", test.accuracy(rows))
    if len(mass := test.text("answer_mass").filter(test.plain).drop_nulls()):
        stage.measure("behaviour.answer_mass", mass.to_numpy().mean())


def causal_use(stage: Stage, cell: Cell, part: Forest, patches: pl.DataFrame | None, here: Findings) -> None:
    if "answer_logits" not in part.bundle.arrays:
        here.require(patches is None, "holds patches, though there is no model to patch")
        patches = None
    else:
        _check_draw(cell, part, patches, here)
    if patches is None or patches.is_empty():
        stage.untestable("causal_use", "effect")
        return
    here.on_trust("Which of the eligible steps and wrong donors were drawn for patching.")

    def over(donor: str, other: str) -> Paired:
        return Paired.of(patches[donor].to_numpy(), patches[other].to_numpy(), patches["unit"].to_numpy())

    effect = over("target", "wrong")
    stage.measure("causal.effect", effect.mean())
    for bound, value in effect.interval(cell.seed).items():
        stage.measure(f"causal.effect.{bound}", value)
    stage.measure("causal.p", effect.p(cell.seed))
    stage.measure("causal.pairs", patches.height)
    for donor in _DONORS:
        if donor in patches.columns:
            stage.measure(f"causal.rise.{donor}", over(donor, "unpatched").mean())
    stage.check(
        "causal_use", "beats_wrong_donor", effect.p(cell.seed, cell.gates["min_units"]), "<=", cell.gates["alpha"]
    )
    stage.check("causal_use", "effect", effect.mean(), ">=", cell.gates["causal_effect"], "ours")


def _check_draw(cell: Cell, part: Forest, patches: pl.DataFrame | None, here: Findings) -> None:
    """That the patched rows are of the kind that the method draws, and as many."""
    known = {answer: number for number, answer in enumerate(part.bundle.facts["answers"])}
    answer = part.text("answer").replace_strict(known, default=-1, return_dtype=pl.Int64).to_numpy()
    steps = joined(list(part.steps.values()))
    before, after = answer[steps.source], answer[steps.end]
    eligible = steps.end[(before != after) & (before >= 0) & (after >= 0)]
    here = here.about("its patches")
    due = min(len(eligible), cell.protocol["patch_pairs"])
    if not here.equal("their number", 0 if patches is None else patches.height, due) or patches is None or not due:
        return
    source, target, wrong = (patches[f"{name}_row"].to_numpy() for name in ("source", "target", "wrong"))
    with here.verifying("Patches of steps that change the answer, with a wrong donor and the stored margin: {}.", due):
        drawn = np.isin(target, eligible).all() and len(set(target)) == due and (part.parent[target] == source).all()
        here.require(drawn and (patches["unit"].to_numpy() == part.unit[source]).all(), "are not of eligible steps")
        taken, offered = (np.bincount(part.unit[rows], minlength=part.unit.max() + 1) for rows in (target, eligible))
        here.require((taken[taken < offered] >= taken.max() - 1).all(), "are not drawn evenly over units")
        here.require((answer[wrong] != answer[target]).all(), "have a wrong donor with the target's answer")
        logits = part.bundle.arrays["answer_logits"][source].astype(np.float64)
        margin = logits[np.arange(due), answer[target]] - logits[np.arange(due), answer[source]]
        same = close(patches["unpatched"].to_numpy(), margin, 1e-6 * np.abs(logits).max())
        here.require(same, "have an unpatched margin that is not the stored logits'")
