import pytest

from latentcert.errors import plain
from latentcert.report.files import report_files
from latentcert.report.page import exhibit_page
from latentcert.stored.records import Opening
from tests.report import samples
from tests.report.browser import assert_page_is_sound, blank_page, faults_of
from tests.small_runs import closure_run

CLIPPED_LABELS = """[...document.querySelectorAll('svg text')].filter(text => {
  const own = text.getBoundingClientRect(), frame = text.ownerSVGElement.getBoundingClientRect();
  return own.left < frame.left - 1 || own.right > frame.right + 1
    || own.top < frame.top - 1 || own.bottom > frame.bottom + 1;
}).map(text => text.textContent)"""
# A line of text is taken without the blank above and below its letters, which the next line may share.
OVERLAPPING_LABELS = """[...document.querySelectorAll('svg')].flatMap(svg => {
  const labels = [...svg.querySelectorAll('text')].map(text => [text.textContent, text.getBoundingClientRect()]);
  return labels.flatMap(([name, a], at) => labels.slice(0, at).filter(([, b]) =>
    Math.min(a.right, b.right) - Math.max(a.left, b.left) > 2
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2
  ).map(([other]) => [name, other]));
})"""

pytestmark = pytest.mark.slow


def saved(folder, content):
    path = folder / "page.html"
    path.write_text(content, encoding="utf-8")
    return path


def test_a_page_of_exhibits_is_sound(tmp_path):
    links = [(name, "run/report.html", "W" * 90) for name in samples.AWKWARD]
    content = exhibit_page("Runs", "Side by side.", ["Gates differ."], samples.dossier().exhibits, links)
    assert_page_is_sound(saved(tmp_path, content))


class TestInOneBrowser:
    @pytest.fixture(scope="class")
    @classmethod
    def browser(cls):
        with blank_page() as page:
            yield page.context.browser

    @pytest.fixture
    def page(self, browser):
        with browser.new_page(offline=True) as page:
            yield page

    def test_each_kind_of_fault_is_noticed(self, page, tmp_path):
        content = '<!doctype html><img src="absent.png"><details><p style="width: 900px">Wide</p></details>'
        faults = faults_of(page, saved(tmp_path, content))
        assert {fault.partition(":")[0] for fault in faults} == {"console error", "request", "overflow"}

    def test_awkward_names_are_shown_as_text(self, page, tmp_path):
        assert not faults_of(page, saved(tmp_path, report_files(*samples.awkward())["report.html"]))
        assert all(plain(name) in page.inner_text("h1") for name in samples.AWKWARD)
        assert not page.evaluate(CLIPPED_LABELS)
        assert not page.evaluate(OVERLAPPING_LABELS)

    def test_a_large_sweep_with_extreme_panels_fits(self, page, tmp_path):
        dossier = samples.dossier(exhibits=[samples.figure(*samples.extreme_panels())])
        assert not faults_of(page, saved(tmp_path, report_files(samples.sweep(), dossier)["report.html"]))
        assert not page.evaluate(CLIPPED_LABELS)
        assert not page.evaluate(OVERLAPPING_LABELS)

    def test_a_wide_screen_shows_the_verdict_its_caveat_and_its_pictures_at_once(self, page, tmp_path):
        run = closure_run(tmp_path / "run", subspace="closed")
        page.set_viewport_size({"width": 1400, "height": 800})
        page.goto(run.report.as_uri())
        assert page.locator(".answer .caveat").count() == len(run.caveats) == 1
        panels = [panel.bounding_box() for panel in page.locator(".opening svg").all()]
        assert len(panels) == 3 and max(panel["y"] + panel["height"] for panel in panels) < 800
        assert all(word in page.inner_text(".facts") for word in ("a subspace", "held-out episodes", "side claims"))
        assert not page.evaluate(CLIPPED_LABELS)
        assert not page.evaluate(OVERLAPPING_LABELS)

    def test_a_phone_shows_the_answer_at_once_and_paper_shows_the_checks(self, page, tmp_path):
        opening = Opening(tested="Your model.", next="Train it for longer.", exhibits=["errors"])
        content = report_files(samples.certificate(), samples.dossier(opening=opening))["report.html"]
        page.set_viewport_size({"width": 400, "height": 800})
        page.goto(saved(tmp_path, content).as_uri())
        assert page.evaluate("document.querySelector('.opening svg').getBoundingClientRect().bottom") < 800
        # Panels are 324 units wide, so at this width their text is no smaller than it was set.
        assert page.locator("svg").first.bounding_box()["width"] >= 324
        shown = "document.querySelector('details table').checkVisibility()"
        assert not page.evaluate(shown)
        page.emulate_media(media="print")
        assert page.evaluate(shown)

    def test_a_phone_gives_a_checks_note_the_whole_width(self, page, tmp_path):
        content = report_files(samples.certificate(), samples.dossier(exhibits=[]))["report.html"]
        page.set_viewport_size({"width": 400, "height": 800})
        page.goto(saved(tmp_path, content).as_uri())
        page.click("#claim-behaviour .claim")
        page.click("#claim-behaviour .checks summary")
        assert page.get_by_text("Add an answer column.").bounding_box()["width"] > 300
