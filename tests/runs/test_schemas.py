"""The JSON Schemas that `schema` prints."""

import json
import tomllib

import jsonschema
import pytest

from latentcert.papers import CATALOGUE
from tests.small_runs import closure_run

pytestmark = pytest.mark.usefixtures("no_report")


def test_the_schemas_accept_what_we_write_and_refuse_a_misspelt_key(cli, tmp_path):
    study, certificate = (json.loads(cli("schema", name)[1]) for name in ("study", "certificate"))
    run = closure_run(tmp_path / "run").path
    jsonschema.validate(json.loads((run / "certificate.json").read_text()), certificate)
    validator = jsonschema.Draft202012Validator(study)
    for text in (*CATALOGUE.presets.values(), (run / "study.toml").read_text()):
        validator.validate(tomllib.loads(text))
    assert not validator.is_valid(tomllib.loads(CATALOGUE.presets["carrier"]) | {"gates": {"one_step_eror": 0.4}})
    statement = json.loads((run / "statement.intoto.json").read_text())
    assert statement["subject"][0]["digest"]["sha256"] == statement["predicate"]["digest"]
