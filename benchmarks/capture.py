"""Capturing activations against transformers, nnsight and TransformerLens: `python -m benchmarks.capture`.

Each side turns the same texts into the last token's residual at four sites. The peers batch prompts of equal
length, so they pad nothing, and they skip the vocabulary head. Our time also holds the answers' logits and
writing the cache. Loading, and our one check of a model against its plain forward pass, come before the clock.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import nnsight
import numpy as np
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

from benchmarks.timing import Laps, hardware, print_race
from latentcert.checks.arrays import Array
from latentcert.lm.model_files import Address, Checkpoint
from latentcert.papers.alchemy import ANSWERS, AlchemySettings, alchemy_table
from latentcert.trajectories.closure.language_model import PromptModel
from latentcert.workers.scheduler import Scheduler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEPTHS = (3, 13, 23, 30)
SHOTS = 3
OURS = "latentcert"

Reader = Callable[[torch.Tensor], list[torch.Tensor]]
"""Token ids (batch, length) → for each depth, the last token's residual (batch, width)."""


def transformers_reader(folder: Path) -> Reader:
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)

    def read(ids: torch.Tensor) -> list[torch.Tensor]:
        kept: list[torch.Tensor] = []
        with ExitStack() as hooks:
            for depth in DEPTHS:
                hooks.enter_context(
                    model.layers[depth - 1].register_forward_hook(lambda *io: kept.append(io[2][:, -1]))
                )
            model(ids, use_cache=False)
        return kept

    return read


def nnsight_reader(folder: Path) -> Reader:
    model = nnsight.NNsight(transformers.AutoModel.from_pretrained(folder, dtype=torch.float32))

    def read(ids: torch.Tensor) -> list[torch.Tensor]:
        with model.trace(ids, use_cache=False):
            kept = nnsight.save([model.layers[depth - 1].output[:, -1] for depth in DEPTHS])
        return list(kept)

    return read


def lens_reader(folder: Path) -> Reader:
    model = TransformerBridge.boot_transformers(str(folder), device="cpu", dtype=torch.float32)
    names = [f"blocks.{depth - 1}.hook_out" for depth in DEPTHS]
    # Stopping "before" a block beyond the last is how it skips the head.
    options = {"names_filter": names, "stop_at_layer": max(DEPTHS), "pos_slice": -1}

    def read(ids: torch.Tensor) -> list[torch.Tensor]:
        cache = model.run_with_cache(ids, **options)[1]
        return [cache[name][:, -1] for name in names]

    return read


@torch.inference_mode()
def peer(read: Reader, tokenizer: Any, texts: Sequence[str], batch_tokens: int) -> Array:
    """(prompts, depths, width)"""
    prompts = tokenizer(list(texts))["input_ids"]
    lengths, found = np.array([len(prompt) for prompt in prompts]), {}
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for rows in np.array_split(alike, -(-len(alike) // max(1, batch_tokens // length))):
            found.update(zip(rows, torch.stack(read(torch.tensor([prompts[row] for row in rows])), 1), strict=True))
    return torch.stack([found[row] for row in range(len(prompts))]).numpy()


def ours(live_model: PromptModel, texts: Sequence[str]) -> Array:
    with tempfile.TemporaryDirectory() as cache:
        reading = live_model.answer(texts, Scheduler(cache=Path(cache)))
    assert not reading.notes, reading.notes
    return np.stack(list(reading.activations.values()), 1)


def few_shot_prefix(settings: AlchemySettings) -> str:
    """Solved prompts, each from a context of its own."""
    table = alchemy_table(settings, 0, "dev").filter(tag_condition="1_action").unique("unit", keep="first").sort("id")
    return "".join(f"{text} {answer}.\n" for text, answer in table.select("text", "answer").rows()[:SHOTS])


def race(settings: AlchemySettings, peers: dict[str, Callable[[Sequence[str]], Array]], rounds: int) -> None:
    texts = alchemy_table(settings, 0, "train")["text"].to_list()
    live_model = PromptModel(settings, list(ANSWERS.values()))
    whole = [settings.prefix + text for text in texts]
    contenders = {OURS: partial(ours, live_model, texts)} | {name: partial(run, whole) for name, run in peers.items()}
    contenders[OURS]()
    for run in peers.values():
        run(whole[:1])
    laps, worst = Laps(), 0.0
    for _ in range(rounds):
        found = laps.round(contenders)
        distances = np.linalg.norm([found[name] - found[OURS] for name in peers], axis=-1)
        worst = max(worst, (distances / np.linalg.norm(found[OURS], axis=-1)).max())
    assert worst < 1e-4, worst
    cost = live_model.cost(texts)
    limit, least = cost["tokens"] / cost["trie_tokens"], min(laps.ratio(name, OURS)[0] for name in peers)
    print(
        f"{len(texts)} prompts {f'after {SHOTS} solved examples' if settings.prefix else 'with no prefix'}; "
        f"rounds: {rounds}. We compute {cost['trie_tokens']:,} of their {cost['tokens']:,} tokens, a limit of "
        f"{limit:.2f}×, and are {least:.2f}× the fastest peer. Activations agree to {worst:.0e} of their length.\n"
    )
    print_race(laps, OURS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, default=2, help="of 19 prompts each")
    parser.add_argument("--rounds", type=int, default=2, help="without the prefix")
    parser.add_argument("--prefix-rounds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch-tokens", type=int, default=1024, help="in one of the peers' passes")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.utils.logging.disable_progress_bar()
    checkpoint = Checkpoint(Address(MODEL, None, "float32"))
    readers = {"transformers": transformers_reader, "nnsight": nnsight_reader, "TransformerLens": lens_reader}
    peers = {
        name: partial(peer, make(checkpoint.folder), checkpoint.tokenizer, batch_tokens=options.batch_tokens)
        for name, make in readers.items()
    }
    sites = [f"h{depth}" for depth in DEPTHS]
    settings = AlchemySettings(kind="alchemy", model=MODEL, sites=sites, train_contexts=options.contexts)
    print(f"{MODEL} in float32, at {', '.join(sites)}; threads: {options.threads}.")
    print(hardware("torch", "transformers", "nnsight", "transformer-lens"), end="\n\n")
    race(settings, peers, options.rounds)
    race(settings.model_copy(update={"prefix": few_shot_prefix(settings)}), peers, options.prefix_rounds)


if __name__ == "__main__":
    main()
