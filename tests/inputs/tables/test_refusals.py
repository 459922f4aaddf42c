"""A bad table gets a message with the place and the cause."""

import re
import zipfile

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from latentcert.errors import InputError
from latentcert.inputs import files
from latentcert.inputs.tables.table import read_table

EXPECTED = ("id", "x")


def refused(message):
    return pytest.raises(InputError, match=re.escape(message))


def read(folder, content, name="t.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(folder / name, name, expected=EXPECTED)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "\n\n", "is empty"),
        ("t.csv", "id,x\n", "a header but no rows"),
        ("t.csv", "id,x\na,1\nb\n", "row 3: the row has 1 cell, but the header has 2"),
        ("t.csv", "id,x\na,1,5\n", "row 2: the row has 3 cells"),
        ("t.csv", "id,x,y\na,1,\nb,1,5,\n", "row 3: the row has 4 cells"),
        ("t.csv", 'id,x\na,"1\nb,2\n', "row 2: a cell opens with a quotation mark"),
        ("t.csv", "id,x,X \na,1,2\n", '"x" and "X " both mean "x"'),
        ("t.csv", "id,,x\na,5,2\n", 'column 2 holds "5" but has no header'),
        ("t.csv", b"id,x\na,1\n\x81,2\n", "line 3: the text is not in utf_8 or"),
        ("t.csv", b"PK\x03\x04\x14\0\0\0\x08\0\x81", "is not a text file"),
        ("t.csv", "id,x\na,1\nTotal,1\n", 'row 3: "Total" looks like a row of sums'),
        ("t.jsonl", '{"id": 1}\n{"id": \n', "row 2 is not valid JSON"),
        ("t.jsonl", '{"id": 1, "id": 2}', '"id" comes twice'),
        ("t.jsonl", "3", "row 1 is not a JSON object"),
        ("t.jsonl", '{"id": ' + "[" * 50, "nesting passes the limit"),
        ("t.parquet", "id,x\n", "cannot be read as Parquet"),
        ("t.xlsx", "id,x\n", "cannot be read as an xlsx workbook"),
        ("t.xls", "id,x\n", "a .xls file is not read"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    with refused(message):
        read(tmp_path, content, name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,x\na,1\nb,3 V\n", 'row 3: "3 V" in the column "x" is not a number'),
        ("id,x\na,\n", 'row 2: the column "x" is empty'),
        ("id,x\na,NA\n", '"NA" in the column "x" is not a finite number'),
        ("id,x\na,inf\n", '"inf" in the column "x" is not a finite number'),
        ('id,x\na,"1,234"\n', 'row 2: "1,234" in the column "x" could mean 1234 or 1.234'),
        ("id;x\na;999\nb;1,000\n", "could mean 1000 or 1.000"),
        ("id;x\na;1.234\nb;0,5\n", "could mean 1234 or 1.234"),
        ("id;x;y\na;1.234;0,5\n", "could mean 1234 or 1.234"),
        (
            "id,xs\na,1\n",
            'no column "x". Did you mean "xs"? Rename yours, or map it with the setting columns',
        ),
    ],
)
def test_bad_numbers(tmp_path, content, message):
    table = read(tmp_path, content)
    with refused(message):
        table.numbers(["x"])


def test_bad_cells_of_other_types():
    table = read_table({"id": ["a", " "], "x": [1, 1.5], "v": [[1], [2]]}, "t", expected=EXPECTED)
    with refused('t, row 2: the column "id" is empty'):
        table.text("id", required=True)
    with refused('row 2: "1.5" in the column "x" is not a whole number'):
        table.integers("x")
    with refused('row 2: "1.5" in the column "x" is neither true nor false'):
        table.booleans("x")
    with refused('"v" holds lists'):
        table.numbers(["v"])


@pytest.mark.parametrize(
    ("origin", "message"),
    [
        ({"id": [1, 2], "x": [1]}, '"x" has 1 values, but "id" has 2'),
        ({"id": "abc"}, '"id" is a str'),
        ([[1, 2]], "row 1 is a list"),
        ([], "is empty"),
        (3.0, "not a table"),
    ],
)
def test_bad_tables_in_memory(origin, message):
    with refused(message):
        read_table(origin, "t", expected=EXPECTED)


def test_a_missing_file_and_a_folder(tmp_path):
    with refused("no such file"):
        read_table(tmp_path / "t.csv", "t", expected=EXPECTED)
    with refused("is a folder"):
        read_table(tmp_path, "t", expected=EXPECTED)


@pytest.mark.parametrize(
    ("limit", "value", "content", "message"),
    [
        ("TABLE_BYTES", 8, "id,x\na,1\n", "the limit is 8 bytes"),
        ("COLUMNS", 1, "id,x\na,1\n", "has 2 columns"),
        ("CELL_CHARACTERS", 4, "id,x\na,123456\n", "longer than the limit of 4"),
        ("CELL_CHARACTERS", 4, "id,x\n" + "a,1\n" * 99 + "a,123456\n", "row 101"),
        ("CELL_CHARACTERS", 4, "id,x\n\n" + "a,1\n" * 99 + "a,123456\n", "row 102"),
    ],
)
def test_limits(tmp_path, monkeypatch, limit, value, content, message):
    monkeypatch.setattr(files, limit, value)
    with refused(message):
        read(tmp_path, content)


def test_a_workbook_with_two_fitting_sheets(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        for name in ("May", "June"):
            book.add_worksheet(name).write_row(0, 0, EXPECTED)
    with refused('"May", "June" fit equally well'):
        read_table(tmp_path / "t.xlsx", "t", expected=EXPECTED)


def test_a_workbook_with_a_far_stray_cell(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SHEET_CELLS", 1000)
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        book.add_worksheet().write("AB100", 1)
    with refused("spans 100 rows and 28 columns"):
        read_table(tmp_path / "t.xlsx", "t", expected=EXPECTED)


@pytest.mark.parametrize(
    ("limit", "message"),
    [("WORKBOOK_UNPACKED_BYTES", "unpacks to 4.0 MiB"), ("RATIO_APPLIES_FROM_BYTES", "times its size")],
)
def test_a_workbook_that_unpacks_too_far(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(files, limit, 2**20)
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2**22))
    with refused(message):
        read_table(tmp_path / "t.xlsx", "t", expected=EXPECTED)


def test_the_limit_on_a_parquet_files_cells_spares_real_measurements(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PARQUET_CELLS", 1000)
    pl.DataFrame({"id": 0, "x": np.zeros(10**6)}).write_parquet(tmp_path / "same.parquet", row_group_size=10**6)
    pl.DataFrame({"id": 0, "x": np.random.default_rng(0).random(10**4)}).write_parquet(tmp_path / "real.parquet")
    assert len(read_table(tmp_path / "real.parquet", "t", expected=EXPECTED)) == 10**4
    with refused("t has 1,000,000 rows and 2 columns; the limit"):
        read_table(tmp_path / "same.parquet", "t", expected=EXPECTED)
