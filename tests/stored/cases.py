"""The studies that the release stored, and how to run them again. See tests/fixtures/README.md."""

import shutil
from pathlib import Path

import pytest

import latentcert
from latentcert.stored.records import CertificateRecord
from tests.stored import scripts

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"

# Torch works in float32, and its last digits differ between processors. An optimiser magnifies such differences.
_TORCH_CASES = ("closure-prompts", "execution-executor", "execution-ovens")
_WORDING = {
    "measure",
    "form",
    "advice",
    "reason",
    "question",
    "note",
    "notes",
    "summary",
    "findings",
    "meaning",
    "caveats",
}


def folders(stage):
    """Each case's run at this stage: `frozen`, `fitted` or `finished`."""
    return [pytest.param(run, id=f"{run.parent.name}/{stage}") for run in sorted(FIXTURES.glob(f"*-*/{stage}"))]


def copied(folder, place):
    return shutil.copytree(folder, place / folder.name)


def run(case, out, **options):
    if case in _TORCH_CASES:
        pytest.importorskip("torch")
    inputs = FIXTURES / case / "inputs"
    if (inputs / "study.toml").exists():
        return latentcert.run(inputs / "study.toml", out, **options)
    return getattr(scripts, case.replace("-", "_"))(inputs, out=out, **options)


def moved(case, certificate):
    """Each verdict, check or figure that is not the release's, by its place: (the release's, this one's)."""
    released = CertificateRecord.model_validate_json((FIXTURES / case / "certificate.json").read_bytes())
    old, new = (dict(_leaves(record.model_dump(mode="json"))) for record in (released, certificate))

    def about(place, value):
        if place.endswith("/mlp"):
            return pytest.approx(value, rel=0.05)
        return pytest.approx(
            value, **{"rel": 1e-3, "abs": 1e-5} if case in _TORCH_CASES else {"rel": 1e-7, "abs": 1e-10}
        )

    pairs = {place: (old.get(place, "absent"), new.get(place, "absent")) for place in old | new}
    return {
        place: (was, now)
        for place, (was, now) in pairs.items()
        if now != (about(place, was) if isinstance(was, float) else was)
    }


def _leaves(value, place=""):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in _WORDING:
                yield from _leaves(inner, f"{place}/{key}")
    else:
        yield place, value


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
