"""Faults planted in the fitting and scoring code make runs that the auditor refuses."""

import inspect
import pkgutil
import textwrap

import numpy as np
import pytest

import latentcert
from latentcert.audit.run import audit_run
from tests import sensors, worlds
from tests.families import cursor_and_goal, joints, wheel

pytestmark = pytest.mark.usefixtures("no_report")

FAULTS = {
    "closure": {
        "sign of the displacement": (
            "closure.maps:ActionMap.__call__",
            "moved += h",
            "moved = h - moved",
        ),
        "swapped order": (
            "closure.evidence:SiteEvaluation._path_columns",
            "observed(h, word,",
            "observed(h, word[::-1],",
        ),
        "reversal that is none": (
            "closure.evidence:SiteEvaluation._path_columns",
            "after(h, (b, a),",
            "after(h, (a, b),",
        ),
        "unscaled penalty": ("numerics.ridge:Ridge._shrinkage", "penalty * self.spectrum.scale", "penalty"),
        "worst of the grid": (
            "closure.maps:MapFitter.select",
            "first_best(grid :=",
            "(lambda g: first_best(-g))(grid :=",
        ),
        "selection on train": ("closure.maps:MapFitter.select", "design, dev,", "design, (self._array, train),"),
        "unshuffled random map": ("closure.maps:MapFitter.refit", "train[order]", "train"),
        "unsquared NRMSE": ("closure.metrics:ErrorMetric.finish", "np.sqrt(mean_loss)", "mean_loss"),
        "backward sign-flip": ("numerics.inference:sign_flip_p", "_subset_sums(half)", "_subset_sums(-half)"),
        "rows as units": ("closure.metrics:ErrorMetric.advantages", "rows[unit]", 'rows["row"]'),
        "probe without its bias": ("numerics.probes:Probe._scores", "+= self.bias", "+= 9 * self.bias[::-1]"),
        "rarest outcome of an action": ("dynamics.last_action:add_last_action", "sort(-pl", "sort(pl"),
        "strongest part": ("claims.verdicts:weakest", "return min(", "return max("),
    },
    "state": {
        "one gate for all variables": ("dynamics.state:State.changing", "changes | ~changes.any()", "changes | True"),
        "gain over the rarest label": ("dynamics.availability:_gain", ".argmax()", ".argmin()"),
        "unseen labels as misses": ("dynamics.availability:score", "read[known] == truth[known]", "read == truth"),
        "reader blind to predictions": ("closure.probes:_true_and_predicted", "return samples", "return []"),
        "blind guess at its worst": ("dynamics.change:_change", "blind = min(", "blind = max("),
        "change against a perfect reader": ("dynamics.change:_change", "(read_end, read_p", "(end, read_p"),
        "nothing is shown": ("dynamics.change:_change", "true.sum() / whole", "0.1 * true.sum() / whole"),
        "lasting share": ("dynamics.state:State.of", "longer.shape[1] - 2", "longer.shape[1] + 2"),
        "effect upside down": (
            "dynamics.effect:effect_checks",
            "[effects.real, effects.predicted,",
            "[effects.predicted, effects.real,",
        ),
        "effect by its estimate": (
            "dynamics.effect:effect_checks",
            "low, high = interval or (None, None)",
            "low = high = effect",
        ),
        "farther neighbours": ("dynamics.matching:_neighbours", "min(_NEIGHBOURS,", "min(50,"),
        "overlap by the worse guess": ("dynamics.effect:effect_checks", "left = min(", "left = max("),
        "missed effect without its margin": ("dynamics.missed:_missed", " - margin, 0)", ", 0)"),
        "policy left in the surprises": ("dynamics.missed:surprises", "held_actions - np", "held_actions - 0 * np"),
        "waiver without an effect": ("closure.versions.second:SecondRules.guards", "not waived", "waived"),
        "no least step": ("closure.metrics:ErrorMetric.divisors", "np.maximum(moved, least)", "moved"),
        "gap that gates a predictor": ("closure.versions.second:SecondRules.direct", "not evidence", "evidence"),
        "narrow intervals": ("numerics.inference:figure_interval", "[2.5, 97.5]", "[5, 95]"),
        "last action always": ("dynamics.last_action:add_last_action", "share >= _NAMED_SHARE", "True"),
        "borderline always": (
            "claims.caveats:_is_close",
            " and made.interval[0] <= made.threshold <= made.interval[1]",
            "",
        ),
        "diverges when it does not": ("closure.caveats:_first_miss", "error >= ev", "error < ev"),
    },
    "rollout": {
        "shrunken reader": ("dynamics.readers:Candidates.unshrunk", "p.weights * slope", "p.weights * slope * 0.9"),
        "first step left out": (
            "rollout.state_change:_throughout",
            "gains[:, counted] += own",
            "gains[:, counted] = own",
        ),
        "kept against a perfect reader": ("rollout.state_change:_kept", '"read", "true_read")', '"read", "state")'),
        "overlap by its estimate": ("dynamics.effect:effect_checks", "min(overlap, bounds[0])", "overlap"),
        "nothing foretold": ("dynamics.effect:effect_checks", "/ spread.mean())", "/ spread.mean() + 0.1)"),
        "jitter as change": ("dynamics.change:_change", "variable.lasting < _LEAST_LASTING", "False"),
    },
    "linear rollout": {
        "dynamics that forget a frame": (
            "rollout.linear:LinearDynamics.roll",
            "following[rows] +=",
            "following[rows] =",
        ),
        "own actions as matched ones": ("rollout.evidence:Evaluation.step_rows", "(self.train, plans[batch])", "None"),
        "reach past a failure": ("rollout.rollouts:Rollouts.reach.fget", "return reach", "return reach + 1"),
    },
    "careless rollout": {
        "first action alone": ("rollout.action_effect:action_effect", "in judged", "in judged[:1]"),
        "later actions from the true state": ("dynamics.missed:_missed", "at.predicted_start is not None", "False"),
    },
    "substitution": {
        "same panel on both sides": ("substitution.agreement:distance_rows", "1 - panel", "panel"),
        "own entity among the wrong": ("substitution.agreement:_from_the_others", "(count - 1)", "count"),
        "kernel without its 1/d": ("substitution.compilers:kernel_features", " / np.sqrt(standardised.shape[1])", ""),
        "sample SD": ("numerics.charts:Standardiser.of", "rows.std(axis=0)", "rows.std(axis=0, ddof=1)"),
        "error inside the chart alone": ("substitution.accuracy:Responses.errors", " + self.off_chart", ""),
    },
}


def plant(monkeypatch, target, old, new):
    """Swap the function's code for that of its source with one change, so that every importer sees it."""
    function = pkgutil.resolve_name(f"latentcert.{target}")
    function = getattr(function, "__func__", function)
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    made = {}
    exec("from __future__ import annotations\n" + source.replace(old, new), function.__globals__, made)
    faulty = getattr(made[function.__name__], "fget", made[function.__name__])
    monkeypatch.setattr(function, "__code__", getattr(faulty, "__func__", faulty).__code__)


def lamp_and_cursor(rng):
    """Numbers and labels, a constant, a policy, a step that does nothing, and a predictor that falls a little short."""
    moves = np.array([[0.4, 0], [0, 0.4], [-0.3, -0.3], [0, 0]])
    x, frames, keys = np.column_stack([rng.standard_normal((60, 2)), np.zeros(60)]), [], []

    def step(x, key, felt=1.0):
        return np.column_stack([x[:, :2] + felt * moves[key], np.where(key == 3, 1, np.where(key == 0, 0, x[:, 2]))])

    for _ in range(12):
        frames.append(x)
        keys.append(np.where(rng.random(60) < 0.3, 2 * (x[:, 0] > 0), rng.integers(4, size=60)))
        x = step(x, keys[-1])
    states, keys = np.stack(frames, axis=1), np.stack(keys[:-1], axis=1)
    lamp = np.where(states[..., 2] > 0, "lit", "dark").astype(object)
    lamp[np.arange(60), -1] = [f"broken {episode}" if episode % 10 == 4 else "lit" for episode in range(60)]
    episode, time = np.divmod(np.arange(60 * 12), 12)
    table = {
        "id": [f"{e:02}/{t:02}" for e, t in zip(episode, time, strict=True)],
        "parent": [f"{e:02}/{t - 1:02}" if t else None for e, t in zip(episode, time, strict=True)],
        "action": [str(keys[e, t - 1]) if t else None for e, t in zip(episode, time, strict=True)],
        "split": np.array(["train", "train", "train", "dev", "test"])[episode % 5],
        "state_x": states[..., 0].ravel(),
        "state_y": states[..., 1].ravel(),
        "state_lamp": lamp.ravel().astype(str),
        "state_mass": rng.standard_normal(60)[episode],
    }
    latents = states.reshape(-1, 3) + 0.005 * rng.standard_normal((60 * 12, 3))
    return table, latents, lambda h, key: step(h, np.full(len(h), int(key)), felt=0.85)


def run(certificate, folder):
    rng = np.random.default_rng(0)
    if certificate == "state":
        table, latents, predictor = lamp_and_cursor(rng)
        options = {"predictor": predictor, "protocol": {"diagnostics": []}, "out": folder / "run"}
        return latentcert.certify_closure(table, latents, **options).path
    if certificate.endswith("rollout"):
        data = {
            "rollout": cursor_and_goal(rng, kept=0.97, jitter=1e-4),
            "linear rollout": wheel(rng) | {"history": 2},
            "careless rollout": joints(rng, felt=[1, 0.8, 0.3]),
        }[certificate]
        return latentcert.certify_rollout(**data, horizon=4, protocol={"diagnostics": []}, out=folder / "run").path
    if certificate == "substitution":
        return latentcert.run(sensors.write(folder / "files", sensors.shared_latent(rng)), folder / "run").path
    data = worlds.carried(*worlds.dihedral(), rng, trees=50, width=12, noise=0.15)
    # One gate fails, so that a wrong way of combining verdicts shows.
    changes = {"protocol.diagnostics": [], "gates.composition_error": 0.01}
    return latentcert.run(data.write(folder / "files"), folder / "run", set=changes).path


@pytest.mark.parametrize("certificate", FAULTS)
def test_the_same_run_without_a_fault_passes(certificate, tmp_path):
    assert audit_run(run(certificate, tmp_path)).faults == []


@pytest.mark.parametrize(("certificate", "fault"), [(name, fault) for name in FAULTS for fault in FAULTS[name]])
def test_a_planted_fault_is_caught(certificate, fault, tmp_path, monkeypatch):
    plant(monkeypatch, *FAULTS[certificate][fault])
    assert not audit_run(run(certificate, tmp_path)).passed


def test_one_test_row_in_a_fit_is_caught(tmp_path, monkeypatch, cli):
    from latentcert.trajectories.closure.subspace import ProjectedForest

    data = worlds.carried(*worlds.dihedral(), np.random.default_rng(0), trees=50, width=12, noise=0.15)
    honest = ProjectedForest.at

    def leaking(self, site):
        array = np.array(honest(self, site))
        if inspect.stack()[1].function == "fit_site":
            array[1] = data.latents[data.is_test][1]
        return array

    monkeypatch.setattr(ProjectedForest, "at", leaking)
    status, _, errors = cli("audit", run("closure", tmp_path))
    assert (status, "fitted/" in errors) == (4, True)
