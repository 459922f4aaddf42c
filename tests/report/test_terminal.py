import io
import subprocess
import sys

import pytest
from rich.console import Console

from latentcert.checks.exhibits import Table
from latentcert.checks.reasons import number
from latentcert.errors import plain
from latentcert.report.terminal import SUMMARY_LINES, print_details, print_summary, print_table
from tests.report import samples


def printed(show, record, encoding="utf-8", width=80):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding, write_through=True)
    show(record, Console(file=stream, width=width, color_system=None))
    return stream.buffer.getvalue().decode(encoding)


@pytest.mark.parametrize("width", [40, 80, 200])
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_summary_fits_its_lines_and_names_every_caveat_however_much_there_is_to_say(width, encoding):
    certificate, long = samples.sweep(), "A sentence that goes on. " * 30
    caveats = dict.fromkeys(["borderline", "weak", "offset_only", "near_copies", "lost_repeats"], long)
    claims = {name: claim.model_copy(update={"reason": long}) for name, claim in certificate.claims.items()}
    wordy = certificate.model_copy(update={"title": long, "caveats": caveats, "claims": claims, "notes": [long] * 9})
    text = printed(print_summary, wordy, encoding, width)
    assert len(text.splitlines()) <= SUMMARY_LINES and max(map(len, text.splitlines())) <= width
    assert all(word in text for word in [*caveats, "NOT_SUPPORTED", "first_look", "Changed:"])


def test_the_summary_gives_each_claims_deciding_figure():
    lines = [" ".join(line.split()) for line in printed(print_summary, samples.certificate()).splitlines()]
    assert "one_step ✗ NOT_SUPPORTED error = 0.519 (needs < 0.5)" in lines


def test_the_summary_gives_an_undecided_figure_with_its_interval():
    words = " ".join(printed(print_summary, samples.undecided()).split())
    assert "one_step ? UNTESTABLE error = 45% (undecided: 40% to 53%; needs < 50%)" in words


def test_the_summary_gives_the_reason_where_no_interval_explains_an_undecided_check():
    certificate, starved = samples.certificate(), samples.check(0.9, interval=(0.8, 1.0), passed=None)
    certificate.claims["one_step"] = samples.claim(samples.UNTESTABLE, reason="Too few steps.", checks=[starved])
    assert "one_step ? UNTESTABLE Too few steps." in " ".join(printed(print_summary, certificate).split())


@pytest.mark.parametrize("show", [print_summary, print_details])
def test_a_verdict_comes_with_the_release_that_judged_it_and_an_earlier_digest(show):
    usual = printed(show, samples.certificate())
    assert "latentcert 0.2.0" in usual and "earlier release" not in usual
    resumed = " ".join(printed(show, samples.certificate(earlier_digest="e" * 64)).split())
    assert f"An earlier release froze this study under the digest {'e' * 64}." in resumed


def test_a_study_with_no_title_is_named_by_its_kind():
    assert printed(print_summary, samples.certificate(title="")).startswith("A study of closure\n")


def test_the_details_give_every_claim_and_the_key_facts_in_80_columns():
    certificate = samples.sweep()
    text = printed(print_details, certificate)
    words = " ".join(text.split())
    assert max(map(len, text.splitlines())) <= 80
    for name, claim in certificate.claims.items():
        assert any(line.startswith(name) and f" {claim.verdict} " in line for line in text.splitlines())
        assert claim.reason in words
    for fact in ["first_look", "probe_accuracy = 0.75 (default 0.8)", "100 of 400 cells", "Right-censored"]:
        assert fact in words
    assert words.index("kernel map") < words.index("still falling") < words.index(certificate.notes[0])


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
def test_awkward_names_stay_text_on_any_stream(encoding):
    certificate, dossier = samples.awkward()
    for show, record in [(print_details, certificate), (print_table, dossier.exhibits[1])]:
        text = printed(show, record, encoding, width=300)
        assert "\x1b" not in text and "\x00" not in text
        assert all(plain(name) in text for name in samples.AWKWARD if name.isascii())
    assert not {"\x1b", "\x00"} & set(printed(print_summary, certificate, encoding))


def test_a_wide_table_is_split_so_that_no_figure_is_folded():
    values = [-0.101 - index / 100 for index in range(30)]
    columns = ["run", *(f"metric.number_{index}" for index in range(30))]
    text = printed(print_table, Table(name="t", title="Runs", columns=columns, rows=[["first", *values]]))
    assert set(text.split()) >= {*columns, *map(number, values)}


def test_plain_spells_out_controls_and_leaves_other_text_alone():
    assert plain("a\x1b]0;x\x07\x9b\u202e\ud800\r\nb") == r"a\x1b]0;x\x07\x9b\u202e\ud800 b"
    assert plain(r"注ぐ é $\frac$") == r"注ぐ é $\frac$"


def test_the_summary_loads_no_drawing_or_template_library():
    script = "import sys, latentcert.report.terminal; print({'matplotlib', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
