"""Dotted keys, such as `protocol.site`, into a study's nested tables."""

from collections.abc import Mapping

from latentcert.schema.base import Json
from latentcert.schema.errors import InputError


def set_key(document: dict[str, Json], dotted: str, value: Json) -> None:
    *tables, last = dotted.split(".")
    for name in tables:
        document = document.setdefault(name, {})
        if not isinstance(document, dict):
            raise InputError(f'Cannot set "{dotted}": "{name}" is a value, not a table. Set it whole.')
    document[last] = value


def dotted_keys(table: Mapping[str, Json], prefix: str = "") -> dict[str, Json]:
    """Flatten a table, so that `protocol.site` means the same with and without quotes."""
    flat: dict[str, Json] = {}
    for key, value in table.items():
        flat |= dotted_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
