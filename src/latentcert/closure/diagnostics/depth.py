"""Where composition loses its accuracy: in new sources, in the closed loop, or at depth."""

from collections.abc import Mapping

import numpy as np

from latentcert.claims.drawing import series
from latentcert.closure.diagnostics.lab import Lab
from latentcert.closure.diagnostics.results import done, figure, finding, mean, required
from latentcert.closure.diagnostics.steps import MOST_ROWS, Steps
from latentcert.closure.forest import Forest, Moves, lengths, norms, take
from latentcert.closure.maps import ActionMap
from latentcert.method.contract import Explanation, NotApplicable
from latentcert.numerics.seeds import evenly_spaced
from latentcert.schema.base import Floats
from latentcert.schema.exhibits import Gate, Lines

_WORD_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)


def seen_sources(lab: Lab) -> Explanation:
    seen, held = (required(mean(lab.errors(lab.maps, lab.steps(part)).values())) for part in ("train", "test"))
    findings = []
    if seen < lab.gate <= held:
        text = f"The maps fit the sources that they saw ({seen:.3g}) and not new ones ({held:.3g})."
        findings.append(
            finding(
                0.6 * (1 - seen / held),
                text,
                "Add training sources, or check whether the held-out ones lie outside their span.",
            )
        )
    summary = f"The fitted maps' one-step error is {seen:.3g} on training sources and {held:.3g} on held ones."
    return done(summary, {"seen": seen, "held": held}, findings=findings)


def _composed(lab: Lab, maps: Mapping[str, ActionMap]) -> float:
    array = lab.test.at(lab.site)

    def predict(word: tuple[str, ...], moves: Moves) -> Floats:
        return maps[word[1]](maps[word[0]](take(array, moves.source), moves.input(0)), moves.input(1))

    return required(lab.path_error(predict))


def teacher_forcing(lab: Lab) -> Explanation:
    trial = lab.trial(lab.site)

    def from_the_middle(word: tuple[str, ...], moves: Moves) -> Floats | None:
        second = Moves(moves.rows[:, 1:], None if moves.inputs is None else moves.inputs[:, 1:])
        return trial.endpoints.observed(take(trial.array, second.source), word[1:], second)

    forced, closed = (
        required(lab.path_error(from_the_middle)),
        required(lab.ruler.overall(lab.evidence("paths"), "map")),
    )
    findings, gate = [], lab.cell.gates.composition_error
    if closed >= gate > forced:
        text = (
            f"Errors pile up in the closed loop: {closed:.3g}, against {forced:.3g} when the second map starts "
            "from the true first step."
        )
        findings.append(
            finding(
                0.7 * (1 - forced / closed),
                text,
                "Make the first step more accurate, with more rows or a stronger penalty.",
            )
        )
    elif closed >= gate and not lab.failed("one_step"):
        text = (
            f"The second step misses even from the true first step ({forced:.3g}), so the maps do not hold after "
            "an action."
        )
        findings.append(
            finding(0.6, text, 'Fit on steps at every depth with sources = "all", if no state is held out.')
        )
    summary = f"Two steps have an error of {closed:.3g} in the closed loop, and {forced:.3g} from the true first step."
    return done(summary, {"closed_loop": closed, "teacher_forced": forced}, findings=findings)


def _from_depth(lab: Lab, forest: Forest, *depths: int) -> dict[str, Steps]:
    """The scored actions' steps whose source lies at one of these depths."""
    depth = forest.depths(max(depths) + 1)
    walks = {a: moves[np.isin(depth[moves.source], depths)] for a, moves in forest.steps(anywhere=True).items()}
    return {a: Steps.of(forest.at(lab.site), moves) for a, moves in walks.items() if a in lab.fit.scored and len(moves)}


def depth_one(lab: Lab) -> Explanation:
    train, dev, test = (_from_depth(lab, forest, 1) for forest in (lab.parts["train"], lab.parts["dev"], lab.test))
    lack = "It needs steps that leave an observation at depth one, in train and in test."
    own = required(mean(lab.errors(lab.select_each(train, dev), test).values()), lack)
    usual = required(mean(lab.errors(lab.maps, test).values()), lack)
    summary = (
        f"From depth one, the study's maps have an error of {usual:.3g}, and maps fitted at that depth {own:.3g}. "
        "Held-out states may return as sources there."
    )
    return done(summary, {"study_maps": usual, "depth_one_maps": own})


def both_depths(lab: Lab) -> Explanation:
    if not lab.test.roots_only:
        raise NotApplicable("The study's maps are already fitted at every depth.")
    usual = _composed(lab, lab.maps)
    train, dev = (_from_depth(lab, lab.parts[part], 0, 1) for part in ("train", "dev"))
    both = _composed(lab, lab.select_each(train, dev))
    findings = []
    if lab.failed("composition") and both < 0.8 * usual:
        text = (
            f"Maps fitted at both depths cut the composition error from {usual:.3g} to {both:.3g}: a root is "
            "unlike a state reached by an action."
        )
        findings.append(
            finding(1.2 * (1 - both / usual), text, 'Run a new study with sources = "all", if no state is held out.')
        )
    summary = (
        f"The composition error is {usual:.3g} with maps fitted on roots, and {both:.3g} with maps fitted at both "
        "depths."
    )
    return done(summary, {"roots": usual, "both_depths": both}, findings=findings)


def word_length(lab: Lab) -> Explanation:
    trial, errors = lab.trial(lab.site), {}
    test, new = lab.test, lab.evidence("steps")["row"].to_numpy()
    for length in _WORD_LENGTHS:
        rows = test.lineage(evenly_spaced(len(test), 50 * MOST_ROWS), length)
        rows = rows[np.isin(rows[:, 1], new) & test.ordinary[rows].all(axis=1)]
        distances, moved = [], []
        for word, moves in test.by_word(rows[evenly_spaced(len(rows), MOST_ROWS)]).items():
            if set(word) <= set(lab.fit.scored):
                ends = trial.endpoints.observed(take(trial.array, moves.source), word, moves)
                if ends is not None:
                    distances.append(norms(ends - trial.array[moves.target]))
                    moved.append(lengths(trial.array, moves))
        if distances and (error := lab.ruler.error(np.concatenate(distances), np.concatenate(moved))) is not None:
            errors[length] = error
    if len(errors) < 2:
        raise NotApplicable("It needs test walks of two or more steps.")
    gates = [Gate(label="gate", value=lab.cell.gates.composition_error)]
    panel = Lines(
        x_axis="actions in the word", axis="error", series=[series("closed loop", errors.values(), errors)], gates=gates
    )
    return done(
        f"The error goes from {errors[min(errors)]:.3g} after one action to {errors[max(errors)]:.3g} after "
        f"{max(errors)}.",
        {f"length.{length}": error for length, error in errors.items()},
        figure("word-length", "Error against word length", "The maps are applied in turn; walks are pooled.", panel),
    )
