"""Closure studies large enough to meet the bounds on the work."""

import pytest

from tests.audit.forging import bundle, caught, edit, facts, rewrite_all

pytestmark = pytest.mark.slow


def test_the_direct_maps_are_bounded(built):
    (site,) = facts(bundle(built("many_actions"), "fitted"))["sites"].values()
    assert sum(entry["kind"] == "direct" for entry in site["maps"]) == 128


@pytest.mark.parametrize(("swap", "word"), [(True, "is missing"), (False, "does not fit")])
def test_another_set_of_direct_maps(copy, swap, word):
    run = copy("many_actions")
    fitted = bundle(run, "fitted")
    ((name, site),) = facts(fitted)["sites"].items()
    actions = [entry["word"][0] for entry in site["maps"] if entry["kind"] == "action"]
    direct = [entry for entry in site["maps"] if entry["kind"] == "direct"]
    other = next([a, b] for a in actions for b in actions if a != b and all(e["word"] != [a, b] for e in direct))
    maps = [entry for entry in site["maps"] if not swap or entry is not direct[0]] + [direct[0] | {"word": other}]
    edit(fitted / "bundle.json", ["facts", "sites", name, "maps"], maps)
    rewrite_all(run)
    assert caught(run, word)
