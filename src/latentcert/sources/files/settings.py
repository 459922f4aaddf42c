"""What the `[source]` tables of users' files share."""

from typing import ClassVar

from latentcert.schema.study import SourceSettings


class TableSettings(SourceSettings):
    """A source that reads tables."""

    incidental: ClassVar[tuple[str, ...]] = ("columns",)

    columns: dict[str, str] = {}
    """Your column names → ours, such as `{ "Subject ID" = "entity" }`."""
