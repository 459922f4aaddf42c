"""The claims `behaviour` and `causal_use`, which ask a language model for its own answers."""

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.checks.check import ChecksAndMetrics, Metrics, beats, check, untestable
from latentcert.checks.resampling import bootstrap_interval, sign_flip_p, stream, unit_means
from latentcert.inputs.forest import SCAFFOLD, Forest, all_rows, take
from latentcert.trajectories.closure.evidence import Endpoints
from latentcert.trajectories.closure.language_model import LiveLanguageModel, positions
from latentcert.trajectories.closure.settings import ClosureCell
from latentcert.trajectories.closure.sites import SiteFit
from latentcert.trajectories.closure.subspace import ProjectedForest
from latentcert.workers.scheduler import Scheduler

DONORS = ("target", "wrong", "map", "translation")
"""What is patched in: the target's activation, a wrong state's, and the endpoints of the map and the translation."""
_CONDITION = "tag_condition"
_DEPTHS = ("0_actions", "1_action", "2_actions", "3_or_more_actions")
_MOSTLY = 0.5


def behaviour_checks(cell: ClosureCell, held: Forest) -> ChecksAndMetrics:
    """Check that the model's own accuracy ≥ `behaviour` in each condition of the held prompts."""
    if not has_answers(held) or not held.table["answer"].count():
        lacks = "No model answered. Give a causal model prompts and answers, or add answer and model_answer."
        return [untestable("accuracy", lacks)], {}
    conditions = _conditions(held)
    checks = []
    metrics: Metrics = {"behaviour.accuracy": accuracy(held, np.flatnonzero(held.ordinary))}
    for name in conditions.filter(held.ordinary).drop_nulls().unique().sort():
        score = accuracy(held, np.flatnonzero(conditions.eq_missing(name).to_numpy() & held.ordinary))
        metrics[f"behaviour.{name}"] = score
        checks.append(
            check(
                "accuracy",
                score,
                ">=",
                cell.gates.behaviour,
                origin="paper" if name in _DEPTHS else "ours",
                scope={"condition": name},
                measure="accuracy",
                form="percent",
                fails=f'The model itself does not answer well enough in the condition "{name}"',
                advice="Try a stronger model, or for prompts a few-shot prefix.",
                lacks=f'No test prompt in the condition "{name}" has an answer. Fill them in.',
            )
        )
    if held.has("answer_mass") and len(mass := held.table["answer_mass"].filter(held.ordinary).drop_nulls()):
        metrics["behaviour.answer_mass"] = float(mass.to_numpy().mean())
    return checks, metrics


def _conditions(forest: Forest) -> pl.Series:
    """Each row's condition: its `tag_condition`, or else the number of actions since its root."""
    if forest.has(_CONDITION):
        return forest.table[_CONDITION]
    return pl.Series(_DEPTHS).gather(forest.depths(len(_DEPTHS) - 1))


def has_answers(forest: Forest) -> bool:
    """Whether the forest's table has both the right answers and the model's."""
    return forest.has("answer") and forest.has("model_answer")


def accuracy(forest: Forest, rows: Array) -> float | None:
    """The share of these rows that the model answers rightly, among those with an answer. None if none has one."""
    asked = forest.table.select("answer", "model_answer")[rows].drop_nulls("answer")
    return float(asked["answer"].eq_missing(asked["model_answer"]).to_numpy().mean()) if asked.height else None


def best_scaffold(dev: Forest) -> str | None:
    """The wording of inverse prompts that the model answers best, and the first of a tie. None without such prompts."""
    if not dev.has(SCAFFOLD):
        return None
    tags = dev.table[SCAFFOLD]

    def score(name: str) -> float:
        """The model's accuracy on the prompts in one wording, or 0 without answers."""
        rows = tags.eq_missing(name).arg_true().to_numpy()
        return (accuracy(dev, rows) or 0.0) if has_answers(dev) else 0.0

    return max(tags.drop_nulls().unique().sort().to_list(), key=score, default=None)


def patch_rows(
    cell: ClosureCell, held: ProjectedForest, site: str, fit: SiteFit | None, scheduler: Scheduler
) -> pl.DataFrame | None:
    """Patch each donor into some start prompts, and tabulate what the model then answers. None without a model.

    A donor's column is the target-minus-start logit margin, and its `flip_` column says whether the target's answer is
    the likeliest. With `fit`, the endpoints of the maps are donors too.
    """
    if not isinstance(cell.live_model, LiveLanguageModel) or not held.has("answer") or not len(held):
        return None
    answers = held.codes("answer", held.bundle.facts["answers"])
    start, target, wrong = _patch_triples(held, answers, cell.protocol.patch_pairs, cell.seed).T
    if not len(start):
        return None
    array = held.at(site)
    donors = {"target": take(array, target), "wrong": take(array, wrong)}
    if fit is not None:
        donors |= _predicted_donors(held, array, fit, start, target)
    prompts = held.table[np.repeat(start, len(donors))]
    whole = [held.written(site, start, values) for values in donors.values()]
    vectors = np.stack(whole, axis=1).reshape(len(prompts), -1).astype(np.float32)
    patched = cell.live_model.patch(prompts["text"].to_list(), site, vectors, scheduler, positions(prompts))
    patched = patched.reshape(len(start), len(donors), -1)
    logits = {"unpatched": held.bundle.arrays["answer_logits"][start]} | dict(
        zip(donors, patched.swapaxes(0, 1), strict=True)
    )
    pair = np.arange(len(start))
    return pl.DataFrame(
        {"source_row": start, "target_row": target, "wrong_row": wrong, "unit": held.units[start]}
        | {name: z[pair, answers[target]].astype(np.float64) - z[pair, answers[start]] for name, z in logits.items()}
        | {f"flip_{name}": z.argmax(axis=1) == answers[target] for name, z in logits.items()}
    )


def _patch_triples(forest: Forest, answers: Array, count: int, seed: int) -> Array:
    """Draw up to `count` steps that change the answer, evenly over units, as rows (start, target, wrong donor)."""
    steps = all_rows(forest.steps().values(), 1)
    steps = steps[(answers[steps] >= 0).all(axis=1) & (answers[steps[:, 0]] != answers[steps[:, 1]])]
    rng = stream(seed, "patch-pairs")
    steps = steps[rng.permutation(len(steps))]
    turn = pl.DataFrame({"unit": forest.units[steps[:, 0]]}).select(pl.int_range(pl.len()).over("unit")).to_series()
    triples = []
    for start, target in sorted(map(tuple, steps[np.argsort(turn.to_numpy(), kind="stable")[:count]])):
        other = forest.ordinary & (answers >= 0) & (answers != answers[target])
        other[start] = False
        third = other & (answers != answers[start])
        # A sibling differs from the target by its action alone, so it is the closest match.
        for donors in (third & (forest.parent == start), third, other):
            if donors.any():
                triples.append((start, target, rng.choice(np.flatnonzero(donors))))
                break
    return np.array(triples, np.int64).reshape(-1, 3)


def _predicted_donors(held: Forest, array: Array, fit: SiteFit, start: Array, target: Array) -> dict[str, Array]:
    """The endpoints that the maps and the translations predict. An unscored action leaves its start as it is."""
    donors = {"map": take(array, start), "translation": take(array, start)}
    for (action,), moves in held.by_word(np.column_stack([start, target])).items():
        if action in fit.scored:
            where = np.isin(target, moves.target)
            donors["map"][where] = Endpoints(fit).observed(take(array, moves.start), (action,), moves)
            donors["translation"][where] = fit.map(action, "translation")(take(array, moves.start), moves.input(0))
    return donors


def causal_checks(cell: ClosureCell, rows: pl.DataFrame | None) -> ChecksAndMetrics:
    """Check that margin(target patch) − margin(wrong patch) beats zero, and that its mean ≥ `causal_effect`."""
    if rows is None:
        lacks = 'Patching needs a causal language model: use kind = "prompts", with answers that the actions change.'
        return [untestable("effect", lacks)], {}

    def rise(donor: str, over: str) -> Array:
        """For each unit, the mean of the margin with one donor minus the margin with another."""
        return unit_means((rows[donor] - rows[over]).to_numpy(), rows["unit"].to_numpy())

    effects = rise("target", "wrong")
    low, high = bootstrap_interval(effects, cell.seed)
    fails = "Patching in the target state is not shown to move the answer more than a wrong state does"
    checks = [
        beats(
            "beats_wrong_donor", effects, cell.gates, cell.seed, origin="paper", control="a wrong state", fails=fails
        ),
        check(
            "effect",
            effects.mean(),
            ">=",
            cell.gates.causal_effect,
            origin="ours",
            measure="effect in logits",
            fails="Patching in the target state hardly moves the answer",
        ),
    ]
    metrics: Metrics = {
        "causal.effect": effects.mean(),
        "causal.effect.low": low,
        "causal.effect.high": high,
        "causal.p": sign_flip_p(effects, cell.seed),
        "causal.pairs": rows.height,
    }
    donors = [name for name in DONORS if name in rows.columns]
    metrics |= {f"causal.rise.{name}": rise(name, "unpatched").mean() for name in donors}
    # A model that gave the target's answer already has nothing to flip.
    flippable = rows.filter(~pl.col("flip_unpatched"))
    metrics["causal.flippable"] = flippable.height
    if flippable.height:
        metrics |= {f"causal.flip_rate.{name}": flippable[f"flip_{name}"].to_numpy().mean() for name in donors}
    return checks, metrics


def flip_remark(metrics: Metrics) -> str:
    """A sentence on how often a patch flips the model's answer. Empty if that was not measured."""
    if (rate := metrics.get("causal.flip_rate.target")) is None:
        return ""
    pairs = metrics["causal.flippable"] or 0
    flipped = f"The patch flips the answer to the target's in {rate * pairs:.0f} of {pairs:.0f} pairs"
    return f"{flipped}." if rate >= _MOSTLY else f"{flipped}, so it does not decide the answer."
