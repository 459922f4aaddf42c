"""The examples, at a small size. The pretrained models' places are taken by tiny random ones."""

import re

import pytest

from examples import batteries, qube, tomita, two_sensors

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]


def test_a_trained_world_model_earns_one_step_and_an_untrained_one_does_not():
    pytest.importorskip("torch")
    pytest.importorskip("gymnasium")
    from examples import pendulum

    untrained, trained = pendulum.main(updates=1500)
    assert (untrained.claims["one_step"].verdict, trained.claims["one_step"].verdict) == ("NOT_SUPPORTED", "SUPPORTED")
    assert untrained.metrics["one_step.control.fitted"] < untrained.metrics["one_step.relative"]


def test_poses_of_digits(tmp_path):
    transformers = pytest.importorskip("transformers")
    from examples import digits

    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=56)
    transformers.Dinov2Model(config).save_pretrained(tmp_path)
    certificate = digits.main(tmp_path, digits=40)
    assert (certificate.metrics["states"], certificate.metrics["one_step.steps"]) == (8, 8 * 8 * 4)
    assert certificate.claims["state_available"].verdict == "NOT_SUPPORTED"


def test_rooms_on_a_loaded_model(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    from examples import rooms
    from tests.tiny_models import save_tiny

    monkeypatch.setattr(rooms, "ROOMS", ["jar", "cup", "bowl", "flask"])  # Words that the tiny tokenizer has.
    certificate = rooms.main(save_tiny("gpt2", tmp_path), adjectives=["old"])
    assert certificate.claims["behaviour"].verdict == "NOT_SUPPORTED"
    assert certificate.metrics["causal.pairs"] == 8 * 3


def test_a_cache_of_layers_is_searched_for_the_one_that_holds_the_state():
    pytest.importorskip("torch")
    from examples import cache

    certificate = cache.main(updates=300)
    assert certificate.metrics["site.layer0.probe.accuracy"] < 0.6
    assert (certificate.maps()["1"].site, certificate.verdict) == ("layer1", "SUPPORTED")


def test_a_fitted_map_steers_a_model_to_the_answer_of_the_prompt_that_has_the_action(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from examples import rooms, steering
    from tests.tiny_models import tiny_model, tiny_tokenizer

    monkeypatch.setattr(rooms, "ROOMS", ["jar", "cup", "bowl"])
    model, tokenizer = tiny_model("gpt2", n_layer=2, initializer_range=0.1), tiny_tokenizer()
    rows = [row for row in rooms.prompts(["old", "tall"]) if row["id"].count("/") < 2]
    rows += [row | {"text": re.sub(r"tall \w+", "tall horse", row["text"])} for row in rows]
    tokens = [tokenizer.encode(row["text"]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, tokens)), batch_first=True)
    ends = torch.tensor([len(each) - 1 for each in tokens])
    answers = torch.tensor([tokenizer.encode(f" {row['answer']}")[0] for row in rows])
    optimiser, generator = torch.optim.Adam(model.parameters(), 3e-3), torch.Generator().manual_seed(0)
    for batch in torch.randint(len(rows), (400, 16), generator=generator):
        optimiser.zero_grad()
        logits = model(ids[batch]).logits[torch.arange(len(batch)), ends[batch]]
        torch.nn.functional.cross_entropy(logits, answers[batch]).backward()
        optimiser.step()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    certificate, steered = steering.main(tmp_path, block=2, adjectives=["old"])
    assert [steered[f"to_{room}"] for room in rooms.ROOMS] == rooms.ROOMS
    assert certificate.metrics["causal.flip_rate.map"] > 0.9 > 0.1 > certificate.metrics["causal.flip_rate.wrong"]


def test_two_sensors_from_csv_files():
    assert two_sensors.main().verdict == "SUPPORTED"


def test_a_batterys_rest_stands_in_for_its_load(shared_data):
    assert batteries.main(shared_data / "pulsebat").verdict == "SUPPORTED"


def test_a_network_that_others_trained_closes_unless_it_has_lost_the_state(shared_data):
    five, six = tomita.main(shared_data / "tomita", [5, 6])
    assert (five.verdict, six.claims["state_available"].verdict) == ("SUPPORTED", "NOT_SUPPORTED")


def test_the_measured_pendulum_holds_for_ten_steps_and_only_with_its_real_input(shared_data):
    ten, twenty, noise = qube.main(shared_data / "qube")
    assert (ten.verdict, twenty.verdict, noise.verdict) == ("SUPPORTED", "NOT_SUPPORTED", "UNTESTABLE")
    assert twenty.metrics["captured.20"] < 0.75 < twenty.metrics["captured.10"]
    # Feedback and the last inputs foretell most of each input, but not all of the added test signal.
    assert 0 < ten.metrics["overlap"] < 0.1
