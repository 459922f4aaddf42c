"""A look outlives a change of representation, and fresh data is not taken for one."""

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.inputs.fingerprints import row_fingerprints
from latentcert.method import SPLITS
from latentcert.papers import CATALOGUE
from latentcert.papers.alchemy import AlchemySettings, alchemy_table
from latentcert.runs.history import earlier_looks, record_look
from latentcert.runs.plan import make_plan
from latentcert.runs.studies import read_study
from latentcert.workers.scheduler import Scheduler
from tests import sensors, worlds
from tests.execution import tanks
from tests.worlds import as_table

MOVES = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])


def is_look(first, second):
    """Whether the second study would be outcome_aware once the first had opened its test rows."""
    record_look("a" * 64, "First", [inventory(first).fingerprints])
    return bool(earlier_looks("b" * 64, [inventory(second)]))


def inventory(study):
    return make_plan(read_study(study, {}, CATALOGUE), Scheduler()).first_primary.inventory


def walk(seed, steps=12, episodes=100, start=None, slip=0.0, greedy=0.0):
    """(states, actions) on a grid. With `greedy`, that share of the actions follows the clock."""
    rng = np.random.default_rng(seed)
    actions = np.where(
        rng.random((episodes, steps)) < greedy, np.arange(steps) % 4, rng.integers(4, size=(episodes, steps))
    )
    moves = MOVES[actions] + slip * rng.normal(size=(episodes, steps, 2))
    first = rng.normal(size=(episodes, 1, 2)) if start is None else np.full((episodes, 1, 2), start)
    return np.concatenate([first, moves], 1).cumsum(1), actions


@pytest.fixture
def closure(tmp_path_factory):
    def write(states, actions, encoder=0, seed=0, with_states=True, edit=lambda table, h: (table, h)):
        folder = tmp_path_factory.mktemp("study")
        h = np.tanh(states @ np.random.default_rng(encoder).normal(size=(2, 6)) / 9)
        table, h = edit(*as_table(h, actions, states if with_states else None))
        table.write_parquet(folder / "rows.parquet")
        np.save(folder / "h.npy", h)
        source = {
            "kind": "files",
            "observations": str(folder / "rows.parquet"),
            "representations": str(folder / "h.npy"),
        }
        return {"certificate": "closure", "seed": seed, "source": source}

    return write


def test_another_encoder_of_the_same_episodes_is_outcome_aware(closure, tmp_path, no_report):
    studies = [closure(*walk(0)), closure(*walk(0), encoder=1), closure(*walk(1), encoder=1)]
    changes = {"protocol.diagnostics": []}
    standings = [latentcert.run(study, tmp_path / str(n), set=changes).standing for n, study in enumerate(studies)]
    assert standings == ["first_look", "outcome_aware", "first_look"]


def test_ids_row_order_and_precision_hide_no_look(closure):
    def disguised(table, h):
        order = np.random.default_rng(0).permutation(len(h))
        table = table.with_columns(pl.col("^state_.*$").cast(pl.Float32), episode=pl.format("run {}", "episode"))
        return table[order], h[order]

    assert is_look(closure(*walk(0)), closure(*walk(0), encoder=1, edit=disguised))


@pytest.mark.parametrize(("steps", "seed", "look"), [(30, 1, True), (6, 1, False), (6, 0, True)])
def test_without_states_a_tree_must_be_long_unless_the_whole_split_is_the_same(closure, steps, seed, look):
    first, second = (closure(*walk(0, steps), encoder=e, seed=s, with_states=False) for e, s in ((0, 0), (1, seed)))
    assert is_look(first, second) == look


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize(
    "world",
    [{"slip": 0.1}, {}, {"steps": 3}, {"steps": 6, "episodes": 2000}, {"steps": 24, "greedy": 0.93, "episodes": 500}],
    ids=str,
)
def test_after_a_fixed_reset_fresh_episodes_are_no_look_and_the_same_ones_are(closure, world, seed):
    first = closure(*walk(0, start=0.0, **world))
    assert not is_look(first, closure(*walk(seed, start=0.0, **world)))
    assert is_look(first, closure(*walk(0, start=0.0, **world), encoder=seed))


def test_folds_spend_the_look_at_every_episode_and_at_no_fresh_one(no_report):
    def standing(states, actions, **protocol):
        given = {
            "predictor": lambda h, action: h + MOVES[action],
            "horizon": 2,
            "protocol": {"diagnostics": [], **protocol},
        }
        certificate = latentcert.certify_rollout(states, actions=actions, states=states, **given)
        return certificate.standing, certificate

    states, actions = walk(0, episodes=60, start=0.0, slip=0.1)
    first, certificate = standing(states, actions, folds=3)
    trained = np.isin(states[:, -1, 0].astype("f4"), np.asarray(certificate.latents("train"), "f4")[:, 0])
    assert standing(*walk(1, episodes=60, start=0.0, slip=0.1))[0] == first == "first_look"
    assert standing(states[trained], actions[trained])[0] == "outcome_aware"


def test_listed_actions_do_not_make_a_tree_unique(tmp_path):
    first, fresh = (worlds.carried(*worlds.permutations(5), np.random.default_rng(seed)) for seed in (0, 1))
    study = first.write(tmp_path / "first")
    assert not is_look(study, fresh.write(tmp_path / "fresh"))
    assert is_look(study, first.with_latents(2 * first.latents).write(tmp_path / "rescaled"))


@pytest.mark.parametrize("world", [{}, {"start": 0.0, "steps": 40}], ids=str)
def test_a_record_of_test_rows_alone_is_still_matched(closure, world):
    def with_split(table, h):
        return table.with_columns(split=pl.Series(["train", "train", "dev", "test"]).gather(table["episode"] % 4)), h

    study = closure(*walk(0, **world), edit=with_split)
    test = (pl.read_parquet(study["source"]["observations"])["split"] == "test").to_numpy()
    record_look("a" * 64, "Earlier", [row_fingerprints(np.load(study["source"]["representations"])[test])])
    assert earlier_looks("b" * 64, [inventory(study)])


def test_prompts_are_known_whatever_the_model_unless_training_has_them(tmp_path):
    from tests.tiny_models import save_tiny

    models = [str(save_tiny("llama", tmp_path / f"model-{seed}", seed)) for seed in (0, 1)]
    sizes = {"train_contexts": 8, "dev_contexts": 2, "test_contexts": 2}

    def prompts(seed, model):
        settings = AlchemySettings(kind="alchemy", model="none", **sizes)
        table = pl.concat(alchemy_table(settings, seed, split) for split in SPLITS)
        opening = pl.when(pl.col("parent").is_null()).then(pl.lit("The beaker is")).otherwise("text")
        table.with_columns(text=opening).write_csv(path := tmp_path / f"{seed}.csv")
        return {"certificate": "closure", "source": {"kind": "prompts", "observations": str(path), "model": model}}

    def alchemy(seed, model):
        return {"certificate": "closure", "seed": seed, "source": {"kind": "alchemy", "model": model, **sizes}}

    for study in (prompts, alchemy):
        assert is_look(study(0, models[0]), study(0, models[1]))
        assert not is_look(study(0, models[0]), study(1, models[0]))


@pytest.mark.parametrize(
    ("first", "second", "look"), [("cell {}", "cell {}", True), ("cell {}", "spare {}", False), ("{}", "{}", False)]
)
def test_other_features_of_the_same_named_entities_are_a_look(tmp_path, monkeypatch, first, second, look):
    def study(seed, name):
        monkeypatch.setitem(sensors.NAMES, "entities", [name.format(n) for n in range(sensors.ENTITIES)])
        modalities = sensors.shared_latent(np.random.default_rng(seed))
        modalities["touch"][:, 0] = 0.0  # A dead reading, which every entity has.
        return sensors.write(tmp_path / str(seed), modalities)

    assert is_look(study(0, first), study(1, second)) == look


@pytest.mark.parametrize(("name", "look"), [("tank {}", True), ("{}", False)])
def test_other_readouts_of_the_same_named_entities_are_a_look(tmp_path, name, look):
    def study(seed):
        renamed = pl.format(name, pl.col("entity").rank("dense"))
        tables = {key: table.with_columns(entity=renamed) for key, table in tanks.tables(seed).items()}
        return tanks.write(tmp_path / str(seed), tables)

    assert is_look(study(0), study(1)) == look
