"""Bytes to text, and the `encoding` setting of every source that reads tables."""

import codecs
import re

import numpy as np
import pytest

from latentcert.errors import InputError
from latentcert.inputs.files import codec_name, read_text
from latentcert.inputs.tables.table import read_table
from latentcert.papers import CATALOGUE
from latentcert.papers.haptic.decoding import read_log
from latentcert.runs.plan import make_plan
from latentcert.runs.studies import read_study
from latentcert.workers.scheduler import Scheduler
from tests import sensors, worlds
from tests.execution import tanks

ROWS = "7,a,0.25\n" * 2000
WESTERN = {
    "short": "id\nélève",
    "symbols": "entity\n±0.1\nµ\n°\n€\n",
    "punctuation": "id\n¡sí!",
    "no language": "id,x\nÀÁÂÃÄÅ,¤¦¨¬¯\n$$$%%^^,ÿþ\n",
    "controls": "id;x\n\x01;\x1b[0m\n\x0c;é\n",
    "a false declaration": "# charset=utf-16\nid\né\n",
    "first": f"é,a,x\n{ROWS}",
    "middle": f"id,a,x\n{ROWS}é,a,1\n{ROWS}",
    "last": f"id,a,x\n{ROWS}1,a,é",
}
OTHERS = {
    "scripts": "identifier,name\n1,дуб\n2,橡木\n3,بلوط\n4,Łódź\n",
    "emoji": "identifier,name\n1,👍🏽\n2,∑\n",
    "zeros where UTF-16 of the other order has them": "id\n" + "가글一\u3000" * 100,
    "zeros where UTF-16 has them, in UTF-32": "id\n" + "\U0002000b" * 100,
    "garbled already": "id\nÃ©\nâ€™\n",
}
MARKED = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


def saved(folder, content, name="t.csv"):
    (folder / name).write_bytes(content)
    return folder / name


@pytest.mark.parametrize("name", WESTERN | OTHERS)
def test_the_usual_encodings_are_read_however_little_the_text_is_like_prose(tmp_path, name):
    text = (WESTERN | OTHERS)[name]
    forms = [f"\ufeff{text}".encode(encoding) for encoding in MARKED]
    forms += [text.encode(encoding) for encoding in ("utf-8", *(["cp1252"] if name in WESTERN else []))]
    assert [read_text(saved(tmp_path, form), 10**6) for form in forms] == [text] * len(forms)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_mark(tmp_path, encoding):
    for text in WESTERN.values():
        assert read_text(saved(tmp_path, text.encode(encoding)), 10**6) == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_last_letter_of_a_file_that_the_library_decodes_lazily_is_read(tmp_path, encoding):
    text = ROWS * 600 + "é"
    assert read_text(saved(tmp_path, text.encode(encoding)), 10**8)[-10:] == text[-10:]


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("Windows-1251", "дуб"),
        ("KOI8-U", "ґанок"),
        ("latin1", "é"),
        ("shift-jis", "樫"),
        ("iso-2022-jp", "樫"),
        ("utf-8-sig", "é"),
        ("UTF-32LE", "é"),
    ],
)
@pytest.mark.parametrize(("file", "form"), [("t.csv", "id,x\n{},1\n"), ("t.jsonl", '{{"id": "{}"}}\n')])
def test_a_named_encoding_keeps_the_names(tmp_path, encoding, name, file, form):
    path = saved(tmp_path, form.format(name).encode(encoding), file)
    assert read_table(path, file, expected=["id"], encoding=codec_name(encoding)).text("id").to_list() == [name]


def test_mixed_encodings_pass_for_windows_1252_unless_utf_8_is_named(tmp_path):
    path = saved(tmp_path, "id,x\né,1\n".encode() + b"\xe9,2\n")
    assert read_table(path, "t.csv", expected=["id"]).text("id").to_list() == ["Ã©", "é"]
    with pytest.raises(InputError, match=r"t\.csv, line 3: the text is not in utf_8\. .*source\.encoding"):
        read_table(path, "t.csv", expected=["id"], encoding="utf_8")


@pytest.mark.parametrize(
    "content", [b"id,x\na,1\0\n", b"\x1f\x8b\x08\0\xe9\xff", codecs.BOM_UTF16_LE + b"i\0d\0\n", b"\x93NUMPY\x01\0v\0"]
)
def test_bytes_that_are_no_text_are_refused(tmp_path, content):
    with pytest.raises(InputError, match=r"t\.csv is not a text file"):
        read_text(saved(tmp_path, content), 100)


def closure(folder):
    return worlds.carried(*worlds.dihedral(), np.random.default_rng(0), trees=50, width=12).write(folder)


def substitution(folder):
    return sensors.write(folder, sensors.shared_latent(np.random.default_rng(0)))


def execution(folder):
    return tanks.write(folder, tanks.tables())


def learned(folder):
    rows = "".join(f"зал {n},вперёд,зал {(n + 1) % 12}\nзал {n},назад,зал {(n - 1) % 12}\n" for n in range(12))
    path = saved(folder, f"state,action,next_state\n{rows}".encode())
    return {"certificate": "closure", "source": {"kind": "learned", "table": str(path)}}


@pytest.mark.parametrize("write", [closure, substitution, execution, learned])
def test_tables_saved_in_windows_1251_are_the_same_study(tmp_path, write):
    study = write(tmp_path)

    def digest(**source):
        overrides = {f"source.{key}": value for key, value in source.items()}
        return make_plan(read_study(study, overrides, CATALOGUE), Scheduler()).digest

    # Windows-1252 lacks the byte of the title's first letter, so no table can be read without the setting.
    texts = {path: "Ѓорѓи\n" + path.read_text("utf-8") for path in tmp_path.glob("*.csv")}
    before = digest()
    for path, text in texts.items():
        path.write_bytes(text.encode("cp1251"))
    assert digest(encoding="windows-1251") == before
    with pytest.raises(InputError, match="line 1: the text is not in"):
        digest()


def test_a_log_is_read_in_the_named_encoding():
    content = "время,X\n0,1\n1,3\n".encode("cp1251")
    assert read_log(content, "a.csv", "X", {"время": "time"}, "cp1251").values.tolist() == [[1, 3]]


@pytest.mark.parametrize("name", ["klingon", "", "hex", "utf\0"])
def test_an_unknown_encoding_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=rf"(?s)source\.encoding.*{re.escape('is not a known encoding')}"):
        make_plan(read_study(closure(tmp_path), {"source.encoding": name}, CATALOGUE), Scheduler())
