"""From a part's prompts to its representations and answers."""

from collections.abc import Collection

import numpy as np
import polars as pl

from latentcert.closure.cost import Variety, closure_cost
from latentcert.closure.live_model import positions
from latentcert.closure.settings import ClosureProtocol
from latentcert.dynamics.parts import forest_part
from latentcert.method.contract import Cost, Reads
from latentcert.schema.bundle import Bundle
from latentcert.sources.prompts.model import PromptModel
from latentcert.work.scheduler import Scheduler

_FLOPS = 9e10
"""Sustained by a small model in float32 on two cores."""


def read_prompts(live_model: PromptModel, table: pl.DataFrame, scheduler: Scheduler) -> Bundle:
    # In the order of their text, prompts that share a prefix are neighbours.
    order = table["text"].arg_sort().to_numpy()
    back = np.argsort(order)
    ordered = table[order]
    reading = live_model.answer(ordered["text"].to_list(), scheduler, ordered["id"].to_list(), positions(ordered))
    answers, logits, notes = live_model.answers, reading.logits[back], reading.notes
    if len(answers) == 1:
        # The only answer would be the likeliest whatever the model did.
        notes = [*notes, f'Every answer is "{answers[0]}", so there was no choice to score. Give two or more.']
        answers, logits = [], logits[:, :0]
    columns = {"final_token": pl.Series(reading.final_tokens, dtype=pl.String).gather(back)}
    if answers:
        columns["model_answer"] = pl.Series(answers).gather(logits.argmax(axis=1))
        columns["answer_mass"] = pl.Series(reading.answer_mass[back], dtype=pl.Float64).fill_nan(None)
    return forest_part(
        table.with_columns(**columns),
        {site: activations[back] for site, activations in reading.activations.items()},
        dict.fromkeys(reading.activations, reading.precision),
        model=f"sha256:{live_model.weights_digest[:16]}",
        arrays={"answer_logits": logits},
        answers=answers,
        notes=notes,
    )


def prompts_cost(
    live_model: PromptModel,
    protocol: ClosureProtocol,
    reads: Collection[Reads],
    sample: pl.DataFrame,
    counts: dict[str, dict[str, int]],
) -> Cost:
    """Scaled up from a sample of whole trees. Patching is taken as a quarter more."""
    size = live_model.cost(sorted(sample["text"]))
    rows = sum(count["observations"] for count in counts.values())
    tokens = 1.25 * size["trie_tokens"] * rows / len(sample)
    widths = list(live_model.widths.values())
    maps, cached = closure_cost(protocol, reads, Variety.of(sample), counts, widths), 4.0 * rows * sum(widths)
    weights = 1.25 * size["bytes"]
    return Cost(
        maps.seconds + 2 * size["parameters"] * tokens / _FLOPS,
        maps.memory_bytes + weights + cached,
        maps.disk_bytes + cached,
        "Use a smaller model, or fewer sites" if weights > maps.memory_bytes else maps.cut,
        weights,
    )
