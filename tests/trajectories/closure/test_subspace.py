"""Closure in a subspace, found or given. LATENTCERT_TEST_SEEDS=20 runs more seeds."""

import json
import pickle

import numpy as np
import pytest
import scipy.linalg

import latentcert
from latentcert import InputError
from latentcert.inputs.forest import Moves
from latentcert.trajectories.closure.sites import Fitted
from latentcert.trajectories.closure.subspace import _left_out_errors
from tests.families import FAMILIES, MUST_NEVER_PASS_IN_A_SUBSPACE, episodes, play, without_predictor
from tests.trajectories.closure.test_families import SEEDS
from tests.worlds import judge_closure

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]
CLOSED = {"subspace": "closed"}
RANK = 7


def planted(rng, continuous=False, noise=20, unmoved=0, mixed=False):
    """A system of RANK dimensions, beside white noise and a code of the state that no affine map moves.

    Gives the episodes, and the directions along which the system is read.
    """
    if continuous:
        actions, pushes = rng.standard_normal((150, 12, 2)), 0.4 * rng.standard_normal((2, RANK))
        turn = 0.9 * np.linalg.qr(rng.standard_normal((RANK, RANK)))[0]
        states = play(lambda x, a: x @ turn + a @ pushes, rng.standard_normal((150, RANK)), actions)
    else:
        actions, shifts = rng.integers(3, size=(150, 12)), 0.4 * rng.standard_normal((3, RANK))
        turns = 0.9 * np.linalg.qr(rng.standard_normal((3, RANK, RANK)))[0]
        states = play(
            lambda x, a: np.einsum("ni,nij->nj", x, turns[a]) + shifts[a], rng.standard_normal((150, RANK)), actions
        )
    code = 2 * np.sin(3 * states @ rng.standard_normal((RANK, unmoved)))
    latents = np.dstack(
        [states + 0.01 * rng.standard_normal(states.shape), code, 2 * rng.standard_normal((150, 13, noise))]
    )
    width = latents.shape[-1]
    mixing = rng.standard_normal((width, width)) * np.logspace(-1, 1, width) if mixed else np.eye(width)
    return episodes(latents @ mixing + 50 * mixed, actions, states), np.linalg.inv(mixing)[:, :RANK]


def found_in(opened):
    return Fitted.from_bundle(opened.fitted).sites["latent"].subspace


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("beside", [{}, {"noise": 0, "unmoved": 15}, {"unmoved": 15, "mixed": True}], ids=str)
def test_a_planted_system_is_found_at_its_exact_dimension(beside, continuous, seed):
    data, directions = planted(np.random.default_rng(seed), continuous, **beside)
    assert judge_closure(data)[0]["closure"].verdict == "NOT_SUPPORTED"
    claims, metrics, opened = judge_closure(data, protocol=CLOSED)
    assert (metrics["subspace.rank"], claims["closure"].verdict) == (RANK, "SUPPORTED")
    h = data["representations"].reshape(-1, len(directions))
    assert (
        scipy.linalg.subspace_angles(*((h - h.mean(0)) @ r for r in (directions, found_in(opened).reader))).max() < 0.05
    )


def test_a_site_that_is_closed_whole_has_its_own_figures():
    data, _ = planted(np.random.default_rng(0), noise=0, mixed=True)
    whole, closed = (judge_closure(data, protocol=protocol)[1] for protocol in ({}, CLOSED))
    for name in ("one_step.relative", "composition.relative", "one_step.effect", "probe.accuracy"):
        assert closed[name] == pytest.approx(whole[name], rel=1e-4)


def test_a_faint_code_of_the_action_does_not_hide_an_action_that_no_map_predicts():
    rng = np.random.default_rng(0)
    actions, moves = rng.integers(4, size=(150, 13)), 0.5 * np.array([[1, 0], [0, 1], [-1, -1], [0, 0]])

    def step(x, a):
        return x + moves[a] + 0.45 * (a == 3)[:, None] * np.sin(5 * x)

    states = play(step, 2 * rng.standard_normal((150, 2)), actions[:, 1:])
    data = episodes(np.dstack([states, 1e-3 * np.eye(4)[actions]]), actions[:, 1:], states)
    claims, metrics, _ = judge_closure(data, protocol=CLOSED)
    assert (metrics["subspace.rank"], claims["one_step"].verdict) == (5, "NOT_SUPPORTED")


def test_a_faint_context_does_not_make_memorised_starts_new():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(100, 10))
    states = play(lambda s, a: (s + 1 + a) % 5, rng.integers(5, size=100), actions)
    latents = rng.standard_normal((5, 16))[states] + 1e-4 * rng.standard_normal((100, 1, 16))
    assert judge_closure(episodes(latents, actions, states), protocol=CLOSED)[0]["one_step"].verdict == "UNTESTABLE"


def test_left_out_errors_are_those_of_refitting_without_each_step():
    from sklearn.linear_model import Ridge

    z = np.random.default_rng(0).standard_normal((40, 3))
    moves = Moves(np.arange(40).reshape(20, 2))
    x, y = z[moves.start], z[moves.target] - z[moves.start]
    fits = (Ridge(1e-3 * 20).fit(np.delete(x, i, 0), np.delete(y, i, 0)) for i in range(20))
    assert _left_out_errors(z, moves) == pytest.approx(y - [fit.predict(x[[i]])[0] for i, fit in enumerate(fits)])


def test_noise_has_no_closed_part_and_its_holdout_stays_sealed(tmp_path):
    data, _ = planted(np.random.default_rng(0))
    noise = data | {"representations": data["representations"][..., RANK:]}
    certificate = latentcert.certify_closure(**noise, protocol=CLOSED, out=tmp_path)
    assert (certificate.metrics["subspace.rank"], certificate.unsealed) == (0, False)
    assert "No part of the representation is closed" in certificate.claims["informative"].reason
    assert judge_closure(noise, protocol=CLOSED)[0]["closure"].verdict != "SUPPORTED"
    with pytest.raises(InputError, match="nothing was fitted"):
        certificate.maps()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", MUST_NEVER_PASS_IN_A_SUBSPACE)
def test_what_must_never_pass_does_not_in_its_subspace(name, seed):
    data = without_predictor(FAMILIES[name].make(np.random.default_rng(seed)))
    assert judge_closure(data, seed=seed, protocol=CLOSED)[0]["closure"].verdict != "SUPPORTED"


def test_a_failure_of_the_whole_suggests_the_subspace_that_then_passes(tmp_path):
    data = FAMILIES["wheel with a flickering column"].make(np.random.default_rng(0))
    whole = latentcert.certify_closure(**data, out=tmp_path / "whole")
    assert (whole.verdict, whole.diagnostics["subspace"].label) == ("NOT_SUPPORTED", "SUBSPACE_PASSES")
    assert 'protocol.subspace = "closed"' in whole.diagnostics["subspace"].findings[0].advice
    part = latentcert.certify_closure(**data, protocol=CLOSED, out=tmp_path / "part")
    assert (part.verdict, part.standing) == ("SUPPORTED", "outcome_aware")
    assert f"{part.metrics['subspace.rank']:.0f} of 21 dimensions" in part.caveats["subspace"]
    assert "failed" not in {each.status for each in part.diagnostics.values()}


def test_a_closed_subspace_without_the_state_is_reported_as_holding_something_else(tmp_path):
    data, _ = planted(np.random.default_rng(0))
    data["states"] = np.random.default_rng(1).standard_normal(data["states"].shape)
    found = latentcert.certify_closure(**data, unseal="never", out=tmp_path).diagnostics["subspace"]
    assert (found.label, found.metrics["rank"]) == ("SUBSPACE_HOLDS_OTHER", RANK)
    assert "is closed, and holds something other than your state" in found.findings[0].text
    assert found.metrics["reads.state_0"] < 0.1


def test_given_directions_are_a_study_of_the_projection_on_their_span():
    data, directions = planted(np.random.default_rng(0))
    spanning = np.hstack(
        [directions @ np.random.default_rng(1).standard_normal((RANK, RANK)), 1e-9 * directions[:, :2]]
    )
    claims, given, _ = judge_closure(data, protocol={"subspace": spanning})
    h = data["representations"]
    cut = judge_closure(data | {"representations": h[..., :RANK]})[1]
    assert (claims["closure"].verdict, given["subspace.rank"]) == ("SUPPORTED", RANK)
    assert given["one_step.relative"] == pytest.approx(cut["one_step.relative"])
    assert given["subspace.variance"] == pytest.approx(h[..., :RANK].var((0, 1)).sum() / h.var((0, 1)).sum(), rel=0.1)
    assert judge_closure(data, protocol={"subspace": np.eye(27)[:, 3:12]})[0]["closure"].verdict == "NOT_SUPPORTED"


def test_directions_count_by_content_in_a_file_in_the_text_or_in_memory(tmp_path):
    data, directions = planted(np.random.default_rng(0))
    np.savez(tmp_path / "data.npz", **data, directions=directions)
    source = "".join(f'{key} = "data.npz:{key}"\n' for key in data)
    data["representations"] = {"representations": data["representations"]}  # A file's key names the site.
    digests = {latentcert.certify_closure(**data, protocol={"subspace": directions}, unseal="never").digest}
    for index, value in enumerate(('"data.npz:directions"', directions.tolist())):
        study = tmp_path / "given.toml"
        opening = 'certificate = "closure"\nunseal = "never"\n[source]\nkind = "files"\n'
        study.write_text(f"{opening}{source}[protocol]\nsubspace = {value}")
        first = latentcert.run(study, tmp_path / f"run-{index}")
        digests |= {first.digest, latentcert.run(first.path / "study.toml", first.path).digest}
        assert 'subspace = "sha256:' in (first.path / "preregistration.txt").read_text()
    assert len(digests) == 1
    assert (
        latentcert.certify_closure(**data, protocol={"subspace": directions[:, 1:]}, unseal="never").digest
        not in digests
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": {"subspace": np.eye(27)[:4]}}, r"shape \(4, 27\).*Transpose it"),
        ({"protocol": {"subspace": np.zeros((27, 2))}}, "all zeros"),
        ({"protocol": {"subspace": np.full((27, 2), np.nan)}}, "Give finite numbers"),
        ({"protocol": {"subspace": "close"}}, 'takes "whole", "closed" or an array'),
        ({"protocol": CLOSED, "predictor": lambda h, action: h}, "for fitted maps"),
    ],
)
def test_a_subspace_that_cannot_be_used_is_refused_before_anything_is_frozen(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        latentcert.certify_closure(**planted(np.random.default_rng(0))[0], **options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_its_maps_and_probe_take_whole_representations(tmp_path):
    data, directions = planted(np.random.default_rng(0), mixed=True)
    certificate = latentcert.certify_closure(**data, protocol=CLOSED | {"diagnostics": []}, out=tmp_path)
    h, taken = data["representations"], data["actions"][:, 0] == 1
    step, probe = pickle.loads(pickle.dumps((certificate.maps()["1"], certificate.probe())))
    moved = np.asarray(step(h[taken, 0]))
    assert probe(moved) == pytest.approx(data["states"][taken, 1], abs=0.1)
    assert moved == pytest.approx(h[taken, 0] @ step.matrix.T + step.bias)
    assert np.linalg.matrix_rank(moved - h[taken, 0], tol=1e-6) == RANK
    assert certificate.subspace().shape == directions.shape


def test_calibration_runs_in_the_subspace(cli, tmp_path):
    data, _ = planted(np.random.default_rng(0))
    latentcert.certify_closure(**data, protocol=CLOSED | {"diagnostics": []}, out=tmp_path / "run")
    found = json.loads(cli("calibrate", tmp_path / "run", "--trials", 2, "--power-trials", 1, "--json")[1])
    own = next(point for point in found["power"] if point["noise"] == found["own_noise"])
    assert (found["null"]["passes"], own["passes"]) == (0, 1)
