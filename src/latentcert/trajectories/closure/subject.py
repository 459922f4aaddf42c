"""Closure's maps, or a user's predictor, as the subject of the checks on the state."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.checks.resampling import evenly_spaced
from latentcert.inputs.forest import Forest, take
from latentcert.trajectories.closure.evidence import STORED, Endpoints, SiteEvaluation
from latentcert.trajectories.closure.probing import Probes
from latentcert.trajectories.learner import GROUPS, Inputs, Learner
from latentcert.trajectories.own_models import NotFinite
from latentcert.trajectories.reader import MOST_ROWS, Reader
from latentcert.trajectories.transitions import ActionCode, Transitions, actions_at

_LARGEST_CHANGE = 1e3


@dataclass(frozen=True)
class MapsOnTrial:
    """What predicts a site's steps, with the reader of its representations."""

    site: str
    endpoints: Endpoints
    reader: Reader
    code: ActionCode

    @classmethod
    def of(cls, evaluation: SiteEvaluation, probes: Probes) -> Self:
        """Fit the reader on `train`, starting from the linear probe that reads predictions."""
        train, space = evaluation.known[0], probes.space
        states, rows, steps = space.state.encode(train.table), np.flatnonzero(train.ordinary), train.ordinary_walks(1)
        rows, steps = rows[evenly_spaced(len(rows), MOST_ROWS)], steps[evenly_spaced(len(steps), 10 * MOST_ROWS)]
        known = take(train.at(evaluation.site), rows), states[rows], train.units[rows]
        reader = Reader.of(space, probes.read, *known, states[steps])
        return cls(evaluation.site, evaluation.endpoints, reader, ActionCode.of(train, steps[:, 1]))

    def read(self, forest: Forest, rows: Array) -> Floats:
        """The state's columns, as read from the representations of these rows."""
        return self._read_rows(forest.at(self.site), rows)

    def leading(self, forest: Forest, rows: Array) -> Floats:
        """A few leading components of the representations of these rows."""
        array = forest.at(self.site)
        blocks = row_blocks(len(rows), array.shape[1])
        return np.vstack([self.reader.leading(take(array, rows[block])) for block in blocks])

    def roll(self, transitions: Transitions, actions: Array | None) -> Floats:
        """The state's columns after each step, under these actions or else the logged ones."""
        logged = actions_at(transitions.forest, transitions.future)
        if self.endpoints.stored is None:
            return self._applied(transitions, logged if actions is None else actions)
        arrays = transitions.forest.bundle.arrays
        # Past the end of an episode a row may have no prediction, and whatever stands there is never scored.
        stored = [self._read_rows(arrays[STORED[k + 1]], rows) for k, rows in enumerate(transitions.future.T)]
        predicted = np.stack(stored, axis=1)
        return predicted if actions is None else self._imitated(transitions, predicted, logged, actions)

    def _read_rows(self, array: Array, rows: Array) -> Floats:
        """The state's columns, as read from these rows of an array of representations or of predictions."""
        return np.vstack([self.reader(take(array, rows[block])) for block in row_blocks(len(rows), array.shape[1])])

    def _applied(self, transitions: Transitions, actions: Array) -> Floats:
        """The columns read after each of these actions in turn. NaN from where the predictor's answer is not finite."""
        array, components = transitions.forest.at(self.site), actions[0, 0].size if actions.ndim > 2 else 0
        read = np.full((*actions.shape[:2], len(self.reader.space.owner)), np.nan)
        for block in row_blocks(len(transitions), array.shape[1] * (1 + components)):
            h = take(array, transitions.start[block])
            for step in range(actions.shape[1]):
                try:
                    h = self.endpoints.step_each(h, actions[block, step])
                except NotFinite:
                    break
                read[block, step] = self.reader(h)
        return read

    def _imitated(self, transitions: Transitions, predicted: Floats, logged: Array, others: Array) -> Floats:
        """What stored predictions would be under other actions: the stored ones, plus what changes in an imitation.

        The imitation learns the predictions and never an outcome, so it cannot lend them an effect that they lack.
        """
        forest, space, count = transitions.forest, self.reader.space, len(transitions)
        start, leading = self.read(forest, transitions.start), self.leading(forest, transitions.start)
        units = np.unique(forest.units[transitions.start], return_inverse=True)[1]
        by_maps = [self._applied(transitions, actions) - start[:, None] for actions in (logged, others)]
        other = predicted.copy()
        for step, valid in enumerate(transitions.valid.T):
            shown = []
            for change, actions in zip(by_maps, (logged, others), strict=True):
                own, taken = change[valid, step], self.code(actions[:, : step + 1]).reshape(count, -1)[valid]
                known = np.hstack([start[valid], taken])
                shown.append(Inputs(own, np.hstack([known, leading[valid], own]), (start[valid], known)))
            change = np.clip((predicted[:, step] - start)[valid], -_LARGEST_CHANGE, _LARGEST_CHANGE)
            groups = units[valid] % GROUPS
            imitation = Learner.of(shown[0], change, space.owner, units[valid], groups)
            other[valid, step] += imitation(shown[1], groups) - imitation(shown[0], groups)
        for place, quantity in enumerate(space.quantities):
            if quantity.kind == "label":
                other[..., space.owner == place] = space.rounded(place, other[..., space.owner == place])
        return other
