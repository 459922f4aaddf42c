"""Models that a user gives by name, or as functions that load them, of which a process holds one at a time."""

import copy
import gc
import inspect
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from latentcert.checks.arrays import Array
from latentcert.errors import InputError, listed
from latentcert.inputs.arrays import read_arrays
from latentcert.inputs.calling import Deferred, same_answers, seeded
from latentcert.inputs.in_memory import comes_from

T = TypeVar("T")

SHARED = "shared"
"""The attachment in which models with the same latents keep what was made of those for the first of them."""

_loaded: dict[str, dict[str, Callable[..., Any]]] = {}
"""The one model that this process holds: by its token, each of its functions that has been loaded."""


def new_token() -> str:
    """A name for something that has no content to hash, such as a user's model or environment."""
    return secrets.token_hex(16)


def once(shared: dict[str, Any] | None, what: str, make: Callable[[], T]) -> T:
    """The result of `make`, which is made only for the first of the models that have a `shared` dictionary."""
    if shared is None:
        return make()
    if what not in shared:
        shared[what] = make()
    return shared[what]


def is_loader(entry: Any) -> bool:
    """Whether an entry is a function of no arguments, which loads the real one."""
    if not callable(entry) or comes_from(entry, "torch.nn", "Module"):
        return False
    try:
        signature = inspect.signature(entry)
        signature.bind()
    except (TypeError, ValueError):
        return False
    # A bare `*args` is a wrapper around a model, but a partial has been given its own.
    return isinstance(entry, partial) or all(each.kind != each.VAR_POSITIONAL for each in signature.parameters.values())


def load(loader: Callable[[], Any]) -> Any:
    """Call a loader with fixed random draws, so that one which builds an untrained network always builds the same."""
    with seeded(0):
        return loader()


def refuse_late_binding(argument: str, entries: Mapping[str, Any]) -> None:
    """Refuse functions that were made in a loop without its variable bound, since all of them are then the last."""
    made: dict[tuple[int, ...], dict[int, str]] = {}
    for name, entry in entries.items():
        if inspect.isfunction(entry) and not (entry.__defaults__ or entry.__kwdefaults__) and is_loader(entry):
            made.setdefault(tuple(map(id, (entry.__code__, *(entry.__closure__ or ())))), {})[id(entry)] = name
    for names in (list(each.values()) for each in made.values() if len(each) > 1):
        raise InputError(
            f"In {argument}, the functions of {listed(names)} all load the same thing, since Python looks a loop's "
            "variable up only when they are called. Bind it: functools.partial(load, path), or lambda path=path: ..."
        )


def unload() -> None:
    """Let go of the model that this process holds."""
    if _loaded:
        _loaded.clear()
        gc.collect()  # A torch module with hooks refers to itself.


@dataclass(eq=False)
class OnDemand(Deferred):
    """A user's function that is loaded when it is needed. A pickle of it holds only its loader."""

    loader: Callable[[], Any]
    argument: str
    """What the user gave it as, such as "model"."""
    token: str
    """Its model's. Loading a function of another model unloads this one."""
    _first_call: tuple[tuple[Any, ...], list[Array]] | None = field(default=None, repr=False)

    def loaded(self) -> Callable[..., Any]:
        """The function itself. Each time that it is loaded again, it must answer its first call as it did then."""
        if self.token not in _loaded:
            unload()
        functions = _loaded.setdefault(self.token, {})
        if self.argument not in functions:
            if not callable(function := load(self.loader)):
                raise InputError(
                    f"The function that loads {self.argument} returned a {type(function).__name__}. Return a function "
                    "or a torch module, and not its weights."
                )
            if self._first_call and self._first_call[1]:
                arguments, answers = self._first_call
                if not _same(_answers(function, arguments), answers):
                    raise InputError(
                        f"The function that loads {self.argument} gave another one when it was called again. Load a "
                        "file that no longer changes, and seed any generator of your own."
                    )
            functions[self.argument] = function
        return functions[self.argument]

    def __call__(self, *arguments: Any) -> Any:
        """Call the function, loading it first if need be."""
        function = self.loaded()
        if self._first_call is None:
            kept = copy.deepcopy(arguments)
            first, second = (_answers(function, kept) for _ in range(2))
            self._first_call = kept, first if _same(first, second) else []
        return function(*arguments)


def _answers(function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Array]:
    """The numbers that a function gives for a copy of these arguments. There are none if it fails."""
    with seeded(0), suppress(Exception):  # The real call reports the error.
        stored = read_arrays(function(*copy.deepcopy(arguments)), "the result").values()
        return [each.values.copy() for each in stored if each.values.dtype.kind == "f"]
    return []


def _same(answers: list[Array], others: list[Array]) -> bool:
    """Whether two calls answered alike, but for rounding."""
    return len(answers) == len(others) and all(map(same_answers, answers, others))
