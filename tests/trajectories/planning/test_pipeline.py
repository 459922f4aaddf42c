"""A planning study as a run: its report, its folder, scores, and comparisons."""

import numpy as np
import pytest

import latentcert
from tests.trajectories.planning.worlds import earning, glide, gliding, simulated


def certify(given, out, **options):
    return latentcert.certify_planning(**given, out=out, progress=False, **options)


def test_the_report_opens_with_the_attempts(tmp_path):
    made = certify(gliding(), tmp_path)
    page = made.report.read_text("utf-8")
    assert page.index("Three planners on the same problems") < page.index("Every gated value against its gate")
    assert "A typical attempt" in page and "attempts" in made.figures
    rows = made.predictions()
    assert (rows.height, rows["model"].mean()) == (60, made.metrics["success"])
    assert made.latents("test").shape == (270, 2)


@pytest.mark.usefixtures("no_report")
def test_a_folder_knows_its_model_and_runs_are_paired_by_problem(tmp_path, cli):
    good, bad = (certify(gliding(model=glide(gain)), tmp_path / str(gain)) for gain in (1, -1))
    assert (good.standing, bad.standing) == ("first_look", "outcome_aware")
    assert certify(gliding(), good.path).digest == good.digest
    for edit in ({"model": glide(0.9)}, {"cost": lambda z, goals: np.abs(z - goals).sum(axis=1)}):
        with pytest.raises(latentcert.IntegrityError, match="different study"):
            certify(gliding(**edit), good.path)
    ((_, items, _, difference, *_),) = latentcert.compare([good, bad]).paired.rows
    assert items == 60 and difference > 0.5
    status, _, error = cli("calibrate", good.path)
    assert status and "no trials" in error


@pytest.mark.usefixtures("no_report")
def test_an_interrupted_run_resumes_to_the_same_figures(tmp_path):
    def model(context, actions):
        if interrupt and actions.shape[1] == 2:
            raise KeyboardInterrupt
        return glide()(context, actions)

    interrupt = True
    with pytest.raises(KeyboardInterrupt):
        certify(gliding(model=model), tmp_path / "cut")
    interrupt = False
    resumed = certify(gliding(model=model), tmp_path / "cut")
    assert (resumed.standing, resumed.metrics) == ("first_look", certify(gliding(), tmp_path / "whole").metrics)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("make", [gliding, earning, simulated])
def test_a_score_is_the_rehearsal_and_leaves_the_test_problems_unseen(make, tmp_path):
    given = make(problems=12)
    score, sealed = latentcert.score_planning(**given), certify(given, tmp_path / "sealed", unseal="never")
    assert sealed.verdict == "NOT_TESTED" and sealed.metrics["dev.relative"] == score.metrics["relative"]
    assert certify(given, tmp_path / "opened").standing == "first_look"


@pytest.mark.usefixtures("no_report")
def test_an_exported_study_gives_the_same_figures_from_files(tmp_path, cli):
    made = certify(gliding(model=None), tmp_path / "run")
    assert cli("export", made.path, tmp_path / "files")[0] == 0
    assert latentcert.run(tmp_path / "files", tmp_path / "again", progress=False).metrics == pytest.approx(made.metrics)
