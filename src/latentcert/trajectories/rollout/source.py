"""What a rollout study is expected to cost, the user's own model aside."""

from dataclasses import replace
from functools import partial

import numpy as np

from latentcert.checks.arrays import Array, Bundle
from latentcert.checks.check import GateSettings
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError
from latentcert.inputs.episodes.reading import EpisodeSettings
from latentcert.inputs.episodes.values import OwnActions
from latentcert.inputs.forest import SCAFFOLD, Forest, bare_forest, require_site
from latentcert.inputs.source import FITTED, Inventory, OwnCode
from latentcert.inputs.state import state_columns
from latentcert.stored.digests import array_digest, json_digest
from latentcert.trajectories.own_models import MarkovModel, Predictor, Readout, WorldModel
from latentcert.trajectories.rollout.cost import rollout_cost
from latentcert.trajectories.rollout.settings import (
    OwnModels,
    RolloutProtocol,
    actions_at,
    require_starts,
    start_windows,
    units_with_starts,
)
from latentcert.trajectories.source import ForestFiles
from latentcert.workers.scheduler import Scheduler

_PROBED_STARTS = 16
_ONLY_IN_PYTHON = "certify_rollout can pass. A study file never names code to run."
_ONE_SAMPLE = (
    "The model is random, and one sample's noise counts against it. Average several, as with samples=8. If the noise "
    "is dropout, call eval()."
)
_UNSEEDED = (
    "The model answers differently when called again with the same seed, so it keeps a state or a generator of its "
    "own. Its noise then counts as an effect that the world lacks. Draw from NumPy's or torch's global generator."
)


class RolloutFilesSettings(EpisodeSettings):
    """A table of observations, and their representations."""

    paths = (*EpisodeSettings.paths, "model", "predictor", "readout")

    model: str | None = None
    """Your own `model(context, actions)`. Only `certify_rollout` can give one."""
    predictor: str | None = None
    """A Markov `predictor(h, action)` in its place, likewise."""
    readout: str | None = None
    """Your own `readout(latents)` in place of the probe, likewise."""


class RolloutFiles(ForestFiles[RolloutFilesSettings, RolloutProtocol]):
    settings_type = RolloutFilesSettings
    own_code = OwnCode(
        "model or readout", {FITTED: "predicted/*", DEVELOPMENT: "dev/predicted/*", "test": "predicted/*"}
    )

    def live_model(self) -> OwnModels | None:
        model, predictor, readout = (
            self._callable(getattr(self.settings, name), name, _ONLY_IN_PYTHON)
            for name in ("model", "predictor", "readout")
        )
        if model is not None and predictor is not None:
            raise InputError("Give either a model or a predictor, and not both.")
        if model is None and predictor is None and readout is None:
            return None
        layout = self._layout(self._own_site(self.protocol.site))
        actions = self._episodes.actions or OwnActions.of_labels(self._labels)
        markov = None if predictor is None else MarkovModel(Predictor(actions.for_predictor(predictor), layout))
        return OwnModels(
            markov if model is None else WorldModel(actions.for_model(model), layout),
            None if readout is None else Readout(readout, layout),
        )

    def inventory(self, scheduler: Scheduler) -> Inventory[RolloutProtocol]:
        observations, protocol = self._observations, self.protocol
        observations.require_steps()
        forests = {split: bare_forest(observations.part(split)[0]) for split in ("train", "test")}
        for split, forest in forests.items():
            require_starts(forest, protocol, f"{split} in {observations.name}")
        require_site(protocol.site, list(self._sites))
        own = self.live_model() or OwnModels()
        if own.readout and not state_columns(observations.rows):
            raise InputError("A readout needs the true states to be compared with. Give them, or leave it out.")
        answers: dict[str, str | None] = {"model": None, "readout": None}
        notes = []
        if own.model or own.readout:
            site = self._own_site(protocol.site)
            protocol, train = protocol.model_copy(update={"site": site}), Forest(self.load("train", scheduler), False)
            made, again = (_answers(own, train, site, protocol) for _ in range(2))
            answers |= {name: _digest(values) for name, values in made.items()}
            if own.model and not _alike(made["model"], again["model"]):
                notes = [_UNSEEDED]
            elif own.model and protocol.samples == 1:
                notes = [] if _alike(made["model"], _answers(own, train, site, protocol, 1)["model"]) else [_ONE_SAMPLE]
        cost = partial(rollout_cost, protocol, len(state_columns(self._observations.rows)))
        inventory = self._inventory(scheduler, answers, protocol, protocol.site, cost)
        return replace(inventory, notes=[*inventory.notes, *notes, *_too_short(forests["test"], protocol)])

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        table, original = self._observations.part(part)
        return self._part(table.drop(SCAFFOLD, strict=False), original)


def _too_short(test: Forest, protocol: RolloutProtocol) -> list[str]:
    """`check` should say so before a look is spent."""
    long, needed = units_with_starts(test, protocol), protocol.history + protocol.horizon
    if long >= min(len(np.unique(test.units)), GateSettings().min_units):
        return []
    return [f"Only {long} test units have the {needed} frames that a rollout takes, which is too few to judge."]


def _answers(own: OwnModels, train: Forest, site: str, protocol: RolloutProtocol, seed: int = 0) -> dict[str, Array]:
    """A function has no content to hash, so it is known by what it makes of some training windows."""
    rows = start_windows(train, protocol.history, protocol.horizon, _PROBED_STARTS)
    context = rows[:, : protocol.history]
    frames = train.at(site)[context]
    with np.errstate(all="ignore"):
        made = {"model": own.model(frames, actions_at(train, rows[:, 1:]), seed)} if own.model else {}
    return made | ({"readout": own.readout(frames[:, -1])} if own.readout else {})


def _digest(values: Array) -> str:
    if values.dtype.kind != "f":
        return json_digest(values.astype(str).tolist())
    with np.errstate(over="ignore"):
        return array_digest(np.nan_to_num(values.astype(np.float32)))


def _alike(first: Array, second: Array) -> bool:
    """A GPU's sums may differ in their last bits."""
    largest = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=1e-3 * largest, equal_nan=True)
