"""Every certificate and source, by name. Each is imported only when a study uses it."""

import pkgutil
from typing import Any

from latentcert.schema.errors import InputError, suggestion
from latentcert.sources.base import Source
from latentcert.work.contract import Method

SOURCES = {
    "closure": {
        "files": "files.closure:ClosureFiles",
        "prompts": "prompts.source:Prompts",
        "alchemy": "alchemy.source:Alchemy",
        "carrier": "finite.carrier:Carrier",
        "learned": "learned.source:Learned",
    },
    "substitution": {
        "files": "files.substitution:SubstitutionFiles",
        "haptic": "haptic.source:Haptic",
        "haptic-synthetic": "haptic.synthetic:SyntheticHaptic",
    },
    "execution": {
        "files": "files.execution:ExecutionFiles",
        "oscillator": "oscillator.source:Oscillator",
        "proposition": "oscillator.proposition:Proposition",
    },
}


def find_method(certificate: str) -> Method[Any, Any]:
    if certificate not in SOURCES:
        raise InputError(f'unknown certificate "{certificate}". {suggestion(certificate, SOURCES)}')
    return pkgutil.resolve_name(f"latentcert.{certificate}.method:METHOD")


def find_source(certificate: str, kind: object) -> type[Source[Any, Any]]:
    kinds = SOURCES[certificate]
    if kind is None:
        raise InputError(f'[source] has no kind. Add kind = "files", or one of: {", ".join(kinds)}.')
    if not isinstance(kind, str) or kind not in kinds:
        raise InputError(f'source.kind "{kind}" is no source of {certificate}. {suggestion(str(kind), kinds)}')
    return pkgutil.resolve_name(f"latentcert.sources.{kinds[kind]}")
