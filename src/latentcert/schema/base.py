"""The base of every settings and result type."""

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


class Settings(Record):
    """A table of the study file. No value is coerced, and an unknown key is an error."""

    model_config = ConfigDict(strict=True, validate_default=True)
