"""The same table, saved in each ordinary way, gives the same values."""

import codecs
import csv
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from latentcert.inputs.files import read_text
from latentcert.inputs.tables.table import read_table

EXPECTED = ("id", "parent", "entity", "step", "scored", "text", "action_*")
PLAIN = "entity,step,scored,action_0\n007,0,false,0.5\nZoë,1,true,-1234.25\nNA,2,true,3\n"
COLUMNS = {
    "entity": ["007", "Zoë", "NA"],
    "step": [0, 1, 2],
    "scored": [False, True, True],
    "action_0": [0.5, -1234.25, 3.0],
}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
GERMAN = PLAIN.replace(",", ";").replace(".", ",")
HEADER, BODY = PLAIN.split("\n", 1)

SAVINGS = {
    "plain": PLAIN,
    "no last newline": PLAIN.strip(),
    "decimal commas": GERMAN,
    "points for thousands": GERMAN.replace("-1234", "-1.234"),
    "spaces for thousands": GERMAN.replace("-1234", "−1\u202f234"),
    "commas for thousands": PLAIN.replace("-1234.25", '"-1,234.25"'),
    "tabs": PLAIN.replace(",", "\t"),
    "pipes": PLAIN.replace(",", "|"),
    "aligned": PLAIN.replace(",", "   "),
    "padded": PLAIN.replace(",", ", ").replace("0.5", '"0.5"'),
    "declared": "sep=;\n" + GERMAN,
    "marked": codecs.BOM_UTF8 + PLAIN.encode(),
    "utf-16": PLAIN.encode("utf-16"),
    "unmarked utf-16": PLAIN.encode("utf-16-be"),
    "windows-1252": PLAIN.encode("cp1252"),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "titles": 'Entity\nRig 4, 5" probe; May\n\n' + PLAIN,
    "empty rows": PLAIN.replace("\n", "\n\n,,,\n \n"),
    "empty columns": "".join(f",{line.replace(',', ',,', 1)},\n" for line in PLAIN.splitlines()),
    "trailing delimiters": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing in the header": HEADER + ",\n" + BODY,
    "index": pd.DataFrame(COLUMNS).to_csv(),
    "index saved twice": pd.DataFrame({"Unnamed: 0": [0, 1, 2], **COLUMNS}).to_csv(),
    "all quoted": pd.DataFrame(COLUMNS).to_csv(index=False, quoting=csv.QUOTE_ALL),
    "headers": " Entity ,STEP,Scored,Action-0\n" + BODY,
    "numpy header": "# " + PLAIN,
    "joined files": PLAIN.replace("NA,", HEADER + "\nNA,"),
    "other words": PLAIN.replace("false", "No")
    .replace("true", "YES", 1)
    .replace("true", "1.0")
    .replace(",2,", ",2.0,"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "t[1].csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, "t.csv", expected=EXPECTED, **options)

    return read


def assert_is_sample(table):
    assert sorted(table.columns) == sorted(COLUMNS)
    assert table.text("entity").to_list() == COLUMNS["entity"]
    assert table.integers("step").tolist() == COLUMNS["step"]
    assert table.booleans("scored").tolist() == COLUMNS["scored"]
    assert table.numbers(["action_0"])[:, 0].tolist() == COLUMNS["action_0"]
    assert [table.is_numeric(column) for column in COLUMNS] == [False, True, False, True]


def write_workbook(path, rows, top=0):
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet("Blank")
        book.add_worksheet("Notes").write_row(0, 0, ["Entity", "means a battery"])
        sheet = book.add_worksheet("Data")
        for number, row in enumerate(rows):
            sheet.write_row(top + number, 1, row)


@pytest.mark.parametrize("saving", SAVINGS)
def test_text_files(read, saving):
    assert_is_sample(read(SAVINGS[saving]))


@pytest.mark.parametrize(
    "origin",
    [
        COLUMNS,
        RECORDS,
        {name: np.array(values) for name, values in COLUMNS.items()},
        pl.DataFrame(COLUMNS).with_columns(pl.col("entity").cast(pl.Categorical)),
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pd.DataFrame(COLUMNS).set_index(["entity", "step"]),
        pd.DataFrame(COLUMNS).astype({"entity": "category"}).rename_axis("line"),
    ],
)
def test_tables_in_memory(origin):
    assert_is_sample(read_table(origin, "t", expected=EXPECTED))


def test_parquet_whose_name_looks_like_a_pattern(tmp_path):
    pl.DataFrame({**COLUMNS, "__index_level_0__": [4, 5, 6]}).write_parquet(tmp_path / "t[1].parquet")
    pl.DataFrame({"entity": ["decoy"]}).write_parquet(tmp_path / "t1.parquet")
    assert_is_sample(read_table(tmp_path / "t[1].parquet", "t", expected=EXPECTED))


def test_json_lines(tmp_path):
    (tmp_path / "t.jsonl").write_text("\n\n".join(map(json.dumps, RECORDS)))
    table = read_table(tmp_path / "t.jsonl", "t", expected=EXPECTED)
    assert_is_sample(table)
    assert table.place(2) == "t, row 5"


def test_the_sheet_and_header_are_found_in_a_workbook(tmp_path):
    write_workbook(tmp_path / "t.xlsx", [["May"], [], list(COLUMNS), *(r.values() for r in RECORDS)], top=2)
    table = read_table(tmp_path / "t.xlsx", "t", expected=EXPECTED)
    assert_is_sample(table)
    assert table.place(0) == "t, row 6"


def test_a_workbook_keeps_every_digit(tmp_path):
    values = [1.234567890123456e-12, 0.1234567890123456, 1e20]
    write_workbook(tmp_path / "t.xlsx", [["id", "step"], *zip(values, [7, "007", "1.50"], strict=True)])
    table = read_table(tmp_path / "t.xlsx", "t", expected=EXPECTED)
    assert table.numbers(["id"])[:, 0].tolist() == values
    assert table.text("step").to_list() == ["7", "007", "1.50"]


@pytest.mark.parametrize("early", [None, 1])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx", "memory"])
def test_a_late_fraction_is_kept(tmp_path, suffix, early):
    rows = [[index, early] for index in range(2000)] + [[2000, 0.5]]
    origin, records = tmp_path / f"t.{suffix}", [{"id": index, "step": value} for index, value in rows]
    if suffix == "csv":
        origin.write_text("id,step\n" + "".join(f"{index},{value or ''}\n" for index, value in rows))
    elif suffix == "jsonl":
        origin.write_text("\n".join(map(json.dumps, records)))
    elif suffix == "xlsx":
        write_workbook(origin, [["id", "step"], *rows])
    table = read_table(records if suffix == "memory" else origin, "t", expected=EXPECTED)
    np.testing.assert_equal(table.numbers(["step"], finite=False)[-2:, 0], [early or np.nan, 0.5])


@pytest.mark.parametrize(("gap", "last"), [("", 6), (",\n", 7), ("\n\n", 8)])
def test_a_place_is_the_line_in_the_editor(read, gap, last):
    table = read(f'Title\n\nid,text\na," two\nlines"\n{gap}b,x\n')
    assert [table.place(0), table.place(1)] == ["t.csv, row 4", f"t.csv, row {last}"]
    assert table.text("text", verbatim=True)[0] == " two\nlines"
    assert table.text("text")[0] == "two\nlines"


def test_inch_marks_do_not_join_rows(read):
    assert read('id,text\na,5" disc\nb,7" disc\n').text("text").to_list() == ['5" disc', '7" disc']


def test_the_users_names_are_mapped_to_ours(read):
    table = read("Title\nSubject-id,x10,x2\na,1,2\n", columns={"Subject ID": "entity", "Absent": "step"})
    assert table.columns == ["entity", "x10", "x2"]
    assert table.starting("x") == ["x2", "x10"]


@pytest.mark.parametrize(
    ("content", "ids", "parents"),
    [
        ("id,parent\n3,\n4,3.0\n5,9.0\n", ["3", "4", "5"], [None, "3", "9"]),
        ("id;parent\n3;\n4;3,0\n", ["3", "4"], [None, "3"]),
        ("id,parent\n1,\n1.0,\n1.1,1.0\n", ["1", "1.0", "1.1"], [None, None, "1.0"]),
        ("id,parent\na,NA\nb,a\n", ["a", "b"], [None, "a"]),
        ("id,parent\nNA,a\nb,NA\n", ["NA", "b"], ["a", "NA"]),
        ("id,parent\na,\nb,NA\n", ["a", "b"], [None, "NA"]),
    ],
)
def test_ids_match_their_references(read, content, ids, parents):
    assert [cells.to_list() for cells in read(content).ids("id", "parent")] == [ids, parents]


def test_long_ids_survive_a_blank():
    frame = pd.DataFrame({"id": [1.0, 2.0], "parent": pd.array([None, 2**60 + 1], "Int64")})
    table = read_table(frame, "t", expected=EXPECTED)
    assert [cells.to_list() for cells in table.ids("id", "parent")] == [["1", "2"], [None, str(2**60 + 1)]]


@pytest.mark.parametrize(
    ("content", "value"),
    [
        ("id;x\na;1,234\nb;0,5\n", 1.234),
        ("id;x\na;1,234\nb;3,712\n", 1.234),
        ("id\tx\ty\na\t1,234\t0,5\n", 1.234),
        ("id;x\na;1.234\nb;1.234,5\n", 1234),
        ('id,x\na,"1,234"\nb,"1,234,567"\n', 1234),
        ('id,x,cell\na,1.234,"1,2"\n', 1.234),
    ],
)
def test_neighbours_settle_a_doubtful_mark(read, content, value):
    assert read(content).numbers(["x"])[0, 0] == value


def test_missing_numbers_may_be_allowed(read):
    table = read("id,x\na,\nb,NA\nc,nan\nd,-inf\ne,2\n")
    np.testing.assert_equal(table.numbers(["x"], finite=False)[:, 0], [np.nan] * 4 + [2])
    assert table.is_numeric("x")


def test_text_is_decoded_with_plain_newlines(tmp_path):
    (tmp_path / "s.toml").write_bytes("a = '€'\r\nb = 1\r".encode("utf-16"))
    assert read_text(tmp_path / "s.toml", 100) == "a = '€'\nb = 1\n"


@given(
    rows=st.lists(
        st.tuples(st.text('ab é,;|\t"\n0.', min_size=1), st.floats(allow_nan=False, allow_infinity=False)),
        min_size=1,
    ),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\n\n"]),
    mark=st.sampled_from(".,"),
)
def test_round_trip(tmp_path_factory, rows, delimiter, encoding, ending, mark):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    rows = [*rows, ("last", 0.5)]
    with path.open("w", encoding=encoding, newline="") as stream:
        writer = csv.writer(stream, delimiter=delimiter, lineterminator=ending)
        writer.writerows([("text", "step"), *((text, repr(x).replace(".", mark)) for text, x in rows)])
    table = read_table(path, "t", expected=EXPECTED)
    assert list(zip(table.text("text", verbatim=True), table.numbers(["step"])[:, 0], strict=True)) == rows


def test_an_accent_saved_as_two_characters_is_the_same_name():
    table = read_table({"entity": ["caf\u00e9", "cafe\u0301"]}, "entities", expected=["entity"])
    assert table.text("entity").n_unique() == 1
    assert table.text("entity", verbatim=True).n_unique() == 2
