"""The examples that need the libraries of `make test-wrappers`."""

import os

import pytest

pytestmark = [
    pytest.mark.skipif(not os.environ.get("LATENTCERT_WRAPPED_LIBRARIES"), reason="needs `make test-wrappers`"),
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("no_report"),
]


def test_a_briefly_trained_dreamer_ranks_above_its_untrained_self():
    from examples import dreamer

    ranking = dreamer.main(saved_at=(0, 300), episodes=60)
    assert ranking["model"].to_list() == ["update 300", "update 0"]
    assert ranking["tied_with_best"].to_list() == [True, False]


def test_tensorboard_reads_back_the_scores_of_a_training_loop(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from examples import training_loop

    scores = training_loop.main(tmp_path, updates=1500, every=750, episodes=80)
    events = EventAccumulator(str(tmp_path)).Reload()
    for name in ("reach", "captured", "effect"):
        logged = {event.step: event.value for event in events.Scalars(f"rollout/{name}")}
        assert logged == pytest.approx({update: scores[update].metrics[name] for update in (750, 1500)})
    assert scores[1500].metrics["captured"] > scores[750].metrics["captured"]
    last = events.Tensors("rollout/verdict/text_summary")[-1]
    assert last.tensor_proto.string_val[0].decode().startswith(f"{scores[1500].verdict}. ")
