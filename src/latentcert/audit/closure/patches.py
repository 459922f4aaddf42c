"""The claim `causal_use`."""

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Stage
from latentcert.audit.findings import Findings
from latentcert.audit.forest import Forest, joined
from latentcert.audit.inference import Paired, places
from latentcert.audit.tables import close

_DONORS = ("target", "wrong", "map", "translation")


def causal_use(stage: Stage, cell: Cell, part: Forest, patches: pl.DataFrame | None, here: Findings) -> None:
    if "answer_logits" not in part.bundle.arrays:
        here.require(patches is None, "holds patches, though there is no model to patch")
        patches = None
    else:
        _check_draw(cell, part, patches, here)
    if patches is None or patches.is_empty():
        stage.untestable("causal_use", "effect")
        return
    here.on_trust("Which of the eligible steps and wrong donors were drawn for patching.")

    def over(donor: str, other: str) -> Paired:
        return Paired.of(patches[donor].to_numpy(), patches[other].to_numpy(), patches["unit"].to_numpy())

    effect = over("target", "wrong")
    stage.measure("causal.effect", effect.mean())
    stage.measure_interval("causal.effect", effect.interval())
    stage.measure("causal.p", effect.p())
    stage.measure("causal.pairs", patches.height)
    for donor in _DONORS:
        if donor in patches.columns:
            stage.measure(f"causal.rise.{donor}", over(donor, "unpatched").mean())
    stage.check("causal_use", "beats_wrong_donor", effect.p(cell.gates["min_units"]), "<=", cell.gates["alpha"])
    stage.check("causal_use", "effect", effect.mean(), ">=", cell.gates["causal_effect"], "ours")


def flip_rates(stage: Stage, part: Forest, patches: pl.DataFrame, here: Findings) -> None:
    here = here.about("its patches")
    answer = places(part.text("answer"), part.bundle.facts["answers"])
    source, target = (patches[f"{name}_row"].to_numpy() for name in ("source", "target"))
    already = part.bundle.arrays["answer_logits"][source].argmax(axis=1) == answer[target]
    donors = [donor for donor in _DONORS if donor in patches.columns]
    due = {f"flip_{name}": pl.Boolean for name in ("unpatched", *donors)}
    if {name: dtype for name, dtype in patches.schema.items() if name.startswith("flip_")} != due:
        raise here.fatal(f"do not have just the boolean columns {', '.join(due)}")
    stage.measure("causal.flippable", int(np.sum(~already)))
    with here.verifying("Patches whose flips agree with the stored logits and margins: {}.", patches.height):
        same = np.array_equal(patches["flip_unpatched"].to_numpy(), already)
        here.require(same, "have a flip_unpatched that is not the stored logits'")
        for donor in donors:
            flips, margin = patches[f"flip_{donor}"].to_numpy(), patches[donor].to_numpy()
            # The likeliest answer is not behind the start's, and of two answers the one ahead is the likeliest.
            against = np.where(flips, margin < 0, (margin > 0) & (len(part.bundle.facts["answers"]) == 2))
            here.require(not against.any(), f"have a flip_{donor} that its margin rules out")
            if not already.all():
                stage.measure(f"causal.flip_rate.{donor}", flips[~already].mean())


def _check_draw(cell: Cell, part: Forest, patches: pl.DataFrame | None, here: Findings) -> None:
    """That the patched rows are of the kind that the method draws, and as many."""
    answer = places(part.text("answer"), part.bundle.facts["answers"])
    steps = joined(list(part.steps.values()))
    before, after = answer[steps.source], answer[steps.end]
    eligible = steps.end[(before != after) & (before >= 0) & (after >= 0)]
    here = here.about("its patches")
    due = min(len(eligible), cell.protocol["patch_pairs"])
    if not here.equal("their number", 0 if patches is None else patches.height, due) or patches is None or not due:
        return
    source, target, wrong = (patches[f"{name}_row"].to_numpy() for name in ("source", "target", "wrong"))
    with here.verifying("Patches of steps that change the answer, with a wrong donor and the stored margin: {}.", due):
        drawn = np.isin(target, eligible).all() and len(set(target)) == due and (part.parent[target] == source).all()
        here.require(drawn and (patches["unit"].to_numpy() == part.unit[source]).all(), "are not of eligible steps")
        taken, offered = (np.bincount(part.unit[rows], minlength=part.unit.max() + 1) for rows in (target, eligible))
        here.require((taken[taken < offered] >= taken.max() - 1).all(), "are not drawn evenly over units")
        here.require((answer[wrong] != answer[target]).all(), "have a wrong donor with the target's answer")
        logits = part.bundle.arrays["answer_logits"][source].astype(np.float64)
        margin = logits[np.arange(due), answer[target]] - logits[np.arange(due), answer[source]]
        same = close(patches["unpatched"].to_numpy(), margin, 1e-6 * np.abs(logits).max())
        here.require(same, "have an unpatched margin that is not the stored logits'")
