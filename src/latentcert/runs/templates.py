"""What helps to write a study file: a commented starter, and JSON Schemas."""

import textwrap
import tomllib
from collections.abc import Collection, Mapping

import tomlkit
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from latentcert.checks.arrays import Json
from latentcert.errors import InputError, suggestion
from latentcert.runs.studies import CERTIFICATES, Catalogue, find_method
from latentcert.stored.records import CertificateRecord
from latentcert.study import Study

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def preset_summaries(catalogue: Catalogue) -> dict[str, str]:
    """A line on each preset, by name: the first comment of its file."""
    return {name: text.splitlines()[0].removeprefix("# ") for name, text in catalogue.presets.items()}


def starter_text(preset: str, catalogue: Catalogue) -> str:
    """A preset as a study file to edit: its own text, and under each table every other setting, commented out."""
    if preset not in catalogue.presets:
        raise InputError(f'There is no preset "{preset}". {suggestion(preset, catalogue.presets)}')
    text = catalogue.presets[preset]
    study = tomllib.loads(text)
    method, source = find_method(study["certificate"]), catalogue.source(study["certificate"], study["source"]["kind"])
    tables = {"source": source.settings_type, "protocol": method.protocol_type, "gates": method.gates_type}
    for name, model in tables.items():
        others = _commented(model, study.get(name, {}), source.protocol_defaults if name == "protocol" else {})
        header = f"\n[{name}]\n"
        if header not in text:
            text += header
        end = text.find("\n\n", text.index(header) + 1)
        end = len(text.rstrip("\n")) if end < 0 else end
        text = text[:end] + others + text[end:]
    return text


def _commented(model: type[BaseModel], given: Collection[str], defaults: Mapping[str, Json]) -> str:
    """Comment lines that give the description and default of each setting of a table that is not in `given`."""
    lines = []
    for key, field in model.model_fields.items():
        if key in given:
            continue
        value = defaults.get(key, field.get_default(call_default_factory=True))
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_none=True)
        if isinstance(value, dict):
            value, entries = tomlkit.inline_table(), value
            value.update(entries)
        lines += textwrap.wrap(field.description or "", 100, initial_indent="## ", subsequent_indent="## ")
        lines.append(f"# {key} = {'...' if value is None else tomlkit.item(value).as_string()}")
    return "".join(f"\n{line}" for line in lines)


def certificate_schema() -> dict[str, Json]:
    """The JSON Schema of `certificate.json`."""
    return _DIALECT | CertificateRecord.model_json_schema()


def study_schema(catalogue: Catalogue) -> dict[str, Json]:
    """The JSON Schema of a study file, whose three tables depend on its certificate and its source's kind."""
    tables: list[tuple[dict[str, Json], str, type[BaseModel]]] = []
    for certificate in CERTIFICATES:
        method, chosen = find_method(certificate), {"certificate": {"const": certificate}}
        tables += [(chosen, "protocol", method.protocol_type), (chosen, "gates", method.gates_type)]
        for kind in catalogue.kinds(certificate):
            source = {"source": {"properties": {"kind": {"const": kind}}}}
            tables.append((chosen | source, "source", catalogue.source(certificate, kind).settings_type))
    references, definitions = models_json_schema([(model, "validation") for _, _, model in tables])
    rules = [
        {"if": {"properties": condition}, "then": {"properties": {name: references[model, "validation"]}}}
        for condition, name, model in tables
    ]
    rules += [
        {
            "if": {"properties": {"certificate": {"const": certificate}}},
            "then": {"properties": {"source": {"properties": {"kind": {"enum": list(catalogue.kinds(certificate))}}}}},
        }
        for certificate in CERTIFICATES
    ]
    schema = Study.model_json_schema()
    schema["properties"]["certificate"]["enum"] = list(CERTIFICATES)
    return _DIALECT | schema | {"allOf": rules} | definitions
