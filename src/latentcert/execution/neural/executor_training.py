"""Named weights as one flat vector under AdamW, so that an update costs a few operations."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from latentcert.checks.arrays import Array, Bundle, Json, prefixed
from latentcert.checks.resampling import stream
from latentcert.execution.neural.networks import STATE, Weights, WordReader, mlp, new_gru, new_mlp, one_thread, tensor
from latentcert.execution.parts import script_of
from latentcert.execution.readout_chart import invertible_standardiser, response_chart
from latentcert.execution.settings import ExecutionProtocol, transitions
from latentcert.stored.digests import bundle_digest
from latentcert.workers.devices import adam_step
from latentcert.workers.scheduler import Scheduler, Task

_BETAS = (0.9, 0.999)


class AdamW:
    def __init__(self, weights: Mapping[str, Array], device: str, decay: float = 0.0) -> None:
        self._shapes = {name: array.shape for name, array in weights.items()}
        self._sizes = [array.size for array in weights.values()]
        self._decay = decay
        self.flat = tensor(np.concatenate([array.ravel() for array in weights.values()]), device).requires_grad_()
        self.first, self.second = torch.zeros_like(self.flat), torch.zeros_like(self.flat)

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = torch.split(flat, self._sizes)
        return {name: piece.view(shape) for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)}

    def arrays(self, flat: Tensor) -> dict[str, Array]:
        return {name: weight.numpy().copy() for name, weight in self.named(flat.detach().cpu()).items()}

    def step(self, loss: Tensor, update: int, rate: float) -> None:
        """`update` counts from 1. What is not finite in the gradient is dropped."""
        (gradient,) = torch.autograd.grad(loss, self.flat)
        with torch.no_grad():
            self.flat.mul_(1 - rate * self._decay)
            adam_step(self.flat, gradient.nan_to_num(0.0, 0.0, 0.0), (self.first, self.second), _BETAS, update, rate)


_EARLY_STOPS, _STOP_EVERY = (100, 300, 600, 1_200), 3_000
_WARM_UP = 100
_AVERAGING = 9
"""Update t enters the average with weight 9 / (t + 8), so the average spans about the last tenth of the run."""
_HUBER = 0.1
"""Larger errors count linearly. Squared, the few steps at a kink outweigh the bias that rollouts pile up."""
_DRAWN_TOGETHER = 100
_SETTINGS = {"executor", "executor_width", "executor_batch", "executor_rate", "executor_decay"}


def units(train: Bundle, frame: Bundle) -> dict[str, Array]:
    """How a step executor's inputs and outputs are scaled, and where its rollouts start."""
    chart = response_chart(frame)
    steps = transitions(train, chart)
    state, action = invertible_standardiser(steps.observation), invertible_standardiser(steps.action)
    increments = (steps.next_observation - steps.observation) * state.gain
    return {
        "state/mean": state.mean,
        "state/gain": state.gain,
        "state/spread": 1 / invertible_standardiser(increments).gain,
        "state/start": np.mean([train.arrays[f"observed/{word}"][:, 0] for word in chart.words], axis=(0, 1)),
        "action/mean": action.mean,
        "action/gain": action.gain,
    }


@dataclass(frozen=True, eq=False)
class ExecutorTraining:
    """All that one training run depends on."""

    examples: Bundle
    """`inputs` and `targets`; for the program executor also the words."""
    protocol: ExecutionProtocol
    seed: int

    @cached_property
    def key(self) -> Json:
        return [bundle_digest(self.examples), self.protocol.model_dump(include=_SETTINGS), self.seed]


def executor_training(train: Bundle, frame: Bundle, protocol: ExecutionProtocol, seed: int) -> ExecutorTraining:
    chart, scale = response_chart(frame), frame.arrays
    if protocol.executor == "program":
        inputs, targets = chart.coordinates(train), chart.responses(train, chart.words)
        words = {f"{kind}/{w}": train.arrays[f"{kind}/{w}"] for w in chart.words for kind in ("actions", "scored")}
    else:
        steps, recent, words = transitions(train, chart), transitions(train, chart, protocol.history), {}
        state = (recent.observation - scale["state/mean"]) * scale["state/gain"]
        action = (recent.action - scale["action/mean"]) * scale["action/gain"]
        inputs = np.hstack([each.reshape(len(state), -1) for each in (state, action, steps.theta)])
        targets = (steps.next_observation - steps.observation) * scale["state/gain"] / scale["state/spread"]
    arrays = {"inputs": inputs.astype(np.float32), "targets": targets.astype(np.float32)}
    return ExecutorTraining(Bundle(arrays | words, facts=frame.facts if words else {}), protocol, seed)


@dataclass(frozen=True)
class _Stretch:
    training: ExecutorTraining
    earlier: Bundle | None
    """The checkpoint to resume. The result is the same from any, so it is no part of the key."""
    updates: int


def _network(
    training: ExecutorTraining, device: str
) -> tuple[dict[str, Array], Callable[[Weights, Tensor], Tensor], int]:
    """The first weights, the forward pass, and how many examples make a batch."""
    protocol, facts, rng = training.protocol, training.examples.facts, stream(training.seed, "executor-weights")
    inputs, outputs = (training.examples.arrays[name].shape[1] for name in ("inputs", "targets"))
    if protocol.executor == "step":
        return new_mlp(rng, inputs, protocol.executor_width, outputs), mlp, protocol.executor_batch
    script = script_of(training.examples, facts["fit_words"])
    outputs = facts["readout"] * outputs // sum(script.readouts)
    weights = new_mlp(rng, STATE + inputs, protocol.executor_width, outputs)
    reader = WordReader(script, facts["primitives"], facts["readout"], device, torch.float32)
    entities = max(1, protocol.executor_batch // len(script.words))
    return weights | new_gru(rng, len(facts["primitives"]), "word"), reader, entities


@one_thread()
def _train(stretch: _Stretch, scheduler: Scheduler) -> Bundle:
    training, protocol = stretch.training, stretch.training.protocol
    weights, forward, batch = _network(training, scheduler.device)
    inputs, targets = (tensor(training.examples.arrays[name], scheduler.device) for name in ("inputs", "targets"))
    adam = AdamW(weights, scheduler.device, protocol.executor_decay)
    average = adam.flat.detach().clone()
    state = {"flat": adam.flat.detach(), "first": adam.first, "second": adam.second, "average": average}
    done = stretch.earlier.facts["updates"] if stretch.earlier else 0
    for name, saved in stretch.earlier.under("state").items() if stretch.earlier else ():
        state[name].copy_(tensor(saved))
    for update in range(done + 1, stretch.updates + 1):
        block, place = divmod(update - 1, _DRAWN_TOGETHER)
        if place == 0 or update == done + 1:
            rng = stream(training.seed, "executor-batches", block)
            drawn = rng.integers(len(inputs), size=(_DRAWN_TOGETHER, batch))
            rows = torch.from_numpy(drawn).to(scheduler.device)
            x, y = inputs[rows], targets[rows]
        loss = smooth_l1_loss(forward(adam.named(adam.flat), x[place]), y[place], beta=_HUBER)
        adam.step(loss, update, protocol.executor_rate * min(1.0, update / _WARM_UP))
        average.lerp_(adam.flat.detach(), _AVERAGING / (update + _AVERAGING - 1))
    arrays = prefixed("state", {name: value.cpu().numpy() for name, value in state.items()})
    return Bundle(arrays | prefixed("executor", adam.arrays(average)), facts={"updates": stretch.updates})


_TRAIN = Task[_Stretch]("executor-2", _train, key=lambda s: [s.training.key, s.updates], on_device=True)


def checkpoints(training: ExecutorTraining, scheduler: Scheduler) -> Iterator[tuple[int, dict[str, Array]]]:
    """The checkpoints that `dev` chooses among: each one's updates and weights."""
    budget, count = training.protocol.executor_updates, training.protocol.executor_checkpoints
    wanted = {max(1, budget * number // count) for number in range(1, count + 1)}
    stops = wanted | {stop for stop in (*_EARLY_STOPS, *range(_STOP_EVERY, budget, _STOP_EVERY)) if stop < budget}
    earlier = None
    quiet = Scheduler(device=scheduler.device, cache=scheduler.cache, ray=scheduler.ray)
    for stop in scheduler.counting(sorted(stops), "Training the executor"):
        earlier = quiet.one(_TRAIN, _Stretch(training, earlier, stop), "Training the executor")
        if stop in wanted:
            yield stop, earlier.under("executor")
