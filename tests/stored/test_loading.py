"""Every finished run of an earlier release gives what release 0.2.0 gave for it, whatever today's rules are."""

import json
import pkgutil
import re
import shutil

import numpy as np
import pytest

import latentcert
from tests.stored.answers import answers, finished_runs, stored

RUNS = finished_runs()
QUICK = ("0.1.0-closure", "0.2.0-rollout-predictor", "0.2.0-substitution-folds", "0.2.0-execution-history")
METHODS = ("trajectories.closure", "trajectories.rollout", "substitution", "execution")
SAME_EPISODES_AS_SIBLING = ("0.2.0-closure-predictions", "0.2.0-rollout-model")

every_run = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in RUNS]
)


def judged_by(name):
    release, _, case = name.partition("-")
    return f"latentcert {release}{' with the rules of 0.1.0' if case == 'closure-version-1' else ''}"


def expected_today(name):
    """What release 0.2.0 answered, with each change that has since been made on purpose."""
    old, judge = stored(name), judged_by(name)
    # The release is shown in place of the method version.
    old["repr"] = f"{old['repr'][:-1]} Judged by {judge}.>"
    old["str"] = re.sub(r"Method version: \d", f"Judged by: {judge}", old["str"])
    sibling = "latentcert 0.1.0" if "execution" in name else "latentcert 0.2.0"
    for other, others_judge in (("copy", judge), ("sibling", sibling)):
        old[f"compare/{other}/table"].insert(2, ["judged by", judge, others_judge])
    warnings = old["compare/sibling/warnings"]
    if judge != sibling:
        assert "differ in their method versions" in warnings[0]
        releases = f"their releases, {sibling} and {judge}, so other rules may have given their verdicts"
        warnings[0] = f"sibling and run differ in {releases}."
    # Other latents of the same episodes are no longer called other data.
    if name in SAME_EPISODES_AS_SIBLING:
        warnings.remove("sibling and run differ in their data.")
    return old


def first_primary_cell_only(given):
    """Cut a sweep's comparisons, which now show every cell, down to the one cell that they used to show."""
    for other in ("copy", "sibling"):
        table, (columns, *rows) = given[f"compare/{other}/table"], given[f"compare/{other}/paired"]
        kept = [index for index, column in enumerate(table[0]) if "seed=" not in column]
        given[f"compare/{other}/table"] = [[row[index] for index in kept] for row in table]
        row = next(row for row in rows if row[0].startswith(other))
        given[f"compare/{other}/paired"] = [columns[:-1], [other, *row[1:-1]]]
    assert "its own run's representation" in given["compare/copy/warnings"].pop()


def assert_same(given, expected, key):
    if isinstance(expected, np.ndarray):
        np.testing.assert_allclose(given, expected, rtol=1e-9, atol=1e-12, err_msg=key, strict=True)
    elif isinstance(expected, dict):
        assert given.keys() == expected.keys(), key
        for name in expected:
            assert_same(given[name], expected[name], f"{key}/{name}")
    elif isinstance(expected, list):
        assert len(given) == len(expected), key
        for pair in zip(given, expected, strict=True):
            assert_same(*pair, key)
    else:
        assert given == (pytest.approx(expected, rel=1e-9, abs=1e-12) if isinstance(expected, float) else expected), key


def assert_shows_the_same(given, expected, name):
    """`show` prints the same words, but for the line that names the release in place of the method version."""
    (status, printed, errors), lines = given, expected[1].splitlines()
    place = next(index for index, line in enumerate(lines) if line.startswith("Method "))
    shown = printed.splitlines()
    assert (status, errors) == (0, expected[2]) and name.partition("-")[0] in shown[place]
    assert " ".join(shown[:place] + shown[place + 1 :]).split() == " ".join(lines[:place] + lines[place + 1 :]).split()


def assert_gives_what_it_gave(name, cli):
    expected = expected_today(name)
    # `export` failed wherever the inputs were gone. Now it works, and is tested with the other commands.
    exported = expected["export"][0] == 0
    given = answers(RUNS[name], lambda command, *rest: cli(command, *rest) if exported or command != "export" else None)
    for each in (given, expected):
        for key in ["export/study.toml"] if exported else ["export", "export/files"]:
            del each[key]  # An exported study is written for today's rules.
    if name == "0.2.0-closure-sweep":
        first_primary_cell_only(given)
    assert_shows_the_same(given.pop("show"), expected.pop("show"), name)
    # The release lettered its axes by hand, so its recorded labels are blank. It split `gates` into an axes a claim.
    for key in (f"figure/{figure}" for figure in expected["figures"]):
        count = bool if key == "figure/gates" else len
        given[key], expected[key] = count(given[key]), count(expected[key])
    # A bootstrap interval rests on random draws, which are no longer the release's own.
    # Between two sets of 2,000 draws, an end moves by about 2% of the width, and by more where the losses are skewed.
    rows = zip(given["compare/sibling/paired"][1:], expected["compare/sibling/paired"][1:], strict=True)
    for ours, theirs in rows:
        assert ours[4:6] == pytest.approx(theirs[4:6], abs=0.1 * (theirs[5] - theirs[4]) + 1e-12)
        ours[4:6] = theirs[4:6]
    assert_same(given, expected, name)


@pytest.fixture
def wide_cli(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    return cli


@pytest.fixture
def other_rules():
    """Give every certificate another default gate, take away its first claim, and make all its scoring fail."""
    methods = [pkgutil.resolve_name(f"latentcert.{package}.method:METHOD") for package in METHODS]
    with pytest.MonkeyPatch.context() as patch:
        for method in methods:
            patch.setattr(method.gates_type.model_fields["alpha"], "default", 1e-12)
            method.gates_type.model_rebuild(force=True)
            assert method.gates_type().alpha == 1e-12
            patch.setitem(vars(method), "rules", method.rules[1:])
            patch.setitem(vars(method), "stages", dict.fromkeys(method.stages, lambda _: pytest.fail("It was scored.")))
        yield
    for method in methods:
        method.gates_type.model_rebuild(force=True)


@every_run
def test_a_finished_run_gives_what_it_gave(name, wide_cli):
    assert_gives_what_it_gave(name, wide_cli)


@pytest.mark.slow
@pytest.mark.usefixtures("other_rules")
def test_every_finished_run_still_does_after_a_gate_is_changed_and_checks_are_removed(wide_cli):
    for name in RUNS:
        assert_gives_what_it_gave(name, wide_cli)


@pytest.mark.parametrize("name", RUNS)
def test_a_certificate_has_its_stored_fields_and_figures_and_names_its_release(name, cli):
    run, release = RUNS[name], name.partition("-")[0]
    certificate, written = latentcert.load(run), json.loads((run / "certificate.json").read_bytes())
    assert (
        certificate.model_dump(mode="json", exclude_unset=True) == {"method_version": 1, "release": release} | written
    )
    assert set(certificate.figures) == {"gates", *(file.stem for file in run.glob("figures/*.svg"))}
    assert release in cli("show", run)[1]


@pytest.mark.parametrize("altered", ["provenance.json", "fitted/*/arrays.safetensors"])
def test_an_altered_file_is_refused_before_anything_is_taken_from_it(altered, tmp_path):
    (file,) = shutil.copytree(RUNS["0.2.0-closure-labels"], tmp_path / "run").glob(altered)
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(latentcert.IntegrityError):
        latentcert.load(tmp_path / "run").maps()
