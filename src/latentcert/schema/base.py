"""The base of every settings and result type."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

Array = NDArray[Any]
Floats = NDArray[np.float64]
Json = Any


class Record(BaseModel):
    """A frozen result. Its field docstrings become the JSON Schema's descriptions."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Since:
    """Marks a setting that a later method version added. Earlier ones refuse it, and their digests leave it out."""

    version: int


class Settings(Record):
    """A table of the study file. No value is coerced, and an unknown key is an error."""

    model_config = ConfigDict(strict=True, validate_default=True)

    @classmethod
    def later_than(cls, version: int) -> dict[str, int]:
        """The settings that this method version lacks, each with the first version that has it."""
        marks = ((name, mark) for name, field in cls.model_fields.items() for mark in field.metadata)
        return {name: mark.version for name, mark in marks if isinstance(mark, Since) and mark.version > version}

    def as_of(self, version: int, *without: str, **options: Any) -> dict[str, Json]:
        """The settings that this method version has, as JSON. `options` are those of `model_dump`."""
        return self.model_dump(mode="json", exclude={*self.later_than(version), *without}, **options)
