"""The straight stroke that a position log shows, and the steady stretch in its middle."""

import math
from dataclasses import dataclass

import numpy as np

from latentcert.builtin.haptic.decoding import Log
from latentcert.schema.base import Floats
from latentcert.schema.errors import InputError

_STRAY_SHARE = 0.1
_REST_S = 0.03
_OUTLAST_S = 0.25


@dataclass(frozen=True)
class Stroke:
    name: str
    heading: float
    """Radians from the machine's X axis towards its Y."""
    speed: float
    """In mm/s, measured over the central stretch."""
    middle: float
    """When half of the path is behind."""
    central_mm: float
    logged: tuple[float, float]
    """The first and the last stamp."""
    at_rest: bool
    """Whether the tool has stopped by the last stamp."""

    def require_whole(self, ends: float) -> None:
        """A position log that was cut short would pass for a shorter path, and shift the stretch."""
        if not self.at_rest and ends > self.logged[1] + _OUTLAST_S:
            raise InputError(
                f"{self.name} is cut short: it ends in mid-stroke at {self.logged[1]:.3f} s, and the scan goes on."
            )


def find_stroke(log: Log, central_share: float) -> Stroke:
    """The stroke runs from the first position to the farthest. Pauses and a way back do not count."""
    offsets = log.values - log.values[:, :1]
    distances = np.hypot(*offsets)
    end = int(distances.argmax())
    length = float(distances[end])
    central = np.flatnonzero(np.abs(distances[:end] - length / 2) <= central_share * length / 2)
    if len(central) < 2:
        raise InputError(
            f"{log.name} shows no stroke: the path is {length:.3g} mm long, "
            f"with {len(central)} positions in its middle."
        )
    # A line through all central positions, so that no single late stamp sets the speed or the heading.
    times, places = log.times[central], offsets[:, central]
    centre, delays = places.mean(axis=1), times - times.mean()
    velocity = places @ delays / (delays @ delays)
    speed = math.hypot(*velocity)
    stray = float(np.hypot(*(places - centre[:, None] - np.outer(velocity, delays))).max())
    if speed == 0 or stray > _STRAY_SHARE * length:
        raise InputError(
            f"{log.name} shows no straight stroke at a steady speed: it strays {stray:.3g} mm from one. "
            "Keep one stroke a file, or lower source.central_share."
        )
    before = np.interp(log.times[-1] - _REST_S, log.times, distances)
    return Stroke(
        log.name,
        heading=math.atan2(velocity[1], velocity[0]),
        speed=speed,
        middle=float(times.mean() + (length / 2 - math.hypot(*centre)) / speed),
        central_mm=central_share * length,
        logged=(float(log.times[0]), float(log.times[-1])),
        at_rest=bool(distances[-1] - before < speed * _REST_S / 2),
    )


def to_path(values: Floats, heading: float, sensor_angle: float, mirrored: bool) -> Floats:
    """The sensor's X, Y, Z (3, samples) → along the path, across it, and normal to the surface."""
    turn = heading - math.radians(sensor_angle)
    cos, sin, hand = math.cos(turn), math.sin(turn), -1.0 if mirrored else 1.0
    return np.array([[cos, hand * sin, 0], [-sin, hand * cos, 0], [0, 0, 1]]) @ values
