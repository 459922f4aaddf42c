"""The representation in two dimensions, with each action's true and predicted steps."""

import numpy as np

from latentcert.closure.evidence import SiteEvidence
from latentcert.dynamics.forest import all_rows, take
from latentcert.numerics.seeds import evenly_spaced
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Floats
from latentcert.schema.exhibits import Arrows, Exhibit, Figure, Panel, Point

_MOST_ACTIONS, _ARROWS, _POINTS, _FITTED_STEPS = 6, 12, 120, 120
_DECIMALS = 3


def arrows_figure(evidence: SiteEvidence) -> list[Exhibit]:
    evaluation, new = evidence.evaluation, evidence.kept("steps")["row"].to_numpy()
    train, array, scored = evaluation.known[0], evaluation.array, evaluation.fit.scored
    walks = {a: m[np.isin(m.target, new)] for a, m in evaluation.held.steps().items() if a in scored}
    actions = [action for action, moves in walks.items() if len(moves)]
    if not actions:
        return []
    rows = all_rows((train.steps()[action] for action in scored), 1)
    steps = np.diff(take(train.at(evaluation.site), rows[evenly_spaced(len(rows), _FITTED_STEPS)]), axis=1)[:, 0]
    # With each step's opposite beside it, centring takes away no drift.
    spectrum = Spectrum.of(Matrix.of(np.vstack([steps, -steps])))
    if not spectrum.rank:
        return []
    others = take(array, evenly_spaced(len(array), _POINTS))
    plane = np.pad(spectrum.axes, ((0, 0), (0, 1)))[:, :2] / evaluation.fit.scales.displacement

    def placed(h: Floats) -> list[Point]:
        return [(x, y) for x, y in ((h - others[0]) @ plane).round(_DECIMALS).tolist()]

    shown = actions
    if len(actions) > _MOST_ACTIONS:
        errors = evidence.metric.by_key(evidence.kept("steps"), "map")
        ranked = sorted(actions, key=lambda action: -errors.get(action, 0.0))
        shown = [ranked[round(at)] for at in np.linspace(0, len(ranked) - 1, _MOST_ACTIONS)]
    panels: list[Panel] = []
    for action in shown:
        moves = walks[action][evenly_spaced(len(walks[action]), _ARROWS)]
        starts = take(array, moves.start)
        if (predicted := evaluation.endpoints.observed(starts, (action,), moves)) is not None:
            panels.append(
                Arrows(
                    title="" if moves.inputs is not None else f'Action "{action}"',
                    axis=f"the plane that holds {spectrum.values[:2].sum() / spectrum.values.sum():.0%} of the motion",
                    points=placed(others),
                    starts=placed(starts),
                    ends=placed(take(array, moves.target)),
                    predicted=placed(predicted),
                )
            )
    caption = (
        "Some test steps, in the two directions along which training steps are longest. A prediction is right where "
        "its arrow ends in the ring. The errors count every direction, and this shows two."
    )
    if len(actions) > _MOST_ACTIONS:
        caption += f" These are {_MOST_ACTIONS} of {len(actions)} actions, from the worst to the best."
    return [Figure(name="arrows", title="The steps", caption=caption, panels=panels)] if panels else []
