"""What the `[source]` tables of users' files share."""

from latentcert.schema.study import SourceSettings


class TableSettings(SourceSettings):
    """A source that reads tables."""

    incidental = ("columns",)

    columns: dict[str, str] = {}
    """Your column names → ours, such as `{ "Subject ID" = "entity" }`."""
