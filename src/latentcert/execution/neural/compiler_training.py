"""Training each compiler, from one modality alone, on the energy score of what the frozen executor makes of it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from latentcert.checks.arrays import Array, Bundle, Floats, prefixed
from latentcert.checks.resampling import stream
from latentcert.execution.neural.executor_training import AdamW
from latentcert.execution.neural.networks import (
    HEAD_WIDTH,
    STATE,
    Weights,
    WordReader,
    executor_of,
    factor,
    gru,
    new_compiler,
    new_gru,
    new_mlp,
    nodes,
    one_thread,
    standard_nodes,
    tensor,
)
from latentcert.execution.neural.table import table_executor
from latentcert.execution.parts import Evidence, classes, script_of
from latentcert.execution.settings import ExecutionProtocol
from latentcert.stored.digests import bundle_digest
from latentcert.workers.scheduler import Scheduler, Task

KINDS = ("full", "diagonal", "point")
_BATCH, _DIRECT_BATCH = 128, 32
_ROLLED_STEPS = 600_000
"""Executor steps in one update through rollouts. Back-propagation keeps about 2 kB of each."""
_CHECKPOINTS = 10
_SMOOTHING = 1e-12
"""Under each square root, whose slope at zero is infinite."""

Loss = Callable[[Weights, Array], Tensor]
"""The weights and some distinct sequences → the summed loss of the entities that have them."""


@dataclass(frozen=True)
class CompilerTraining:
    """All that one network's training depends on."""

    kind: str
    instrument: Bundle
    """The fitting words, and the table or else the executor."""
    examples: Bundle
    """`train/` and `dev/`: `responses` to the fitting words, and `evidence/<number>`."""
    updates: int
    rate: float
    columns: int
    seed: int


def energy_loss(points: Tensor, owner: Tensor, targets: Tensor, outside: Tensor) -> Tensor:
    """√width times each entity's energy score. points (u, m, c), owner (n,), targets (n, c), outside (n,) → (n,)

    `outside` is the squared distance of each true response from the subspace that the points lie in.
    """
    misses = ((points[owner] - targets[:, None]).square().sum(dim=2) + outside[:, None] + _SMOOTHING).sqrt()
    if (count := points.shape[1]) == 1:
        return misses[:, 0]
    left, right = torch.triu_indices(count, count, 1, device=points.device)
    gaps = ((points.index_select(1, left) - points.index_select(1, right)).square().sum(dim=2) + _SMOOTHING).sqrt()
    return misses.mean(dim=1) - (gaps.sum(dim=1) / count**2)[owner]


def belief_loss(training: CompilerTraining, split: str, device: str) -> tuple[Loss, int]:
    """The loss, and how many distinct sequences the split has. Equal sequences are encoded and executed once."""
    instrument, responses = training.instrument, training.examples.arrays[f"{split}/responses"]
    (sequences,) = training.examples.under(f"{split}/evidence").values()
    owner, rank = classes(sequences), instrument.facts["rank"]
    distinct = tensor(sequences[np.unique(owner, return_index=True)[1]], device)
    if table := instrument.under("table"):
        execute, inside = table_executor(table, device), (responses - table["mean"]) @ table["axes"]
        beyond = np.square(responses - table["mean"] - inside @ table["axes"].T).sum(axis=1)
    else:
        script = script_of(instrument, instrument.facts["fit_words"])
        execute = executor_of(instrument, script, None, device, torch.float32)
        inside, beyond = responses, np.zeros(len(responses))
    targets, outside = tensor(inside, device), tensor(beyond, device)

    def loss(weights: Weights, chosen: Array) -> Tensor:
        members = np.flatnonzero(np.isin(owner, chosen))
        theta = nodes(training.kind, [factor(weights, training.kind, distinct[chosen], rank)])
        points = execute(theta.flatten(0, 1)).reshape(*theta.shape[:2], -1)
        places = torch.from_numpy(np.searchsorted(chosen, owner[members])).to(device)
        return energy_loss(points, places, targets[members], outside[members]).sum()

    return loss, len(distinct)


def direct_responses(weights: Weights, reader: WordReader, sequences: Sequence[Tensor]) -> Tensor:
    """The control with no chart and no executor: evidence and word straight to the readout."""
    states = [gru(weights, each, f"gru{number}")[-1] for number, each in enumerate(sequences)]
    return reader(weights, torch.cat(states, dim=1))


def _direct_loss(training: CompilerTraining, split: str, device: str) -> tuple[Loss, int]:
    facts, targets = training.instrument.facts, tensor(training.examples.arrays[f"{split}/responses"], device)
    sequences = [tensor(each, device) for each in training.examples.under(f"{split}/evidence").values()]
    script = script_of(training.instrument, facts["fit_words"])
    reader = WordReader(script, facts["primitives"], facts["readout"], device, torch.float32)

    def loss(weights: Weights, chosen: Array) -> Tensor:
        return (
            (direct_responses(weights, reader, [each[chosen] for each in sequences]) - targets[chosen]).square().sum()
        )

    return loss, len(targets)


def beginning(training: CompilerTraining) -> tuple[dict[str, Array], int, np.random.Generator]:
    """The first weights, the size of a batch, and the stream that draws the batches."""
    facts, evidence = training.instrument.facts, training.examples.under("train/evidence")
    script, widths = script_of(training.instrument, facts["fit_words"]), [each.shape[2] for each in evidence.values()]
    rng = stream(training.seed, "compiler", training.kind, *evidence)
    if training.kind == "direct":
        outputs = facts["readout"] * training.examples.arrays["train/responses"].shape[1] // sum(script.readouts)
        weights = new_mlp(rng, STATE * (1 + len(widths)), HEAD_WIDTH, outputs)
        for number, width in enumerate(widths):
            weights |= new_gru(rng, width, f"gru{number}")
        return weights | new_gru(rng, len(facts["primitives"]), "word"), _DIRECT_BATCH, rng
    batch = _BATCH
    if not training.instrument.under("table") and facts["executor"] == "step":
        batch = min(batch, max(1, _ROLLED_STEPS // (len(script.tree[0]) * len(standard_nodes(facts["rank"])))))
    return new_compiler(rng, training.kind, widths[0], facts["rank"], training.columns), batch, rng


@one_thread()
def _train(training: CompilerTraining, scheduler: Scheduler) -> Bundle:
    """Of ten evenly spaced checkpoints, the one with the least loss on the development entities' fitting words."""
    loss_of = partial(_direct_loss if training.kind == "direct" else belief_loss, training, device=scheduler.device)
    (loss, count), (dev_loss, dev_count) = loss_of("train"), loss_of("dev")
    weights, batch, rng = beginning(training)
    adam, best = AdamW(weights, scheduler.device), (math.inf, 0, weights)
    stops = {max(1, training.updates * number // _CHECKPOINTS) for number in range(1, _CHECKPOINTS + 1)}
    for update in range(1, training.updates + 1):
        chosen = np.arange(count) if count <= batch else np.sort(rng.choice(count, batch, replace=False))
        rate = training.rate * (1 + math.cos(math.pi * (update - 1) / training.updates)) / 2
        adam.step(loss(adam.named(adam.flat), chosen), update, rate)
        if update in stops:
            with torch.no_grad():
                blocks = np.array_split(np.arange(dev_count), math.ceil(dev_count / _BATCH))
                score = sum(float(dev_loss(adam.named(adam.flat), block)) for block in blocks)
            if score < best[0]:
                best = (score, update, adam.arrays(adam.flat))
    return Bundle(best[2], facts={"updates": best[1]})


_TRAIN = Task[CompilerTraining](
    "compiler-1",
    _train,
    key=lambda t: [
        t.kind,
        bundle_digest(t.instrument),
        bundle_digest(t.examples),
        t.updates,
        t.rate,
        t.columns,
        t.seed,
    ],
    on_device=True,
)


def compiler_trainings(
    kinds: Sequence[str],
    instrument: Bundle,
    splits: Mapping[str, tuple[Evidence, Floats]],
    protocol: ExecutionProtocol,
    seed: int,
) -> Iterator[tuple[str, CompilerTraining]]:
    """Each network's name in the fitted bundle, and its training. `splits` gives evidence and fitting responses."""
    rank, every = instrument.facts["rank"], range(len(splits["train"][0]))
    columns = min(protocol.information_rank or max(1, rank - 1), rank)
    for kind in kinds:
        for numbers in [every] if kind == "direct" else [[number] for number in every]:
            arrays: dict[str, Array] = {}
            for split, (evidence, responses) in splits.items():
                arrays |= {f"{split}/evidence/{number}": evidence[number] for number in numbers}
                arrays[f"{split}/responses"] = responses
            name = kind if kind == "direct" else f"{kind}/{numbers[0]}"
            settings = (protocol.compiler_updates, protocol.compiler_rate, columns, seed)
            yield name, CompilerTraining(kind, instrument, Bundle(arrays), *settings)


def train_compilers(named: Iterator[tuple[str, CompilerTraining]], scheduler: Scheduler) -> Bundle:
    names, items = zip(*named, strict=True)
    trained = Bundle(facts={"compilers": {}})
    for name, result in zip(names, scheduler.map(_TRAIN, items, "Training the compilers"), strict=True):
        trained.arrays.update(prefixed(name, result.arrays))
        trained.facts["compilers"][name] = result.facts["updates"]
    return trained
