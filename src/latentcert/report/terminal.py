"""A certificate in the terminal. It is all printed as `Text`, so none of it is read as markup."""

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from latentcert.numerics.digits import digits_apart, number
from latentcert.report.reading import top_findings
from latentcert.report.text import cell_text, numeric_columns, plain
from latentcert.report.wording import HOLDOUTS, STANDINGS, VERDICTS, event_text
from latentcert.schema.certificate import CertificateRecord
from latentcert.schema.claim import Claim, Verdict
from latentcert.schema.exhibits import Table

_STYLES = {
    Verdict.SUPPORTED: "bold green",
    Verdict.NOT_SUPPORTED: "bold red",
    Verdict.UNTESTABLE: "bold yellow",
    Verdict.NOT_TESTED: "dim",
}
_FINDINGS_SHOWN = 3
_LABEL_WIDTH = 24


def _text(console: Console, text: str, style: str = "") -> Text:
    """A character that the stream cannot encode is spelled out, where printing it would crash."""
    encoded = plain(text).encode(console.encoding, "backslashreplace")
    return Text(encoded.decode(console.encoding), style=style, overflow="fold")


def _verdict(console: Console, verdict: Verdict) -> Text:
    symbol = "" if console.options.ascii_only else f"{VERDICTS[verdict].symbol} "
    return Text(f"{symbol}{verdict}", style=_STYLES[verdict])


def _print_rows(console: Console, rows: list[list[Text]]) -> None:
    """Labels at their full width, then one column of prose that wraps under itself."""
    if not rows:
        return
    grid = RichTable.grid(padding=(0, 2), expand=True)
    for _ in rows[0][:-1]:
        grid.add_column(max_width=_LABEL_WIDTH, overflow="fold")
    grid.add_column(ratio=1, overflow="fold")
    for row in rows:
        grid.add_row(*row)
    console.print()
    console.print(grid)


def _reason(claim: Claim) -> str:
    if claim.paper_verdict == claim.verdict:
        return claim.reason
    return f"{claim.reason} The papers' checks alone would have said {claim.paper_verdict}."


def _facts(certificate: CertificateRecord) -> list[tuple[str, str]]:
    facts = []
    for name, change in certificate.gates_changed.items():
        digits = digits_apart(change.value, change.default)
        value, default = number(change.value, digits), number(change.default, digits)
        facts.append(("Changed gate", f"{name} = {value} (default {default})"))
    if cells := certificate.cells:
        headlines = [cell.claims.get(certificate.headline) for cell in cells]
        passed = sum(claim is not None and claim.verdict == Verdict.SUPPORTED for claim in headlines)
        facts.append(("Sweep", f"{certificate.headline} is supported in {passed} of {len(cells)} cells."))
    for name, event in certificate.events.items():
        facts.append((f"Event {name}", f"{event.meaning.rstrip('.')}. {event_text(event)}."))
    for finding in top_findings(certificate, _FINDINGS_SHOWN):
        facts.append(("Why", f"{finding.text} {finding.advice}"))
    for name, diagnostic in certificate.diagnostics.items():
        if diagnostic.status == "failed":
            facts.append(("Diagnostic", f"{name} failed: {diagnostic.summary}"))
    return facts + [("Note", note) for note in certificate.notes]


def print_summary(certificate: CertificateRecord, console: Console) -> None:
    headline = certificate.claims[certificate.headline]
    standing, holdout = STANDINGS[certificate.standing], HOLDOUTS[certificate.unsealed]
    console.print(_text(console, certificate.title, "bold"))
    console.print(_text(console, headline.question))
    _print_rows(
        console,
        [
            [Text("Verdict"), _verdict(console, headline.verdict)],
            [Text("Reason"), _text(console, headline.reason)],
            *(
                [Text("Caveat", "bold yellow"), _text(console, f"{code}. {text}")]
                for code, text in certificate.caveats.items()
            ),
            [Text("Method"), Text(f"Version {certificate.method_version}")],
            [Text("Standing"), _text(console, f"{certificate.standing}. {standing.meaning}")],
            [Text("Holdout"), _text(console, f"{holdout.word}. {holdout.meaning}")],
        ],
    )
    _print_rows(
        console,
        [
            [_text(console, name), _verdict(console, claim.verdict), _text(console, _reason(claim))]
            for name, claim in certificate.claims.items()
        ],
    )
    _print_rows(
        console,
        [[_text(console, label, "bold"), _text(console, fact)] for label, fact in _facts(certificate)],
    )


def _column_blocks(table: Table, room: int) -> list[list[int]]:
    """Columns in groups that fit, each led by the first, since a figure folded over two lines misleads."""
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


def print_table(table: Table, console: Console) -> None:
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
