"""The `[source]` table of trajectories in files."""

from typing import Annotated, ClassVar

from pydantic import Field

from latentcert.sources.observations import Timing
from latentcert.sources.settings import TableSettings


class EpisodeSettings(TableSettings):
    paths: ClassVar[tuple[str, ...]] = ("observations", "representations", "actions", "states", "lengths", "episode")
    # They only say how to read the data, and the digest covers what was read.
    incidental = (*TableSettings.incidental, "action_timing", "stride", "blocks")

    observations: str | None = None
    """A table with one row for each observation. Or give `actions`, and trajectories as arrays."""
    representations: str
    """In the table's row order, or as (episode, step, ...). Each array in the file is a site."""
    actions: str | None = None
    """Without a table: an array, with one action between each two frames or one for each."""
    states: str | None = None
    """Without a table: an array, with one state for each frame."""
    lengths: str | None = None
    """For padded arrays: an array of each episode's real frames."""
    episode: str | None = None
    """For flat arrays: an array of each row's episode id."""
    action_timing: Timing | None = None
    """With one action or prediction for each frame: it is taken `from` that frame, or led `to` it."""
    stride: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Keep every so-many-th frame, and join the actions between."""
    blocks: Annotated[int, Field(ge=3, le=1_000_000)] | None = None
    """Cut a few long recordings into so many episodes, in time order."""
