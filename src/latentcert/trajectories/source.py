"""What the sources of trajectories share: a table of observations, and arrays of their representations."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Json, Rows
from latentcert.checks.resampling import evenly_spaced
from latentcert.errors import InputError, listed
from latentcert.inputs.arrays import first_non_finite
from latentcert.inputs.calling import Layout
from latentcert.inputs.description import understood
from latentcert.inputs.episodes.framing import refuse_state_as_site
from latentcert.inputs.episodes.reading import Episodes, EpisodeSettings, Placed, read_trajectories
from latentcert.inputs.fingerprints import site_fingerprints, tree_fingerprints
from latentcert.inputs.forest import Forest, bare_forest, forest_part
from latentcert.inputs.loading import SHARED, once
from latentcert.inputs.observations import Observations, user_table
from latentcert.inputs.source import Inventory, Source
from latentcert.inputs.state import State, state_columns
from latentcert.inputs.tables.table import natural
from latentcert.method import SPLITS, Cost, P, Parts
from latentcert.stored.digests import bundle_digest
from latentcert.stored.maps import Latents
from latentcert.trajectories.space import Space
from latentcert.workers.scheduler import Scheduler

_WIDEST, _DESCRIBED_STEPS = 2**20, 50_000

T = TypeVar("T")
F = TypeVar("F", bound=EpisodeSettings)


def flat_rows(placed: Placed, rows: Array) -> Rows:
    """Some rows of a user's array, each flattened. `rows` counts the observations in the order they were given."""
    values = placed.stored.values
    return Rows(values.reshape(len(values), -1), placed.rows[rows])


class ForestFiles(Source[F, P]):
    """The base of closure's and rollout's source of a user's own trajectories, from files or from memory."""

    exportable = False

    @cached_property
    def _episodes(self) -> Episodes:
        """The user's trajectories, read once."""
        return self._once("episodes", lambda: read_trajectories(self.settings, self.locate, self.seed))

    def _once(self, what: str, make: Callable[[], T]) -> T:
        """Something that depends on the data alone, and so is the same for all the models that share it."""
        return once(self.attachments.get(SHARED), what, make)

    def as_read_earlier(self, part: str, scheduler: Scheduler) -> Bundle | None:
        """The split with the ends and the labels that the data gives it. None if today's has rows of another split."""
        earlier = type(self)(self.settings, self.protocol, self.seed, self.attachments)
        with suppress(InputError):
            earlier._episodes = read_trajectories(self.settings, self.locate, self.seed, as_marked=True)
            now, then = (each._observations.places[each._observations.part(part)[1]] for each in (self, earlier))
            return earlier.load(part, scheduler) if np.isin(now, then).all() else None
        return None

    @property
    def _observations(self) -> Observations:
        """The table of observations, with each row's split."""
        return self._episodes.observations

    @cached_property
    def _given_sites(self) -> dict[str, Placed]:
        """Each site's array in the user's own shape, checked and in natural order."""
        origin, sites = self.locate(self.settings.representations)[0], self._episodes.sites
        if isinstance(origin, Latents) and origin.site:
            sites = dict(zip([origin.site], sites.values(), strict=True))
        for stored in (placed.stored for placed in sites.values()):
            shape = stored.values.shape
            if stored.values.dtype.kind != "f" or len(shape) < 2 or not 0 < math.prod(shape[1:]) <= _WIDEST:
                raise InputError(
                    f"{stored.name} has shape {shape} and type {stored.values.dtype}. "
                    f"Give numbers as (observations, width), at most {_WIDEST:,} wide, "
                    'or pick one array of the file, as in "latents.npz:name".'
                )
        # Names that tie, such as h1 and h01, keep their given order.
        return {site: sites[site] for site in sorted(sites, key=lambda site: natural(site)[0])}

    @cached_property
    def _sites(self) -> dict[str, Rows]:
        """Each site's representations, with one flat row for each observation."""
        rows = np.arange(self._observations.rows.height)
        return self._once("sites", lambda: {n: self._finite_rows(each, rows) for n, each in self._given_sites.items()})

    @cached_property
    def _train(self) -> Forest:
        """The training split, on which a user's own code is tried before anything is frozen."""
        return self._once("train", lambda: Forest(self.load("train", Scheduler()), False))

    def _finite_rows(self, placed: Placed, rows: Array) -> Rows:
        """These observations' rows of a user's array, refusing a value that is not finite."""
        values: Any = flat_rows(placed, self._observations.places[rows])
        if place := first_non_finite(values):
            row, padded = int(values.index[place[0]]), self.settings.observations is None and not self.settings.lengths
            raise InputError(
                f'{placed.stored.name}, row {row} (id "{self._observations.rows["id"][int(rows[place[0]])]}"), column '
                f"{place[1]}: the value is {values.array[row, place[1]]}. Give finite numbers under 1e100, or remove "
                f"that tree.{' If it is padding, give lengths.' * padded}"
            )
        return values

    def _layout(self, site: str) -> Layout:
        """The shape and dtype of one frame of a site, as the user gave it."""
        return Layout.of(self._given_sites[site].stored)

    @property
    def _labels(self) -> list[str]:
        """The sorted names of the discrete actions."""
        rows = self._observations.rows
        return rows["action"].drop_nulls().unique().sort().to_list() if "action" in rows.columns else []

    def _own_site(self, named: str | None) -> str:
        """The site that a user's own code is for: the named one, or else the only one."""
        if named is None and len(self._sites) > 1:
            raise InputError(
                f"A predictor is for one site, and there are several: {listed(list(self._sites))}. Name it in "
                "protocol.site. If they are models, give your functions the same names, or add models=True."
            )
        return named or next(iter(self._sites))

    def _callable(self, setting: str | None, name: str, advice: str) -> Callable[..., Any] | None:
        """The user's function that a setting stands for, or None if it is not set."""
        function = None if setting is None else self.locate(setting)[0]
        if function is not None and not callable(function):
            raise InputError(f"source.{name} must be a callable, which only {advice}")
        return function

    def _inventory(
        self,
        scheduler: Scheduler,
        identity: Json,
        protocol: P,
        site: str | None,
        cost: Callable[[Mapping[str, Mapping[str, int]], Sequence[int]], Cost],
        all_seen: bool = False,
    ) -> Inventory[P]:
        """Count, hash and fingerprint the splits.

        `site` is the one that the protocol names, if any. With `all_seen`, every split is judged, and not `test` alone.
        """
        if site is None and len(self._sites) > 1:
            refuse_state_as_site(self._sites, self._observations.rows)
        of_data = self._once("inventory", lambda: self._of_the_data(scheduler, all_seen))
        estimate = cost(of_data.counts, list(of_data.widths.values()))
        return replace(of_data, identity=identity, protocol=protocol, cost=estimate)

    def _of_the_data(self, scheduler: Scheduler, all_seen: bool) -> Inventory[P]:
        """An inventory with all that the data alone decides."""
        rows = self._observations.rows
        groups, prints, coincidences = rows["group"].rank("dense").to_numpy(), [], []
        # Each split is taken by itself, so that what all of them share, such as a fixed reset, is no fingerprint.
        for judged in ((rows["split"] == split).to_numpy() for split in (SPLITS if all_seen else ["test"])):
            if judged.any():
                seen, by_chance = site_fingerprints(self._sites.values(), groups, judged)
                prints += [seen, tree_fingerprints(rows, groups, judged)]
                coincidences += by_chance
        return Inventory(
            identity=None,
            protocol=self.protocol,
            counts=self._observations.counts(),
            fingerprints=np.concatenate([np.empty(0, np.uint64), *prints]),
            coincidences=coincidences,
            all_seen=all_seen,
            widths={name: site.shape[1] for name, site in self._sites.items()},
            cost=Cost(),
            notes=[*understood(self._observations), *self._episodes.notes, *self._notes_on_angles()],
            part_digests={split: bundle_digest(self.load(split, scheduler)) for split in SPLITS},
        )

    def _notes_on_angles(self) -> list[str]:
        """The notes that name the variables which will be judged as angles or rotations."""
        train = bare_forest(self._observations.part("train")[0])
        steps = train.ordinary_walks(1)
        steps = steps[evenly_spaced(len(steps), _DESCRIBED_STEPS)]
        if not len(steps) or train.label is not None:
            return []
        table, pairs = train.table[steps.ravel()], np.arange(steps.size).reshape(-1, 2)
        state = State.of(table, pairs.ravel(), pairs, pairs[:0], self._observations.names)
        return [] if state is None else Space.of(state, state.encode(table)[pairs]).notes()

    def _part(self, table: pl.DataFrame, original: Array, arrays: Mapping[str, Rows] | None = None) -> Bundle:
        """One split as a bundle: its table, its rows of each site, and any further `arrays`."""
        origin, _ = self.locate(self.settings.representations)
        return forest_part(
            table,
            {site: Rows(rows.array, rows.index[original]) for site, rows in self._sites.items()},
            {site: placed.stored.precision for site, placed in self._given_sites.items()},
            origin.model if isinstance(origin, Latents) else None,
            arrays,
            **({"names": dict(names)} if (names := self._observations.names) else {}),
            **self._observations.action_facts,
        )

    @classmethod
    def write(cls, parts: Parts, protocol: P, folder: Path) -> dict[str, Json]:
        """Write the splits as `observations.csv` and `latents.npz`, and return the `[source]` table that names them."""
        table = pl.concat([user_table(parts[split].tables["observations"], split) for split in SPLITS])
        table.write_csv(folder / "observations.csv")
        names = {f"site/{site}": site for site in parts["train"].facts["sites"]}
        sites = {
            site: np.concatenate([parts[split].arrays[name][:] for split in SPLITS]) for name, site in names.items()
        }
        np.savez(folder / "latents.npz", **sites)  # type: ignore[arg-type]
        source: dict[str, Json] = {
            "kind": "files",
            "observations": "observations.csv",
            "representations": "latents.npz",
        }
        if called := parts["train"].facts.get("names"):
            source["state_names"] = [called.get(column, column) for column in state_columns(table)]
        return source
