import csv
import html
import io
import re
from xml.etree import ElementTree

import pytest

from latentcert.checks.exhibits import Table
from latentcert.checks.verdicts import falling_short
from latentcert.report.files import report_files
from latentcert.report.page import exhibit_page
from latentcert.stored.records import Diagnostic, Finding, Opening
from tests.report import samples

BARE = samples.dossier(exhibits=[], diagnostic_exhibits={})


def words(page, start="<body>", end="</body>"):
    part = page[page.index(start) :].partition(end)[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", "", part)).split())


def page_of(**changes):
    return report_files(samples.certificate(**changes), BARE)["report.html"]


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def files():
    return report_files(samples.certificate(), samples.dossier())


def test_every_exhibit_is_saved_and_linked(files):
    tables = {f"tables/{name}.{end}" for name in ["claims", "checks", "metrics", "sites"] for end in ["csv", "tex"]}
    figures = {f"figures/{name}.svg" for name in ["gates", "errors", "curve"]}
    assert set(files) == {"report.html", "methods.txt", *figures, *tables}
    assert set(re.findall(r'<a href="([^#][^"]*)"', files["report.html"])) == set(files) - {"report.html"}
    assert len(ElementTree.fromstring(files["figures/errors.svg"]).findall("{*}svg")) == 2
    assert {row["metric"]: float(row["value"]) for row in rows(files["tables/metrics.csv"])} == (
        samples.certificate().metrics
    )


def test_an_undecided_check_is_shown_with_its_value_and_interval_and_not_as_missing():
    claim = words(report_files(samples.undecided(), BARE)["report.html"], '<li id="claim-one_step"', "</li>")
    assert "2 checks, 1 undecided" in claim and "≈ undecided 45%40% to 53% < 50%" in claim
    assert "not computed" not in claim and "error = 45%; undecided: 40% to 53%; under 50% needed" in claim


def test_the_same_records_give_the_same_files(files):
    assert report_files(samples.certificate(), samples.dossier()) == files


def test_exhibits_that_share_a_name_keep_their_own_files_and_ids():
    figure = samples.dossier().exhibits[0]
    table = Table(name="claims", title="Mine", columns=["own"], rows=[[1]])
    dossier = samples.dossier(exhibits=[figure, table], diagnostic_exhibits={"lexical": [figure]})
    files = report_files(samples.certificate(), dossier)
    assert files["tables/claims-2.csv"] == "own\n1\n" and "figures/errors-2.svg" in files
    ids = re.findall(r' id="([^"]+)"', files["report.html"])
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()#([^")]+)', files["report.html"])) <= set(ids)


def test_the_header_explains_the_verdict_and_its_standing():
    usual = words(page_of(), end="</header>")
    headline = samples.certificate().claims["closure"]
    for fact in [
        headline.question,
        "✗ Not supported",
        headline.reason,
        "first look",
        "opened",
        "changed 1 gate",
    ]:
        assert fact in usual
    other = words(page_of(standing="outcome_aware", unsealed=False, gates_changed={}), end="</header>")
    assert "outcome-aware" in other and "stayed sealed" in other and "changed" not in other


def test_the_page_opens_with_the_named_picture_and_says_the_advice_once():
    reason = samples.certificate().claims["closure"].reason
    opening = Opening(tested="Your model.", next=reason[-12:], exhibits=["absent", "errors"])
    page = report_files(samples.certificate(), samples.dossier(opening=opening, diagnostic_exhibits={}))["report.html"]
    header, rest = page.split("</header>")
    assert "Your model." in words(page, end="</header>") and words(page, end="</header>").count(opening.next) == 1
    assert (header.count("<svg"), "figures/errors.svg" in rest, "figures/gates.svg" in rest) == (2, False, True)


def test_only_the_claim_that_stands_in_the_way_is_unfolded(files):
    assert re.findall(r'id="claim-(\w+)".*\n.*\n<details class="folded" open', files["report.html"]) == ["one_step"]


def test_the_page_and_the_tables_name_the_release_that_judged_and_an_earlier_digest(files):
    assert "judged by latentcert 0.2.0" in words(files["report.html"], end="</header>")
    assert {row["judged_by"] for row in rows(files["tables/claims.csv"])} == {"latentcert 0.2.0"}
    assert not any("earlier release" in content for content in files.values())
    resumed = report_files(samples.certificate(earlier_digest="e" * 64), BARE)
    said = f"An earlier release froze this study under the digest {'e' * 64}."
    assert said in words(resumed["report.html"], end="</header>")
    assert rows(resumed["tables/claims.csv"])[-1]["reason"].endswith(said)


def test_the_five_weightiest_findings_are_given_across_diagnostics():
    def diagnostic(*weights):
        findings = [Finding(weight=weight / 10, text=f"cause{weight}", advice="Retry.") for weight in weights]
        return Diagnostic(status="done", summary="", findings=findings)

    page = page_of(diagnostics={"a": diagnostic(1, 7, 3), "b": diagnostic(9, 2, 5, 4)})
    assert re.findall(r"cause(\d)", page) == list("97543")
    assert "Why this verdict" not in page_of(diagnostics={"a": diagnostic()})


def test_the_ladder_stops_at_the_first_claim_that_the_headline_needs(files):
    page = files["report.html"]
    step = words(page, '<li id="claim-one_step"', "</li>")
    assert "First to fall short" in step and "Deciding figure: error = 0.519; under 0.5 needed" in step
    assert "Narrowest pass" in words(page, '<li id="claim-informative"', "</li>")
    assert "alone would have said ✓ Supported" in step
    assert page.count("to fall short") == page.count("alone would have said") == 1
    claims = samples.certificate().claims | {"closure": samples.claim(samples.SUPPORTED, requires=["informative"])}
    assert falling_short(claims, "closure") is None


def test_a_sweep_shows_failed_checks_first_and_saves_them_all():
    files = report_files(samples.sweep(), BARE)
    step = words(files["report.html"], '<li id="claim-one_step"', "</li>")
    assert re.findall(r"cell: c(\d+)", step) == ["299", *map(str, range(59))]
    assert "0.50004 < 0.5" in step and "tables/checks.csv" in step
    assert sum(row["claim"] == "one_step" for row in rows(files["tables/checks.csv"])) == 300
    assert "<td>closure</td>" + '<td class="number">100</td><td class="number">300</td>' in files["report.html"]
    cells = rows(files["tables/cells.csv"])
    assert len(cells) == 400 and cells[0]["sites"] == '["h4"]'
    assert [cells[101][key] for key in ["seed", "unsealed", "closure"]] == ["1", "no", "NOT_SUPPORTED"]
    assert cells[101]["judged_by"] == "latentcert 0.2.0"


def test_no_file_holds_a_control_character_or_a_users_tag():
    for path, content in report_files(*samples.awkward()).items():
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", content), path
        assert "<script" not in content or path.endswith((".csv", ".txt")), path


def test_a_link_stays_relative():
    page = exhibit_page("Runs", "", [], [], [("A", "run 1/report.html#claims", ""), ("B", "seed:1/report.html", "")])
    assert re.findall(r'<a href="([^"]*)"', page) == ["run%201/report.html#claims", "seed%3A1/report.html"]
