"""Certificates that a learned representation can be used, not merely decoded.

The names in `__all__` are the whole public interface. Every submodule but `wrappers` is private. `__init__.pyi` says
where each name is defined, and it is imported on first use, so that `latentcert --help` and the auditor start quickly.
"""

import lazy_loader

from latentcert.stored import pickles as _pickles

# Pickles need these under a public name. Users reach them only as parts of a certificate or a comparison.
_NESTED = ("CellResult", "Diagnostic", "Event", "Finding", "GateChange", "RankedModel", "Table")

_public, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in _NESTED]


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version("latentcert")
    return _public(name)


def __dir__() -> list[str]:
    return __all__


_pickles.register_old_modules()
