"""`causal_use`: does the answer follow a representation that is patched in?"""

import numpy as np
import polars as pl

from latentcert.claims.checks import ChecksAndMetrics, Metrics, check, untestable
from latentcert.claims.controls import beats
from latentcert.closure.endpoints import Endpoints
from latentcert.closure.live_model import LiveLanguageModel, positions
from latentcert.closure.settings import ClosureCell
from latentcert.closure.sites import SiteFit
from latentcert.closure.subspace import ProjectedForest
from latentcert.dynamics.forest import Forest, all_rows, take
from latentcert.numerics.inference import bootstrap_interval, sign_flip_p, unit_means
from latentcert.numerics.seeds import stream
from latentcert.schema.base import Array
from latentcert.work.scheduler import Scheduler

DONORS = ("target", "wrong", "map", "translation")
_MOSTLY = 0.5


def _matched(forest: Forest, answers: Array, count: int, seed: int) -> Array:
    """(pairs, 3) rows of start, target and wrong-state donor, spread evenly over the units."""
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


def patch_rows(
    cell: ClosureCell, held: ProjectedForest, site: str, fit: SiteFit | None, scheduler: Scheduler, flips: bool
) -> pl.DataFrame | None:
    """The target-minus-start logit margin of each start prompt: as it is, and with each donor.

    With `flips`, also whether the model then gives the target's answer.
    """
    if not isinstance(cell.live_model, LiveLanguageModel) or not held.has("answer") or not len(held):
        return None
    answers = held.codes("answer", held.bundle.facts["answers"])
    start, target, wrong = _matched(held, answers, cell.protocol.patch_pairs, cell.seed).T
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
        | {f"flip_{name}": z.argmax(axis=1) == answers[target] for name, z in logits.items() if flips}
    )


def _predicted_donors(held: Forest, array: Array, fit: SiteFit, start: Array, target: Array) -> dict[str, Array]:
    """A_a(h) and the translation. An action that has no such map leaves its start as it is."""
    donors = {"map": take(array, start), "translation": take(array, start)}
    for (action,), moves in held.by_word(np.column_stack([start, target])).items():
        if action in fit.scored:
            where = np.isin(target, moves.target)
            donors["map"][where] = Endpoints(fit).observed(take(array, moves.start), (action,), moves)
            donors["translation"][where] = fit.map(action, "translation")(take(array, moves.start), moves.input(0))
    return donors


def causal_checks(cell: ClosureCell, rows: pl.DataFrame | None) -> ChecksAndMetrics:
    if rows is None:
        lacks = 'Patching needs a causal language model: use kind = "prompts", with answers that the actions change.'
        return [untestable("effect", lacks)], {}

    def rise(donor: str, over: str) -> Array:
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
    if "flip_unpatched" in rows.columns:
        # A model that gave the target's answer already has nothing to flip.
        flippable = rows.filter(~pl.col("flip_unpatched"))
        metrics["causal.flippable"] = flippable.height
        for name in donors if flippable.height else ():
            metrics[f"causal.flip_rate.{name}"] = flippable[f"flip_{name}"].to_numpy().mean()
    return checks, metrics


def flip_remark(metrics: Metrics) -> str:
    if (rate := metrics.get("causal.flip_rate.target")) is None:
        return ""
    pairs = metrics["causal.flippable"] or 0
    flipped = f"The patch flips the answer to the target's in {rate * pairs:.0f} of {pairs:.0f} pairs"
    return f"{flipped}." if rate >= _MOSTLY else f"{flipped}, so it does not decide the answer."
