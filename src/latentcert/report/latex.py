"""A table as LaTeX, for a paper."""

import re
import unicodedata

from latentcert.numerics.digits import digits_apart, number
from latentcert.report.text import Cell, numeric_columns, plain
from latentcert.schema.exhibits import Row, Table

# pdfLaTeX stops at these, which captions and names often hold.
_SYMBOLS = {
    "≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "×": "times", "±": "pm", "·": "cdot", "→": "to",
    "‖": "|", "√": "surd", "∘": "circ", "∞": "infty",
}  # fmt: skip
_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_GREEK |= {letter: _GREEK[letter.lower()].title() for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"}
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After the `\\` that ends a row, a bare bracket or star would be read as its argument.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {character: f"${character}$" for character in "<>|"}
    | {character: f"$\\{name}$" for character, name in (_SYMBOLS | _GREEK).items()}
    | {character: f"$_{digit}$" for digit, character in enumerate("₀₁₂₃₄₅₆₇₈₉")}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "−": "$-$"}
    | {'"': r"\texttt{\char34}", "`": r"\textasciigrave{}"}
)
_DIGITS = 4
_ROWS_ON_A_PAGE = 40
_PROSE_LENGTH = 45
# What runs off the paper is lost without an error, so a table shrinks until it fits.
_FIT_HEIGHT = r"\resizebox*{!}{\ifdim\totalheight>0.85\textheight 0.85\textheight\else\totalheight\fi}{%"
_FIT_WIDTH = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def table_latex(table: Table) -> str:
    """A booktabs table to `\\input`. One too long for a page is a longtable, with a block of rows on each."""
    words = f"{table.title.rstrip('.')}. {table.caption}".strip()
    caption = f"\\caption{{{_cell(words)}}}\\label{{tab:{table.name}}}"
    if len(table.rows) <= _ROWS_ON_A_PAGE:
        lines = [r"% Needs \usepackage{booktabs,graphicx}", r"\begin{table}", r"\centering", caption]
        lines += [_block(table, table.rows), r"\end{table}"]
    else:
        lines = [r"% Needs \usepackage{booktabs,graphicx,longtable}", r"\begin{longtable}{@{}c@{}}", caption + r" \\*"]
        for start in range(0, len(table.rows), _ROWS_ON_A_PAGE):
            lines.append(_block(table, table.rows[start : start + _ROWS_ON_A_PAGE]) + r" \\")
        lines.append(r"\end{longtable}")
    return "\n".join(lines) + "\n"


def _block(table: Table, rows: list[Row]) -> str:
    lines = [_FIT_HEIGHT, _FIT_WIDTH, f"\\begin{{tabular}}{{{_alignments(rows, len(table.columns))}}}"]
    lines += [r"\toprule", _line(list(table.columns), _DIGITS), r"\midrule"]
    lines += [_line(row, _digits(dict(zip(table.columns, row, strict=False)))) for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}}"])


def _alignments(rows: list[Row], width: int) -> str:
    prose = {at for row in rows for at, value in enumerate(row) if len(str(value)) > _PROSE_LENGTH}
    return "".join(
        "p{15em}" if at in prose else "r" if numeric else "l" for at, numeric in enumerate(numeric_columns(rows, width))
    )


def _digits(row: dict[str, Cell]) -> int:
    """As on the page, a check's value never reads as its threshold unless they are equal."""
    value, threshold = row.get("value"), row.get("threshold")
    if isinstance(value, float) and isinstance(threshold, float):
        return digits_apart(value, threshold, _DIGITS)
    return _DIGITS


def _line(row: Row, digits: int) -> str:
    return " & ".join(_cell(value, digits) for value in row) + r" \\"


def _cell(value: Cell, digits: int = _DIGITS) -> str:
    if value is None:
        return "--"
    if isinstance(value, str):
        # Two hyphens would be set as a dash.
        return re.sub("-(?=-)", "-{}", plain(value).translate(_ESCAPES))
    mantissa, _, exponent = number(value, digits).partition("e")
    return f"${mantissa} \\times 10^{{{exponent}}}$" if exponent else f"${mantissa}$"
