"""The choice of the site, on dev."""

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near
from latentcert.audit.forest import Forest
from latentcert.audit.probes import read_points
from latentcert.audit.ridge import spans
from latentcert.audit.rollout.coordinates import Frames, refit_projection
from latentcert.audit.rollout.windows import windows
from latentcert.audit.state.readers import Refit
from latentcert.audit.state.variables import Variable, check_variables, state_matrix


def check_site(cell: Cell, train: Forest, dev: Forest) -> str:
    facts, here, names = cell.bundle("fitted").facts, cell.about("fitted"), train.bundle.facts["sites"]
    allowed = [cell.protocol["site"] or names[0]]
    if cell.protocol["site"] is None and len(names) > 1 and train.variables.width:
        history = cell.protocol["history"]
        # Here the variables are only needed. They are counted where the site's probes are checked.
        variables = check_variables(train, windows(train, history).end, facts["state"], here.uncounted())
        scores = [_lowest_score(variables, name, train, dev, history) for name in names]
        slack = np.array([getattr(score, "slack", 0.0) for score in scores])
        low, high = scores - slack, scores + slack
        allowed = [name for n, name in enumerate(names) if high[n] >= low.max() and (high[n] > low[:n]).all()]
        here.verified("Choices of a site recomputed on dev: {}.", facts["site"] in allowed)
    if facts["site"] not in allowed:
        raise here.fatal(f'has the site "{facts["site"]}", but the rule gives "{allowed[0]}"')
    return facts["site"]


def _lowest_score(variables: list[Variable], site: str, train: Forest, dev: Forest, history: int) -> float:
    projection, known, held = (
        refit_projection(train.site(site), history),
        windows(train, history),
        windows(dev, history),
    )
    if not len(held):
        return 0.0
    span = spans(Frames(train.site(site), projection).windows(known.rows))
    points, states = Frames(dev.site(site), projection).windows(held.rows), state_matrix(variables, dev)[held.end]
    read = read_points(
        Refit(variables, span, state_matrix(variables, train)[known.end]).selected(points, states), points
    )
    scores = []
    for place, variable in enumerate(variables):
        score = variable.score(states[:, place], read[:, place], dev.unit[held.end]).value()
        if variable.changes and score is not None:
            # Accuracies tie exactly, while rounding may order two R².
            scores.append(float(score) if variable.labels else Near(score, 1e-9))
    return min(scores, default=0.0)
