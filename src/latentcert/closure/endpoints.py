"""Where a word of actions is predicted to end: by the fitted maps, or by a user's own predictor."""

from dataclasses import dataclass, field, replace

import numpy as np

from latentcert.closure.live_model import Dynamics
from latentcert.closure.sites import SiteFit
from latentcert.dynamics.forest import Forest, Moves, Word, take
from latentcert.schema.base import Array, Floats

ROUND_TRIP = "round_trip"
_STORED = {1: "predicted/one_step", 2: "predicted/two_step"}


@dataclass(frozen=True)
class Endpoints:
    fit: SiteFit
    dynamics: Dynamics | None = None
    stored: Forest | None = None
    """A part that holds the user's predictions of each row from its parent and grandparent."""
    recorded: dict[str, list[Floats]] = field(default_factory=dict)
    """What a live predictor returned, by use and in order, for the audit."""

    @property
    def own(self) -> bool:
        return self.dynamics is not None or self.stored is not None

    def knows(self, action: str, kinds: tuple[str, ...] = ("action",)) -> bool:
        return self.dynamics is not None or any((action,) in self.fit.maps[kind] for kind in kinds)

    def after(self, h: Floats, word: Word, inputs: Floats | None = None, use: str | None = None) -> Floats | None:
        """Apply the word's actions in turn. None where only predictions of observed walks were given."""
        if self.stored is not None:
            return None
        for step, action in enumerate(word):
            u = None if inputs is None else inputs[:, step]
            if self.dynamics is not None:
                h = self.dynamics.step(h, action if u is None else u)
            else:
                undo = self.fit.maps["undo"].get((action,)) if use == ROUND_TRIP and step else None
                h = (undo or self.fit.map(action))(h, u)
        if self.dynamics is not None and use:
            self.recorded.setdefault(use, []).append(h)
        return h

    def step_each(self, h: Floats, forest: Forest, rows: Array, use: str | None = None) -> Floats:
        """One step from each of `h`, by the action that led to that row of the forest. Stored predictions cannot be
        made again, so the fitted maps stand in for them.
        """
        ends, callable_ = np.empty_like(h), replace(self, stored=None)
        for word, moves in forest.by_word(np.column_stack([np.arange(len(rows)), rows])).items():
            ends[moves.start] = callable_.after(h[moves.start], word, moves.inputs)
        if self.dynamics is not None and use:
            self.recorded.setdefault(use, []).append(ends)
        return ends

    def observed(self, h: Floats, word: Word, moves: Moves, use: str | None = None) -> Floats | None:
        """The predicted ends of observed walks."""
        if self.stored is None:
            return self.after(h, word, moves.inputs, use)
        predictions = self.stored.bundle.arrays.get(_STORED.get(len(word), ""))
        return None if predictions is None else take(predictions, moves.target)

    def recordings(self) -> dict[str, Floats]:
        return {use: np.concatenate(blocks) for use, blocks in self.recorded.items()}


def endpoints_for(fit: SiteFit, forest: Forest, live_model: object) -> Endpoints:
    """What is on trial at the primary site."""
    if isinstance(live_model, Dynamics):
        return Endpoints(fit, dynamics=live_model)
    return Endpoints(fit, stored=forest if _STORED[1] in forest.bundle.arrays else None)
