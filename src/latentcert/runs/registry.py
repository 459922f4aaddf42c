"""Every certificate and source, by name. Each is imported only when a study uses it."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from latentcert.method.contract import Method
from latentcert.schema.errors import InputError, suggestion
from latentcert.sources.base import Source

SOURCES = {
    "closure": {
        "files": "sources.files.closure:ClosureFiles",
        "prompts": "sources.prompts.source:Prompts",
        "alchemy": "builtin.alchemy.source:Alchemy",
        "carrier": "builtin.finite.carrier:Carrier",
        "learned": "builtin.learned.source:Learned",
    },
    "rollout": {"files": "sources.files.rollout:RolloutFiles", "pendulum": "builtin.pendulum.source:Pendulum"},
    "substitution": {
        "files": "sources.files.substitution:SubstitutionFiles",
        "haptic": "builtin.haptic.source:Haptic",
        "haptic-synthetic": "builtin.haptic.synthetic:SyntheticHaptic",
    },
    "execution": {
        "files": "sources.files.execution:ExecutionFiles",
        "oscillator": "builtin.oscillator.source:Oscillator",
        "proposition": "builtin.oscillator.proposition:Proposition",
    },
}


def method_versions(certificate: str) -> Mapping[int, Method[Any, Any]]:
    if certificate not in SOURCES:
        raise InputError(f'unknown certificate "{certificate}". {suggestion(certificate, SOURCES)}')
    return pkgutil.resolve_name(f"latentcert.{certificate}.method:VERSIONS")


def newest_version(certificate: str) -> int:
    return max(method_versions(certificate))


def find_method(certificate: str, version: int) -> Method[Any, Any]:
    if version not in (versions := method_versions(certificate)):
        raise InputError(
            f"method_version is {version}, and this latentcert has {' and '.join(map(str, versions))} for "
            f"{certificate}. Choose one of those, or upgrade latentcert."
        )
    return versions[version]


def find_source(certificate: str, kind: object) -> type[Source[Any, Any]]:
    kinds = SOURCES[certificate]
    if kind is None:
        raise InputError(f'[source] has no kind. Add kind = "files", or one of: {", ".join(kinds)}.')
    if not isinstance(kind, str) or kind not in kinds:
        raise InputError(f'source.kind "{kind}" is no source of {certificate}. {suggestion(str(kind), kinds)}')
    return pkgutil.resolve_name(f"latentcert.{kinds[kind]}")
