"""Printing a certificate or a table in the terminal. All is printed as rich `Text`, so nothing is read as markup."""

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from latentcert.checks.exhibits import Table
from latentcert.checks.reasons import digits_apart, number
from latentcert.checks.records import Claim, Verdict
from latentcert.errors import plain
from latentcert.report.text import (
    HOLDOUTS,
    STANDINGS,
    VERDICTS,
    cell_text,
    deciding_figure,
    earlier_freeze_text,
    event_text,
    model_text,
    numeric_columns,
    pairs_text,
    title,
    top_findings,
)
from latentcert.stored.records import CertificateRecord

_STYLES = {
    Verdict.SUPPORTED: "bold green",
    Verdict.NOT_SUPPORTED: "bold red",
    Verdict.UNTESTABLE: "bold yellow",
    Verdict.NOT_TESTED: "dim",
}
SUMMARY_LINES = 28
"""The most lines that a summary takes. The command adds two that say where the rest is."""
_FINDINGS_SHOWN = 2
_LABEL_WIDTH, _FACT_WIDTH, _VERDICT_WIDTH, _GAP = 24, 10, 15, 2
_MORE = "..."

Fact = tuple[str, str]
"""A short label, and the sentence that is printed beside it."""


def print_summary(certificate: CertificateRecord, console: Console) -> None:
    """Print the verdict and each claim's deciding figure, with as much of the rest as fits in `SUMMARY_LINES`."""
    holdout = HOLDOUTS[certificate.unsealed].word.lower()
    standing = f"{certificate.standing}; holdout {holdout}; judged by {certificate.judged_by}"
    opening = [*_opening_facts(certificate), ("Standing", standing)]
    # The title, the verdict and three blank lines are the others.
    room = SUMMARY_LINES - 5
    claims = _claim_rows(certificate, console, most_lines=2)
    if len(claims) + 2 * len(opening) > room:
        claims = _claim_rows(certificate, console, most_lines=1)
    opened = _shortened_to_fit(console, opening, room - len(claims))
    closed = _those_that_fit(console, _closing_facts(certificate, _FINDINGS_SHOWN), room - len(claims) - len(opened))

    console.print(_one_line(console, title(certificate), console.width, "bold"))
    verdict = _verdict(console, certificate.claims[certificate.headline].verdict)
    for rows in ([[_label(console, "Verdict".ljust(_FACT_WIDTH)), verdict], *opened], claims, closed):
        _print_rows(console, rows, one_line=True)


def print_details(certificate: CertificateRecord, console: Console) -> None:
    """Print a certificate in full: its verdict, standing, every claim with its reason, findings and notes."""
    headline = certificate.claims[certificate.headline]
    standing, holdout = STANDINGS[certificate.standing], HOLDOUTS[certificate.unsealed]
    opening = [
        *_opening_facts(certificate),
        ("Judged by", certificate.judged_by),
        ("Standing", f"{certificate.standing}. {standing.meaning}"),
        ("Holdout", f"{holdout.word}. {holdout.meaning}"),
    ]
    console.print(_text(console, title(certificate), "bold"))
    console.print(_text(console, headline.question))
    verdict = [_label(console, "Verdict"), _verdict(console, headline.verdict)]
    _print_rows(console, [verdict, *([_label(console, label), _text(console, fact)] for label, fact in opening)])
    _print_rows(
        console,
        [
            [_text(console, name), _verdict(console, claim.verdict), _text(console, _reason(claim))]
            for name, claim in certificate.claims.items()
        ],
    )
    closing = _closing_facts(certificate, None)
    _print_rows(console, [[_label(console, label), _text(console, fact)] for label, fact in closing])


def print_table(table: Table, console: Console) -> None:
    """Print a table, in several blocks of columns if it is wider than the terminal."""
    numeric = numeric_columns(table.rows, len(table.columns))
    console.print(_text(console, table.title, "bold"))
    for place, block in enumerate(_column_blocks(table, console.width)):
        shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for at in block:
            header = _text(console, table.columns[at])
            shown.add_column(header, justify="right" if numeric[at] else "left", overflow="fold")
        for row in table.rows:
            shown.add_row(*(_text(console, "-" if row[at] is None else cell_text(row[at])) for at in block))
        if place:
            console.print()
        console.print(shown)
    if table.caption:
        console.print(_text(console, table.caption, "dim"))


def _reason(claim: Claim) -> str:
    """A claim's reason, followed by the verdict of the papers' checks alone where that differs."""
    if claim.paper_verdict == claim.verdict:
        return claim.reason
    return f"{claim.reason} The papers' checks alone would have said {claim.paper_verdict}."


def _opening_facts(certificate: CertificateRecord) -> list[Fact]:
    """The facts that must be read with the verdict: its reason, pairs, caveats, changed gates, an earlier digest."""
    changed = []
    for name, change in certificate.gates_changed.items():
        digits = digits_apart(change.value, change.default)
        changed.append(f"{name} = {number(change.value, digits)} (default {number(change.default, digits)})")
    return [
        ("Reason", certificate.claims[certificate.headline].reason),
        *([("Pairs", pairs)] if (pairs := pairs_text(certificate)) else []),
        *(("Caveat", f"{code}. {text}") for code, text in certificate.caveats.items()),
        *([("Gates", f"Changed: {'; '.join(changed)}")] if changed else []),
        *([("Frozen", earlier_freeze_text(certificate))] if certificate.earlier_digest else []),
    ]


def _closing_facts(certificate: CertificateRecord, findings: int | None) -> list[Fact]:
    """The facts printed after the claims: the sweep, events, up to `findings` findings, failures and notes."""
    facts = []
    cells = certificate.cells
    if len(cells) > 1 and not certificate.models:
        headlines = [cell.claims.get(certificate.headline) for cell in cells]
        passed = sum(claim is not None and claim.verdict == Verdict.SUPPORTED for claim in headlines)
        facts.append(("Sweep", f"{certificate.headline} is supported in {passed} of {len(cells)} cells."))
    models = certificate.models
    facts += [(f"Model {place}", model_text(each, models)) for place, each in enumerate(models, start=1)]
    for name, event in certificate.events.items():
        facts.append((f"Event {name}", f"{event_text(event)}. {event.meaning.rstrip('.')}."))
    for finding in top_findings(certificate, findings):
        facts.append(("Why", f"{finding.text} {finding.advice}"))
    for name, diagnostic in certificate.diagnostics.items():
        if diagnostic.status == "failed":
            facts.append(("Diagnostic", f"{name} failed: {diagnostic.summary}"))
    return facts + [("Note", note) for note in certificate.notes]


def _claim_rows(certificate: CertificateRecord, console: Console, most_lines: int) -> list[list[Text]]:
    """The summary's rows for the claims below the headline. A deciding figure takes up to `most_lines` lines."""
    claims = {name: claim for name, claim in certificate.claims.items() if name != certificate.headline}
    width = console.width - min(max(map(len, claims), default=0), _LABEL_WIDTH) - _VERDICT_WIDTH - 2 * _GAP
    rows = []
    for name, claim in claims.items():
        figure = deciding_figure(certificate, name, brief=True)
        measure, _, numbers = figure.rpartition(" = ")
        first, *rest = [measure, f"= {numbers}"] if most_lines > 1 and len(figure) > width else [figure or claim.reason]
        rows.append(
            [_one_line(console, name, _LABEL_WIDTH), _verdict(console, claim.verdict), _one_line(console, first, width)]
        )
        rows += [[Text(), Text(), _one_line(console, line, width)] for line in rest]
    return rows


def _fact_rows(console: Console, fact: Fact, most_lines: int | None = None) -> list[list[Text]]:
    """A fact wrapped to the terminal's width, as one row for each line, and cut short after `most_lines`."""
    width = max(console.width - _FACT_WIDTH - _GAP, 1)
    lines = list(_text(console, fact[1]).wrap(console, width, overflow="fold"))
    if most_lines is not None and len(lines) > most_lines:
        lines[most_lines - 1 :] = [
            _one_line(console, " ".join(line.plain.strip() for line in lines[most_lines - 1 :]), width)
        ]
    label = _label(console, fact[0][:_FACT_WIDTH].ljust(_FACT_WIDTH))
    return [[Text() if at else label, line] for at, line in enumerate(lines)]


def _shortened_to_fit(console: Console, facts: list[Fact], room: int) -> list[list[Text]]:
    """The rows of every fact, with the longest facts cut short until all fit in `room` lines."""
    for most_lines in range(room, 0, -1):
        rows = [row for fact in facts for row in _fact_rows(console, fact, most_lines)]
        if len(rows) <= room:
            break
    return rows


def _those_that_fit(console: Console, facts: list[Fact], room: int) -> list[list[Text]]:
    """The rows of the facts that fit whole in `room` lines, taking the earlier ones first."""
    rows: list[list[Text]] = []
    for fact in facts:
        lines = _fact_rows(console, fact)
        if len(rows) + len(lines) <= room:
            rows += lines
    return rows


def _column_blocks(table: Table, room: int) -> list[list[int]]:
    """A table's column indices in groups that fit a width of `room` without folding a figure, each led by column 0."""
    widths = []
    for column, name in enumerate(table.columns):
        words = [word for row in table.rows for word in cell_text(row[column]).split()]
        widths.append(2 + min(max(map(cell_len, [*words, *plain(name).split(), "-"])), _LABEL_WIDTH))
    blocks = [[0]]
    for column in range(1, len(widths)):
        if len(blocks[-1]) > 1 and sum(widths[at] for at in [*blocks[-1], column]) > room:
            blocks.append([0])
        blocks[-1].append(column)
    return blocks if widths else []


def _print_rows(console: Console, rows: list[list[Text]], one_line: bool = False) -> None:
    """Print rows as a grid: labels at their full width, then one column of prose that wraps under itself."""
    if not rows:
        return
    grid = RichTable.grid(padding=(0, _GAP), expand=True)
    for _ in rows[0][:-1]:
        grid.add_column(max_width=_LABEL_WIDTH, overflow="fold", no_wrap=one_line)
    grid.add_column(ratio=1, overflow="fold", no_wrap=one_line)
    for row in rows:
        grid.add_row(*row)
    console.print()
    console.print(grid)


def _label(console: Console, label: str) -> Text:
    """A fact's label in bold, and in yellow for a caveat."""
    return _text(console, label, "bold yellow" if label == "Caveat" else "bold")


def _one_line(console: Console, text: str, width: int, style: str = "") -> Text:
    """Harmless text on one line, ending in dots if it had to be cut to `width`."""
    line = _text(console, text, style)
    if line.cell_len > width:
        line.truncate(max(width - len(_MORE), 0), overflow="crop")
        line.append(_MORE)
    return line


def _text(console: Console, text: str, style: str = "") -> Text:
    """Text that is safe to print: control characters, and those that the stream cannot encode, are spelled out."""
    encoded = plain(text).encode(console.encoding, "backslashreplace")
    return Text(encoded.decode(console.encoding), style=style, overflow="fold")


def _verdict(console: Console, verdict: Verdict) -> Text:
    """A verdict in its colour, with its symbol if the terminal can show it."""
    symbol = "" if console.options.ascii_only else f"{VERDICTS[verdict].symbol} "
    return Text(f"{symbol}{verdict}", style=_STYLES[verdict])
