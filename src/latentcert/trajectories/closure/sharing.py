"""The maps of actions with arguments: the shared parts, what a combination's own steps add, and which are held out."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from latentcert.checks.arrays import Array, Floats, norms
from latentcert.checks.resampling import evenly_spaced, stable_hash
from latentcert.checks.ridge import Affine, Ridge, first_best
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.forest import Forest, Moves, Word, displacements, take
from latentcert.trajectories.closure.maps import ActionMap
from latentcert.trajectories.closure.parts import shared_maps
from latentcert.trajectories.closure.settings import Bounds, ClosureCell
from latentcert.trajectories.closure.sites import SiteFit

HELD_OUT = "held_out"
"""The kind of the maps that were made with no step of their own combination, in `train` or in `dev`."""
SHARED_PARTS = (
    "The actions had arguments, so each combination's map was built on a low-rank product and sums of parts that "
    "combinations share, unless its own steps alone did better on the development split. One step was required of each "
    "value of the arguments, and single combinations could refute it. A fifth of the combinations, or any more that "
    "training lacked, were also predicted by parts that saw none of their steps."
)
"""What the methods paragraph adds for actions with arguments."""
_ONE_IN = 5
_CLEAR_GAIN = 0.5
"""With few `dev` steps, a combination leaves the usual choice only for a map with under this share of its error."""


def with_shared_parts(cell: ClosureCell, fit: SiteFit, train: Forest, dev: Forest, site: str) -> SiteFit:
    """A site's fit with each combination's map built on the shared parts. Plain actions' maps stay as they are.

    The candidates are the parts alone, the parts plus a ridge map of the combination's own steps at each penalty, and
    the map of those steps alone, which `fit` has. A combination with no training step gets the first.
    """
    if not train.combinations:
        return fit
    shared, penalties = _shared(cell, train, dev, site, ()), cell.protocol.penalties
    metric, array = fit.scales.metric(cell.protocol.error), train.at(site)

    def dev_losses(action: str, every: Moves) -> Floats:
        """Each candidate's loss on each of a combination's `dev` steps that count, as (candidates, steps)."""
        h, ends = (take(dev.at(site), rows) for rows in every[evenly_spaced(len(every), Bounds.dev_walks)].rows.T)
        left, moved = ends - h - shared[action](h), metric.divisors(norms(ends - h), (action,))
        added = _own(array, train.steps()[action], shared[action]).squared_errors(h, left, penalties, [None])[:, 0]
        distances, counts = (
            np.vstack([norms(left), np.sqrt(added), norms(fit.map(action)(h) - ends)]),
            metric.counts(moved),
        )
        return metric.losses(distances[:, counts], moved[counts])

    losses = {action: dev_losses(action, moves) for action, moves in dev.steps().items() if action in train.steps()}
    # An action that does nothing has errors of noise over noise, which would swamp the rest.
    pooled = np.hstack([np.empty((len(penalties) + 2, 0)), *(losses[a] for a in fit.scored if a in losses)])
    maps = dict(fit.maps["action"])
    for action, moves in train.steps().items():
        alone, own = fit.map(action), losses.get(action, pooled[:, :0])
        usual = first_best(pooled.mean(axis=1))[0] if pooled.size else 1 + penalties.index(alone.penalty or 0.0)
        errors = metric.finish(own.mean(axis=1)) if own.size else None
        best = usual if errors is None else first_best(errors)[0]
        if errors is not None and own.shape[1] < cell.gates.min_units and errors[best] >= _CLEAR_GAIN * errors[usual]:
            best = usual
        if best <= len(penalties):
            added = [_own(array, moves, shared[action]).fit(penalties[best - 1])] if best else []
            found = [] if errors is None else [float(errors[best])]
            maps[action,] = ActionMap(_summed(shared[action], *added), rows=len(moves), dev_errors=found)
    unseen: dict[Word, ActionMap] = {(action,): ActionMap(shared[action]) for action in _without_steps(train)}
    return replace(fit, maps=fit.maps | {"action": maps, HELD_OUT: unseen})


def with_held_out(cell: ClosureCell, fit: SiteFit, train: Forest, dev: Forest, site: str) -> SiteFit:
    """A site's fit with held-out maps for a fifth of the combinations, if training lacks fewer than that by itself.

    The others are taken in the order of a seeded hash, while each value keeps half of its trained combinations. The
    parts are then fitted again without them. The maps of kind `action` keep all their steps.
    """
    held, combinations = _without_steps(train), train.combinations
    trained = Counter(value for action in train.steps() for value in combinations.get(action, {}).items())
    left, more = trained.copy(), list[str]()
    for action in sorted(fit.scored if combinations else (), key=lambda name: stable_hash(cell.seed, "held-out", name)):
        values = combinations[action].items()
        if len(held + more) < len(combinations) // _ONE_IN and all(2 * (left[v] - 1) >= trained[v] for v in values):
            more.append(action)
            left.subtract(values)
    if not more:
        return fit
    shared = _shared(cell, train, dev, site, more)
    return replace(fit, maps=fit.maps | {HELD_OUT: {(a,): ActionMap(shared[a]) for a in sorted(held + more)}})


def _without_steps(train: Forest) -> list[str]:
    """The combinations that have no training step, though each of their values has one."""
    known = {value for action in train.steps() for value in train.combinations.get(action, {}).items()}
    return [
        a for a, values in sorted(train.combinations.items()) if a not in train.steps() and known >= {*values.items()}
    ]


def _shared(cell: ClosureCell, train: Forest, dev: Forest, site: str, held: Collection[str]) -> dict[str, Affine]:
    """Each combination's displacement by parts that see no step, even in `dev`, of one that is `held` or untrained."""
    kept = {action for action in train.steps() if action not in held}
    known, chosen_on = ((f.at(site), {a: m for a, m in f.steps().items() if a in kept}) for f in (train, dev))
    return shared_maps(dict(sorted(train.combinations.items())), known, chosen_on, cell.seed)


def _own(array: Array, moves: Moves, shared: Affine) -> Ridge:
    """The ridge problem of what the shared parts leave of one combination's training steps."""
    starts, moved = Matrix.of(array, moves.start), displacements(array, moves)
    left = Matrix(moved.rows, moved.width, lambda block: moved.read(block) - shared(starts.read(block)))
    return Ridge.of(Spectrum.of(starts), left)


def _summed(first: Affine, *others: Affine) -> Affine:
    """The sum of some affine maps, as one."""
    if not others:
        return first
    left, right = np.hstack([m.left for m in (first, *others)]), np.vstack([m.right for m in (first, *others)])
    return Affine(first.centre, left, right, first.bias + sum(each(first.centre) for each in others))
