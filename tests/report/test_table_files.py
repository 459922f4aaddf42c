import csv
import io
import re

import pytest

from latentcert.checks.exhibits import Table
from latentcert.report.files import table_csv, table_latex


def table(*rows, columns=("name",)):
    return Table(name="t", title="50% of it", columns=list(columns), rows=list(rows))


@pytest.mark.parametrize(
    ("value", "field"),
    [
        ("=1+1", "'=1+1"),
        ("+2C", "'+2C"),
        ("-1+A1", "'-1+A1"),
        ("@sum", "'@sum"),
        ("\t=1", "' =1"),
        ('a,"b"\x00', r'a,"b"\x00'),
        ("-0.5", "-0.5"),
        (-0.1234567890123, "-0.1234567890123"),
        (None, ""),
    ],
)
def test_csv_holds_no_formula_and_keeps_numbers(value, field):
    text = table_csv(table([value], columns=["=header"]))
    assert list(csv.reader(io.StringIO(text))) == [["'=header"], [field]]


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        (r"$\frac$", r"\$\textbackslash{}frac\$"),
        ("[/bold]", "{[}/bold{]}"),
        ("<a_b> & #1^~", r"$<$a\_b$>$ \& \#1\textasciicircum{}\textasciitilde{}"),
        ("λ ≤ 1\n\n", r"$\lambda$ $\leq$ 1  "),
        ("φ₁ Ω", r"$\phi$$_1$ $\Omega$"),
        ('--a "b" !`', r"-{}-a \texttt{\char34}b\texttt{\char34} !\textasciigrave{}"),
        (-1.5e-7, r"$-1.5 \times 10^{-7}$"),
        (123456, "$123456$"),
        (None, "--"),
    ],
)
def test_latex_is_escaped(value, cell):
    text = table_latex(table([value]))
    assert f"\\midrule\n{cell} \\\\\n\\bottomrule" in text
    assert r"\caption{50\% of it.}" in text


def test_latex_sets_numbers_right_and_lets_a_long_table_break():
    assert r"\begin{tabular}{lr}" in table_latex(table(["a", 1], columns="ab"))
    text = table_latex(table(*[["a", row] for row in range(100)], columns="ab"))
    assert r"\begin{longtable}" in text
    assert re.findall(r"a & \$(\d+)\$", text) == [str(row) for row in range(100)]
    assert text.count(r"\resizebox{\ifdim\width>\linewidth") == text.count(r"a & b \\") == 3


def test_latex_keeps_a_value_apart_from_its_threshold():
    text = table_latex(table([0.499996, 0.5], [0.123456, 0.5], columns=["value", "threshold"]))
    assert "$0.499996$ & $0.5$ \\\\\n$0.1235$ & $0.5$" in text
