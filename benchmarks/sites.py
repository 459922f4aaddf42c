"""Capturing every block against capturing four: `python -m benchmarks.sites`. Each time holds writing the cache."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import Laps, hardware, print_race
from latentcert.papers.alchemy import AlchemyModel, AlchemySettings, alchemy_table
from latentcert.workers.scheduler import Scheduler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BLOCKS, _ROUNDS = 30, 3
_SCANS = {
    "four blocks": None,
    "every block": "all",
    "and every attention and MLP": ["all", *(f"h{n + 1}.{part}" for n in range(_BLOCKS) for part in ("attn", "mlp"))],
}


def capture(live_model: AlchemyModel, texts: list[str]) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as cache:
        reading = live_model.answer(texts, Scheduler(cache=Path(cache)))
    assert not reading.notes, reading.notes
    return reading.activations


def main() -> None:
    settings = AlchemySettings(kind="alchemy", model=MODEL, train_contexts=8)
    texts, laps = sorted(alchemy_table(settings, 0, "train")["text"]), Laps()
    scans = {
        name: partial(capture, AlchemyModel(settings.model_copy(update={"sites": sites}), 0), texts)
        for name, sites in _SCANS.items()
    }
    # Loading, and the check against the plain pass, come before the clock.
    four, *others = (scan() for scan in scans.values())
    for other in others:
        for site, values in four.items():
            np.testing.assert_allclose(other[site], values, atol=1e-4 * np.abs(values).max())
    for _ in range(_ROUNDS):
        laps.round(scans)
    print(f"{hardware('torch', 'transformers')} {MODEL}, {len(texts)} prompts.\n")
    print_race(laps, "four blocks")


if __name__ == "__main__":
    main()
