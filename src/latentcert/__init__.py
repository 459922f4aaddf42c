"""Certificates that a learned representation can be used, not merely decoded.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from latentcert.api import (
        certify_closure,
        certify_execution,
        certify_rollout,
        certify_substitution,
        run,
        score_closure,
        score_rollout,
    )
    from latentcert.errors import InputError, IntegrityError
    from latentcert.inputs.episodes.collecting import collect_forest, read_episodes
    from latentcert.report.certificate import Certificate, load
    from latentcert.report.comparison import compare
    from latentcert.stored.maps import Latents

__all__ = [
    "Certificate",
    "InputError",
    "IntegrityError",
    "Latents",
    "certify_closure",
    "certify_execution",
    "certify_rollout",
    "certify_substitution",
    "collect_forest",
    "compare",
    "load",
    "read_episodes",
    "run",
    "score_closure",
    "score_rollout",
]

# Each is imported on first use, so that `latentcert --help` and the auditor start quickly.
_HOMES = {
    "Certificate": "report.certificate",
    "InputError": "errors",
    "IntegrityError": "errors",
    "Latents": "stored.maps",
    "certify_closure": "api",
    "certify_execution": "api",
    "certify_rollout": "api",
    "certify_substitution": "api",
    "collect_forest": "inputs.episodes.collecting",
    "compare": "report.comparison",
    "load": "report.certificate",
    "read_episodes": "inputs.episodes.collecting",
    "run": "api",
    "score_closure": "api",
    "score_rollout": "api",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version("latentcert")
    if name not in _HOMES:
        raise AttributeError(f"module 'latentcert' has no attribute {name!r}")
    return pkgutil.resolve_name(f"latentcert.{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
