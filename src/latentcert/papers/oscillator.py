"""The execution sources `oscillator`, of masses on elastoplastic springs, and `proposition`, a negative control."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import polars as pl
from pydantic import Field
from scipy import special

from latentcert.checks.arrays import Array, Bundle, Floats, Json
from latentcert.checks.resampling import stream
from latentcert.errors import InputError, listed
from latentcert.execution.parts import ATTRIBUTE, Names, Script, attribute_names, execution_part
from latentcert.execution.settings import ExecutionProtocol, execution_cost, require_an_order, require_names
from latentcert.inputs.fingerprints import fingerprints
from latentcert.inputs.source import Inventory, S, Source
from latentcert.method import SPLITS
from latentcert.study import SourceSettings
from latentcert.workers.scheduler import Scheduler

TIME_STEP = 0.005
PULSES = {"A": 4.0, "B": -2.8, "C": 1.4}
DRIVEN, COASTING, READOUT = 70, 30, 60
_DECAY_START, _DECAY_STEPS = 0.035, 200
_LOOP_CORNERS, _LOOP_POINTS = (0.0, 0.5, -0.5, 0.5), 90

_RANGES = {"stiffness": (1.2, 2.4), "damping": (0.12, 0.52), "yield_force": (0.18, 0.42)}
_OFFSETS = {"dev": 1 / 3, "test": 2 / 3}
_OBSERVABLES = ["force", "position", "velocity"]

_AS_IN_THE_PAPER: dict[str, Json] = {"chart_rank": 3, "information_rank": 2, "executor": "step", "compiler": "gru"}
_LEVELS = {"train": 12, "dev": 6, "test": 8}


class Generated(Source[S, ExecutionProtocol]):
    """The base of execution sources whose entities are a grid of attributes, and whose observations are simulated."""

    version: ClassVar[int] = 1
    names: ClassVar[Names]
    primitives: ClassVar[tuple[str, ...]]

    @abstractmethod
    def levels(self, split: str) -> Mapping[str, Floats]:
        """The values that each attribute takes in a split. The split's entities are all their combinations."""

    @abstractmethod
    def perform(self, word: str) -> tuple[Floats, Array]:
        """A word's actions (steps, action width), and a mask of the steps that are scored."""

    @abstractmethod
    def observe(self, attributes: Mapping[str, Floats], word: str) -> Floats:
        """Simulate every entity performing a word: (entities, steps + 1, observables)."""

    @abstractmethod
    def sense(self, attributes: Mapping[str, Floats], split: str) -> dict[str, Floats]:
        """Simulate each sensor's evidence about every entity: modality → (entities, points, features)."""

    def law(self) -> str:
        """A name for the simulated dynamics, which enters the test observations' fingerprints."""
        return self.settings.kind

    def entities(self, split: str) -> pl.DataFrame:
        """A split's table of entities: one named row for each combination of the attributes' levels."""
        levels = self.levels(split)
        values = [grid.ravel() for grid in np.meshgrid(*levels.values(), indexing="ij")]
        names = pl.Series([f"{split}-{number:04d}" for number in range(len(values[0]))])
        attributes = {ATTRIBUTE + name: column for name, column in zip(levels, values, strict=True)}
        return pl.DataFrame({"entity": names, "group": names, **attributes})

    def inventory(self, scheduler: Scheduler) -> Inventory[ExecutionProtocol]:
        """Check the protocol's words and names against this source, and describe the parts without simulating."""
        protocol, entities = self.protocol, {split: self.entities(split) for split in SPLITS}
        if unknown := sorted(set(protocol.primitives) - set(self.primitives)):
            raise InputError(
                f"The protocol's words hold {listed(unknown)}, and this source's primitives are "
                f'{listed(self.primitives)}. Put spaces between them, as in "A B".'
            )
        require_an_order(protocol)
        require_names(protocol, list(self.names.features), attribute_names(entities["train"]))
        seen = [
            f"{self.law()}|{word}|" + "|".join(f"{value:.9g}" for value in row)
            for row in entities["test"].drop("entity", "group").iter_rows()
            for word in protocol.test_words
        ]
        steps = sum(len(self.perform(word)[1]) for word in protocol.fit_words)
        return Inventory(
            identity={"generator": self.version},
            protocol=protocol,
            counts={s: {"entities": rows.height, "words": len(self._words(s))} for s, rows in entities.items()},
            fingerprints=fingerprints(seen),
            cost=execution_cost(protocol, sum(r.height for r in entities.values()), steps, len(self.names.features)),
            notes=["The data is synthetic: it shows what the test can tell apart, and says nothing of real sensors."],
        )

    def _words(self, split: str) -> list[str]:
        """The words that a split's entities perform.

        Training entities perform the development words too, so that `calibrate` can hold any of them out.
        """
        return self.protocol.words_of("test" if split == "test" else "dev")

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """Simulate one split: its entities' observations under each word, and their sensors' evidence."""
        entities, words = self.entities(part), self._words(part)
        attributes = {name: entities[ATTRIBUTE + name].to_numpy() for name in attribute_names(entities)}
        actions, scored = zip(*map(self.perform, words), strict=True)
        observed = [self.observe(attributes, word) for word in words]
        script = Script(words, list(actions), list(scored))
        return execution_part(entities, script, observed, self.sense(attributes, part), self.names)


class OscillatorSettings(SourceSettings):
    """Masses on elastoplastic springs, on a grid of stiffness, damping and yield force."""

    levels: int = Field(default=5, ge=3, le=12)
    """The number of training levels of each attribute. Dev and test levels lie 1/3 and 2/3 of the way between."""


class Materials(NamedTuple):
    """The physical attributes of some oscillators, with one value for each entity."""

    stiffness: Floats
    damping: Floats
    yield_force: Floats


def _spaced(text: str) -> list[str]:
    """Turn words such as "AB BA" into the protocol's spelling, ["A B", "B A"]."""
    return [" ".join(word) for word in text.split()]


class Oscillator(Generated[OscillatorSettings]):
    """An execution source of masses on elastoplastic springs, in which the order of two pushes matters."""

    settings_type = OscillatorSettings
    protocol_defaults = _AS_IN_THE_PAPER | {
        "fit_words": _spaced("A B C AA BB BC CB CC AAA BBB BBC BCB BCC CBB CBC CCB CCC"),
        "dev_words": _spaced("AC CA AAC ACA ACB ACC BCA CAA CAC CCA"),
        "test_words": _spaced("AB BA"),
        "match_on": ["stiffness"],
        "blind": {"decay": ["yield_force"], "hysteresis": ["damping"]},
    }
    names = Names(_OBSERVABLES, ["action_push"], {"decay": _OBSERVABLES, "hysteresis": _OBSERVABLES[:2]})
    primitives = tuple(PULSES)

    def levels(self, split: str) -> dict[str, Floats]:
        """The stiffnesses, dampings and yield forces of a split. Those of dev and test lie between training's."""
        grids = {name: np.linspace(*ends, self.settings.levels) for name, ends in _RANGES.items()}
        if split == "train":
            return grids
        return {name: grid[:-1] + _OFFSETS[split] * np.diff(grid) for name, grid in grids.items()}

    def perform(self, word: str) -> tuple[Floats, Array]:
        """A word's push at each time step (steps, 1), and a mask of the readout steps, which are scored."""
        inputs = word_inputs(word)
        return inputs[:, None], np.arange(len(inputs)) >= len(inputs) - READOUT

    def observe(self, attributes: Mapping[str, Floats], word: str) -> Floats:
        """Simulate each oscillator under a word's pushes: force, position and velocity, (entities, steps + 1, 3)."""
        return simulate(Materials(**attributes), word_inputs(word))

    def sense(self, attributes: Mapping[str, Floats], split: str) -> dict[str, Floats]:
        """Simulate each oscillator's two measurements: a free decay and a hysteresis loop."""
        materials = Materials(**attributes)
        return {"decay": free_decay(materials), "hysteresis": hysteresis(materials)}


def simulate(materials: Materials, inputs: Floats, start: float = 0.0) -> Floats:
    """Integrate oscillators from rest under a push at each step, by semi-implicit Euler.

    inputs (steps,) → force, position and velocity: (entities, steps + 1, 3)
    """
    velocity, plastic = np.zeros((2, len(materials.stiffness)))
    position = velocity + start
    force, plastic = _spring(materials, position, plastic)
    observed = [(force, position, velocity)]
    for push in inputs:
        velocity = velocity + TIME_STEP * (push - materials.damping * velocity - force)
        position = position + TIME_STEP * velocity
        force, plastic = _spring(materials, position, plastic)
        observed.append((force, position, velocity))
    return np.ascontiguousarray(np.transpose(observed, (2, 0, 1)))


def _spring(materials: Materials, position: Floats, plastic: Floats) -> tuple[Floats, Floats]:
    """Each spring's force at a position, and its plastic displacement after any slip at the yield force."""
    elastic = materials.stiffness * (position - plastic)
    force = np.clip(elastic, -materials.yield_force, materials.yield_force)
    return force, np.where(force == elastic, plastic, position - force / materials.stiffness)


def word_inputs(word: str) -> Floats:
    """The push at each time step of a word: a rectangular pulse and a coast for each primitive, then the readout."""
    pulses = [np.repeat([PULSES[name], 0.0], [DRIVEN, COASTING]) for name in word.split()]
    return np.concatenate([*pulses, np.zeros(READOUT)])


def free_decay(materials: Materials) -> Floats:
    """Simulate a free swing too small to yield, which is blind to the yield force: (entities, 200, 3)."""
    return simulate(materials, np.zeros(_DECAY_STEPS), _DECAY_START)[:, 1:]


def hysteresis(materials: Materials) -> Floats:
    """Simulate force and position round a quasi-static loop, which is blind to damping: (entities, 90, 2)."""
    legs = len(_LOOP_CORNERS) - 1
    path = np.interp(np.arange(1, _LOOP_POINTS + 1) * legs / _LOOP_POINTS, np.arange(legs + 1), _LOOP_CORNERS)
    plastic, observed = np.zeros(len(materials.stiffness)), []
    for point in path:
        position = np.full_like(plastic, point)
        force, plastic = _spring(materials, position, plastic)
        observed.append((force, position))
    return np.ascontiguousarray(np.transpose(observed, (2, 0, 1)))


class PropositionSettings(SourceSettings):
    """The construction of Proposition 1: no fit can tell `sign = 1` from `sign = -1`."""

    sign: Literal[-1, 1] = 1
    """σ, the direction of the order effect."""
    strength: float = Field(default=1.0, ge=0, le=100)
    """γ, the size of the order effect."""
    noise: float = Field(default=0.3, ge=0, le=100)
    """The SD of each sensor's error. One sensor reads U and the other V."""


class Proposition(Generated[PropositionSettings]):
    """An execution source whose order effect shows in no fitting word, so that no method can learn it."""

    settings_type = PropositionSettings
    protocol_defaults = _AS_IN_THE_PAPER | {
        "fit_words": ["A", "B", "A A", "B B"],
        "dev_words": ["A A A", "B B B"],
        "test_words": ["A B", "B A"],
        "chart_rank": 2,
        "information_rank": 1,
        "executor_updates": 1_200,
        "compiler_updates": 300,
    }
    names = Names(["sum"], ["action_a", "action_b"], {"u": ["reading"], "v": ["reading"]})
    primitives = ("A", "B")

    def law(self) -> str:
        """A name for the simulated dynamics, which includes the signed size of the order effect."""
        return f"proposition|{self.settings.sign * self.settings.strength}"

    def levels(self, split: str) -> dict[str, Floats]:
        """The values of U and V: normal quantiles of variance 1, so that the mean of U²V² is 1, as in the proof."""
        quantiles = special.ndtri((np.arange(_LEVELS[split]) + 0.5) / _LEVELS[split])
        return dict.fromkeys("uv", quantiles / quantiles.std())

    def perform(self, word: str) -> tuple[Floats, Array]:
        """A word's one-hot actions (steps, 2), and a mask of the last step, which alone is scored."""
        actions = np.eye(2)[[self.primitives.index(name) for name in word.split()]]
        return actions, np.arange(len(actions)) == len(actions) - 1

    def observe(self, attributes: Mapping[str, Floats], word: str) -> Floats:
        """Each entity's running sum under a word: A adds U, B adds V, and a switch between them adds ±σγUV."""
        u, v, (actions, _) = attributes["u"], attributes["v"], self.perform(word)
        turns = np.diff(actions[:, 1], prepend=actions[0, 1])
        order_effect = self.settings.sign * self.settings.strength * np.outer(u * v, turns)
        steps = np.column_stack([u, v]) @ actions.T + order_effect
        return np.pad(steps.cumsum(axis=1), ((0, 0), (1, 0)))[:, :, None]

    def sense(self, attributes: Mapping[str, Floats], split: str) -> dict[str, Floats]:
        """One noisy reading of U and one of V for each entity."""
        return {
            name: stream(self.seed, "proposition", split, name).normal(values, self.settings.noise)[:, None, None]
            for name, values in attributes.items()
        }
