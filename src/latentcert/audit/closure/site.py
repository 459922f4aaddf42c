"""Checks each site's fit, and the claims by which the primary site is chosen: on its state, answers and patches."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.closure.refit import MapAudit, Maps
from latentcert.audit.closure.scales import Scales, changes_beyond_jitter, check_scales
from latentcert.audit.closure.subspaces import Reduced
from latentcert.audit.figures import Claimed, Stage, agrees, passes_by_value
from latentcert.audit.findings import Bounded, Findings, as_frame, close
from latentcert.audit.forest import Forest, Held, joined
from latentcert.audit.inference import Paired, places
from latentcert.audit.ridge import rows_of
from latentcert.audit.state.level import AVAILABLE, check_level
from latentcert.audit.state.readers import Probes, Sample
from latentcert.audit.state.variables import changing
from latentcert.checks.arrays import Array
from latentcert.checks.records import Check, Origin

_DONORS = ("target", "wrong", "map", "translation")
_BY_DEPTH = ("0_actions", "1_action", "2_actions", "3_or_more_actions")


def acting_actions(train: Forest) -> list[str]:
    """The actions whose training steps change the state; all of them where there is no state."""
    stateless = not train.variables.width
    return [action for action, steps in train.steps.items() if stateless or changes_beyond_jitter(train, steps)]


@dataclass(frozen=True)
class Site:
    """One site's scales, maps and probes, once they have been checked."""

    name: str
    scales: Scales
    scored: list[str]
    maps: Maps
    probes: Probes | None
    """The site's probes; None without a state."""
    still: list[bool]
    """For each judged variable, whether no training step changes it."""
    reduced: Reduced | None
    """The site's subspace; None where the site is used whole."""

    def dev_error(self) -> float | None:
        """The mean over scored actions of the maps' error on dev; None if none has one."""
        errors = [self.maps.dev_error[action] for action in self.scored if action in self.maps.dev_error]
        return float(np.mean(errors)) if errors else None


def has_live_predictor(cell: Cell) -> bool:
    """Whether the study put a user's own predictor on trial, and called it."""
    return cell.identity["inputs"].get("predictor") is not None


def check_site(
    cell: Cell, name: str, train: Forest, dev: Forest, scaffold: str | None, reduced: Reduced | None
) -> Site:
    """Refits one site's scales, maps and probes. In a subspace, the parts must give its coordinates."""
    here, facts = cell.about("fitted").about(f"site {name}"), cell.bundle("fitted").facts["sites"][name]
    acting, rounding = acting_actions(train), reduced.rounding if reduced else None
    scales, scored = check_scales(train, name, facts, acting, cell.gates["least_step"], rounding, here)
    maps = MapAudit(cell, name, train, dev, scales, here).run(scored, scaffold)
    if not train.variables.width:
        here.require(not facts["probes"], "holds probes, though there is no state to read")
        return Site(name, scales, scored, maps, None, [], reduced)
    probes = Probes(cell, facts, _sample(train, name), _sample(dev, name), False, here)
    changes = changing(probes.variables, train)
    return Site(
        name, scales, scored, maps, probes, [not changes[each.places].any() for each in probes.space.judged], reduced
    )


def _sample(part: Forest, site: str) -> Sample:
    """All of a part's rows without a scaffold, as points to be read."""
    rows = np.flatnonzero(part.plain)
    return Sample(part, rows_of(part.site(site), rows), rows)


def probe_table(site: Site, part: Forest, held: Held | None = None) -> pl.DataFrame:
    """Each row's state with the probes' readings; empty without a state. That of a `held` part must be the stored."""
    if site.probes is None:
        return pl.DataFrame()
    sample, name = _sample(part, site.name), f"probe/{site.name}"
    columns: dict[str, Array | Bounded] = {"row": sample.rows, "unit": part.unit[sample.rows]}
    columns["state"] = Bounded.within(site.probes.states(part)[sample.rows], 1e-12)
    for kind, column in (("true", "read"), ("permuted", "permuted_read")):
        claimed = held.stored(name, column, slice(0, len(sample.rows))) if held else None
        columns[column] = site.probes.read(kind, sample.points, 1e-12 * site.scales.norm, claimed)
    return held.settle_columns(name, columns) if held else as_frame(columns)


def state_available(
    stage: Stage,
    cell: Cell,
    site: Site,
    part: Forest,
    table: pl.DataFrame,
    excusable: list[bool] | None = None,
    train: Forest | None = None,
) -> None:
    """Adds the checks of the state's level, on all of a part's rows and in each stratum.

    `table` has the probe's readings of `part`. With `train`, each of its strata must be there.
    """
    if site.probes is None or table.is_empty():
        stage.untestable(AVAILABLE, "probe")
        return
    space = site.probes.space.excusing(excusable or site.still)
    check_level(stage, cell.gates, space, table, "paper")
    for column in cell.protocol["strata"]:
        tags = part.text(column).gather(table["row"])
        present = set(tags.drop_nulls().unique())
        due = set() if train is None else set(train.text(column).filter(train.plain).drop_nulls().unique())
        for tag in sorted(present | due):
            if tag in present:
                score = check_level(stage, cell.gates, space, table.filter(tags == tag), "ours", {column: tag})
                stage.measure(f"probe.{column}.{tag}", score)
            else:
                stage.untestable(AVAILABLE, "probe", {column: tag}, "ours")


def readable(stage: Stage) -> bool:
    """Whether every check of the level has a value that meets its gate. A stored value stands where it agrees."""
    stored = ((check, stage.claimed.check(AVAILABLE, check.name, check.scope)) for check in stage.checks[AVAILABLE])
    return all(
        passes_by_value(Check.model_validate(theirs) if theirs and agrees(theirs["value"], check.value) else check)
        for check, theirs in stored
    )


def causal_use(stage: Stage, cell: Cell, part: Forest, patches: pl.DataFrame | None, here: Findings) -> None:
    """Adds the checks of `causal_use`: the target's activations move the answer more than a wrong donor's."""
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
        """Each unit's mean margin with one donor, less that with another."""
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
    """Checks the patches' flips against their margins, and records how often each donor flips the answer."""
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
    """Checks that the patched rows are of the kind that the method draws, and as many."""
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


def choose_primary(cell: Cell, sites: list[Site], dev: Forest) -> list[str]:
    """The name of the site that dev selects, and then of any that ties with it up to rounding."""
    if cell.protocol["site"] is not None or len(sites) == 1:
        return [cell.protocol["site"] or sites[0].name]
    losses = []
    for site in sites:
        if site.probes is None:
            losses.append(site.dev_error())
            continue
        stage = Stage(claimed=Claimed.outcome("causal_use", cell.bundle("fitted").facts["primary"] == site.name))
        state_available(stage, cell, site, dev, probe_table(site, dev))
        if readable(stage) and "answer_logits" in dev.bundle.arrays:
            patches: pl.DataFrame | None = cell.bundle("fitted").tables.get(f"patches/{site.name}")
            causal_use(stage, cell, dev, patches, cell.about("fitted").about(f"site {site.name}"))
            if stage.passes("causal_use"):
                return [site.name]
        losses.append(-stage.metrics["probe.accuracy"] if "probe.accuracy" in stage.metrics else None)
    known = np.array([np.inf if loss is None else loss for loss in losses])
    best = int(known.argmin())
    near = np.flatnonzero((known != known[best]) & (known <= known[best] + 1e-12))
    return [sites[place].name for place in (best, *near)]


def check_answers(part: Forest, here: Findings) -> None:
    """Checks that each of the model's stored answers is that of its largest logit."""
    logits = part.bundle.arrays.get("answer_logits")
    if logits is not None and logits.size:
        largest = pl.Series(part.bundle.facts["answers"]).gather(logits.argmax(axis=1))
        here.require(largest.eq_missing(part.table["model_answer"]).all(), "a model_answer is not the largest logit")


def choose_scaffold(train: Forest, dev: Forest) -> str | None:
    """The scaffold of undoing prompts on which the model answers best; None if there is none."""
    part = dev if dev.table.height else train
    names = train.text("tag_scaffold").drop_nulls().unique().sort()
    return max(names, key=lambda name: part.accuracy(np.flatnonzero(part.in_scaffold(name))) or 0.0, default=None)


def behaviour(stage: Stage, cell: Cell, test: Forest) -> None:
    """Adds the checks of `behaviour`: the model answers rightly in each condition."""
    rows = np.flatnonzero(test.plain & test.text("answer").is_not_null().to_numpy())
    if not test.has_answers or not len(rows):
        stage.untestable("behaviour", "accuracy")
        return
    by_depth = pl.Series(_BY_DEPTH).gather(test.depth.clip(max=3))
    conditions = test.text("tag_condition").fill_null(by_depth).gather(rows)
    for condition in conditions.unique().sort():
        accuracy = test.accuracy(rows[(conditions == condition).to_numpy()])
        origin: Origin = "paper" if condition in _BY_DEPTH else "ours"
        stage.measure(f"behaviour.{condition}", accuracy)
        stage.check("behaviour", "accuracy", accuracy, ">=", cell.gates["behaviour"], origin, {"condition": condition})
    stage.measure("behaviour.accuracy", test.accuracy(rows))
    if len(mass := test.text("answer_mass").filter(test.plain).drop_nulls()):
        stage.measure("behaviour.answer_mass", mass.to_numpy().mean())
