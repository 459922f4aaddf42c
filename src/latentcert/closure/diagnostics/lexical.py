"""Lexical controls: could the last few words alone explain the maps?"""

import numpy as np

from latentcert.closure.diagnostics.context import DiagnosticContext
from latentcert.closure.diagnostics.results import done, finding, mean
from latentcert.closure.diagnostics.steps import Steps
from latentcert.closure.diagnostics.templates import steps_of
from latentcert.closure.evidence import read_score
from latentcert.closure.live_model import LiveLanguageModel, Rewording
from latentcert.method.contract import SPLITS, Explanation, NotApplicable
from latentcert.schema.exhibits import Row, Table

_STRATUM, _CONFLICT = "tag_stratum", "conflict"
_LAST_TOKENS = 16
_GAPS = (16, 64)

Errors = dict[str, float]


def _conflict_probe(context: DiagnosticContext, site: str) -> float | None:
    rows = context.found.tables.get(f"probe/{site}")
    if rows is None or not context.test.has(_STRATUM):
        return None
    return read_score(rows.filter(context.test.table[_STRATUM].gather(rows["row"]).eq_missing(_CONFLICT)), "read")


def _token_errors(context: DiagnosticContext, live_model: LiveLanguageModel) -> Errors:
    """The one-step protocol on the mean of the last input embeddings, which no layer has touched."""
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
    """Site → gap → errors. No gap is scored on the same contexts as the gaps, which may be fewer than all."""
    told = {
        gap: [context.seen(live_model.reworded(part, f"gap_{gap}", context.opened.scheduler), True) for part in SPLITS]
        for gap in _GAPS
    }
    errors = {}
    for site in context.fitted.sites:
        plain = []
        for part, forest in zip(SPLITS, told[_GAPS[0]], strict=True):
            kept = context.parts[part].table["id"].is_in(forest.table["id"].implode()).to_numpy()
            plain.append(
                {action: s[kept[s.rows[:, 1]]] for action, s in steps_of(context, context.parts[part], site).items()}
            )
        errors[site] = {0: context.fresh_errors(*plain)} | {
            gap: context.fresh_errors(*(steps_of(context, forest, site) for forest in forests))
            for gap, forests in told.items()
        }
    return errors


def lexical(context: DiagnosticContext) -> Explanation:
    live_model, sites = context.cell.live_model, context.fitted.sites
    probes = {site: _conflict_probe(context, site) for site in sites}
    if not isinstance(live_model, LiveLanguageModel) and probes[context.site] is None:
        raise NotApplicable(f'It needs a live language model, or rows whose {_STRATUM} is "{_CONFLICT}".')
    # With a position for each row, a text's last words need not be those before its token.
    ends_there = not context.test.has("position")
    tokens = _token_errors(context, live_model) if isinstance(live_model, LiveLanguageModel) and ends_there else {}
    gaps = _gap_errors(context, live_model) if isinstance(live_model, Rewording) else {}

    def passes(errors: Errors) -> bool:
        return len(errors) == len(context.fit.scored) and max(errors.values()) < context.gate

    def label(site: str) -> str:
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
