"""Records built for the tests: a typical study, a large sweep, and one full of awkward names."""

import math

from latentcert.checks.exhibits import ClaimMargins, Dots, Figure, Gate, Grid, Lines, Margin, Margins, Series, Table
from latentcert.checks.records import Check, Claim, Verdict
from latentcert.stored.records import CellResult, CertificateRecord, Diagnostic, Dossier, Event, Finding, GateChange

SUPPORTED, NOT_SUPPORTED, UNTESTABLE, NOT_TESTED = Verdict
ACTIONS = ["fill_red", "fill_green", "fill_blue", "fill_yellow", "drain"]
AWKWARD = ["<script>", "[/bold]", r"$\frac$", "=1+1", "a\x1b[2Jb\x00", "注ぐ", "_first", "url(#a)"]


def check(value, threshold=0.5, **changes):
    passed = None if value is None else value < threshold
    fields = {"name": "error", "origin": "paper", "op": "<", "passed": passed}
    return Check(value=value, threshold=threshold, **fields | changes)


def undecided():
    """A certificate whose `one_step` has a check that passes, and one whose interval holds its gate."""
    doubtful = check(0.45, interval=(0.4, 0.53), passed=None, form="percent", scope={"where": "x > 2 and " * 20})
    return certificate(claims=_claims() | {"one_step": claim(UNTESTABLE, checks=[check(0.49), doubtful])})


def claim(verdict, question="Does it hold?", reason="Because of the figures.", **changes):
    fields = {"requires": [], "checks": [], "paper_verdict": verdict}
    return Claim(verdict=verdict, question=question, reason=reason, **fields | changes)


def figure(*panels, name="figure", title="A figure", caption="What it shows."):
    return Figure(name=name, title=title, caption=caption, panels=list(panels))


def _claims():
    needs = ["informative"]
    errors = [0.31, 0.28, 0.35, 0.41, 0.519]
    return {
        "informative": claim(
            SUPPORTED,
            "Do the actions move the representation at all?",
            "Steps move it by 240 times its rounding noise.",
            checks=[check(0.004, name="rounding", origin="ours")],
        ),
        "behaviour": claim(
            UNTESTABLE,
            "Does the model itself answer correctly?",
            "The table has no answer column. Add one to test this.",
            requires=needs,
            checks=[check(None, note="Add an answer column.")],
        ),
        "one_step": claim(
            NOT_SUPPORTED,
            "Does one affine map for each action predict the next representation?",
            "The error for drain is 0.519, and the gate is under 0.5.",
            requires=needs,
            paper_verdict=SUPPORTED,
            checks=[check(error, scope={"action": name}) for name, error in zip(ACTIONS, errors, strict=True)],
        ),
        "inverse": claim(
            NOT_TESTED, "Does undoing an action lead back?", "It requires one_step.", requires=["one_step"]
        ),
        "closure": claim(
            NOT_SUPPORTED,
            "Can actions be carried out inside the representation, one after another?",
            "One of five actions, drain, is not predicted well enough on containers that were held out.",
            requires=needs,
            parts=["one_step"],
        ),
    }


def certificate(**changes):
    findings = [
        Finding(weight=0.4, text="The error was still falling at 150 rows.", advice="Double the contexts."),
        Finding(weight=0.9, text="A kernel map reaches 0.21 on drain.", advice="Try a later site."),
    ]
    fields = {
        "release": "0.2.0",
        "certificate": "closure",
        "title": "Alchemy on a small language model",
        "digest": "3fa9" * 16,
        "headline": "closure",
        "standing": "first_look",
        "unsealed": True,
        "claims": _claims(),
        "metrics": {"probe.accuracy": 0.93, "one_step.relative": 0.3738, "causal.effect": -1.5e-7},
        "gates_changed": {"probe_accuracy": GateChange(default=0.8, value=0.75)},
        "cells": [],
        "events": {
            "E": Event(status="OBSERVED", meaning="The state is readable", time=64000, replicates={"0": 64000}),
            "K": Event(status="RIGHT_CENSORED", meaning="Maps compose", time=None, replicates={"0": None}),
        },
        "diagnostics": {
            "learning_curve": Diagnostic(
                status="done", summary="More rows would help.", label="DATA_LIMITED", findings=findings
            ),
            "lexical": Diagnostic(status="not_applicable", summary="It needs a live model."),
        },
        "notes": ["Three test sources repeat a training source and were left out."],
    }
    return CertificateRecord(**fields | changes)


def dossier(**changes):
    errors = Dots(
        title="One step",
        axis="Relative error",
        categories=ACTIONS,
        series=[
            Series(name="fitted map", values=[0.31, 0.28, 0.35, 0.41, 0.519]),
            Series(name="translation", values=[0.7, 0.72, 0.66, None, 0.8], role="control"),
            Series(name="identity", values=[1] * 5, role="control"),
        ],
        gates=[Gate(label="gate", value=0.5)],
    )
    pairs = Grid(
        title="Two steps",
        axis="Relative error",
        rows=ACTIONS,
        columns=ACTIONS,
        values=[[None if a == b else 0.3 + a * 0.1 + b * 0.03 for b in range(5)] for a in range(5)],
    )
    rows = [10, 20, 40, 80, 150]
    curve = Lines(
        x_axis="Training rows",
        axis="Relative error",
        log_x=True,
        series=[
            Series(name="fitted map", x=rows, values=[0.9, 0.7, 0.55, 0.45, 0.37]),
            Series(name="translation", x=rows, values=[0.8, 0.75, 0.73, 0.72, 0.72], role="control"),
            Series(name="ceiling", x=rows, values=[0.1, 0.12, 0.15, 0.18, 0.2], role="truth"),
        ],
        gates=[Gate(label="gate", value=0.5)],
    )
    sites = Table(
        name="sites",
        title="Every site",
        caption="Test rows.",
        columns=["site", "probe", "effect", "one step"],
        rows=[["h3", 0.31, -0.0003, "NOT_SUPPORTED"], ["h23", 0.93, None, "SUPPORTED"]],
    )
    fields = {
        "methods": "We fitted one ridge map for each action on 150 contexts and scored it on 60 others.",
        "limits": ["It does not show that the model uses these maps."],
        "exhibits": [figure(errors, pairs, name="errors", title="Errors on held-out containers"), sites],
        "diagnostic_exhibits": {"learning_curve": [figure(curve, name="curve", title="Error against rows")]},
        "provenance": {"latentcert": "0.1.0", "Time": "94 s"},
    }
    return Dossier(**fields | changes)


def sweep():
    """400 cells, and a claim whose only failed check comes last of 300."""
    cells = [
        CellResult(
            settings={"seed": index % 20, "source.stress": index // 20 / 8} if index else {"sites": ["h4"]},
            primary=index == 0,
            unsealed=index % 50 != 1,
            claims={
                "one_step": claim(list(Verdict)[index % 4]),
                "closure": claim(list(Verdict)[index >= 100]),
            },
            metrics={"error": index / 400},
        )
        for index in range(400)
    ]
    checks = [check(0.1 if index < 299 else 0.50004, scope={"cell": f"c{index}"}) for index in range(300)]
    return certificate(cells=cells, claims=_claims() | {"one_step": claim(NOT_SUPPORTED, checks=checks)})


def awkward():
    """Every field that can hold a user's text holds the awkward names."""
    words = " ".join([*AWKWARD, "W" * 90])
    series = [Series(name=name, values=[index] * len(AWKWARD)) for index, name in enumerate(AWKWARD)]
    square = [list(range(len(AWKWARD)))] * len(AWKWARD)
    exhibits = [
        figure(
            Dots(title=words, axis=words, categories=AWKWARD, series=series, gates=[Gate(label=words, value=1)]),
            Lines(x_axis=words, axis=words, series=series),
            Grid(rows=AWKWARD, columns=AWKWARD, values=square, legend=AWKWARD),
            title=words,
            caption=words,
        ),
        Table(name="names", title=words, caption=words, columns=AWKWARD, rows=[AWKWARD, [words] * len(AWKWARD)]),
    ]
    checks = [check(1, scope={words: words}, note=words, measure=words)]
    claims = {"closure": claim(NOT_SUPPORTED, words, words, checks=checks)}
    finding = Finding(weight=1, text=words, advice=words)
    record = certificate(
        title=words,
        claims=claims,
        metrics={words: 1},
        notes=[words],
        caveats={"weak": words},
        gates_changed={words: GateChange(default=1, value=2)},
        events={words: Event(status="OBSERVED", meaning=words, time=1, replicates={words: 1})},
        cells=[CellResult(settings={words: words}, primary=True, unsealed=True, claims=claims, metrics={})],
        diagnostics={"lexical": Diagnostic(status="failed", summary=words, label=words, findings=[finding])},
    )
    return record, dossier(methods=words, exhibits=exhibits, diagnostic_exhibits={}, provenance={words: words})


def extreme_panels():
    def many(count, length):
        roles = ["subject", "control", "truth", "subject", "control", "subject"]
        return [
            Series(name=f"series {s}", values=[math.sin(s + at / 9) for at in range(length)], role=roles[s % 6])
            for s in range(count)
        ]

    def dots(*values, **more):
        names = [f"case {index}" for index in range(len(values))]
        return Dots(axis="Value", categories=names, series=[Series(name="map", values=list(values))], **more)

    states = [f"state {index}" for index in range(120)]
    long = [f"pour the second beaker into the third one and then stir it well, variant {n}" for n in range(100)]
    close = Margin(label=long[0], value="0.12345678901234566", gate="< 0.12345678901234568", margins=[(0, None)])
    absent = Margin(label=long[1], value="300 not computed", gate="", margins=[])
    return [
        Margins(claims=[ClaimMargins(name=long[0], verdict=NOT_SUPPORTED, side_branch=True, rows=[close, absent])]),
        dots(0, 1e-16, 1e-3, None, 40, log=True),
        dots(0, 0, log=True),
        dots(-3, 0, 1e-4, 500, log=True),
        dots(0, 0.2, 0.4, log=True),
        dots(None),
        dots(1e6, 1e6 + 0.002),
        dots(3e-31, 8e-31),
        Dots(axis="Value", categories=[], series=[]),
        Lines(x_axis="Step", axis="Value", series=[Series(name="none", values=[])], log=True, log_x=True),
        Lines(x_axis="Step", axis="Value", series=many(12, 200), log_x=True),
        Grid(rows=[], columns=[], values=[]),
        Grid(rows=["a"], columns=["b"], values=[[0]]),
        Grid(rows=states[:3], columns=list("abcd"), values=[[0, 1, 2, 3]] * 3, legend=list(Verdict)),
        Grid(axis="Gain", rows=states, columns=states, values=[one.values for one in many(120, 120)]),
        Grid(axis=long[0], rows=long[:2], columns=long[:30], values=[one.values for one in many(2, 30)]),
        Grid(rows=long[:1], columns=long[:2], values=[[1, 2]]),
        Dots(axis=long[0], categories=long[:2], series=[Series(name=long[0], values=[-1.25e-5, -1.2e-5])]),
        Dots(axis="Value", categories=long[:3], series=many(12, 3)),
        Dots(axis="Value", categories=long, series=many(2, 100)),
    ]
