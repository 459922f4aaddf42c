"""Training the small transformer in cached stretches that resume after a kill, and running a checkpoint on tokens.

Torch is imported only inside the tasks, so a study can be checked and frozen without it.
"""

import importlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Json
from latentcert.errors import InputError, missing_extra
from latentcert.papers.learned.recipe import Recipe, Shape
from latentcert.stored.digests import array_digest, json_digest
from latentcert.workers.cache import Cache
from latentcert.workers.progress import progress
from latentcert.workers.scheduler import Scheduler, Task

if TYPE_CHECKING:
    import torch

# A stretch is what a kill can lose: under a minute of one core, or of a large GPU.
_CPU_FLOPS, _ACCELERATOR_FLOPS = 1e12, 5e15
_MAX_STRETCH_STEPS = 2_048


@dataclass(frozen=True)
class Stop:
    """A training step at which the weights and the optimiser's moments are cached.

    A checkpoint stays in the cache. Any other stop is removed once training has passed it.
    """

    recipe: Recipe
    step: int
    checkpoint: bool

    def key(self) -> Json:
        """The content that identifies this stop's state in the cache."""
        return {"recipe": self.recipe.digest, "step": self.step, "checkpoint": self.checkpoint}

    @property
    def entry(self) -> str:
        """The name of this stop's entry in the cache."""
        return json_digest(self.key())


@dataclass(frozen=True)
class Stretch:
    """One task's worth of training, from one stop to the next."""

    start: Stop | None
    """The stop to resume from, or None for a new model."""
    state: dict[str, Array] | None
    """The weights and moments at `start`. They travel with the task, because a worker may not see the cache."""
    end: Stop


@dataclass(frozen=True)
class Model:
    """The small transformer's weights at one checkpoint, with their hash."""

    shape: Shape
    weights: Array
    digest: str

    def read(self, tokens: Array, depth: int | None, scheduler: Scheduler) -> dict[str, Array]:
        """Run the model on tokens, and return its `answers` and, given a depth, the activations there as `site`."""
        return replace(scheduler, progress=False).one(READ, (self, tokens, depth), "Reading the model").arrays


def train(checkpoints: Iterable[tuple[Recipe, int]], scheduler: Scheduler) -> None:
    """Train each recipe as far as its checkpoints' steps, and cache those. Different recipes advance in parallel."""
    wanted: dict[str, tuple[Recipe, set[int]]] = {}
    for recipe, step in checkpoints:
        wanted.setdefault(recipe.digest, (recipe, set()))[1].add(step)
    routes = [_plan_stops(recipe, steps, scheduler.device) for recipe, steps in wanted.values()]
    cache, quiet = Cache(scheduler.cache / TRAIN.name), replace(scheduler, progress=False)
    total = sum(len(_stops_to_train(route, cache)) for route in routes)
    with progress("Training", total, scheduler.progress and total > 0) as advance:
        while stretches := list(filter(None, (_next_stretch(route, cache) for route in routes))):
            for stretch, _ in zip(stretches, quiet.map(TRAIN, stretches, "Training"), strict=True):
                if stretch.start and not stretch.start.checkpoint:
                    cache.remove(stretch.start.entry)
                advance()


def trained(recipe: Recipe, step: int, scheduler: Scheduler) -> Model:
    """The model of a recipe after so many steps, trained now if the cache lacks it."""
    cache, entry = Cache(scheduler.cache / TRAIN.name), Stop(recipe, step, checkpoint=True).entry
    while (state := cache.get(entry)) is None:
        train([(recipe, step)], scheduler)
    return Model(recipe.shape, state.arrays["weights"], state.facts["weights"])


def _plan_stops(recipe: Recipe, checkpoints: Collection[int], device: str) -> list[Stop]:
    """The stops of a training run in order: its checkpoints, and regular stops up to the last of them."""
    stride = _stretch_steps(recipe, device)
    steps = {*checkpoints, *range(stride, max(checkpoints), stride)}
    return [Stop(recipe, step, step in checkpoints) for step in sorted(steps)]


def _stretch_steps(recipe: Recipe, device: str) -> int:
    """The number of training steps between two regular stops on this device."""
    budget = _CPU_FLOPS if device == "cpu" else _ACCELERATOR_FLOPS
    return max(1, min(_MAX_STRETCH_STEPS, int(budget / recipe.step_flops)))


def _stops_to_train(route: list[Stop], cache: Cache) -> list[int]:
    """The indexes of the stops that must be trained to reach every checkpoint that is not cached."""
    places, needed = [], False
    for place, stop in reversed(list(enumerate(route))):
        needed = (needed or stop.checkpoint) and not cache.has(stop.entry)
        if needed:
            places.append(place)
    return places[::-1]


def _next_stretch(route: list[Stop], cache: Cache) -> Stretch | None:
    """The earliest stretch of a run that still needs training, or None if all checkpoints are cached."""
    while places := _stops_to_train(route, cache):
        if places[0] == 0:
            return Stretch(None, None, route[0])
        start, end = route[places[0] - 1 : places[0] + 1]
        # A damaged state is removed by reading it, so the next turn starts further back.
        if (state := cache.get(start.entry)) is not None:
            return Stretch(start, state.arrays, end)
    return None


def _train_stretch(stretch: Stretch, scheduler: Scheduler) -> Bundle:
    """Train one stretch and return the new state. Divergence and a lack of memory raise an InputError."""
    device = _device(scheduler)
    from latentcert.papers.learned.network import advance
    from latentcert.workers.devices import out_of_memory

    recipe, step = stretch.end.recipe, stretch.end.step
    try:
        state = advance(recipe, stretch.state, range(stretch.start.step if stretch.start else 0, step), device)
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        # Cutting the batch here would tie the weights' rounding to the memory that happened to be free.
        raise InputError(
            f"Training {recipe.shape.parameters:,} parameters in batches of {recipe.batch:,} runs out of memory on "
            f"{device}. Use fewer workers or a larger device, or lower source.batch or source.scale."
        ) from error
    if not np.isfinite(state["weights"]).all():
        raise InputError(
            f"Training with seed {recipe.seed} diverged within {step * recipe.batch:,} examples. "
            f"Lower source.learning_rate, which is {recipe.learning_rate:g}, or source.weight_decay."
        )
    return Bundle(state, facts={"weights": array_digest(state["weights"])})


def _read_model(item: tuple[Model, Array, int | None], scheduler: Scheduler) -> Bundle:
    """Run a model on tokens as a task, given (model, tokens, depth), and bundle its answers and activations."""
    device = _device(scheduler)
    from latentcert.papers.learned.network import read

    model, tokens, depth = item
    return Bundle(read(model.shape, model.weights, tokens, depth, device))


def _read_key(item: tuple[Model, Array, int | None]) -> Json:
    """The cache key for running a model on tokens: the architecture, weights, tokens and captured depth."""
    model, tokens, depth = item
    return {"shape": vars(model.shape), "weights": model.digest, "tokens": array_digest(tokens), "depth": depth}


def _device(scheduler: Scheduler) -> "torch.device":
    """The scheduler's torch device. Raises an InputError that names the extra if torch is not installed."""
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise missing_extra("torch", "Training a transformer") from error
    from latentcert.workers.devices import find_device

    return find_device(scheduler.device)


TRAIN: Task[Stretch] = Task("transformer-train-1", _train_stretch, lambda stretch: stretch.end.key(), on_device=True)
READ = Task("transformer-read-1", _read_model, _read_key, on_device=True)
