"""Alchemy's world, and the words in which it is told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

CONTAINERS = ("bottle", "bowl", "bucket", "cup", "glass", "jar", "pot")
EMPTY = "empty"
STATES = ("blue", EMPTY, "green", "red", "yellow")
ANSWERS = {state: "no" if state == EMPTY else state for state in STATES}
"""State → the word that follows the query, as in "So the jar has no dye"."""
SETTERS = {state if state == EMPTY else f"fill_{state}": state for state in STATES}
"""Action → the state that it sets."""
ON_ANOTHER = "other_"
UNDO = "undo"
SCAFFOLDS = {
    "undone": "Then that step is undone.",
    "restored": "Then the {container} is put back as it was.",
    "retracted": "But that last step never happened.",
}
_NEUTRAL = (
    "The room is quiet for a while.",
    "A clock on the wall keeps time.",
    "Outside, a light rain is falling.",
    "Someone walks past the open front door.",
)
_NEUTRAL_TOKENS = 8


@dataclass(frozen=True)
class Template:
    opening: str
    holds: str
    fills: str
    empties: str
    query: str

    def action(self, container: str, state: str) -> str:
        return (self.empties if state == EMPTY else self.fills).format(container=container, state=state)

    def prompt(self, contents: Mapping[str, str], sentences: Sequence[str], container: str, gap: int = 0) -> str:
        """`gap` asks for about that many tokens of neutral text before the query."""
        held = [self.holds.format(container=name, state=ANSWERS[state]) for name, state in contents.items()]
        neutral = [_NEUTRAL[index % len(_NEUTRAL)] for index in range(gap // _NEUTRAL_TOKENS)]
        return " ".join([self.opening, *held, *sentences, *neutral, self.query.format(container=container)])


TEMPLATES = {
    "dye": Template(
        "New dye always replaces the old.",
        "The {container} has {state} dye.",
        "Next we put {state} dye in the {container}.",
        "Next we leave no dye in the {container}.",
        "So the {container} has",
    ),
    "ink": Template(
        "No container mixes two inks.",
        "The {container} holds {state} ink.",
        "Then I refill the {container} with {state} ink.",
        "Then I leave the {container} with no ink.",
        "Now the {container} holds",
    ),
}
HELD_TEMPLATE = Template(
    "A painter checks her shelf.",
    "Her {container} contains {state} paint.",
    "She swaps what is in her {container} for {state} paint.",
    "She drains her {container} until no paint is left.",
    "In the end her {container} contains",
)
