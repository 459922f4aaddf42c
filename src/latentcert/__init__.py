"""Certificates that a learned representation can be used, not merely decoded.

The names in `__all__` are the whole public interface. Every submodule is private. `__init__.pyi` says where each name
is defined, and it is imported on first use, so that `latentcert --help` and the auditor start quickly.
"""

import sys
from types import ModuleType

import lazy_loader

from latentcert.stored import pickles as _pickles

# Pickles need these under a public name. Users reach them only as parts of a certificate or a comparison.
_NESTED = ("CellResult", "Diagnostic", "Event", "Finding", "GateChange", "Table")

__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in _NESTED]


class _Package(ModuleType):
    """The type of the module `latentcert`, which keeps its subpackages from hiding its public names."""

    @property
    def __version__(self) -> str:
        """The installed release."""
        from importlib.metadata import version

        return version("latentcert")

    def __setattr__(self, name: str, value: object) -> None:
        """Set an attribute, unless it is the subpackage `run` about to replace the function `run`."""
        if not (name in __all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        """List the public names."""
        return __all__


sys.modules[__name__].__class__ = _Package
_pickles.register_old_modules()
