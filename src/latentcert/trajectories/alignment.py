"""The diagnostic `alignment`: would the actions explain the steps on `dev` much better if shifted by one?"""

from collections.abc import Sequence

import numpy as np

from latentcert.checks.arrays import Array, Floats, rms, row_blocks
from latentcert.checks.check import all_pass
from latentcert.checks.resampling import evenly_spaced, stream
from latentcert.checks.ridge import PENALTIES, Ridge
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.forest import Forest, take
from latentcert.method import OPEN_PARTS, Explanation, G, NotApplicable, Opened, P
from latentcert.stored.records import Diagnostic, Finding
from latentcert.trajectories.transitions import ActionCode, actions_at

_MOST_WALKS, _LEAST_WALKS, _MOST_FEATURES, _MOST_COMPONENTS, _SKETCH = 3_000, 20, 400, 48, 256
_MUCH_BETTER, _LEAST_GAIN = 2.0, 0.05
_ACTION_PLACES = {"before": 1, "own": 2, "after": 3}
_WORDING = {
    "before": (
        "the action that is logged one step earlier",
        'If each action in your log is taken from its frame, set action_timing="from" where the log is read. If the '
        "world itself answers a step late, use a history or a stride.",
    ),
    "after": (
        "the action that is logged one step later",
        'If each action in your log led to its frame, set action_timing="to" where the log is read.',
    ),
}


def alignment(opened: Opened[P, G], site: str, claims: Sequence[str]) -> Explanation:
    """Diagnose whether the actions are logged one step off, from which of three best explains each step.

    There is a finding only where `claims` do not all pass, because under a policy the next action also tells of a step.
    """
    forests = [Forest(opened.parts[name], False) for name in OPEN_PARTS]
    walks = [every[evenly_spaced(len(every), _MOST_WALKS)] for every in (f.ordinary_walks(3) for f in forests)]
    if min(map(len, walks)) < _LEAST_WALKS:
        raise NotApplicable(f"It needs {_LEAST_WALKS} walks of three steps, in train and in dev.")
    code = ActionCode.of(forests[0], walks[0][:, 2])
    frames = [
        _sketched(forest.at(site), rows[:, 1:3], opened.cell.seed) for forest, rows in zip(forests, walks, strict=True)
    ]
    spectrum = Spectrum.of(Matrix.of(frames[0][:, 0]))
    if not spectrum.rank:
        raise NotApplicable("The representation does not vary.")
    columns = len(code.names or code.mean)
    rank = int(np.clip(min(_MOST_FEATURES, len(walks[0]) // 3) // (1 + columns), 1, _MOST_COMPONENTS))
    starts = [(each[:, 0] - spectrum.mean) @ spectrum.axes[:, :rank] for each in frames]
    starts = [each / rms(starts[0]) for each in starts]
    moved = [each[:, 1] - each[:, 0] for each in frames]

    def error(place: int | None) -> float:
        """The least `dev` error of the middle step, regressed on its start, the action at `place` and products."""
        features = []
        for forest, rows, z in zip(forests, walks, starts, strict=True):
            v = np.empty((len(z), 0)) if place is None else code(actions_at(forest, rows[:, place]))
            features.append(np.hstack([z, v, (v[:, :, None] * z[:, None]).reshape(len(z), -1)]))
        ridge = Ridge.of(Spectrum.of(Matrix.of(features[0])), Matrix.of(moved[0]))
        return float(min(np.square(ridge.fit(penalty)(features[1]) - moved[1]).sum() for penalty in PENALTIES[2::2]))

    blind = error(None)
    if blind <= 1e-12 * np.square(moved[1]).sum():
        raise NotApplicable("The start alone explains every step.")
    explained = {name: 1 - error(place) / blind for name, place in _ACTION_PLACES.items()}
    best, own = max(_WORDING, key=explained.__getitem__), max(explained["own"], 0.0)
    # Where actions are smooth, even the wrong one explains nearly all, so what is left unexplained counts too.
    shifted = explained[best] >= _LEAST_GAIN and (
        explained[best] > _MUCH_BETTER * own or (_MUCH_BETTER * (1 - explained[best]) < 1 - own > _LEAST_GAIN / 10)
    )
    summary = (
        f"On dev, each step's own action explains {own:.0%} of what its start does not, and {_WORDING[best][0]} "
        f"explains {max(explained[best], 0):.0%}."
    )
    holds = "test" in opened.earlier and all(all_pass(opened.earlier["test"].checks[claim]) for claim in claims)
    finding = Finding(weight=1.0, text=f"The actions look misaligned by one step. {summary}", advice=_WORDING[best][1])
    return Explanation(
        Diagnostic(
            status="done",
            summary=summary,
            label="ACTIONS_SHIFTED" if shifted else "NO_SHIFT_SEEN",
            metrics=explained,
            findings=[finding] if shifted and not holds else [],
        )
    )


def _sketched(array: Array, rows: Array, seed: int) -> Floats:
    """The frames at `rows` (walks, 2). Wide ones are summed into fewer columns, which keeps distances."""
    if (width := array.shape[1]) <= _SKETCH:
        return take(array, rows)
    signs, edges = stream(seed, "alignment").choice([-1.0, 1.0], width), evenly_spaced(width, _SKETCH)
    blocks = row_blocks(len(rows), 2 * width)
    return np.concatenate([np.add.reduceat(array[rows[block]] * signs, edges, axis=2) for block in blocks])
