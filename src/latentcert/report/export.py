"""A table as CSV, for a spreadsheet, and as LaTeX, for a paper."""

import csv
import io
import re

from latentcert.report.text import Cell, number, numeric_columns, plain
from latentcert.schema.exhibits import Table

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

# pdfLaTeX stops at these symbols, which our own captions use.
_MATH = {
    "≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "×": "times", "±": "pm", "·": "cdot", "→": "to",
    "‖": "|", "√": "surd", "∘": "circ", "∞": "infty", "α": "alpha", "β": "beta", "γ": "gamma",
    "δ": "delta", "ε": "epsilon", "θ": "theta", "λ": "lambda", "μ": "mu", "ρ": "rho", "σ": "sigma",
    "τ": "tau", "ω": "omega", "Δ": "Delta", "Σ": "Sigma",
}  # fmt: skip
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After the `\\` that ends a row, a bare bracket or star would be read as its argument.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {character: f"${character}$" for character in "<>|"}
    | {character: f"$\\{name}$" for character, name in _MATH.items()}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "−": "$-$"}
)
_ROWS_ON_A_PAGE = 40
_PROSE_LENGTH = 45


def _csv_cell(value: Cell) -> Cell:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def table_csv(table: Table) -> str:
    """Numbers keep every digit; a null is an empty field."""
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_csv_cell, table.columns))
    writer.writerows(map(_csv_cell, row) for row in table.rows)
    return stream.getvalue()


def _latex_cell(value: Cell) -> str:
    if value is None:
        return "--"
    if isinstance(value, str):
        return plain(value).translate(_LATEX)
    mantissa, _, exponent = number(value, 4).partition("e")
    return f"${mantissa} \\times 10^{{{exponent}}}$" if exponent else f"${mantissa}$"


def _latex_columns(table: Table) -> str:
    prose = {
        column
        for row in table.rows
        for column, value in enumerate(row)
        if isinstance(value, str) and len(value) > _PROSE_LENGTH
    }
    return "".join(
        f"p{{{0.45 / len(prose):.2f}\\linewidth}}" if column in prose else "r" if numeric else "l"
        for column, numeric in enumerate(numeric_columns(table.rows, len(table.columns)))
    )


def table_latex(table: Table) -> str:
    """A booktabs table to `\\input`. One too long for a page is a longtable."""
    rows: list[list[Cell]] = [list(table.columns), *table.rows]
    header, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in rows)
    words = f"{table.title.rstrip('.')}. {table.caption}".strip()
    caption = f"\\caption{{{_latex_cell(words)}}}\\label{{tab:{table.name}}}"
    head = [r"\toprule", header, r"\midrule"]
    columns = _latex_columns(table)
    if len(body) > _ROWS_ON_A_PAGE:
        lines = [
            r"% Needs \usepackage{booktabs,longtable}",
            f"\\begin{{longtable}}{{{columns}}}",
            caption + r" \\",
        ]
        lines += [*head, r"\endfirsthead", *head, r"\endhead", *body, r"\bottomrule", r"\end{longtable}"]
    else:
        lines = [r"% Needs \usepackage{booktabs}", r"\begin{table}", r"\centering", caption]
        lines += [
            f"\\begin{{tabular}}{{{columns}}}",
            *head,
            *body,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"
