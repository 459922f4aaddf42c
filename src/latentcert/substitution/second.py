"""What version 2 adds to each stage: intervals, baselines, a verdict for each pair of sensors, and caveats."""

import itertools
from collections.abc import Sequence

import numpy as np
import polars as pl

from latentcert.checks.arrays import same_answers
from latentcert.checks.check import Interval, advised, all_pass, any_fail
from latentcert.checks.exhibits import Row, Table
from latentcert.checks.findings import Findings
from latentcert.checks.records import Check, Verdict
from latentcert.checks.resampling import figure_interval
from latentcert.checks.verdicts import Rule, decide
from latentcert.errors import IntegrityError
from latentcert.substitution import figures as exhibits
from latentcert.substitution import scoring
from latentcert.substitution.accuracy import accuracy_checks
from latentcert.substitution.caveats import add_caveats
from latentcert.substitution.fitting import branches
from latentcert.substitution.held import Held
from latentcert.substitution.settings import OpenedSubstitution


def _ratio_interval(rows: pl.DataFrame, above: str, below: str, seed: int) -> Interval:
    terms = [rows[name].to_numpy() for name in (above, below)]
    return figure_interval(np.divide, terms, rows["group"].rank("dense").to_numpy(), seed)


def _with(made: Check, interval: Interval) -> Check:
    return made if made.passed is None else made.model_copy(update={"interval": interval})


def score_development(opened: OpenedSubstitution) -> Findings:
    found = scoring.score_development(opened)
    if opened.cell.unseal == "if-ready" and len(opened.parts["train"].facts["modalities"]) > 2:
        advice = 'To judge each pair of sensors all the same, set unseal = "always".'
        found.checks["development"] = advised(found.checks["development"], advice)
    return found


def score_evidence(opened: OpenedSubstitution) -> Findings:
    # In the process that fitted them, the compilers are those very ones. Elsewhere they are fitted again, alike.
    for fold in scoring.held_of(opened).folds:
        for name, answers in fold.ask_own("dev").items():
            if not same_answers(answers, opened.fitted.arrays[name]):
                raise IntegrityError(
                    "The compiler was fitted in another process, and answers differently when fitted again here. "
                    "Seed it, or run with one worker, into a new folder."
                )
    found = scoring.score_evidence(opened)
    if (rows := found.tables.get("distances")) is not None:
        pairs = {f"{a}, {b}": own for (a, b), own in rows.partition_by("a", "b", as_dict=True).items()}
        for index, made in enumerate(checks := found.checks["agreement"]):
            own, control = pairs[made.scope["pair"]], made.name.removeprefix("same_under_")
            if ratio := _ratio_interval(own, "same", control, opened.cell.seed):
                scale = float(own[control].to_numpy().mean())
                checks[index] = _with(made, (scale * ratio[0], scale * ratio[1]))
    return found


def score_responses(rules: Sequence[Rule], opened: OpenedSubstitution) -> Findings:
    found, held = scoring.score_responses(opened), scoring.held_of(opened)
    for index, made in enumerate(checks := found.checks["accuracy"]):
        if made.name == "nmmse":
            modality, panel = made.scope["modality"], made.scope["panel"]
            rows = found.tables["errors"].filter(modality=modality, panel=int(panel))
            checks[index] = _with(made, interval := _ratio_interval(rows, "error", "population", opened.cell.seed))
            names = (f"nmmse.test.{modality}.{panel}.{end}" for end in ("low", "high"))
            found.metrics |= dict(zip(names, interval or (None, None), strict=True))
    if errors := found.values_of("accuracy", "nmmse").values():
        least, most = (f"{max(1 - error, 0):.0%}" for error in (max(errors), min(errors)))
        explained = f"The branches explain {least} to {most} of the variation among unseen entities."
        found.remarks["accuracy"] = explained
        found.remarks["substitution"] = f"{explained} {found.remarks['substitution']}".strip()
    stages = {**opened.earlier, "test_responses": found}
    claims = decide(rules, {name: each for stage in stages.values() for name, each in stage.checks.items()}, stages, {})
    add_caveats(opened, held, claims, found)
    metrics = opened.earlier["development"].metrics | found.metrics
    found.exhibits[0] = exhibits.nmmse_figure(opened.cell, branches(opened.parts["train"]), metrics)
    _add_pairs(opened, held, found)
    return found


def _add_pairs(opened: OpenedSubstitution, held: Held, found: Findings) -> None:
    """The headline's rule, on the checks of two sensors alone."""
    modalities = opened.parts["train"].facts["modalities"]
    singly = [*opened.earlier["development"].checks["development"], *found.checks["accuracy"]]
    if len(modalities) < 3:
        return
    centred = accuracy_checks(opened.cell, held.responses("test", without_offsets=True))
    rows: list[Row] = []
    for a, b in itertools.combinations(modalities, 2):
        checks = [made for made in singly if made.scope["modality"] in (a, b)]
        pair = f"{a}, {b}"
        checks += [c for c in opened.earlier["test_evidence"].checks["agreement"] if c.scope.get("pair", pair) == pair]
        verdict = (
            Verdict.NOT_SUPPORTED if any_fail(checks) else Verdict.SUPPORTED if all_pass(checks) else Verdict.UNTESTABLE
        )
        found.metrics[f"pair.{a}.{b}"] = float(verdict == Verdict.SUPPORTED)
        offset = verdict == Verdict.SUPPORTED and not all_pass(c for c in centred if c.scope["modality"] in (a, b))
        failing = ", ".join(dict.fromkeys(made.name for made in checks if not made.passed))
        rows.append([pair, str(verdict), failing, "offset_only" if offset else ""])
    verdicts = "; ".join(f"{pair} is {verdict}" for pair, verdict, *_ in rows)
    found.notes.append(f"Of the pairs of sensors, {verdicts}.")
    caption = "No correction is made for the number of pairs, so confirm the one that you pick on new entities."
    columns = ["pair", "verdict", "checks that do not pass", "caveat"]
    found.exhibits.append(
        Table(name="pairs", title="Each pair of sensors", caption=caption, columns=columns, rows=rows)
    )
