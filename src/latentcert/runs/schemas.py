"""JSON Schemas of the study file and of the certificate."""

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from latentcert.runs.registry import SOURCES, find_method, find_source, newest_version
from latentcert.schema.base import Json
from latentcert.schema.certificate import CertificateRecord
from latentcert.schema.study import Study

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def certificate_schema() -> dict[str, Json]:
    return _DIALECT | CertificateRecord.model_json_schema()


def study_schema() -> dict[str, Json]:
    """The certificate picks the `protocol` and `gates` tables, and with `source.kind` the `source` table."""
    tables: list[tuple[dict[str, Json], str, type[BaseModel]]] = []
    for certificate, kinds in SOURCES.items():
        method, chosen = find_method(certificate, newest_version(certificate)), {"certificate": {"const": certificate}}
        tables += [(chosen, "protocol", method.protocol_type), (chosen, "gates", method.gates_type)]
        for kind in kinds:
            source = {"source": {"properties": {"kind": {"const": kind}}}}
            tables.append((chosen | source, "source", find_source(certificate, kind).settings_type))
    references, definitions = models_json_schema([(model, "validation") for _, _, model in tables])
    rules = [
        {"if": {"properties": condition}, "then": {"properties": {name: references[model, "validation"]}}}
        for condition, name, model in tables
    ]
    rules += [
        {
            "if": {"properties": {"certificate": {"const": certificate}}},
            "then": {"properties": {"source": {"properties": {"kind": {"enum": list(kinds)}}}}},
        }
        for certificate, kinds in SOURCES.items()
    ]
    schema = Study.model_json_schema()
    schema["properties"]["certificate"]["enum"] = list(SOURCES)
    return _DIALECT | schema | {"allOf": rules} | definitions
