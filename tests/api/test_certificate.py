"""What a finished run gives in Python: its figures, its rows, and its text."""

import io
import shutil
from importlib.metadata import version

import matplotlib
import numpy as np
import polars as pl
import pytest
from PIL import Image

import latentcert
from tests import families
from tests.small_runs import closure_run, substitution_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return closure_run(tmp_path_factory.mktemp("closure") / "run")


def test_the_figures_are_the_reports_own(run):
    assert sorted(run.figures) == sorted(file.stem for file in run.path.glob("figures/*.svg"))
    with pytest.raises(latentcert.InputError, match=r'no figure "gate".*gates'):
        run.figure("gate")


def test_a_figure_looks_the_same_at_any_resolution_and_saves_as_a_pdf(run, tmp_path):
    def picture(dpi):
        # Hinting snaps letters to pixels, and the layout follows their sizes.
        with matplotlib.rc_context({"text.hinting": "no_hinting"}):
            run.figure("one-step").savefig(stream := io.BytesIO(), dpi=dpi)
        return np.array(Image.open(stream).convert("L").resize((40, 40), Image.Resampling.BOX), float)

    assert np.corrcoef(picture(100).ravel(), picture(300).ravel())[0, 1] > 0.95
    run.figure().savefig(tmp_path / "gates.pdf")
    assert (tmp_path / "gates.pdf").read_bytes().startswith(b"%PDF")


def test_closures_predictions_give_its_metrics_again(run):
    rows = run.predictions().filter(~pl.col("repeat"))
    errors = rows.group_by("action").agg(error=(pl.col("map") / pl.col("moved")).mean())
    assert errors["error"].mean() == pytest.approx(run.metrics["one_step.relative"])
    assert (rows["state"] == rows["predicted_state"]).all()


@pytest.mark.usefixtures("no_report")
def test_rollouts_predictions_are_in_the_users_ids_and_units():
    data = families.cursor(np.random.default_rng(0), obeys=True)
    data["states"] = 100 + 50 * data["states"]
    rows = latentcert.certify_rollout(**data, horizon=3).predictions()
    episode, frame = np.array([name.split("/") for name in rows["id"]], int).T
    np.testing.assert_allclose(rows["state_1"], data["states"][episode, frame, 1])
    np.testing.assert_allclose(rows["predicted_state_1"], rows["state_1"], atol=1)


@pytest.mark.usefixtures("no_report")
def test_true_and_predicted_states_have_the_users_own_names():
    data = families.cursor(np.random.default_rng(0), obeys=True)
    rows = latentcert.certify_rollout(
        **data, horizon=2, source={"state_names": ["upper", "lower", "third"]}
    ).predictions()
    for name in ("upper", "lower"):
        np.testing.assert_allclose(rows[f"predicted_{name}"], rows[name], atol=0.02)


@pytest.mark.usefixtures("no_report")
def test_a_diverged_rollout_predicts_no_label():
    data = families.cursor(np.random.default_rng(0), obeys=True)
    data["states"] = np.where(data["states"][..., 0] > 0, "east", "west")
    rows = latentcert.certify_rollout(**data, horizon=2, predictor=lambda h, action: h * np.nan).predictions()
    assert rows["predicted_state"].null_count() == rows.height > 0


@pytest.mark.usefixtures("no_report")
def test_substitutions_predictions_give_its_metrics_again_and_a_sealed_run_has_none(tmp_path):
    run = substitution_run(tmp_path / "run")
    modality = run.predictions()["modality"][0]
    rows = run.predictions().filter(modality=modality, panel=0)
    assert rows["error"].sum() / rows["population"].sum() == pytest.approx(run.metrics[f"nmmse.test.{modality}.0"])
    with pytest.raises(latentcert.InputError, match="scored no test row"):
        closure_run(tmp_path / "sealed", unseal="never").predictions()


def test_a_certificate_says_which_release_judged_it(run):
    release = version("latentcert")
    assert (run.release, run.method_version) == (release, None)
    assert f"Judged by: latentcert {release}\n" in str(run) and f"Judged by latentcert {release}." in repr(run)


@pytest.mark.usefixtures("no_report")
def test_terminal_escapes_in_names_and_titles_are_inert_in_all_that_is_printed(tmp_path):
    escape = "\x1b]0;owned\x07\x1b[31m\x9b\u202e"
    rng = np.random.default_rng(0)
    keys = rng.integers(2, size=(50, 4))
    table = {
        "episode": np.repeat(np.arange(50), 4),
        "step": np.tile(np.arange(4), 50),
        "action": [f"{escape}{key}" if step else None for each in keys for step, key in enumerate(each)],
        f"state_{escape}": rng.standard_normal(200),  # No latent holds it, so the reasons name it.
        "state_count": keys.cumsum(axis=1).ravel() * 1.0,
    }
    latents = {escape: np.column_stack([table["state_count"], rng.standard_normal(200)])}
    protocol = {"diagnostics": []}
    certificate = latentcert.certify_closure(table, latents, title=escape, protocol=protocol, out=tmp_path / "run")
    other = shutil.copytree(certificate.path, tmp_path / "copy\u202e")
    held = [
        *(certificate, latentcert.score_closure(table, latents), latentcert.compare([certificate, other])),
        *(certificate.probe(), *certificate.maps().values()),
    ]
    assert escape in certificate.claims["state_available"].reason
    for text in [show(each) for each in held for show in (str, repr)]:
        assert not set(text) & set("\x1b\x07\x9b\u202e"), ascii(text)
        assert "\\u202e" in text


def test_the_methods_paragraph_names_the_paper_and_the_release(run):
    opening = f"We tested closure (Yang, arXiv:2608.13626) with latentcert {version('latentcert')}."
    assert (run.path / "methods.txt").read_text().startswith(opening)


def test_the_command_prints_thirty_lines_and_show_prints_the_rest(run, cli):
    status, summary, _ = cli("run", "pendulum", "--out", run.path.with_name("pendulum"))
    assert status == 0 and len(summary.splitlines()) <= 30 and "The rest: latentcert show" in summary
    status, details, _ = cli("show", run.path)
    assert status == 0 and all(claim.reason in " ".join(details.split()) for claim in run.claims.values())
