"""Diagnostics that ask whether a map belongs to the action, or to the words and entities of a prompt."""

import itertools
from statistics import median

import numpy as np

from latentcert.checks.arrays import Floats
from latentcert.checks.exhibits import Row, Table, dots
from latentcert.checks.resampling import stable_hash, stream
from latentcert.inputs.forest import Forest
from latentcert.method import SPLITS, Explanation, NotApplicable
from latentcert.trajectories.closure.diagnostics.context import (
    ByAction,
    DiagnosticContext,
    Steps,
    done,
    figure,
    finding,
    mean,
    required,
)
from latentcert.trajectories.closure.diagnostics.refits import FOLDS, cross_fit
from latentcert.trajectories.closure.evidence import read_score
from latentcert.trajectories.closure.language_model import LiveLanguageModel, Rewording
from latentcert.trajectories.closure.maps import ActionMap

TEMPLATE = "tag_template"
_MOST_TEMPLATES = 12

_STRATUM, _CONFLICT = "tag_stratum", "conflict"
_LAST_TOKENS = 16
_GAPS = (16, 64)
"""How many neutral tokens `lexical` puts between the action and the query."""

_MOST_ENTITIES, _LEAST_ENTITIES = 7, 4
_MOST_ENTITY_ROWS, _LEAST_ENTITY_ROWS = 80, 10
_DOMINANT_RATIO = 0.85
"""Above this ratio of the error within an entity to that across entities, the maps count as the action's."""

Errors = dict[str, float]
"""Action → its one-step error."""
ByEntity = dict[str, dict[str, Steps]]
"""Entity → action → the same number of steps."""


def held_template(context: DiagnosticContext) -> Explanation:
    """Give the one-step error on each template of wording when the maps were fitted without it."""
    usual = required(mean(context.errors(context.maps, context.steps("test")).values()))
    errors = {}
    if isinstance(live_model := context.cell.live_model, Rewording):
        held = context.projected(
            live_model.reworded("test", "held_template", context.opened.scheduler), context.test.roots_only
        )
        errors["new_template"] = mean(context.errors(context.maps, _steps_of(context, held, context.site)).values())
    for name in _templates(context):
        maps = context.select_each(_worded(context, "train", name, False), _worded(context, "dev", name, False))
        errors[f"without.{name}"] = mean(context.errors(maps, _worded(context, "test", name)).values())
    worst = required(
        max(filter(None, errors.values()), default=None), f"It needs a {TEMPLATE} column with two or more values."
    )
    findings = []
    if worst >= max(context.gate, 1.25 * usual):
        text = (
            f"The maps depend on the wording: the error rises from {usual:.3g} to {worst:.3g} on a template that "
            "they never saw."
        )
        findings.append(
            finding(0.5 * (1 - usual / worst), text, "Fit on more templates, and hold templates out as groups.")
        )
    shown = {"fitted templates": usual} | errors
    panel = dots("one-step error", list(shown), {"map": list(shown.values())}, context.gate)
    return done(
        f"The one-step error is {usual:.3g} on the fitted templates, and up to {worst:.3g} on a held one.",
        {"fitted_templates": usual} | errors,
        figure(
            "held-template",
            "Held templates",
            "Each row after the first scores a template that its maps never saw.",
            panel,
        ),
        findings=findings,
    )


def template_translation(context: DiagnosticContext) -> Explanation:
    """Compare the maps' one-step error with that of one fixed shift for each action and template."""
    if not (names := _templates(context)):
        raise NotApplicable(f"It needs a {TEMPLATE} column with two or more values.")
    errors: list[float] = []
    for name in names:
        stacked = {action: steps.stacked() for action, steps in _worded(context, "train", name).items() if len(steps)}
        shifts = {action: context.fitter(array).translation(moves) for action, (array, moves) in stacked.items()}
        errors += context.errors(shifts, _worded(context, "test", name)).values()
    shifted = required(mean(errors), "No template of the test rows is in the training rows.")
    usual = required(mean(context.errors(context.maps, context.steps("test")).values()))
    findings = []
    if usual < context.gate and shifted < context.gate <= (
        context.found.metrics.get("one_step.control.translation") or 0.0
    ):
        text = f"One fixed shift for each action and template reaches {shifted:.3g}, against {usual:.3g} for the maps."
        findings.append(
            finding(
                0.4, text, "Read the one-step result as mostly a choice among templates, not as dynamics of the state."
            )
        )
    return done(
        f"A translation for each action and template has an error of {shifted:.3g}; the maps have {usual:.3g}.",
        {"per_template_translation": shifted, "maps": usual},
        findings=findings,
    )


def _templates(context: DiagnosticContext) -> list[str]:
    """The first few names of templates among the test rows. Empty unless there are at least two."""
    names = context.test.table[TEMPLATE].drop_nulls().unique().sort().to_list() if context.test.has(TEMPLATE) else []
    return names[:_MOST_TEMPLATES] if len(names) > 1 else []


def _worded(context: DiagnosticContext, part: str, template: str, inside: bool = True) -> ByAction:
    """A part's steps that are worded in this template or, if not `inside`, in any other."""
    tags = context.parts[part].table[TEMPLATE].eq_missing(template).to_numpy()
    return {action: steps[tags[steps.rows[:, 1]] == inside] for action, steps in context.steps(part).items()}


def _steps_of(context: DiagnosticContext, forest: Forest, site: str) -> dict[str, Steps]:
    """A sample of each scored action's steps in any forest, with repeated starts left in."""
    return {a: Steps.of(forest.at(site), moves) for a, moves in forest.steps().items() if a in context.fit.scored}


def lexical(context: DiagnosticContext) -> Explanation:
    """Say whether the prompt's last words, and not the state, could carry the one-step result."""
    live_model, sites = context.cell.live_model, context.fitted.sites
    probes = {site: _conflict_probe(context, site) for site in sites}
    if not isinstance(live_model, LiveLanguageModel) and probes[context.site] is None:
        raise NotApplicable(f'It needs a live language model, or rows whose {_STRATUM} is "{_CONFLICT}".')
    # With a position for each row, a text's last words need not be those before its token.
    ends_there = not context.test.has("position")
    tokens = _token_errors(context, live_model) if isinstance(live_model, LiveLanguageModel) and ends_there else {}
    gaps = _gap_errors(context, live_model) if isinstance(live_model, Rewording) else {}

    def passes(errors: Errors) -> bool:
        """Whether every scored action has an error, and all are under the one-step gate."""
        return len(errors) == len(context.fit.scored) and max(errors.values()) < context.gate

    def label(site: str) -> str:
        """The label that says whether the words suffice at this site, are excluded, or neither."""
        if passes(tokens):
            return "LEXICAL_CARRIER_SUFFICES"
        holds_state = (probes[site] or 0.0) >= context.cell.gates.probe
        excluded = holds_state and site in gaps and all(map(passes, gaps[site].values()))
        return "LEXICAL_ROLE_EXCLUDED" if excluded else "LEXICAL_ROLE_UNRESOLVED"

    figures = {
        site: {"conflict_probe": probes[site]}
        | {f"gap_{gap}": mean(each.values()) for gap, each in gaps.get(site, {}).items()}
        for site in sites
    }
    metrics = {f"{site}.{name}": value for site, each in figures.items() for name, value in each.items()} | {
        "token_carrier": mean(tokens.values())
    }
    stated = {
        "the probe on conflicts": probes[context.site],
        "the token-only error": metrics["token_carrier"],
        f"the error after {_GAPS[-1]} neutral tokens": figures[context.site].get(f"gap_{_GAPS[-1]}"),
    }
    summary = (
        f"At {context.site}, "
        + "; ".join(f"{n} is {'not measured' if v is None else format(v, '.3g')}" for n, v in stated.items())
        + "."
    )
    findings = []
    if passes(tokens):
        text = (
            f"The last {_LAST_TOKENS} input embeddings alone meet the one-step gate ({metrics['token_carrier']:.3g})."
        )
        findings.append(
            finding(
                0.55,
                text,
                "Put neutral text between the action and the query, so that the words cannot carry the result.",
            )
        )
    columns = ["site", *(name.replace("_", " ") for name in figures[context.site]), "label"]
    rows: list[Row] = [[site, *each.values(), label(site)] for site, each in figures.items()]
    caption = "Gap columns give the one-step error with that many neutral tokens before the query."
    return done(
        summary,
        metrics,
        Table(name="lexical", title="Lexical controls", caption=caption, columns=columns, rows=rows),
        findings=findings,
        label=label(context.site),
    )


def _conflict_probe(context: DiagnosticContext, site: str) -> float | None:
    """The probe's score at a site on the test rows whose stratum is `conflict`. None without such rows."""
    rows = context.found.tables.get(f"probe/{site}")
    if rows is None or not context.test.has(_STRATUM):
        return None
    return read_score(rows.filter(context.test.table[_STRATUM].gather(rows["row"]).eq_missing(_CONFLICT)), "read")


def _token_errors(context: DiagnosticContext, live_model: LiveLanguageModel) -> Errors:
    """Each action's one-step error with the mean of the last input embeddings as the representation."""
    parts = []
    for part in SPLITS:
        embedded = live_model.embed(
            context.parts[part].table["text"].to_list(), _LAST_TOKENS, context.opened.scheduler
        ).astype(np.float64)
        parts.append(
            {
                a: Steps(embedded[s.rows[:, 0]], embedded[s.rows[:, 1]], s.inputs, s.rows)
                for a, s in context.steps(part).items()
            }
        )
    return context.fresh_errors(*parts)


def _gap_errors(context: DiagnosticContext, live_model: Rewording) -> dict[str, dict[int, Errors]]:
    """Each action's one-step error, by site and then by gap: the number of neutral tokens before the query.

    The gap 0 is scored on the same contexts as the others, which may be fewer than all.
    """
    told = {
        gap: [
            context.projected(live_model.reworded(part, f"gap_{gap}", context.opened.scheduler), True)
            for part in SPLITS
        ]
        for gap in _GAPS
    }
    errors = {}
    for site in context.fitted.sites:
        plain = []
        for part, forest in zip(SPLITS, told[_GAPS[0]], strict=True):
            kept = context.parts[part].table["id"].is_in(forest.table["id"].implode()).to_numpy()
            plain.append(
                {action: s[kept[s.rows[:, 1]]] for action, s in _steps_of(context, context.parts[part], site).items()}
            )
        errors[site] = {0: context.fresh_errors(*plain)} | {
            gap: context.fresh_errors(*(_steps_of(context, forest, site) for forest in forests))
            for gap, forests in told.items()
        }
    return errors


def entity_conditioning(context: DiagnosticContext) -> Explanation:
    """Compare maps fitted within one entity (a `group`) with maps that must transfer across entities."""
    cells = _entity_steps(context)
    within = required(
        mean(cross_fit(context, a, steps, np.arange(len(steps))) for own in cells.values() for a, steps in own.items())
    )
    across = required(mean(_across(context, cells, start) for start in range(len(cells))))
    maps = {}
    for name, own in cells.items():
        for action, steps in own.items():
            array, moves = steps.stacked()
            maps[name, action] = context.fitter(array).refit(moves, context.fit.map(action).penalty or 0.0, None)
    centre = np.mean([fitted.displacement.centre for fitted in maps.values()], axis=0)
    apart = [
        median(
            _distance(maps[a], maps[b], centre, context.fit.scales.spread)
            for a, b in itertools.combinations(maps, 2)
            if a[same] == b[same]
        )
        for same in (1, 0)
    ]
    # The floor keeps two rounding errors from having a ratio.
    ratio = (within + 1e-6) / (across + 1e-6)
    dominant = ratio > _DOMINANT_RATIO and apart[0] < apart[1]
    findings = []
    if ratio <= _DOMINANT_RATIO and across >= context.gate:
        text = (
            f"Maps fitted within an entity reach {within:.3g}, and across entities {across:.3g}: they depend on "
            "the entity."
        )
        findings.append(
            finding(
                1 - ratio, text, "Train on more entities, or give the entity's features to a predictor of your own."
            )
        )
    return done(
        f"Over {len(cells)} entities at equal rows, the error is {within:.3g} within one and {across:.3g} across "
        f"them. Maps lie {apart[0]:.3g} apart for one action on two entities, "
        f"and {apart[1]:.3g} for two actions on one.",
        {
            "within": within,
            "across": across,
            "ratio": ratio,
            "distance.across_entities": apart[0],
            "distance.across_actions": apart[1],
        },
        findings=findings,
        label="ACTION_DOMINANT_GEOMETRY" if dominant else "ACTION_DOMINANCE_NOT_SHOWN",
    )


def _entity_steps(context: DiagnosticContext) -> ByEntity:
    """Sample equally many steps of each action for each of a few entities, from all splits."""
    cells: ByEntity = {}
    for part in SPLITS:
        for action, steps in context.steps(part).items():
            groups = context.parts[part].table["group"].gather(steps.rows[:, 0]).to_numpy()
            for group in np.unique(groups):
                cells.setdefault(group, {})[action] = steps[groups == group]
    sizes = {name: min(len(own.get(action, ())) for action in context.fit.scored) for name, own in cells.items()}
    names = sorted(
        (name for name in cells if sizes[name] >= _LEAST_ENTITY_ROWS),
        key=lambda n: stable_hash(context.cell.seed, "entity", n),
    )[:_MOST_ENTITIES]
    if len(names) < _LEAST_ENTITIES or len(context.fit.scored) < 2:
        raise NotApplicable(
            f"It needs two or more discrete actions, and {_LEAST_ENTITIES} groups with {_LEAST_ENTITY_ROWS} steps "
            "of each."
        )
    rows = min(_MOST_ENTITY_ROWS, *(sizes[name] for name in names)) // FOLDS * FOLDS
    return {
        name: {
            a: s[stream(context.cell.seed, "entity-rows", name).permutation(len(s))[:rows]]
            for a, s in cells[name].items()
        }
        for name in names
    }


def _across(context: DiagnosticContext, cells: ByEntity, start: int) -> float | None:
    """The one-step error across entities in one cyclic split: one selects, two are held out, and the rest fit.

    It fits and selects on as many rows as the cross-fit within an entity does.
    """
    *fitting, chooser, first, second = (cells[name] for name in np.roll(list(cells), start))
    errors: list[float] = []
    for action in context.fit.scored:
        fold = len(chooser[action]) // FOLDS
        pooled = Steps.joined([own[action] for own in fitting])
        in_turn = np.arange(len(pooled)).reshape(len(fitting), -1).T.ravel()
        fitted = context.select(pooled[in_turn[: (FOLDS - 2) * fold]], chooser[action][:fold])
        errors += context.errors({action: fitted}, {action: Steps.joined([first[action], second[action]])}).values()
    return mean(errors)


def _distance(one: ActionMap, other: ActionMap, centre: Floats, spread: float) -> float:
    """The distance between two maps: of their matrices in the Frobenius norm, and of where they send `centre`."""
    left = np.hstack([one.displacement.left, -other.displacement.left])
    right = np.vstack([one.displacement.right, other.displacement.right])
    matrices = max(float(np.sum(left.T @ left * (right @ right.T))), 0.0)
    return float(np.sqrt(matrices + np.square((one(centre) - other(centre)) / spread).sum()))
