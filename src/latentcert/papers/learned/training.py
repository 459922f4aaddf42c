"""Training."""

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
_MOST_STEPS = 2_048


@dataclass(frozen=True)
class Stop:
    """A step at which the state is cached. A checkpoint's stays; any other goes once training has passed it."""

    recipe: Recipe
    step: int
    checkpoint: bool

    def key(self) -> Json:
        return {"recipe": self.recipe.digest, "step": self.step, "checkpoint": self.checkpoint}

    @property
    def entry(self) -> str:
        return json_digest(self.key())


@dataclass(frozen=True)
class Stretch:
    """It carries its first state, because a worker may not see the cache."""

    start: Stop | None
    state: dict[str, Array] | None
    end: Stop


@dataclass(frozen=True)
class Model:
    shape: Shape
    weights: Array
    digest: str

    def read(self, tokens: Array, depth: int | None, scheduler: Scheduler) -> dict[str, Array]:
        return replace(scheduler, progress=False).one(READ, (self, tokens, depth), "Reading the model").arrays


def _device(scheduler: Scheduler) -> "torch.device":
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise missing_extra("torch", "Training a transformer") from error
    from latentcert.workers.devices import find_device

    return find_device(scheduler.device)


def _train(stretch: Stretch, scheduler: Scheduler) -> Bundle:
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


def _read(item: tuple[Model, Array, int | None], scheduler: Scheduler) -> Bundle:
    device = _device(scheduler)
    from latentcert.papers.learned.network import read

    model, tokens, depth = item
    return Bundle(read(model.shape, model.weights, tokens, depth, device))


def _read_key(item: tuple[Model, Array, int | None]) -> Json:
    model, tokens, depth = item
    return {"shape": vars(model.shape), "weights": model.digest, "tokens": array_digest(tokens), "depth": depth}


TRAIN: Task[Stretch] = Task("transformer-train-1", _train, lambda stretch: stretch.end.key(), on_device=True)
READ = Task("transformer-read-1", _read, _read_key, on_device=True)


def stretch_steps(recipe: Recipe, device: str) -> int:
    budget = _CPU_FLOPS if device == "cpu" else _ACCELERATOR_FLOPS
    return max(1, min(_MOST_STEPS, int(budget / recipe.step_flops)))


def train(checkpoints: Iterable[tuple[Recipe, int]], scheduler: Scheduler) -> None:
    """Bring each recipe's state at each step into the cache. Trajectories advance side by side."""
    wanted: dict[str, tuple[Recipe, set[int]]] = {}
    for recipe, step in checkpoints:
        wanted.setdefault(recipe.digest, (recipe, set()))[1].add(step)
    routes = [_route(recipe, steps, scheduler.device) for recipe, steps in wanted.values()]
    cache, quiet = Cache(scheduler.cache / TRAIN.name), replace(scheduler, progress=False)
    total = sum(len(_ahead(route, cache)) for route in routes)
    with progress("Training", total, scheduler.progress and total > 0) as advance:
        while stretches := [stretch for route in routes if (stretch := _next_stretch(route, cache))]:
            for stretch, _ in zip(stretches, quiet.map(TRAIN, stretches, "Training"), strict=True):
                if stretch.start and not stretch.start.checkpoint:
                    cache.remove(stretch.start.entry)
                advance()


def trained(recipe: Recipe, step: int, scheduler: Scheduler) -> Model:
    """The model at a step, trained now if the cache lacks it."""
    cache, entry = Cache(scheduler.cache / TRAIN.name), Stop(recipe, step, checkpoint=True).entry
    while (state := cache.get(entry)) is None:
        train([(recipe, step)], scheduler)
    return Model(recipe.shape, state.arrays["weights"], state.facts["weights"])


def _route(recipe: Recipe, checkpoints: Collection[int], device: str) -> list[Stop]:
    stride = stretch_steps(recipe, device)
    steps = {*checkpoints, *range(stride, max(checkpoints), stride)}
    return [Stop(recipe, step, step in checkpoints) for step in sorted(steps)]


def _ahead(route: list[Stop], cache: Cache) -> list[int]:
    """The places on the route that lie between a cached stop and a checkpoint that is not cached."""
    places, needed = [], False
    for place, stop in reversed(list(enumerate(route))):
        needed = (needed or stop.checkpoint) and not cache.has(stop.entry)
        if needed:
            places.append(place)
    return places[::-1]


def _next_stretch(route: list[Stop], cache: Cache) -> Stretch | None:
    while places := _ahead(route, cache):
        if places[0] == 0:
            return Stretch(None, None, route[0])
        start, end = route[places[0] - 1 : places[0] + 1]
        # A damaged state is removed by reading it, so the next turn starts further back.
        if (state := cache.get(start.entry)) is not None:
            return Stretch(start, state.arrays, end)
    return None
