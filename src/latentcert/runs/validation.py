"""Checking a table of the study against its type, with errors in the study file's own terms."""

from collections.abc import Mapping
from typing import TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from latentcert.schema.base import Json
from latentcert.schema.errors import InputError, suggestion

M = TypeVar("M", bound=BaseModel)


def validated(model: type[M], table: Mapping[str, Json], name: str = "") -> M:
    """`table` as a `model`. `name` is the table's name in the study file."""
    try:
        return model.model_validate(table)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        # A misspelt key is also a missing one; the spelling is the more useful to hear first.
        for problem in sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden"):
            opening, detail = _describe(model, problem, name)
            problems.setdefault(opening, []).append(detail)
        raise InputError(" ".join(f"{key} {', or '.join(why)}" for key, why in problems.items())) from None


def _describe(model: type[BaseModel], problem: ErrorDetails, name: str) -> tuple[str, str]:
    path = [name] if name else []
    about = ""
    for step in map(str, problem["loc"]):
        if problem["type"] == "extra_forbidden" and step == problem["loc"][-1]:
            return f'unknown key "{".".join([*path, step])}".', suggestion(step, model.model_fields)
        if field := model.model_fields.get(step):
            path.append(step)
            about = field.description or ""
            options = (field.annotation, *get_args(field.annotation))
            model = next((o for o in options if isinstance(o, type) and issubclass(o, BaseModel)), model)
    key = ".".join(path)
    if problem["type"] == "missing":
        return f'"{key}" is missing.', f"Add it: {about}"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if isinstance(problem["input"], dict) and problem["type"] == "value_error":
        return f"[{key}]:", message
    return f'"{key}" is {problem["input"]!r:.60}, but', message
