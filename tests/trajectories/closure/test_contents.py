"""What a subspace holds, the features that carry a state, the arrays to take away, and a sweep's heat maps."""

import numpy as np
import pytest

import latentcert
from latentcert.report.figures.layout import draw_figure
from latentcert.stored.files import read_json

RNG = np.random.default_rng(0)
SYMBOLS = RNG.integers(2, size=(80, 10))
COUNT = np.cumsum(np.column_stack([RNG.integers(4, size=80), 2 * SYMBOLS - 1]), axis=1) % 4
CODE = np.eye(4)[COUNT] * (1 + 0.02 * RNG.standard_normal((80, 11, 4)))
CARRIERS = [3, 11, 17, 38]


def rows_of(certificate, diagnostic):
    (table,) = read_json(certificate.path / "dossier.json")["diagnostic_exhibits"][diagnostic]
    return table["rows"]


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """Sparse features: four code a count and are closed. One hints at a sum of the actions, too noisily to be."""
    features = RNG.random((80, 11, 40)) * (RNG.random((80, 11, 40)) < 0.1)
    level = np.cumsum(np.column_stack([RNG.standard_normal(80), SYMBOLS - 0.5]), axis=1)
    features[..., CARRIERS], features[..., 20] = CODE, level + level.std() * RNG.standard_normal(level.shape)
    states = {"count": COUNT.astype(str), "level": 7 + 3 * level}
    protocol = {"subspace": "closed", "diagnostics": ["subspace_contents", "sparse_features"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("latentcert.report.files.report_files", lambda *_: {"report.html": "<!doctype html>"})
        out = tmp_path_factory.mktemp("run")
        return features, latentcert.certify_closure(
            features, actions=SYMBOLS, states=states, protocol=protocol, out=out
        )


def test_closed_geometry_that_lacks_a_variable_is_reported_with_what_it_does_hold(sparse):
    _, certificate = sparse
    assert [certificate.claims[name].verdict for name in ("one_step", "closure")] == ["SUPPORTED", "NOT_SUPPORTED"]
    assert "The maps do close in this subspace" in certificate.claims["closure"].reason
    found = certificate.diagnostics["subspace_contents"]
    assert "holds only a part of your state" in found.findings[0].text
    assert 'reads "count" (1) from it, but not "level"' in found.summary
    scores = {name: each for name, *each in rows_of(certificate, "subspace_contents")}
    assert scores["level"] == pytest.approx([0, 0.5, 0], abs=0.2)
    assert scores["the last action"][0] == pytest.approx(0.5, abs=0.12)


def test_the_sparse_features_that_carry_the_subspace_and_a_variable_are_named(sparse):
    rows = rows_of(sparse[1], "sparse_features")
    for what in ("the subspace", "count"):
        assert sorted(feature for name, feature, *_ in rows if name == what) == CARRIERS


def test_the_probes_weights_and_the_basis_act_on_whole_representations(sparse):
    h, certificate = sparse[0].reshape(-1, 40), sparse[1]
    probe, reader, basis = certificate.probe(), certificate.subspace(), certificate.subspace(basis=True)
    assert probe.scores == [*(("count", str(label)) for label in range(4)), ("level", None)]
    scores, read = h @ probe.weights + probe.bias, probe(h)
    assert scores[:, :4].argmax(axis=1).tolist() == read[:, 0].tolist() == COUNT.ravel().tolist()
    assert scores[:, 4] == pytest.approx(read[:, 1].astype(float))
    assert np.stack([basis.T @ basis, basis.T @ reader]) == pytest.approx(
        np.stack(2 * [np.eye(basis.shape[1])]), abs=1e-9
    )
    torch = pytest.importorskip("torch")
    assert (torch.as_tensor(h) @ torch.as_tensor(probe.weights) + torch.as_tensor(probe.bias)).numpy() == pytest.approx(
        scores
    )


@pytest.mark.slow
def test_a_sweep_has_heat_maps_of_every_site_in_every_column(tmp_path, no_report):
    noise = RNG.standard_normal(CODE.shape)
    np.savez(tmp_path / "shallow.npz", h2=noise, h10=CODE)
    np.savez(tmp_path / "deep.npz", h2=CODE + 0.4 * noise, h10=noise, h11=CODE)
    np.savez(tmp_path / "log.npz", actions=SYMBOLS, states=COUNT.astype(str))
    source = {"kind": "files", **{key: f"{tmp_path}/log.npz:{key}" for key in ("actions", "states")}}
    sweep = [
        {"source.representations": [str(tmp_path / f"{name}.npz") for name in ("shallow", "deep")], "seed": [0, 1]}
    ]
    study = {"certificate": "closure", "source": source, "protocol": {"diagnostics": []}, "sweep": sweep}
    certificate = latentcert.run(study, tmp_path / "run")
    probe, *others, verdicts = certificate._figures()["heat-maps"].panels
    assert (probe.rows, probe.columns) == (["h2", "h10", "h11"], ["shallow.npz", "deep.npz"])
    seeds = [cell.metrics["site.h2.probe.accuracy"] for cell in certificate.cells[2:]]
    assert (probe.values[0][1], probe.values[1][0], probe.values[2]) == (pytest.approx(np.mean(seeds)), 1, [None, 1])
    assert {"one_step", "composition"} <= {panel.title.split(",")[0] for panel in others}
    assert [verdicts.legend[int(value)] for value in verdicts.values[-2]] == ["not tested"] * 2

    for panel in (probe, others[0]):
        cells = draw_figure([panel]).axes[0].collections[0]
        for value in (panel.gate - 1e-3, panel.gate + 1e-3):
            red, _, blue, _ = cells.to_rgba(value)
            assert (blue > red) == ((value > panel.gate) == (panel is probe))


@pytest.mark.slow
def test_several_models_are_the_columns_of_the_heat_maps(tmp_path, no_report):
    noise = RNG.standard_normal(CODE.shape)
    models = {"early": {"h1": noise, "h2": CODE}, "late": {"h1": CODE, "h2": noise}}
    study = {"actions": SYMBOLS, "states": COUNT.astype(str), "protocol": {"diagnostics": []}, "out": tmp_path}
    probe = latentcert.certify_closure(models, **study)._figures()["heat-maps"].panels[0]
    assert (probe.title, probe.columns) == ("state_available, by site and model", ["early", "late"])
    assert (np.array(probe.values) > probe.gate).tolist() == [[False, True], [True, False]]
