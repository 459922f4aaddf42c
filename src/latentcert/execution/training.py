"""Training the executor and the compilers, as cached tasks.

The executor learns from exact coordinates. Each compiler then learns from one modality alone, on the energy score of
what the frozen executor, or the chart, makes of its belief.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR

from latentcert.checks.arrays import Array, Bundle, Json, prefixed
from latentcert.checks.resampling import stream
from latentcert.execution.networks import (
    HEAD_WIDTH,
    STATE,
    ProgramNetwork,
    Weights,
    build_executor,
    direct_responses,
    likelihood,
    mlp,
    new_compiler,
    new_gru,
    new_mlp,
    nodes,
    one_thread,
    standard_nodes,
    table_executor,
    tensor,
)
from latentcert.execution.parts import equality_classes, script_of
from latentcert.execution.readout_chart import invertible_standardiser, stored_chart, transitions
from latentcert.execution.settings import ExecutionProtocol
from latentcert.stored.digests import bundle_digest
from latentcert.workers.scheduler import Scheduler, Task

_MOMENTS = ("exp_avg", "exp_avg_sq")
"""The names that AdamW gives its two running averages."""
_EARLY_STOPS, _STOP_EVERY = (100, 300, 600, 1_200), 3_000
_EARLIEST, _WARM_UP = 400, 100
_AVERAGING = 9
"""Update t enters the average with weight 9 / (t + 8), so the average spans about the last tenth of the run."""
_HUBER = 0.1
"""Errors above this count linearly. Squared, the few steps at a kink outweigh the bias that rollouts pile up."""
_DRAWN_TOGETHER = 100
_SETTINGS = {"executor_width", "executor_batch", "executor_rate", "executor_decay"}
KINDS: tuple[str, ...] = ("full", "diagonal", "point")
"""The kinds of compiler, by the information matrix of their beliefs."""
_BATCH, _DIRECT_BATCH = 128, 32
_ROLLED_STEPS = 600_000
"""The most executor steps in one update through rollouts. Back-propagation keeps about 2 kB of each."""
_CHECKPOINTS, _TRIAL = 10, 0.3
_SMOOTHING = 1e-12
"""A number added under each square root, whose slope at zero is infinite."""
Loss = Callable[[Weights, Array], Tensor]
"""A function from weights, and the numbers of some distinct sequences, to the loss of the entities that have them."""


class Learner:
    """A network's named weights under torch's AdamW. They are one flat parameter, so an update is a few operations."""

    def __init__(self, weights: Mapping[str, Array], device: str, rate: float, decay: float = 0.0) -> None:
        """Start from these weights, with this learning rate and weight decay."""
        self._shapes = {name: array.shape for name, array in weights.items()}
        self._sizes = [array.size for array in weights.values()]
        self.flat = tensor(np.concatenate([array.ravel() for array in weights.values()]), device).requires_grad_()
        self.optimiser = torch.optim.AdamW([self.flat], rate, weight_decay=decay, fused=True)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The present weights by name, as views through which gradients flow."""
        return self._named(self.flat)

    def arrays(self, flat: Tensor) -> dict[str, Array]:
        """Copy a flat vector of this network's weights, such as their average, into arrays by name."""
        return {name: weight.numpy().copy() for name, weight in self._named(flat.detach().cpu()).items()}

    def step(self, loss: Tensor) -> None:
        """Make one update down the gradient of a loss, clipped to length 1. Entries that are not finite are dropped."""
        (gradient,) = torch.autograd.grad(loss, self.flat)
        gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
        # For one small tensor, `clip_grad_norm_` takes longer to start than this takes in all.
        self.flat.grad = gradient / gradient.norm().clamp(min=1.0)
        self.optimiser.step()

    def state(self) -> dict[str, Array]:
        """The flat weights and the optimiser's moments, from which `resume` goes on exactly."""
        state = {"flat": self.flat} | {name: self.optimiser.state[self.flat][name] for name in _MOMENTS}
        return {name: value.detach().cpu().numpy() for name, value in state.items()}

    def resume(self, state: Mapping[str, Array], updates: int) -> None:
        """Restore what `state` returned after so many updates."""
        self.flat.detach().copy_(tensor(state["flat"]))
        saved = {name: tensor(state[name]) for name in _MOMENTS} | {"step": torch.tensor(float(updates))}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": {0: saved}})

    def _named(self, flat: Tensor) -> dict[str, Tensor]:
        """Cut a flat vector into views with the names and the shapes of the weights."""
        pieces = torch.split(flat, self._sizes)
        return {name: piece.view(shape) for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)}


@dataclass(frozen=True, eq=False)
class ExecutorTraining:
    """The examples, settings and seed that decide one training of the executor."""

    examples: Bundle
    """`inputs` and `targets`; for the program executor also the words."""
    protocol: ExecutionProtocol
    seed: int

    @cached_property
    def key(self) -> Json:
        """What identifies this training in the cache. The budget is left out, so a longer one resumes it."""
        settings = self.protocol.model_dump(include=_SETTINGS) | {"executor": self.protocol.network}
        return [bundle_digest(self.examples), settings, self.seed]


def executor_training(train: Bundle, frame: Bundle, protocol: ExecutionProtocol, seed: int) -> ExecutorTraining:
    """Prepare the executor's training: scaled steps for the step executor, whole responses for the other."""
    chart, scale = stored_chart(frame), frame.arrays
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


def step_scaling(train: Bundle, frame: Bundle) -> dict[str, Array]:
    """The arrays that scale a step executor's inputs and outputs, and the state at which its rollouts start."""
    chart = stored_chart(frame)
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


def checkpoints(training: ExecutorTraining, scheduler: Scheduler) -> Iterator[tuple[int, dict[str, Array]]]:
    """Train the executor in cached stretches, and yield the updates and weights of each checkpoint for `dev`."""
    budget, count = training.protocol.executor_updates, training.protocol.executor_checkpoints
    wanted = {max(1, budget * number // count) for number in range(1, count + 1)}
    if training.protocol.executor == "auto":
        wanted |= {budget >> halvings for halvings in range(budget.bit_length()) if budget >> halvings >= _EARLIEST}
    stops = wanted | {stop for stop in (*_EARLY_STOPS, *range(_STOP_EVERY, budget, _STOP_EVERY)) if stop < budget}
    earlier = None
    quiet = Scheduler(device=scheduler.device, cache=scheduler.cache, ray=scheduler.ray)
    for stop in scheduler.counting(sorted(stops), "Training the executor"):
        earlier = quiet.one(_TRAIN_EXECUTOR, _Stretch(training, earlier, stop), "Training the executor")
        if stop in wanted:
            yield stop, earlier.under("executor")


@dataclass(frozen=True)
class _Stretch:
    """A stretch of the executor's training, from one checkpoint up to a number of updates."""

    training: ExecutorTraining
    earlier: Bundle | None
    """The checkpoint to resume. The result is the same from any, so it is no part of the key."""
    updates: int


@one_thread()
def _train_executor(stretch: _Stretch, scheduler: Scheduler) -> Bundle:
    """Train the executor for one stretch, and return its averaged weights with the state to resume from."""
    training, protocol = stretch.training, stretch.training.protocol
    weights, forward, batch = _new_executor(training, scheduler.device)
    inputs, targets = (tensor(training.examples.arrays[name], scheduler.device) for name in ("inputs", "targets"))
    learner = Learner(weights, scheduler.device, protocol.executor_rate, protocol.executor_decay)
    done, average = 0, learner.flat.detach().clone()
    if stretch.earlier:
        done, average = stretch.earlier.facts["updates"], tensor(stretch.earlier.arrays["average"], scheduler.device)
        learner.resume(stretch.earlier.under("state"), done)
    # LinearLR multiplies the last rate, so its rounding would depend on where training was resumed.
    warm_up = LambdaLR(learner.optimiser, lambda since: min(1.0, (done + since + 1) / _WARM_UP))
    for update in range(done + 1, stretch.updates + 1):
        block, place = divmod(update - 1, _DRAWN_TOGETHER)
        if place == 0 or update == done + 1:
            rng = stream(training.seed, "executor-batches", block)
            drawn = rng.integers(len(inputs), size=(_DRAWN_TOGETHER, batch))
            rows = torch.from_numpy(drawn).to(scheduler.device)
            x, y = inputs[rows], targets[rows]
        learner.step(smooth_l1_loss(forward(learner.weights, x[place]), y[place], beta=_HUBER))
        warm_up.step()
        average.lerp_(learner.flat.detach(), _AVERAGING / (update + _AVERAGING - 1))
    arrays = prefixed("state", learner.state()) | {"average": average.cpu().numpy()}
    return Bundle(arrays | prefixed("executor", learner.arrays(average)), facts={"updates": stretch.updates})


def _new_executor(
    training: ExecutorTraining, device: str
) -> tuple[dict[str, Array], Callable[[Weights, Tensor], Tensor], int]:
    """An untrained executor's first weights, its forward pass, and how many examples make a batch."""
    protocol, facts, rng = training.protocol, training.examples.facts, stream(training.seed, "executor-weights")
    inputs, outputs = (training.examples.arrays[name].shape[1] for name in ("inputs", "targets"))
    if protocol.network == "step":
        return new_mlp(rng, inputs, protocol.executor_width, outputs), mlp, protocol.executor_batch
    script = script_of(training.examples, facts["fit_words"])
    outputs = facts["readout"] * outputs // sum(script.readouts)
    weights = new_mlp(rng, STATE + inputs, protocol.executor_width, outputs)
    network = ProgramNetwork(script, facts["primitives"], facts["readout"], device, torch.float32)
    entities = max(1, protocol.executor_batch // len(script.words))
    return weights | new_gru(rng, len(facts["primitives"]), "word"), network, entities


@dataclass(frozen=True)
class CompilerTraining:
    """The examples, settings and seed that decide the training of one compiler."""

    kind: str
    instrument: Bundle
    """The fitting words, and the table, the chart or the executor."""
    examples: Bundle
    """`train/` and `dev/`: `responses` to the fitting words, and `evidence/<number>`."""
    updates: int
    rate: float
    columns: int
    """The rank of the information matrix of a `full` compiler."""
    seed: int
    rival: float | None = None
    """The loss on `dev` at which it would replace another compiler. It gives up if still above that after 30%."""


def train_compilers(trainings: Mapping[str, CompilerTraining], scheduler: Scheduler) -> Bundle:
    """Run the named trainings as cached tasks, and gather their weights in one bundle."""
    trained = Bundle()
    results = scheduler.map(_TRAIN_COMPILER, list(trainings.values()), "Training the compilers") if trainings else []
    for name, result in zip(trainings, results, strict=True):
        trained.arrays.update(prefixed(name, result.arrays))
    return trained


@one_thread()
def _train_compiler(training: CompilerTraining, scheduler: Scheduler) -> Bundle:
    """Train one compiler, and return the best of ten evenly spaced checkpoints by the loss on `dev`."""
    loss_of = partial(_direct_loss if training.kind == "direct" else belief_loss, training, device=scheduler.device)
    (loss, count), (dev_loss, dev_count) = loss_of("train"), loss_of("dev")
    weights, batch, rng = start_of_training(training)
    learner, best = Learner(weights, scheduler.device, training.rate), (math.inf, 0, weights)
    cosine = CosineAnnealingLR(learner.optimiser, training.updates)
    stops = {max(1, training.updates * number // _CHECKPOINTS) for number in range(1, _CHECKPOINTS + 1)}
    for update in range(1, training.updates + 1):
        chosen = np.arange(count) if count <= batch else np.sort(rng.choice(count, batch, replace=False))
        learner.step(loss(learner.weights, chosen))
        cosine.step()
        if update in stops:
            with torch.no_grad():
                blocks = np.array_split(np.arange(dev_count), math.ceil(dev_count / _BATCH))
                score = sum(float(dev_loss(learner.weights, block)) for block in blocks)
            if score < best[0]:
                best = (score, update, learner.arrays(learner.flat))
            if training.rival is not None and best[0] > training.rival and update >= _TRIAL * training.updates:
                break
    return Bundle(best[2], facts={"updates": best[1]})


def start_of_training(training: CompilerTraining) -> tuple[dict[str, Array], int, np.random.Generator]:
    """A compiler's first weights, the size of its batches, and the generator that draws them."""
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
    if training.instrument.under("executor") and facts["executor"] == "step":
        batch = min(batch, max(1, _ROLLED_STEPS // (len(script.tree[0]) * len(standard_nodes(facts["rank"])))))
    return new_compiler(rng, training.kind, widths[0], facts["rank"], training.columns), batch, rng


def belief_loss(training: CompilerTraining, split: str, device: str) -> tuple[Loss, int]:
    """Build a compiler's loss on a split, and count the split's distinct sequences. Equal ones are executed once."""
    instrument, responses = training.instrument, training.examples.arrays[f"{split}/responses"]
    (sequences,) = training.examples.under(f"{split}/evidence").values()
    owner, rank = equality_classes(sequences), instrument.facts["rank"]
    distinct = tensor(sequences[np.unique(owner, return_index=True)[1]], device)
    if table := instrument.under("table") or instrument.under("chart"):
        # On the fitting words, the chart is itself an executor: the response is linear in θ.
        execute = table_executor(table, device) if "values" in table else tensor(table["scales"], device).mul
        inside = (responses - table["mean"]) @ table["axes"]
        beyond = np.square(responses - table["mean"] - inside @ table["axes"].T).sum(axis=1)
    else:
        script = script_of(instrument, instrument.facts["fit_words"])
        execute = build_executor(instrument, script, None, device, torch.float32)
        inside, beyond = responses, np.zeros(len(responses))
    targets, outside = tensor(inside, device), tensor(beyond, device)

    def loss(weights: Weights, chosen: Array) -> Tensor:
        """The summed energy loss of the entities that have the chosen sequences."""
        members = np.flatnonzero(np.isin(owner, chosen))
        theta = nodes(
            training.kind, [likelihood(weights, training.kind, distinct[chosen], rank)], instrument.facts["corners"]
        )
        points = execute(theta.flatten(0, 1)).reshape(*theta.shape[:2], -1)
        places = torch.from_numpy(np.searchsorted(chosen, owner[members])).to(device)
        return energy_loss(points, places, targets[members], outside[members]).sum()

    return loss, len(distinct)


def energy_loss(points: Tensor, owner: Tensor, targets: Tensor, outside: Tensor) -> Tensor:
    """Each entity's energy score times √width, for training: (n,).

    `points` (u, m, c) are the nodes of u distinct beliefs, `owner` (n,) is each entity's belief, and `targets` (n, c)
    is its true response. `outside` (n,) is that response's squared distance from the subspace of the points.
    """
    misses = ((points[owner] - targets[:, None]).square().sum(dim=2) + outside[:, None] + _SMOOTHING).sqrt()
    if (count := points.shape[1]) == 1:
        return misses[:, 0]
    left, right = torch.triu_indices(count, count, 1, device=points.device)
    gaps = ((points.index_select(1, left) - points.index_select(1, right)).square().sum(dim=2) + _SMOOTHING).sqrt()
    return misses.mean(dim=1) - (gaps.sum(dim=1) / count**2)[owner]


def _direct_loss(training: CompilerTraining, split: str, device: str) -> tuple[Loss, int]:
    """Build the loss of the `direct` control on a split, and count the split's entities."""
    facts, targets = training.instrument.facts, tensor(training.examples.arrays[f"{split}/responses"], device)
    sequences = [tensor(each, device) for each in training.examples.under(f"{split}/evidence").values()]
    script = script_of(training.instrument, facts["fit_words"])
    network = ProgramNetwork(script, facts["primitives"], facts["readout"], device, torch.float32)

    def loss(weights: Weights, chosen: Array) -> Tensor:
        """The summed squared error of the chosen entities."""
        return (
            (direct_responses(weights, network, [each[chosen] for each in sequences]) - targets[chosen]).square().sum()
        )

    return loss, len(targets)


_TRAIN_EXECUTOR = Task[_Stretch](
    "executor-3", _train_executor, key=lambda s: [s.training.key, s.updates], on_device=True
)
_TRAIN_COMPILER = Task[CompilerTraining](
    "compiler-2",
    _train_compiler,
    key=lambda t: [
        t.kind,
        bundle_digest(t.instrument),
        bundle_digest(t.examples),
        t.updates,
        t.rate,
        t.columns,
        t.seed,
        t.rival,
    ],
    on_device=True,
)
