"""Writing a study file."""

import tomlkit

from latentcert.runs.plan import Plan
from latentcert.schema.base import Json


def written_out(plan: Plan) -> dict[str, Json]:
    """The study with every default. What differs among cells stays as the study left it."""
    document: dict[str, Json] = plan.study.model_dump(mode="json") | {"method_version": plan.version}
    tables = {
        "source": [cell.source.settings for cell in plan.cells],
        "protocol": [cell.cell.protocol for cell in plan.cells],
        "gates": [cell.cell.gates for cell in plan.cells],
    }
    for name, settings in tables.items():
        first, *others = [table.as_of(plan.version, exclude_none=True) for table in settings]
        shared = {key: value for key, value in first.items() if all(o.get(key) == value for o in others)}
        document[name] = document[name] | shared
    return {key: value for key, value in document.items() if key not in ("sweep", "primary") or value}


def study_text(document: dict[str, Json]) -> str:
    return tomlkit.dumps(_without_nulls(document))


def _without_nulls(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return value
