"""What the `[source]` tables of users' files share."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from latentcert.readers.headers import IGNORED
from latentcert.readers.text import codec_name
from latentcert.schema.base import Since
from latentcert.schema.study import SourceSettings
from latentcert.sources.splits import SHARES

Shares = Annotated[list[Annotated[int, Field(ge=1, le=10**6)]], Field(min_length=3, max_length=3)]


class TableSettings(SourceSettings):
    """A source that reads tables."""

    incidental: ClassVar[tuple[str, ...]] = ("columns", "ignore", "encoding")

    columns: dict[str, str] = {}
    """Your column names → ours, such as `{ "Subject ID" = "entity" }`."""
    ignore: list[str] = []
    """Columns to leave out, in every table."""
    encoding: Annotated[str, AfterValidator(codec_name)] | None = None
    """Of every text table, such as `windows-1251`. Default: UTF-8, UTF-16, UTF-32 or Windows-1252, as each fits."""
    shares: Annotated[Shares, Since(2)] = list(SHARES)
    """The proportions of groups in train, dev and test, where no `split` column says."""

    @property
    def renamed(self) -> dict[str, str]:
        return self.columns | dict.fromkeys(self.ignore, IGNORED)
