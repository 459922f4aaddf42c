"""A closure dataset from a table of observations and an array of their representations."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Json, Rows, prefixed, row_blocks
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError, suggestion
from latentcert.inputs.episodes.framing import refuse_filled_roots, refuse_predictions_of_the_next
from latentcert.inputs.episodes.reading import EpisodeSettings, Placed
from latentcert.inputs.forest import Forest, bare_forest, require_site
from latentcert.inputs.observations import Observations
from latentcert.inputs.source import Inventory, OwnCode
from latentcert.method import SPLITS, Parts
from latentcert.trajectories.closure.cost import Variety, closure_cost
from latentcert.trajectories.closure.fitting import idle_actions
from latentcert.trajectories.closure.guards import steps_needed, too_few_steps
from latentcert.trajectories.closure.settings import ClosureCell, ClosureGates, ClosureProtocol
from latentcert.trajectories.closure.sharing import SHARED_PARTS
from latentcert.trajectories.closure.subspace import require_steps_to_search
from latentcert.trajectories.closure.untrained import UNTRAINED, read_untrained, require_same_rows
from latentcert.trajectories.own_models import Predictor
from latentcert.trajectories.source import ForestFiles
from latentcert.workers.scheduler import Scheduler

_ALIKE = "The predictor answers alike for every action."
_NO_DEV_PREDICTIONS = (
    "The stored predictions do not cover the dev rows, so whatever is chosen or rehearsed on dev uses the fitted maps "
    "in their place. Fill them in to explore your own."
)


def require_fit(table: Observations, protocol: ClosureProtocol) -> None:
    """Refuse a table that cannot be fitted and tested, or that lacks what the protocol names."""
    table.require_steps()
    require_known(table.rows, table.name, protocol)


def require_known(rows: pl.DataFrame, table: str, protocol: ClosureProtocol) -> None:
    """Refuse a protocol that names a stratum or an action which the table lacks."""
    tags = [name for name in rows.columns if name.startswith("tag_")]
    for column in protocol.strata:
        if column not in tags:
            raise InputError(
                f'protocol.strata names "{column}", no tag_* column of {table}. {suggestion(column, tags)}'
            )
    actions = set(rows["action"].drop_nulls().unique()) if "action" in rows.columns else set()
    named = {
        "commuting": protocol.commuting or [],
        "matched_pairs": protocol.matched_pairs or [],
        "inverses": (protocol.inverses or {}).items(),
        "families": [protocol.families],
    }
    for key, groups in named.items():
        for action in chain(*groups):
            if action not in actions:
                hint = suggestion(action, actions)
                raise InputError(f'protocol.{key} names "{action}", no action of {table}. {hint}')


class ClosureFilesSettings(EpisodeSettings):
    """A table of observations, and their representations."""

    paths = (*EpisodeSettings.paths, "predictions", "two_step_predictions", "predictor", "untrained")

    predictions: str | None = None
    """Your own model's prediction of each row from its parent. It is judged in place of the fitted maps."""
    two_step_predictions: str | None = None
    """Its closed-loop prediction of each row from its grandparent."""
    predictor: str | None = None
    """A callable in place of `predictions`. Only `certify_closure` can give one."""
    untrained: str | None = None
    """The same rows and sites from the network with random weights, for the claim `learned`."""

    @property
    def has_predictions(self) -> bool:
        """Whether there are stored predictions."""
        return self.predictions is not None


class ClosureFiles(ForestFiles[ClosureFilesSettings, ClosureProtocol]):
    """A closure study's data from a user's trajectories, perhaps with their own predictor or its stored predictions."""

    settings_type = ClosureFilesSettings
    own_code = OwnCode("predictor", (DEVELOPMENT, "test"), ("*predicted/*", "*state/predicted", "*state/other"))

    @property
    def _primary(self) -> str:
        """The site that the user's predictor or stored predictions are for."""
        return self._own_site(self.protocol.site)

    @cached_property
    def _stored(self) -> dict[str, Placed]:
        """The user's stored predictions of one and of two steps, checked against the representations' shape."""
        settings, site, stored = self.settings, self._given_sites, {}
        for ahead, use, setting in (
            (1, "one_step", settings.predictions),
            (2, "two_step", settings.two_step_predictions),
        ):
            if setting is None:
                continue
            if settings.stride > 1:
                raise InputError(
                    "Stored predictions cannot be given a stride. Give a predictor, or thin all the arrays."
                )
            stored[use] = placed = self._episodes.predictions(*self.locate(setting), ahead)
            shape, needed = placed.stored.values.shape, site[self._primary].stored.values.shape
            if shape[1:] != needed[1:] or placed.stored.values.dtype.kind != "f":
                raise InputError(
                    f"{placed.stored.name} must be one array of the representations' shape: each row is {needed[1:]}, "
                    f"and it has {shape[1:]}."
                )
        return stored

    def _predictions(self, table: pl.DataFrame, original: Array) -> dict[str, Rows]:
        """One split's rows of the stored predictions. A row with no parent gets another's, which is never used."""
        parent = table["parent"].to_numpy()
        needs = {"one_step": parent >= 0, "two_step": (parent >= 0) & (parent[parent] >= 0)}
        return {
            f"predicted/{use}": self._finite_rows(placed, np.where(needs[use], original, original[needs[use]][0]))
            for use, placed in self._stored.items()
            if needs[use].any()
        }

    def _refuse_shifted_predictions(self) -> None:
        """Refuse stored predictions that are of each row's successor, and not of the row itself."""
        placed = self._stored.get("one_step")
        if placed is None or self.settings.action_timing == "to" or not placed.each_frame:
            return
        site, rows = self._given_sites[self._primary], self._observations.rows
        if len(placed.stored.values) == len(site.stored.values):
            frames, parent = site.rows[self._observations.places], rows["parent"].to_numpy()
            steps = np.column_stack([frames[parent], frames])[parent >= 0]
            unled = placed.rows[self._observations.places] < 0
            if self.settings.action_timing is None:
                refuse_predictions_of_the_next(placed.stored, site.stored.values, steps, frames[unled])
            else:
                refuse_filled_roots(placed.stored, site.stored.values, steps[unled[parent[parent >= 0]]])

    @cached_property
    def _dev_predictions(self) -> dict[str, Rows]:
        """The stored predictions of `dev`, or none if the user left those rows as NaN or zeros."""
        try:
            arrays = self._predictions(*self._observations.part("dev"))
        except InputError:  # A fault of the whole array is raised again for `test`.
            return {}
        filled = all(any(rows[block].any() for block in row_blocks(*rows.shape)) for rows in arrays.values())
        return arrays if filled else {}

    @cached_property
    def _untrained(self) -> dict[str, Rows]:
        """The untrained network's representations by site, with one flat row for each observation."""
        if self.settings.untrained is None:
            return {}
        origin, name = self.locate(self.settings.untrained)
        sites = read_untrained(origin, name, self._episodes.predictions, self._given_sites, self.protocol.site)
        rows = np.arange(self._observations.rows.height)
        return {site: self._finite_rows(placed, rows) for site, placed in sites.items()}

    def live_model(self) -> Predictor | None:
        """The user's predictor, if they gave one."""
        advice = "certify_closure can pass. In a study file, give its outputs as source.predictions."
        if (function := self._callable(self.settings.predictor, "predictor", advice)) is None:
            return None
        return Predictor.of(function, self._episodes.actions, self._layout(self._primary))

    def inventory(self, scheduler: Scheduler) -> Inventory[ClosureProtocol]:
        """Check the trajectories and any predictor against the protocol, and hash the splits."""
        require_fit(self._observations, self.protocol)
        require_site(self.protocol.site, list(self._sites))
        settings = self.settings
        if (settings.predictor and settings.predictions) or (
            settings.two_step_predictions and not settings.predictions
        ):
            raise InputError("Give either a predictor, or predictions with or without two_step_predictions.")
        self._refuse_shifted_predictions()
        if settings.untrained is not None:
            parts = {split: Forest(self.load(split, scheduler), False) for split in SPLITS}
            originals = {split: self._observations.part(split)[1] for split in SPLITS}
            require_same_rows(parts, originals, self.locate(settings.untrained)[1])
        predictor = self.live_model()
        own = predictor is not None or settings.predictions is not None
        if own and self.protocol.subspace != "whole":
            raise InputError(
                "protocol.subspace is for fitted maps, and your predictor acts on the whole representation. Leave one "
                "of them out, or use certify_rollout, which gates nothing on distances in the representation."
            )
        lacking = settings.predictions and not self._dev_predictions
        notes = [_NO_DEV_PREDICTIONS] if lacking else []
        if predictor is not None and predictor.ignores_labels(self._train, self._primary):
            notes.append(_ALIKE)
        notes += [] if own else self._notes_on_few_steps()
        protocol = self.protocol.model_copy(update={"site": self._primary}) if own else self.protocol
        whose = "A predictor" if predictor else "Stored predictions"
        cost = partial(closure_cost, protocol, Variety.of(self._observations.rows), untrained=bool(self._untrained))
        inventory = self._inventory(
            scheduler, {"predictor": True if predictor else None}, protocol, protocol.site, cost
        )
        shared = SHARED_PARTS if self._observations.combinations else ""
        return replace(
            inventory,
            notes=[*inventory.notes, *notes],
            methods=f"{shared} {whose} of our own stood in for the maps.".strip() if own else shared,
            subject=("Your predictor" if predictor else "Your stored predictions") if own else "",
        )

    def _notes_on_few_steps(self) -> list[str]:
        """A warning, before anything is fitted, of the actions with too few training steps for their maps.

        Combinations of arguments share their steps, except in the search for a subspace, which then refuses them.
        """
        train = bare_forest(self._observations.part("train")[0], self.protocol.sources == "roots")
        widest = max(rows.shape[1] for rows in self._sites.values())
        needed = steps_needed(
            train, train.fitted_state(np.flatnonzero(train.ordinary)), widest, ClosureGates().min_units
        )
        steps = {action: len(moves) for action, moves in train.steps().items()}
        if self._observations.combinations:
            if self.protocol.subspace == "closed":
                idle = idle_actions(train)
                require_steps_to_search({a: n for a, n in steps.items() if a not in idle} or steps, min(needed, widest))
            return []
        starved = {action: count for action, count in steps.items() if count < needed}
        return [too_few_steps(starved, needed)] if starved else []

    def sampled_answers(self, cell: ClosureCell, scheduler: Scheduler) -> Bundle | None:
        """What the user's predictor makes of some training steps of each action."""
        if cell.live_model is None:
            return None
        return Bundle(prefixed("predictor", cell.live_model.sampled_answers(self._train, self._primary)))

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """One split's observations and representations, with the stored predictions of `dev` and `test`."""
        table, original = self._observations.part(part)
        arrays = {f"{UNTRAINED}/{site}": Rows(r.array, r.index[original]) for site, r in self._untrained.items()}
        if part == "test":
            return self._part(table, original, arrays | self._predictions(table, original))
        return self._part(table, original, arrays | (self._dev_predictions if part == "dev" else {}))

    @classmethod
    def write(cls, parts: Parts, protocol: ClosureProtocol, folder: Path) -> dict[str, Json]:
        """Write the splits and any stored predictions as files, and return the `[source]` table that names them."""
        table_of = super().write(parts, protocol, folder)
        for use, key in (("one_step", "predictions"), ("two_step", "two_step_predictions")):
            if (name := f"predicted/{use}") in parts["test"].arrays:
                width = parts["test"].arrays[name].shape[1]
                blank = {split: np.zeros((parts[split].tables["observations"].height, width), "f4") for split in SPLITS}
                rows = [parts[split].arrays.get(name, blank[split])[:] for split in SPLITS]
                np.save(folder / f"{key}.npy", np.concatenate(rows))
                table_of[key] = f"{key}.npy"
        if sites := parts["train"].under(UNTRAINED):
            whole = {site: np.concatenate([parts[s].under(UNTRAINED)[site][:] for s in SPLITS]) for site in sites}
            np.savez(folder / "untrained.npz", **whole)  # type: ignore[arg-type]
            table_of["untrained"] = "untrained.npz"
        return table_of
