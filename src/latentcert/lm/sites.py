"""The places in a model where activations are read and written, by name."""

import re
from dataclasses import dataclass
from typing import Literal, Self

ALL = "all"
_NUMBER = "0|[1-9][0-9]{0,5}"
_NAME = re.compile(rf"h({_NUMBER})(?:\.(mlp)|\.(attn)(?:\.({_NUMBER}))?)?")


@dataclass(frozen=True)
class Site:
    depth: int
    """The block, from 1. At 0 is the first block's input."""
    part: Literal["attn", "mlp"] | None = None
    head: int | None = None

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if (match := _NAME.fullmatch(name)) is None:
            return None
        depth, mlp, attention, head = match.groups()
        return cls(int(depth), "mlp" if mlp else "attn" if attention else None, None if head is None else int(head))

    def __str__(self) -> str:
        return "h" + ".".join(str(each) for each in (self.depth, self.part, self.head) if each is not None)

    def __lt__(self, other: "Site") -> bool:
        """In the order of the forward pass."""
        return self._place < other._place

    @property
    def _place(self) -> tuple[int, int, bool, int]:
        return self.depth, ("attn", "mlp", None).index(self.part), self.head is None, self.head or 0
