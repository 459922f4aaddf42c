"""Takes a planning cell through its stages, and recomputes its shares, checks, metrics and rounds."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from latentcert.audit.cell import SHARED_GATES, Cell, Method, Rule
from latentcert.audit.figures import Near, Stage, passes
from latentcert.audit.forest import TEST, Held, add_rehearsal, check_forests
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.models import influences
from latentcert.audit.planning.problems import PLANNERS, Problems, is_simulated, windows_of
from latentcert.audit.rollout.method import read_part
from latentcert.audit.state.ratios import ROUNDING, Estimate, ratio
from latentcert.audit.state.variables import Variable, check_variables
from latentcert.checks.arrays import Array, Floats

STAND_IN, SEPARATION, HEADLINE = "stand_in", "separation", "planning"
_RULES = dict.fromkeys((STAND_IN, SEPARATION, HEADLINE), Rule(TEST))
_GATES = {"relative": 0.7, "separation": 0.1, "follows": 0.75, "overlap": 0.05, "encoder_misfit": 0.05, "models": 1}
_BLAMES = {f"blame.{name}" for name in ("shown", "dynamics", "follows", "believed", "cost")}
_FIRST_ROUND, _PRECISION, _EPISODES_A_PROBLEM = 25, 0.15, 20
_FALSE_ALARM = 1e-9


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    """Recomputes a planning cell, and yields each stage with its name."""
    parts = {name: read_part(cell, name) for name in cell.parts}
    check_forests(cell, parts)
    train, here = parts["train"], cell.about("fitted")
    with here.reading():
        rows = np.arange(len(train.parent))
        variables = check_variables(train, rows, cell.bundle("fitted").facts["state"] or [], here)
    development = Stage()
    if cell.unseal == "never":
        with cell.about("scored", DEVELOPMENT).reading():
            add_rehearsal(_RULES, development, _score(cell, variables, Held.rehearsal(cell, parts)))
    yield DEVELOPMENT, development
    if TEST in parts:
        with cell.about("scored", TEST).reading():
            stage = _score(cell, variables, Held.test(cell, parts))
        yield TEST, stage


def _score(cell: Cell, variables: list[Variable], held: Held) -> Stage:
    """Recomputes the claims and the metrics of a held part."""
    stage = Stage(claimed=held.claimed)
    if held.table("problems") is None:
        _check_none_left(cell, held, np.zeros(0))
        for claim in _RULES:
            stage.untestable(claim, "problems", origin="ours")
        return stage
    held.here.on_trust(
        "The planners' actions, their paths after the start, and which attempts were lost: outcomes are scored from "
        "them as stored, and no search, model or world is run again."
    )
    held.here.on_trust("That the seed drew these problems, which goals doing nothing reaches, and which are angles.")
    problems = Problems(cell, held, variables)
    if is_simulated(cell):
        held.here.on_trust("The starts and targets that the simulator gave.")
        units = problems.table["unit"].to_numpy()
        played = (np.diff(units, prepend=-1) > 0) & (units < _EPISODES_A_PROBLEM * cell.protocol["problems"])
        problems.require(played & problems.table["id"].is_first_distinct().to_numpy(), "the episode is no fresh one")
        rows = problems.outcomes(units)
        stage.check(STAND_IN, "fitted", 0.0, ">", 0.0, "ours", prerequisite=True)
    else:
        rows = problems.outcomes(problems.hold_to_the_log())
        _stand_in(stage, problems, rows)
    relative = _judge(stage, cell, rows, is_simulated(cell) or stage.passes(STAND_IN))
    _check_rounds(cell, held, rows)
    if relative:
        stage.measure("relative", relative.figure)
        stage.measure_interval("relative", relative.interval)
        _rank(stage, cell, rows, relative.figure)
    if stage.outcomes(HEADLINE)[0].passed is False and not held.prefix:
        stage.as_stored |= _BLAMES
    for planner, suffix in zip(PLANNERS, ("", ".reference", ".blind"), strict=True):
        stage.measure(("success" if problems.goal else "return") + suffix, rows[planner].to_numpy().mean())
    stage.measure("problems", rows.height)
    stage.measure("lost", rows["lost"].to_numpy().mean())
    stage.measure("samples", cell.protocol["samples"])
    stage.as_stored.add("samples")
    return stage


def _rank(stage: Stage, cell: Cell, rows: pl.DataFrame, relative: float) -> None:
    """Records how far each unit moves `relative`, unless the task or the stand-in is shown to be unfit."""
    checks = stage.outcomes(SEPARATION) + ([] if is_simulated(cell) else stage.outcomes(STAND_IN))
    if rows["unit"].n_unique() > 1 and all(check.passed is not False for check in checks):
        model, reference, blind = (rows[name].to_numpy() for name in PLANNERS)
        gain = reference - blind
        stage.ranking = influences(rows, (model - blind - relative * gain) / gain.sum())


def _share(above: Floats, below: Floats, units: Array, size: float = 1.0, looks: int = 1) -> Estimate:
    """Σ above ÷ Σ below. Its interval takes in four made-up units of that `size`, and allows for several `looks`."""
    made_up = np.r_[units, units.max() + np.arange(1, 5)]
    padded = ratio(np.r_[above, size, size, 0, 0], np.r_[below, [size] * 4], made_up, looks)
    value = above.sum() / below.sum()
    return Estimate(value, np.minimum(padded.low, value), np.maximum(2 * padded.value - padded.low, value))


def _totals(cell: Cell) -> list[int]:
    """The number of problems at the end of each round."""
    most = cell.protocol["problems"]
    doubled = (_FIRST_ROUND * 2**number for number in range(most.bit_length()))
    return [*(total for total in doubled if total < most and cell.protocol["early_stop"]), most]


def _judge(stage: Stage, cell: Cell, rows: pl.DataFrame, trusted: bool = True) -> Estimate | None:
    """Adds the checks `separation` and `relative`, and returns the share `relative` where it is defined."""
    model, reference, blind, units = (rows[name].to_numpy() for name in (*PLANNERS, "unit"))
    gain, gates, looks = reference - blind, cell.gates, len(_totals(cell)) * cell.gates["models"]
    usual = np.sum(gain**2) / np.abs(gain).sum() if gain.any() else 1.0
    if len(np.unique(units)) < gates["min_units"]:
        stage.untestable(SEPARATION, "separation", origin="ours")
    else:
        found = _share(gain, np.full(len(gain), usual), units, usual, looks)
        stage.check(SEPARATION, "separation", found.figure, ">=", gates["separation"], "ours", interval=found.interval)
    share = _share(model - blind, gain, units, usual, looks) if gain.sum() > 0 else None
    if share and trusted and stage.passes(SEPARATION):
        stage.check(HEADLINE, "relative", share.figure, ">=", gates["relative"], "ours", interval=share.interval)
    else:
        stage.untestable(HEADLINE, "relative", origin="ours")
    return share


def _settles(cell: Cell, rows: pl.DataFrame) -> bool:
    """Whether these problems end the rounds."""
    _judge(stage := Stage(), cell, rows)
    return passes(stage.checks[SEPARATION][0]) is False or passes(stage.checks[HEADLINE][0]) is not None


def _check_rounds(cell: Cell, held: Held, rows: pl.DataFrame) -> None:
    """Checks that problems were added until a round settled the matter, and no longer."""
    totals = _totals(cell)
    due = next((total for total in totals if total <= rows.height and _settles(cell, rows[:total])), totals[-1])
    if rows.height < due:
        _check_none_left(cell, held, rows["unit"].to_numpy())
    elif held.here.require(rows.height == due, f"has {rows.height} problems, though the rounds had to stop at {due}"):
        held.here.verified("Trials whose rounds stopped where the rule says: {}.")


def _check_none_left(cell: Cell, held: Held, units: Array) -> None:
    """Checks, as far as the stored rows show it, that no problems were to be had beyond those with these units."""
    count = len(units)
    if is_simulated(cell):
        # If every episode was played, this bounds the chance that all the problems came so early among them.
        chance = ((units.max(initial=0) + 1) / (_EPISODES_A_PROBLEM * cell.protocol["problems"])) ** count
        early = chance < _FALSE_ALARM
    elif len(np.unique(windows_of(cell, held.part)[0])) <= count:
        return
    else:
        early = not cell.protocol["goal"]
    if held.here.require(not early, f"stops early, at {count} problems: nothing was settled, and more were to be had"):
        held.here.on_trust(f"That only {count} problems were to be had, where the rule asks for more.")


def _stand_in(stage: Stage, problems: Problems, rows: pl.DataFrame) -> None:
    """Adds the checks that the stand-in is fit for the trial."""
    cell, held, units, ones = problems.cell, problems.held, rows["unit"].to_numpy(), np.ones(rows.height)
    held.here.on_trust("The stand-in: its networks, `overlap`, `encoder_misfit`, and all that it and its twin predict.")
    precision = problems.tolerance or _PRECISION * max((rows["reference"] - rows["blind"]).to_numpy().mean(), 0)

    def check_share(name: str, near: Array, scope: dict[str, str]) -> None:
        """Checks the share of the problems that are `near`."""
        found = _share(near.astype(np.float64), ones, units)
        stage.check(STAND_IN, name, found.figure, ">=", cell.gates["follows"], "ours", scope, interval=found.interval)

    stage.check(STAND_IN, "overlap", cell.bundle("fitted").facts["overlap"], ">=", cell.gates["overlap"], "ours")
    logged = held.array("stand_in/logged", problems.shape)
    check_share("follows", problems.distance(logged, problems.targets) <= precision / 2, {})
    if "encoder" not in cell.identity["inputs"]:
        misfit = held.array("stand_in/encoder_misfit", ones.shape)
        proven = np.maximum(ratio(misfit, ones, units).low, 0) if len(np.unique(units)) > 1 else 0.0
        stage.check(STAND_IN, "encoder_misfit", Near(proven, ROUNDING), "<=", cell.gates["encoder_misfit"], "ours")
    steps = [problems.horizon, 2 * problems.horizon]
    aim = problems.targets[:, None] if problems.goal else problems.paths["reference"][:, steps]
    for planner in ("model", "reference"):
        own = problems.paths[planner][:, steps]
        allowed = np.maximum(precision, problems.distance(own, aim)) / 2
        near = problems.distance(problems.twin(planner), own) <= allowed
        check_share("agrees", near[:, 0] & near[:, 1], {"planner": planner})


PLANNING = Method(_RULES, (TEST,), SHARED_GATES | _GATES, _stages)
