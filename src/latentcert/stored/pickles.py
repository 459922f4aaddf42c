"""The names by which pickles find our classes: public ones for new pickles, and stand-in modules for old ones.

`import latentcert` runs this file, so it imports nothing heavy until an old pickle is opened.
"""

import pkgutil
import sys
from functools import cache, partial
from types import ModuleType
from typing import Any, TypeVar

from latentcert.errors import InputError, IntegrityError

C = TypeVar("C", bound=type)

OLD_MODULES = {
    "api.certificate": ("Certificate",),
    "api.comparing": ("Comparison",),
    "api.scores": ("Score",),
    "closure": (),
    "closure.maps": ("ActionMap", "Design"),
    "closure.portable": ("Latents", "Map", "StateProbe"),
    "closure.scales": ("Scales",),
    "closure.sites": ("SiteFit",),
    "closure.subspace": ("Subspace",),
    "dynamics": (),
    "dynamics.state": ("State", "Variable"),
    "execution.chart": ("ReadoutChart", "ResponseChart"),
    "numerics": (),
    "numerics.charts": ("Chart", "Standardiser"),
    "numerics.probes": ("Probe",),
    "numerics.ridge": ("Affine",),
    "schema": (),
    "schema.certificate": ("CellResult", "Diagnostic", "Event", "Finding", "GateChange"),
    "schema.claim": ("Check", "Claim", "Verdict"),
    "schema.errors": ("InputError", "IntegrityError"),
    "schema.exhibits": ("Table",),
    "substitution.model": ("ResponseChart",),
    "substitution.portable": ("PortableChart",),
}
"""The classes that pickles of releases 0.1.0 and 0.2.0 name, by module. No real module may take one of these names."""
_RENAMED = {("execution.chart", "ResponseChart"): "ReadoutChart"}


def public(cls: C) -> C:
    """Make pickles name the class as `latentcert.<its name>`. It must also be listed in `__init__.pyi`."""
    cls.__module__ = "latentcert"
    return cls


public(InputError)
public(IntegrityError)


def register_old_modules() -> None:
    """Make each of `OLD_MODULES` importable, as an empty module that finds its classes when a pickle asks."""
    for name in OLD_MODULES:
        module = sys.modules[f"latentcert.{name}"] = ModuleType(f"latentcert.{name}")
        vars(module)["__getattr__"] = partial(_old_class, name)


class _OldPart:
    """Holds the attributes of a private object that an old pickle nests inside a public one."""


@cache
def _old_class(module: str, name: str) -> type:
    """Return the class to use where an old pickle names `latentcert.<module>.<name>`."""
    if name not in OLD_MODULES[module]:
        raise AttributeError(f"module 'latentcert.{module}' has no attribute {name!r}")
    name = _RENAMED.get((module, name), name)
    if not hasattr(sys.modules["latentcert"], name):
        return _OldPart
    from latentcert.stored.upgrade import PICKLED_FIELDS

    today = pkgutil.resolve_name(f"latentcert:{name}")
    if name not in PICKLED_FIELDS:
        return today

    def become_todays(self: Any, state: dict[str, Any]) -> None:
        """Turn the object being unpickled into one of today's class, with its fields upgraded."""
        upgraded = today(**PICKLED_FIELDS[name](state))
        object.__setattr__(self, "__class__", today)
        if "__pydantic_private__" in state:
            self.__setstate__(upgraded.__getstate__() | {"__pydantic_private__": state["__pydantic_private__"]})
        else:
            vars(self).update(vars(upgraded))

    return type(name, (today,), {"__module__": __name__, "__setstate__": become_todays})
