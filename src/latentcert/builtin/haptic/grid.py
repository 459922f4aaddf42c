"""The conditions under which a surface is scanned, and which of them give the evidence."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from latentcert.schema.errors import InputError, listed
from latentcert.sources.measured import Layout
from latentcert.substitution.settings import SubstitutionProtocol

MODALITIES = ("accel", "audio")


class Condition(NamedTuple):
    """One query: degrees, mm/s and mN."""

    direction: float
    speed: float
    force: float

    @property
    def query(self) -> str:
        """Padded, so that names sort as the numbers do."""
        return f"d{self.direction:03.12g}_v{self.speed:03.12g}_f{self.force:04.12g}"


class Scan(NamedTuple):
    surface: str
    condition: Condition
    repeat: int

    @property
    def stem(self) -> str:
        """The name of each of its files, without the suffix."""
        return "_".join([self.surface, *(f"{value:.12g}" for value in self.condition), str(self.repeat)])


def grid_layout(conditions: Collection[Condition], repeats: Collection[int]) -> Layout:
    return Layout(list(MODALITIES), sorted(condition.query for condition in conditions), sorted(repeats))


def with_axis_panels(
    protocol: SubstitutionProtocol, conditions: Collection[Condition], reference: Sequence[float]
) -> SubstitutionProtocol:
    """Unless the study names panels, the reference and its single changes go to the two alternately."""
    if protocol.panels is not None:
        return protocol
    centre = Condition(*reference)
    if centre not in conditions:
        known = listed([", ".join(f"{value:g}" for value in condition) for condition in sorted(conditions)])
        raise InputError(
            f"source.reference is [{', '.join(f'{value:g}' for value in centre)}], but no scan has that "
            f"direction, speed and force. Choose one of {known}."
        )
    axis = [
        condition.query
        for condition in sorted(conditions)
        if sum(ours != theirs for ours, theirs in zip(condition, centre, strict=True)) <= 1
    ]
    if len(axis) < 2:
        raise InputError(
            f'No scan differs from the reference "{centre.query}" in just one of direction, speed and force. '
            "Choose another source.reference, or list protocol.panels."
        )
    return protocol.model_copy(update={"panels": [axis[0::2], axis[1::2]]})
