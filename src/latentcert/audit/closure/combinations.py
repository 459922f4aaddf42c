"""The search for a combination that is predicted badly, and the claim `combinations`."""

from collections.abc import Collection

import numpy as np
from scipy.stats import binom

from latentcert.audit.cell import Cell
from latentcert.audit.closure.arguments import values_of
from latentcert.audit.closure.rows import SiteRows, Walked
from latentcert.audit.closure.scales import changes_beyond_jitter
from latentcert.audit.figures import Stage
from latentcert.audit.findings import Columns, as_frame, stacked
from latentcert.audit.forest import Walks, lengths, spread_evenly
from latentcert.audit.inference import means_within, widened
from latentcert.audit.ridge import Tall, norms, rows_of, small_blocks, take
from latentcert.audit.state.ratios import Estimate, ratio
from latentcert.audit.state.readers import Probes
from latentcert.audit.state.variables import Space
from latentcert.checks.arrays import Array, Floats

_CLAIM = "combinations"
_MOST_TRAINING_STEPS = 10_000
_ROUNDING = 1e-12


def among(steps: Walked, labels: Collection[str]) -> Walked:
    """The steps of these combinations."""
    return steps.where(np.array([key in labels for key in steps.keys], bool)[steps["key"].astype(np.int64)])


def _error(stage: Stage, cell: Cell, claim: str, steps: Walked, scope: dict[str, str]) -> None:
    """Adds our check that the error on these steps is under the gate of one step."""
    interval = widened(steps.interval(steps.kind, "map"), cell.gates["models"])
    stage.check(claim, "error", steps.error(), "<", cell.gates["one_step_error"], "ours", scope, interval=interval)


def search(stage: Stage, cell: Cell, claim: str, steps: Walked) -> None:
    """Adds the check `error` of each combination that misses the gate in enough units, or in too many for chance."""
    gate, counted = cell.gates["one_step_error"], steps.counted().by_key()
    # Rounding decides an error that lies on the gate, so the evidence says which way it fell.
    surely, perhaps = (_found(cell, counted, gate * (1 + shift)) for shift in (_ROUNDING, -_ROUNDING))
    for label, rows in steps.by_key().items():
        scope = {"action": label}
        if label in surely & perhaps or (label in surely | perhaps and stage.claimed.check(claim, "error", scope)):
            _error(stage, cell, claim, rows, scope)


def _found(cell: Cell, counted: dict[str, Walked], gate: float) -> set[str]:
    """The combinations that the search names, from each one's counted steps."""
    misses = {label: _errors_by_unit(rows) >= gate for label, rows in counted.items()}
    cells, missed = sum(map(len, misses.values())), sum(map(np.sum, misses.values()))
    found = set()
    for label, own in misses.items():
        if (counted[label].error() or 0.0) < gate:
            continue
        rate = (missed - own.sum() + 0.5) / (cells - len(own) + 1)
        chance = len(misses) * binom.sf(own.sum() - 1, len(own), rate)
        if len(own) >= cell.gates["min_units"] or chance <= cell.gates["alpha"]:
            found.add(label)
    return found


def _errors_by_unit(rows: Walked) -> Floats:
    """The error of one combination's counted steps in each unit."""
    if rows.kind == "relative":
        return means_within(rows["map"] / rows["moved"], rows["unit"])
    return np.sqrt(means_within(rows["map"] ** 2, rows["unit"]) / rows.scales.variance)


def combinations(stage: Stage, cell: Cell, rows: SiteRows, kept: Walked, readable: bool) -> None:
    """Adds the checks and metrics of the claim `combinations`. `kept` has the kept rows of the table `steps`."""
    part = rows.part
    seen = {label for known in rows.held.known for label in known.steps} if rows.own else set()
    labels = [label for label in rows.site.maps.held_out if label in part.steps and label not in seen]
    still = {label for label in labels if part.variables.width and not changes_beyond_jitter(part, part.steps[label])}
    steps = _held_out_steps(cell, rows, labels, still)
    moving = among(steps, set(labels) - still)
    counted, least = moving.counted(), cell.gates["min_units"]
    tested = len(np.unique(counted["key"]))
    if values_of(part):
        stage.measure(f"{_CLAIM}.held_out", tested)
    if min(tested, len(np.unique(counted["unit"]))) < max(least, 1):
        stage.untestable(_CLAIM, "error", origin="ours")
        return
    _error(stage, cell, _CLAIM, moving, {})
    stage.measure(f"{_CLAIM}.error", moving.error())
    stage.check(_CLAIM, "beats_identity", moving.advantage("identity").p(least), "<=", cell.gates["alpha"], "ours")
    search(stage, cell, _CLAIM, steps)
    probes, described = rows.site.probes, rows.held.table("variables")
    if probes and readable and described is not None:
        space = Space(described.to_dicts(), probes.variables, rows.here)
        if places := [place for place, each in enumerate(space.judged) if each.moves and not each.is_clock]:
            for name, shares in _shares(cell, rows, probes, space, places, steps, kept).items():
                for number, place in enumerate(places):
                    share, gate, scope = shares[number], cell.gates["captured"], space.scope(place)
                    stage.check(_CLAIM, name, share.figure, ">=", gate, "ours", scope, interval=share.interval)
            values = [check.value for check in stage.checks[_CLAIM] if check.name == "captured"]
            stage.measure(f"{_CLAIM}.captured", min((value for value in values if value is not None), default=None))
            return
    stage.untestable(_CLAIM, "captured", origin="ours")


def _held_out_steps(cell: Cell, rows: SiteRows, labels: list[str], still: Collection[str]) -> Walked:
    """Recomputes the table `held_out`, and compares it with the stored one. Those of `still` do not move."""
    pieces, start = list[Columns](), 0
    for label in labels:
        walks = rows.part.steps[label]
        least = max(rows.site.scales.least_share, float(label in still)) * rows.site.scales.displacement
        for block in small_blocks(len(walks), rows.map_width):
            pieces.append(_scored(rows, label, walks[block], slice(start + block.start, start + block.stop), least))
        start += len(walks)
    mine = as_frame(stacked(pieces))
    return Walked.of(rows.settle("held_out", mine, rows.slacks(mine)), rows.site.scales, cell.protocol["error"])


def _scored(rows: SiteRows, label: str, walks: Walks, place: slice, least: float) -> Columns:
    """The rows at that place of the table `held_out`, for steps of one combination. `least` floors their `moved`."""
    site, moved = rows.site, lengths(rows.points, walks)
    if rows.live:
        ends = take(rows.returned("held_out"), place)
    elif rows.given:
        ends = take(rows.given["one_step"], walks.end)
    else:
        ends = site.maps.by_name["held_out", (label,)](take(rows.points, walks.source))
    found: Columns = {
        "key": np.array([label], object).repeat(len(walks)),
        "row": walks.end,
        "unit": rows.part.unit[walks.source],
        "moved": np.maximum(moved, least),
        "map": norms(ends - take(rows.points, walks.end)),
        "identity": moved,
    }
    if site.probes:
        points = Tall(len(walks), ends.shape[1], ends.__getitem__)
        found["read"] = site.probes.read("reader", points, 0.0, rows.stored("held_out", "read", place)).values
    return found


def _shares(
    cell: Cell, rows: SiteRows, probes: Probes, space: Space, places: list[int], steps: Walked, kept: Walked
) -> dict[str, Estimate]:
    """The shares `captured` and `true_change` of the held-out steps, for each variable in `places`."""

    def apart(one: Array, other: Array) -> Floats:
        """The squared distance between two sets of states, by row and variable."""
        return space.summed((space.columns(one) - space.columns(other)) ** 2)[:, places]

    def misses(walked: Walked) -> tuple[Floats, Floats]:
        """How far the reading at each step's natural end lies from that at its predicted end, and from the truth."""
        natural = probes.read("reader", rows_of(rows.points, walked["row"]), 0.0, None).values
        return apart(walked["read"], natural), apart(natural, states[walked["row"]])

    states, trained = probes.states(rows.part), probes.states(rows.train)
    change = apart(states[steps["row"]], states[rows.part.parent[steps["row"]]])
    usual = rows.train.walks(1, roots_only=False)
    usual = usual[spread_evenly(len(usual), _MOST_TRAINING_STEPS)]
    floor = np.minimum(apart(trained[usual.end], trained[usual.source]).mean(axis=0), change.mean())
    size = change + np.maximum(floor - change.mean(axis=0), 0)
    missed, misread = misses(steps)
    noise, usual_misread = (each.mean(axis=0) for each in misses(kept)) if len(kept) else (0.0, 0.0)
    found, true = (
        ratio(miss, size, steps["unit"], len(places), models=cell.gates["models"])
        for miss in (missed, misread - usual_misread)
    )
    lessened = Estimate(found.value, found.low - noise / size.mean(axis=0), found.high)
    return {"captured": lessened.share(), "true_change": true.share()}
