"""Takes a rollout cell through its stages, and recomputes its sealed claims and metrics from their evidence."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from latentcert.audit.cell import SHARED_GATES, Cell, Method, Rule
from latentcert.audit.figures import Stage
from latentcert.audit.forest import INFORMATIVE_GATES, TEST, Forest, Held, add_rehearsal, check_forests, informative
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.rollout.fit import Fit, check_fit, has_model, has_readout
from latentcert.audit.rollout.intervention import INTERVENTION, intervention
from latentcert.audit.rollout.jitter import check_jitter
from latentcert.audit.rollout.rows import Rows
from latentcert.audit.state.checks import STATE_GATES, StateChecks
from latentcert.audit.state.evidence import Evidence
from latentcert.audit.state.level import AVAILABLE, check_level
from latentcert.audit.state.recognised import check_recognised
from latentcert.audit.state.skill import skill
from latentcert.audit.state.variables import Space
from latentcert.checks.arrays import Floats

CHANGE, EFFECT = "state_change", "action_effect"
_PARTS = (AVAILABLE, CHANGE, EFFECT)
_RULES = {
    "informative": Rule(DEVELOPMENT),
    **dict.fromkeys(_PARTS, Rule(TEST)),
    INTERVENTION: Rule(TEST, after=(AVAILABLE,)),
    "rollout": Rule(TEST, parts=_PARTS),
}


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    """Recomputes a rollout cell, and yields each stage with its name."""
    parts = {name: read_part(cell, name) for name in cell.parts}
    check_forests(cell, parts)
    train, dev = parts["train"], parts["dev"]
    if not _has_start(cell, train):
        raise cell.about("loaded", "train").fatal("has no window of `history` + `horizon` frames")
    with cell.about("fitted").reading():
        fit = check_fit(cell, train, dev)
    development = informative(cell, *(fit.sizes[key] for key in ("spread", "displacement", "rounding")))
    with cell.about("scored", DEVELOPMENT).reading():
        if cell.unseal == "never" and _has_start(cell, dev):
            add_rehearsal(_RULES, development, _score(cell, fit, Held.rehearsal(cell, parts)))
    yield DEVELOPMENT, development
    if TEST in parts:
        with cell.about("scored", TEST).reading():
            stage = _score(cell, fit, Held.test(cell, parts))
        yield TEST, stage


def read_part(cell: Cell, name: str) -> Forest:
    """Reads one of a cell's parts as a forest of plain trees."""
    here = cell.about("loaded", name)
    with here.reading():
        part = Forest(cell.bundle("loaded", name), [], roots_only=False)
        if not part.plain.all() or (part.parent[part.root] != -1).any():
            raise here.fatal("its observations are not plain trees")
    return part


def _has_start(cell: Cell, part: Forest) -> bool:
    """Whether a part has a window of `history` + `horizon` frames."""
    return bool(part.depth.max(initial=0) >= cell.protocol["history"] + cell.protocol["horizon"] - 1)


def _score(cell: Cell, fit: Fit, held: Held) -> Stage:
    """Recomputes the sealed claims and the metrics of a held part."""
    if has_model(cell):
        held.here.on_trust(
            "What the user's model predicted: its errors, readings and divergence are scored as stored. "
            "Those under the logged actions were recomputed for the 16 starts, at most, whose frames are stored."
        )
    if has_readout(cell):
        held.here.on_trust("What the user's readout returned: all its readings are scored as stored.")
    stage, probes, table = Stage(claimed=held.claimed), fit.probes, held.table("variables")
    space = Space(table.to_dicts(), probes.variables, held.here) if probes and table is not None else None
    rows, evidence = Rows(cell, fit, held, (space or probes.space).width if probes else None), None
    stage.measure("starts", len(rows.valid) if len(rows.own.starts) else 0)
    stage.measure("left_out.repeats", rows.repeats)
    if len(rows.own.starts):
        units = rows.starts()
        if probes and not rows.lacks_a_map():
            space = space or Space(held.required("variables").to_dicts(), probes.variables, held.here)
            evidence = Evidence(held, space, rows.truth(probes), rows.valid, units, cell.protocol["folds"] or 1)
            check_recognised(held, evidence, rows.opened())
            jitter = check_jitter(rows, probes, evidence)
            check_level(stage, cell.gates, space, rows.probe(probes, space), "ours", jitter=jitter)
            _judge(stage, StateChecks(stage, cell.gates, evidence))
            skill(stage, evidence, held.required("starts"), cell.gates["models"], _sampling(held, evidence))
        _latent(stage, rows.steps(evidence))
    if has_model(cell) and not cell.protocol["samples"]:
        stage.as_stored.add("samples")
    else:
        stage.measure("samples", cell.protocol["samples"] if has_model(cell) else 1)
    for claim in _PARTS if evidence is None else ():
        stage.untestable(claim, "captured", origin="ours")
    intervention(stage, rows, evidence)
    return stage


def _sampling(held: Held, evidence: Evidence) -> Floats | None:
    """The stored variance of each mean of samples; None where there was one rollout from each start."""
    name = f"{held.prefix}sampling"
    if held.claimed.metrics["samples"] == 1:
        held.here.require(name not in held.evidence.arrays, f"holds {name}, though no samples were averaged")
        return None
    held.here.on_trust("How far the model's rollouts differ: the array sampling is scored as stored.")
    found = held.array("sampling", evidence.predicted.shape)
    held.here.require((found >= 0).all(), f"{name} is negative")
    return found


def _judge(stage: Stage, checks: StateChecks) -> None:
    """Adds the checks on the state's change and on the actions' effect, with `captured` and `reach`."""
    checks.shown()
    checks.change(CHANGE, checks.steps)
    checks.effect(EFFECT, "", checks.steps)
    checks.measure("captured", {step: f".{step}" for step in checks.steps})
    stage.measure("captured", stage.metrics.get(f"captured.{checks.steps[-1]}"))
    evidence, gates = checks.evidence, checks.gates
    holds = (np.minimum(checks.model.low, checks.representation.low) >= gates["captured"]).all(axis=1)
    holds &= (np.array(checks.counts) >= gates["min_units"]) & ~(evidence.wild & evidence.valid).any(axis=0)
    for check in (check for claim in _PARTS for check in stage.outcomes(claim)):
        if not check.passed and check.name not in ("captured", "shown", "wild"):
            holds[int(check.scope.get("step", 1)) - 1] = False
    stage.measure("reach", np.cumprod(holds).sum())


def _latent(stage: Stage, steps: pl.DataFrame) -> None:
    """Records, for each step, the error in the latent or else the share of rollouts that diverged."""
    for (step,), table in steps.partition_by("step", as_dict=True).items():
        error, staying, diverged = (table[name].to_numpy() for name in ("error", "staying", "diverged"))
        if diverged.any():
            stage.measure(f"diverged.{step}", diverged.mean())
        elif staying.any():
            stage.measure(f"latent_error.{step}", np.sqrt(error.sum() / staying.sum()))


ROLLOUT = Method(_RULES, (TEST,), SHARED_GATES | INFORMATIVE_GATES | STATE_GATES, _stages)
