"""Searching the open starts for where a model is wrong: a variable, a step, a part of the starts, or an action."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self

import numpy as np
import scipy

from latentcert.checks.arrays import Array, Floats
from latentcert.trajectories.challenger import (
    EFFECT_SHARE,
    Challenge,
    Rollouts,
    pair_differences,
    round_to_label,
    searched_steps,
    start_pairs,
    top_up,
)
from latentcert.trajectories.learner import z_needed, z_scores
from latentcert.trajectories.space import per_variable
from latentcert.trajectories.transitions import ActionCode

What = Literal["change", "effect", "reading", "unexplained"]

_SMALLEST_PART = 0.05
_DEPTH = 4
_MOST_VARIABLES, _MOST_TRIED = 8, 12
_SUSPICIOUS = 3.0
_LEAST_ROWS, _MOST_LABELS = 6, 48
_MOST_REGRESSORS = 64
_MISREAD, _STILL = 0.05, 1e-4
_CONCENTRATED = 3.0
_BY_CHANCE = 1e-5
"""It is this small since a search chooses among some hundreds of parts."""


@dataclass(frozen=True)
class Suspect:
    """A place where the open starts show the model to be wrong, with a correction that was fitted there."""

    what: What
    """What is missed: the variable's change, the actions' effect on it, or its change in the representation. Or else
    an error that is far larger here than elsewhere, and `unexplained`."""
    variable: int
    step: int
    """Counted from 0."""
    where: str
    """The part of the starts in words, or nothing for all of them."""
    inside: Array
    """Which starts are in that part."""
    correction: Floats
    """(starts, the variable's columns): the predicted error."""
    other_correction: Floats
    added: float
    """What is added to each start's size, so that a part where little moves is judged by the variable's usual size."""


@dataclass(frozen=True)
class _Part:
    """Some of the starts, and what tells them from the others."""

    where: str
    inside: Array
    by_action: bool


@dataclass(frozen=True)
class _Features:
    """What a part of the starts may be told by, in the user's own units. What the actions affect comes last."""

    values: Array
    names: list[str]
    """A feature that is yes or no is named by a clause, such as `"door" is "shut"`."""
    of_state: int

    @classmethod
    def of(cls, rollouts: Rollouts, found: Challenge) -> Self:
        """The state at each start, differences within it, and how far it is misread."""
        space, start = rollouts.space, rollouts.read[:, 0]
        named = _described(rollouts, start, "{}", range(len(space.state)))
        pairs = [f"{space.called(a)} − {space.called(b)}" for a, b in start_pairs(space)]
        named += zip(pairs, pair_differences(rollouts).T, strict=True)
        misread = per_variable(np.square(rollouts.truth[:, 0] - start), space.owner)
        matters = misread[rollouts.is_open].mean(axis=0) > _MISREAD * found.scale[0, : len(space)]
        for place in np.flatnonzero(matters).tolist():
            named.append((f"the misreading of {space.called(place)}, in SDs,", np.sqrt(misread[:, place])))
        return cls(np.empty((len(start), 0), np.float32), [], len(named))._beside(named)

    def with_prediction(self, rollouts: Rollouts, step: int) -> Self:
        """These features, and what the model predicts at a step of the variables that it moves."""
        predicted, space = rollouts.predicted[:, step], rollouts.space
        moved = per_variable(np.square(predicted - rollouts.read[:, 0])[rollouts.is_open].mean(axis=0), space.owner)
        places = [
            at for place in np.flatnonzero(moved > _STILL * moved.max()) for at in space.quantities[place].variables
        ]
        return self._beside(_described(rollouts, predicted, f"the model's {{}} at step {step + 1}", places))

    def with_action(self, rollouts: Rollouts, code: ActionCode, step: int, hidden: bool) -> Self:
        """These features, and those of the action at a step. Of one that is `hidden`, only a number's surprise."""
        if hidden:
            surprises = () if code.names else rollouts.policy.surprises[:, step].T
            return self._beside([(f"the surprise in action {i}, in SDs,", each) for i, each in enumerate(surprises)])
        taken = rollouts.actions[:, step]
        named = [(clause, taken @ labels > 0) for clause, labels in list(code.clauses().items())[:_MOST_LABELS]]
        return self._beside(named or [(f"action {i}", values) for i, values in enumerate(code.decode(taken).T)])

    def _beside(self, named: list[tuple[str, Array]]) -> Self:
        """These features, and then some more."""
        values = np.column_stack([self.values, *(values for _, values in named)]).astype(np.float32)
        return replace(self, values=values, names=self.names + [name for name, _ in named])

    def tree_parts(self, losses: Floats, rows: Array) -> Iterator[_Part]:
        """Yield each node of a small tree that sorts the `rows` by their loss."""
        from sklearn.tree import DecisionTreeRegressor  # It takes a second to import.

        values, leaf = self.values, max(_LEAST_ROWS, int(_SMALLEST_PART * rows.sum()))
        fit = DecisionTreeRegressor(max_depth=_DEPTH, min_samples_leaf=leaf, random_state=0)
        # The root of each loss keeps a few large ones from choosing every split.
        tree = fit.fit(values[rows], np.sqrt(losses[rows] / losses[rows].mean()), check_input=False).tree_
        nodes: list[tuple[int, dict[tuple[int, bool], float], Array]] = [(0, {}, np.ones(len(values), bool))]
        for node, splits, inside in nodes:
            if splits:
                yield _Part(self._in_words(splits), inside, any(feature >= self.of_state for feature, _ in splits))
            if tree.children_left[node] >= 0:
                feature, value = int(tree.feature[node]), float(tree.threshold[node])
                above = values[:, feature] > value
                nodes.append((tree.children_left[node], splits | {(feature, False): value}, inside & ~above))
                nodes.append((tree.children_right[node], splits | {(feature, True): value}, inside & above))

    def _in_words(self, splits: dict[tuple[int, bool], float]) -> str:
        """The splits that lead to a node, such as `"x" > 0.3 and "door" is not "shut"`."""
        known = {self.names[feature].partition(' is "')[0] for feature, above in splits if above}
        words = []
        for (feature, above), value in sorted(splits.items(), key=lambda each: (each[0][0], not each[0][1])):
            subject, is_label, label = self.names[feature].partition(' is "')
            if not is_label:
                words.append(f"{subject} {'>' if above else '≤'} {value:.3g}")
            elif above or subject not in known:
                words.append(f'{subject} is {"" if above else "not "}"{label}')
        return " and ".join(words)


def _described(rollouts: Rollouts, columns: Floats, phrase: str, places: Sequence[int]) -> list[tuple[str, Array]]:
    """Some variables of some states as named features: a number itself, and a label as yes or no for each value."""
    named: list[tuple[str, Array]] = []
    every = list(rollouts.space.state.each(rollouts.space.nearest(columns)))
    for variable, values in (every[place] for place in places):
        name = phrase.format(f'"{variable.name}"')
        if variable.labels is None:
            named.append((name, variable.decode(values)))
        else:
            common = np.argsort(-np.bincount(values[rollouts.is_open].astype(np.int64)), kind="stable")
            named += [(f'{name} is "{variable.labels[i]}"', values == i) for i in common[:_MOST_LABELS]]
    return named


def miss_and_size(
    what: What, error: Floats, change: Floats, other: Floats, correction: Floats, other_correction: Floats
) -> tuple[Floats, Floats]:
    """For each start and column, the squared miss that a correction proves, and the squared size of what is foreseen.

    A correction g of an error e proves a miss of 2eg − g². For the actions' effect, with Δ the difference that other
    actions make, it proves Δg² + 4(e − g)Δg. Neither can exceed the true miss but by chance. What is
    unexplained is (e − g)², which proves nothing and has no size of its own.
    """
    if what == "unexplained":
        return np.square(error - correction), np.zeros_like(error)
    if what != "effect":
        return correction * (2 * error - correction), np.square(change + correction)
    shift = correction - other_correction
    return shift * (shift + 4 * (error - correction)), np.square(change - other + shift)


def find_suspects(rollouts: Rollouts, found: Challenge, code: ActionCode, gate: float) -> list[Suspect]:
    """The places, most telling first, at which the open starts show a squared miss of over `gate` times the size."""
    variables, raw = len(rollouts.space), per_variable(np.square(found.errors), rollouts.owner)
    features, least = _Features.of(rollouts, found), found.scale.copy()
    least[:, :variables] = np.minimum(least[:, :variables], found.effect_scale / 2)
    shares, scored = rollouts.open_mean(raw) / least, list[tuple[float, Suspect]]()
    everywhere, searched = _Part("", np.ones(len(raw), bool), False), _searched(shares, gate)
    guilty: dict[int, tuple[float, _Part]] = {}

    @cache
    def features_at(step: int) -> tuple[_Features, _Features]:
        """The features with a step's prediction, and with its action too."""
        # Where later actions give the noise away, neither they nor a prediction from them may define a part.
        hidden = found.leaks and step > 0
        moving = features.with_prediction(rollouts, 0 if hidden else step)
        return moving, moving.with_action(rollouts, code, step, hidden)

    places = [
        (step, place) for step, each in enumerate(shares) for place in np.argsort(-each)[:_MOST_VARIABLES].tolist()
    ]
    # Trees are dear, so at the other steps only all the starts and each variable's surest part are tried.
    for step, place in sorted(places, key=lambda each: not searched[each]):
        rows, by_action = rollouts.is_open & rollouts.valid[:, step], bool(code.names) and step == 0
        if rows.sum() < 4 * _LEAST_ROWS or shares[step, place] < gate * (1e-3 if by_action else _SMALLEST_PART):
            continue
        losses, parts = raw[:, step, place], [guilty[place][1]] if place in guilty else []
        if searched[step, place]:
            parts = [*features.tree_parts(losses, rows), *(_actions(rollouts, code) if by_action else ())]
            parts += (part for part in features_at(step)[1].tree_parts(losses, rows) if part.by_action)
        sized = [
            (losses[rows & part.inside].mean(), part) for part in parts if (rows & part.inside).sum() >= _LEAST_ROWS
        ]
        worst = [part for loss, part in sorted(sized, key=lambda each: -each[0]) if loss > gate * least[step, place]]
        for part in [everywhere, *worst[:_MOST_TRIED]]:
            for sure, suspect in _suspects_in(rollouts, found, place, step, part, gate):
                scored.append((sure, suspect))
                if part.where and not part.by_action and sure > guilty.get(place, (0.0,))[0]:
                    guilty[place] = sure, part
        if place < variables and searched[step, place]:
            # A label is noisy just where it may change, which its prediction would tell.
            is_label = rollouts.space.quantities[place].kind == "label"
            scored += _unexplained(rollouts, found, features if is_label else features_at(step)[0], place, step, gate)
            scored += _overstated(rollouts, found, features, place, gate) if step == 0 else []
    return _most_telling([suspect for _, suspect in sorted(scored, key=lambda each: -each[0])])


def _searched(shares: Floats, gate: float) -> Array:
    """For each step and variable, whether trees are grown: at the usual steps, and where the error rises most."""
    searched, rises = np.zeros(shares.shape, bool), np.diff(shares, axis=0, prepend=0)
    searched[searched_steps(len(shares))] = True
    rises[searched] = 0
    return searched | ((rises == rises.max(axis=0)) & (rises > gate * _SMALLEST_PART))


def _actions(rollouts: Rollouts, code: ActionCode) -> list[_Part]:
    """A part for each discrete first action, and for each value of its arguments."""
    first = rollouts.actions[:, 0]
    named = {f'the action is "{name}"': first[:, index] for index, name in enumerate(code.names)}
    named |= {clause: first @ labels for clause, labels in code.clauses().items() if code.combinations}
    return [_Part(clause, taken > 0, True) for clause, taken in named.items()]


def _most_telling(suspects: list[Suspect]) -> list[Suspect]:
    """A few of some suspects that come surest first, since more would cost power.

    They are the surest of all; the surest at each of the first two steps that have any, which end the reach; and the
    surest of each kind and variable, at the first step and later.
    """
    steps = sorted({suspect.step for suspect in suspects})[:2]
    kept = [*suspects[:1], *(next(each for each in suspects if each.step == step) for step in steps)]
    surest: dict[tuple[str, int, bool], Suspect] = {}
    for suspect in suspects:
        surest.setdefault((suspect.what, suspect.variable, suspect.step == 0), suspect)
    return list({id(each): each for each in (*kept, *surest.values())}.values())


def _unexplained(
    rollouts: Rollouts, found: Challenge, features: _Features, place: int, step: int, gate: float
) -> Iterator[tuple[float, Suspect]]:
    """Yield the parts in which the challenger leaves far more error than elsewhere, enough to hide a miss.

    Noise is what is left everywhere. What is left only in one place, such as at a contact, may be a mistake that is
    too intricate to learn.
    """
    rows, own = rollouts.is_open & rollouts.valid[:, step], np.flatnonzero(rollouts.owner == place)
    correction, other_correction = found.correction[:, step, own], found.other_correction[:, step, own]
    left = np.square(found.errors[:, step, own] - correction).sum(axis=1)
    moved = found.change[:, step, own] + correction
    effect = np.square(moved - found.other_change[:, step, own] - other_correction).sum(axis=1)
    # Errors that grow at a few starts may all fall in one tenth of them.
    size = min(found.scale[step, place], found.effect_scale[step, place] / 2) * 2 * _SMALLEST_PART
    largest = left[rows][left[rows] > np.quantile(left[rows], 1 - _SMALLEST_PART)].sum()
    if found.is_calm and step and largest > max(left[rows].sum() / 2, gate * size * rows.sum()):
        where = "", rollouts.valid[:, step]
        yield -np.inf, Suspect("unexplained", place, step, *where, correction, other_correction, float(size))
    for part in features.tree_parts(left, rows) if left[rows].any() else ():
        inside, outside = rows & part.inside, rows & ~part.inside
        if not (inside.any() and outside.any()):  # A split between nearly equal values may round to either.
            continue
        # An effect is a difference of two rollouts, each of which has this error.
        size = min(
            max(found.scale[step, place], np.square(moved[inside]).sum(axis=1).mean()),
            max(found.effect_scale[step, place], effect[inside].mean()) / 2,
        )
        ratio = left[inside].mean() / size * min(1.0, inside.sum() / (2 * _SMALLEST_PART * rows.sum()))
        # Walls cut the noise near them, which leaves most predictions with more of it than the rest.
        if part.by_action and inside.sum() > outside.sum():
            continue
        if ratio <= gate or left[inside].mean() <= _CONCENTRATED * left[outside].mean():
            continue
        # Rare jumps of the world fall in any part alike, and leave the other rows a small offset that is no sign of a
        # mistake. Later steps of neighbouring starts share their jumps.
        large = left > max(gate * size, left[rows].mean() / 2)
        overlap = np.sqrt(step + 1) if found.is_calm else step + 1
        there, everywhere = (int((large & each).sum() / overlap) for each in (inside, rows))
        p = scipy.special.bdtrc(there - 1, everywhere, inside.sum() / rows.sum())
        if p < _BY_CHANCE:
            where = part.where, part.inside & rollouts.valid[:, step]
            yield -1 / ratio, Suspect("unexplained", place, step, *where, correction, other_correction, float(size))


def _overstated(
    rollouts: Rollouts, found: Challenge, features: _Features, place: int, gate: float
) -> Iterator[tuple[float, Suspect]]:
    """Yield the parts in which the world does not bear out the effect that the model gives the first action.

    The model's effect is known without noise, so the parts are chosen by it, and only one number is fitted in each.
    That finds a false effect in noise which hides it from a search of the errors.
    """
    rows, own = rollouts.is_open, np.flatnonzero(rollouts.owner == place)
    error, change, other = (each[:, 0, own] for each in (found.errors, found.change, found.other_change))
    between = (found.correction[:, 0, own] + found.other_correction[:, 0, own]) / 2
    claimed, scale = np.square(change - other).sum(axis=1), found.effect_scale[0, place]
    scale = scale if np.isfinite(scale) else EFFECT_SHARE * found.scale[0, place]
    if rollouts.space.quantities[place].kind == "label" or claimed[rows].mean() < _SMALLEST_PART * gate * scale:
        return
    unreal = -2 * ((error - between) * (change - other)).sum(axis=1)
    for part in (_Part("", np.ones(len(rows), bool), False), *features.tree_parts(claimed, rows)):
        inside = rows & part.inside
        if z_scores(unreal[inside, None], rollouts.units[inside])[0] <= _SUSPICIOUS:
            continue
        shift = unreal[inside].sum() / claimed[inside].sum() * (change - other) / 2
        corrections = between - shift, between + shift
        miss, size = (each.sum(axis=1)[inside] for each in miss_and_size("effect", error, change, other, *corrections))
        added = float(top_up(size.mean(), np.asarray(scale)))
        if (excess := miss - gate * (size + added)).sum() > 0:
            sure = float(z_scores(excess[:, None], rollouts.units[inside])[0])
            yield sure, Suspect("effect", place, 0, part.where, part.inside, *corrections, added)


def _suspects_in(
    rollouts: Rollouts, found: Challenge, place: int, step: int, part: _Part, gate: float
) -> Iterator[tuple[float, Suspect]]:
    """Fit a correction of one variable within one part, and yield what it shows to be wrong, with how surely."""
    space, policy, inside = rollouts.space, rollouts.policy, part.inside & rollouts.valid[:, step]
    variable, of_model, is_open = place % len(space), place < len(space), rollouts.is_open[inside]
    # The part's own units are dealt into halves, since a few may all lie in one half of the challenger's.
    units, half = rollouts.units[inside][is_open], np.full(len(is_open), 2)
    half[is_open] = np.unique(units, return_inverse=True)[1] % 2
    columns, own = np.flatnonzero(rollouts.owner == place), np.flatnonzero(space.owner == variable)

    def here(values: Floats, columns: Array = own, at: int = step) -> Floats:
        """The part's values of some columns at one step."""
        return values[:, at, columns][inside]

    error, change, other = here(found.errors, columns), here(found.change), here(found.other_change)
    general = (
        here(found.correction, columns),
        here(found.other_correction) if of_model else here(found.correction, columns),
    )
    taken = (policy.surprises, policy.other_surprises) if found.leaks else (rollouts.actions, policy.others)
    start, one = here(rollouts.read, at=0), np.ones((len(error), 1))

    def regressors(moved: Floats, fixed: Floats, actions: Floats) -> list[Floats]:
        """The features of each small correction, under one set of actions."""
        own, so_far = here(moved, at=0 if found.leaks else step), actions[inside, : step + 1]
        sets = [[one], [own], [one, own, start], [one, own, fixed, start, so_far.mean(axis=1)]]
        # What an action does to an angle or a label depends on where that stands.
        before = start + here(moved, at=0 if found.leaks else step - 1) if step else start
        last = np.hstack([one, *so_far[:, -2:].swapaxes(0, 1)])
        products = (np.hstack([one, before])[:, :, None] * last[:, None]).reshape(len(one), -1)
        sets += [[own, products], [one, own, rollouts.read[inside, 0], so_far[:, -1]]]
        return [x for x in map(np.hstack, sets) if x.shape[1] <= max(_MOST_REGRESSORS, 4 * len(own.T))]

    ours, theirs = map(regressors, (found.change, found.other_change), general, taken)
    corrections = _local_correction(ours, theirs, error, half, *general)
    if of_model and corrections[0] is not general[0]:
        for each, predicted in zip(corrections, (rollouts.predicted, rollouts.other), strict=True):
            round_to_label(space, variable, each, here(predicted))
    change = change if of_model else change + here(found.correction)
    kinds: dict[What, float] = {"change" if of_model else "reading": found.scale[step, place]}
    # Other actions would leave a part that the action defines, so nothing there can be compared with them.
    if of_model and not part.by_action and not (step and found.confounded):
        kinds["effect"] = found.effect_scale[step, variable]
    for what, scale in kinds.items():
        if not np.isfinite(scale) or (what != "effect" and not part.where and corrections[0] is general[0]):
            continue
        miss, size = (each.sum(axis=1)[is_open] for each in miss_and_size(what, error, change, other, *corrections))
        added = float(top_up(size.mean(), np.asarray(scale)))
        excess = miss - gate * (size + added)
        if excess.sum() <= 0:
            continue
        # Rare noise may have missed this part by chance, so the noise of all the starts bounds how sure it can be.
        shift = 2 * (corrections[0] - corrections[1]) if what == "effect" else corrections[0]
        overlap = min(step + 1, len(units) / len(np.unique(units)))
        noise = 2 * np.sqrt(overlap * found.noise[step, place] / len(own) * np.square(shift[is_open]).sum())
        proven, sure = z_scores(np.column_stack([miss, excess]), units)
        halves_error = np.square((error - corrections[0])[is_open]).sum() < np.square(error[is_open]).sum() / 2
        if proven > z_needed(halves_error, _SUSPICIOUS) and miss.sum() > _SUSPICIOUS * noise:
            whole = np.zeros((2, len(inside), len(own)))
            whole[:, inside] = corrections
            yield float(sure), Suspect(what, variable, step, part.where, inside, whole[0], whole[1], added)


def _local_correction(
    ours: list[Floats], theirs: list[Floats], error: Floats, half: Array, general: Floats, other_general: Floats
) -> tuple[Floats, Floats]:
    """The best of the challenger's correction and some small linear ones, cross-fitted, for both sets of actions.

    `half` is 0 or 1 for an open start, and 2 for a held-out one.
    """
    halves, best, least = (half == 0, half == 1), None, np.square(error - general)[half < 2].sum()
    for x, other in zip(ours, theirs, strict=True):
        # Each half is predicted by a fit on the other, and held-out starts by one on both.
        grams, moments = ([x[rows].T @ y[rows] for rows in halves[::-1]] for y in (x, error))
        gram, diagonal = np.stack([*grams, sum(grams)]), np.arange(x.shape[1])
        gram[:, diagonal, diagonal] = gram[:, diagonal, diagonal] * (1 + 1e-4) + 1e-12
        weights = np.linalg.solve(gram, np.stack([*moments, sum(moments)]))
        loss = sum(np.square(error[rows] - x[rows] @ each).sum() for rows, each in zip(halves, weights, strict=False))
        if loss < 0.995 * least:
            best, least = (x, other, weights), loss
    if best is None:
        return general, other_general
    rows = np.arange(len(half))
    return (best[0] @ best[2])[half, rows], (best[1] @ best[2])[half, rows]
