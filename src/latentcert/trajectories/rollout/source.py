"""A rollout study's data from a user's trajectories, and their own model and readout."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated

import numpy as np
import polars as pl
from pydantic import Field

from latentcert.checks.arrays import Array, Bundle
from latentcert.checks.check import GateSettings
from latentcert.checks.resampling import stable_hash
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError
from latentcert.inputs.episodes.branching import branch
from latentcert.inputs.episodes.matching import BRANCHES, branch_bundle
from latentcert.inputs.episodes.playing import Simulator
from latentcert.inputs.episodes.reading import EpisodeSettings
from latentcert.inputs.episodes.values import OwnActions
from latentcert.inputs.forest import SCAFFOLD, Forest, bare_forest, require_site
from latentcert.inputs.loading import once
from latentcert.inputs.source import FITTED, Inventory, OwnCode
from latentcert.inputs.state import state_columns
from latentcert.trajectories.own_models import MarkovModel, Predictor, Readout, WorldModel
from latentcert.trajectories.rollout.cost import rollout_cost
from latentcert.trajectories.rollout.earlier import answers_in_common
from latentcert.trajectories.rollout.settings import (
    OwnModels,
    RolloutCell,
    RolloutProtocol,
    require_starts,
    start_windows,
    units_with_starts,
    windows,
)
from latentcert.trajectories.source import ForestFiles
from latentcert.trajectories.transitions import actions_at
from latentcert.workers.scheduler import Scheduler

_PROBED_STARTS = 16
_STRETCHES = (3, 100)
_ONLY_IN_PYTHON = "certify_rollout can pass. A study file never names code to run."
_BRANCHED = (
    "For the claim of intervention, a simulator was branched from held-out starts under actions drawn at random, and "
    "the predictions were held to the same gate against what it did."
)
_UNSEEDED = (
    "The model answers differently when called again with the same seed, so it keeps a state or a generator of its "
    "own. Its noise then counts as an effect that the world lacks. Draw from NumPy's or torch's global generator."
)


class RolloutFilesSettings(EpisodeSettings):
    """A table of observations, and their representations."""

    paths = (*EpisodeSettings.paths, "model", "predictor", "readout", "simulator")
    incidental = (*EpisodeSettings.incidental, "branches")

    model: str | None = None
    """Your own `model(context, actions)`. Only `certify_rollout` can give one."""
    predictor: str | None = None
    """A Markov `predictor(h, action)` in its place, likewise."""
    readout: str | None = None
    """Your own `readout(latents)` in place of the probe, likewise."""
    simulator: str | None = None
    """A Gymnasium environment to branch, likewise."""
    branches: Annotated[int, Field(ge=1, le=100_000)] = 200
    """With a simulator: from how many starts it is branched, for `dev` and again for `test`."""


class RolloutFiles(ForestFiles[RolloutFilesSettings, RolloutProtocol]):
    """A rollout study's data from a user's trajectories, perhaps with their own model and readout."""

    settings_type = RolloutFilesSettings
    own_code = OwnCode(
        "model or readout",
        (FITTED, DEVELOPMENT, "test"),
        ("*predicted/*", "*steps/diverged", "*steps/*read_*", "*probe/read_*", "*state/other", "*intervention/*"),
    )

    @cached_property
    def _branches(self) -> dict[str, Bundle]:
        """The simulator's branches for `dev` and `test`. There are none without a simulator, or without a state."""
        if self.settings.simulator is None or not state_columns(self._observations.rows):
            return {}
        simulator, protocol = self.locate(self.settings.simulator)[0], self.protocol
        if not isinstance(simulator, Simulator):
            raise InputError(f"source.simulator must be an environment, which only {_ONLY_IN_PYTHON}")
        if self._observations.combinations:
            raise InputError("A simulator's actions have no named arguments. Give the log's as its step() takes them.")
        if self.settings.stride > 1:
            raise InputError("A simulator cannot be given a stride. Wrap it so that it skips frames, and log that.")
        layouts, made = {site: self._layout(site) for site in self._sites}, {}
        for part in ("dev", "test"):
            seed = stable_hash(self.seed, BRANCHES, part)
            play = partial(branch, simulator, self.settings.branches, protocol.history, protocol.horizon, seed)
            made[part] = branch_bundle(once(simulator.shared, f"branches of {part}", play), self._observations, layouts)
        return made

    @cached_property
    def _actions(self) -> OwnActions:
        """The form of the user's actions, with room for drawn ones that the log never takes."""
        actions, drawn = self._episodes.actions, [each.tables[BRANCHES] for each in self._branches.values()]
        labels = {label for table in drawn if self._labels for label in table["action"].drop_nulls().unique()}
        return actions.knowing(labels).taking([self._observations.rows, *drawn])

    def live_model(self) -> OwnModels | None:
        """The user's model and readout, or None if they gave neither."""
        model, predictor, readout = (
            self._callable(getattr(self.settings, name), name, _ONLY_IN_PYTHON)
            for name in ("model", "predictor", "readout")
        )
        if model is not None and predictor is not None:
            raise InputError("Give either a model or a predictor, and not both.")
        if model is None and predictor is None and readout is None:
            return None
        layout = self._layout(self._own_site(self.protocol.site))
        actions, called = self._actions, self._observations.names
        stored = state_columns(self._observations.rows)
        names, order = tuple(called.get(c, c) for c in stored), tuple(map(self._observations.variables.index, stored))
        markov = None if predictor is None else MarkovModel(Predictor.of(predictor, actions, layout))
        return OwnModels(
            markov if model is None else WorldModel(model, actions, layout),
            None if readout is None else Readout(readout, layout, names, order),
        )

    def inventory(self, scheduler: Scheduler) -> Inventory[RolloutProtocol]:
        """Check that the episodes are long enough, try any model on training starts, and hash the splits."""
        observations, protocol = self._observations, self.protocol
        observations.require_steps()
        forests = {split: bare_forest(observations.part(split)[0]) for split in ("train", "test")}
        for split, forest in forests.items():
            require_starts(forest, protocol, f"{split} in {observations.name}")
        require_site(protocol.site, list(self._sites))
        own = self.live_model() or OwnModels()
        if own.readout and not state_columns(observations.rows):
            raise InputError("A readout needs the true states to be compared with. Give them, or leave it out.")
        notes = []
        if own.model or own.readout:
            protocol = protocol.model_copy(update={"site": self._own_site(protocol.site)})
        if own.model:
            starts = start_windows(self._train, protocol.history, protocol.horizon, _PROBED_STARTS)
            first = self._rolled(own, starts)
            if not _alike(first, self._rolled(own, starts)):
                notes = [_UNSEEDED]
            if len(starts) == protocol.horizon > 1:  # A square result would hide that batch and time are swapped.
                self._rolled(own, starts[1:])
        given = {"model": True if own.model else None, "readout": True if own.readout else None}
        actions = len(self._labels) or sum(name.startswith("action_") for name in observations.rows.columns)
        states = observations.rows.select(state_columns(observations.rows))
        columns = sum(column.n_unique() if column.dtype == pl.String else 1 for column in states)
        cost = partial(rollout_cost, protocol, columns, actions=actions)
        inventory = self._inventory(scheduler, given, protocol, protocol.site, cost, protocol.folds is not None)
        notes = [*inventory.notes, *notes, *_too_short(forests["test"], protocol)]
        return replace(inventory, notes=notes, methods=_BRANCHED if self._branches else "")

    def sampled_answers(self, cell: RolloutCell, scheduler: Scheduler) -> Bundle | None:
        """The model's rollouts from some training starts, and the readout's states of true and of unseen frames.

        A rare action has starts of its own, so that the sample covers every action that training has.
        """
        if (own := cell.live_model) is None:
            return None
        history, horizon = cell.protocol.history, cell.protocol.horizon
        starts = start_windows(self._train, history, horizon, _PROBED_STARTS)
        frames = self._train.at(self._own_site(cell.protocol.site))[starts[:, history - 1]]
        answers = {}
        if own.model:
            answers["model"] = self._rolled(own, starts)
            if self._train.inputs is None:
                answers["model/each_action"] = self._rolled(own, _window_for_each_action(self._train, history, horizon))
        if own.readout:
            answers["readout"] = own.readout(frames)
            unseen = [frames + (frames - frames.mean(axis=0)) * stretch for stretch in _STRETCHES]
            unseen += [np.nan_to_num(answers["model"][:, -1])] if own.model else []
            # No study need ever ask these of the readout, so it is free to refuse them.
            with suppress(Exception), np.errstate(all="ignore"):
                answers["readout/unseen"] = own.readout(np.concatenate(unseen))
        with np.errstate(over="ignore"):
            numbers = {name: each.astype(np.float32) for name, each in answers.items() if each.dtype.kind == "f"}
        return Bundle(numbers, facts={name: answers[name].astype(str).tolist() for name in answers.keys() - numbers})

    def comparable_answers(self, cell: RolloutCell, now: Bundle, earlier: Bundle) -> list[tuple[Array, Array]]:
        """What the user's readout and model answered for the rows that both releases asked about.

        A random model is left out, since each release draws its own numbers.
        """
        own = cell.live_model or OwnModels()
        starts = start_windows(self._train, cell.protocol.history, cell.protocol.horizon, _PROBED_STARTS)
        is_fixed = own.model is not None and _alike(self._rolled(own, starts), self._rolled(own, starts, seed=1))
        return answers_in_common(now, earlier, model=is_fixed, readout=own.readout is not None)

    def _rolled(self, own: OwnModels, windows: Array, seed: int = 0) -> Array:
        """The frames that the user's model predicts for these training windows, under their logged actions."""
        assert own.model is not None
        frames = self._train.at(self._own_site(self.protocol.site))[windows[:, : self.protocol.history]]
        with np.errstate(all="ignore"):
            return own.model(frames, actions_at(self._train, windows[:, 1:]), seed)

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """One split's observations and representations, with any branches of a simulator."""
        table, original = self._observations.part(part)
        bundle, branches = self._part(table.drop(SCAFFOLD, strict=False), original), self._branches.get(part, Bundle())
        return replace(bundle, arrays=bundle.arrays | branches.arrays, tables=bundle.tables | branches.tables)


def _too_short(test: Forest, protocol: RolloutProtocol) -> list[str]:
    """A note if too few test episodes are long enough to judge, so that `check` says so before a look is spent."""
    long, needed = units_with_starts(test, protocol), protocol.history + protocol.horizon
    if long >= min(len(np.unique(test.units)), GateSettings().min_units):
        return []
    return [f"Only {long} test units have the {needed} frames that a rollout takes, which is too few to judge."]


def _window_for_each_action(train: Forest, history: int, horizon: int) -> Array:
    """For each discrete action that a training rollout takes, one window in which it comes as early as in any."""
    candidates = windows(train, history + horizon, len(train))
    codes = train.table["action"].rank("dense").fill_null(0).to_numpy()
    _, first = np.unique(codes[candidates[:, history:]].T, return_index=True)
    return candidates[first % len(candidates)]


def _alike(first: Array, second: Array) -> bool:
    """Whether two rollouts of a model agree, but for the last bits in which a GPU's sums may differ."""
    largest = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=1e-3 * largest, equal_nan=True)
