"""Certificates that a learned representation can be used, not merely decoded.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from latentcert.api.certificate import Certificate, load
    from latentcert.api.certify import certify_closure, certify_execution, certify_rollout, certify_substitution
    from latentcert.api.comparing import compare
    from latentcert.api.running import run
    from latentcert.api.scores import score_closure, score_rollout
    from latentcert.closure.portable import Latents
    from latentcert.schema.errors import InputError, IntegrityError
    from latentcert.sources.episodes.datasets import read_episodes
    from latentcert.sources.episodes.environments import collect_forest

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
    "Certificate": "api.certificate",
    "InputError": "schema.errors",
    "IntegrityError": "schema.errors",
    "Latents": "closure.portable",
    "certify_closure": "api.certify",
    "certify_execution": "api.certify",
    "certify_rollout": "api.certify",
    "certify_substitution": "api.certify",
    "collect_forest": "sources.episodes.environments",
    "compare": "api.comparing",
    "load": "api.certificate",
    "read_episodes": "sources.episodes.datasets",
    "run": "api.running",
    "score_closure": "api.scores",
    "score_rollout": "api.scores",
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
