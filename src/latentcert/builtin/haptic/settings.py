"""The `[source]` settings that recorded and synthetic scans share."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from latentcert.schema.base import Json, Settings
from latentcert.schema.study import SourceSettings
from latentcert.sources.settings import Shares
from latentcert.sources.splits import SHARES

Amount = Annotated[float, Field(ge=1e-6, le=1e9)]
Bins = Annotated[int, Field(ge=1, le=4096)]
Range = Annotated[list[Amount], Field(min_length=2, max_length=2)]


class _PathSettings(Settings):
    central_share: float = Field(default=2 / 3, gt=0, le=1)
    """The share of the path that is used, about its middle."""
    max_gap_s: Amount = 0.05
    """The accelerometer's longest silence, and any clock's longest step back, that is accepted."""


class AccelSettings(_PathSettings):
    """All that the acceleration features depend on."""

    sensor_angle: float = Field(default=0.0, ge=-360, le=360)
    """Degrees from the machine's X axis to the accelerometer's, turning towards the machine's Y."""
    sensor_mirrored: bool = False
    """Whether the accelerometer's Y points the other way, as when it is mounted upside down."""
    rate_hz: Amount = 5000.0
    """The even rate to which acceleration is resampled."""
    window_mm: Amount = 20.0
    """The length of a Welch window along the path."""
    hop_mm: Amount = 10.0
    """The step from one window to the next."""
    cycles_per_mm: Range = [1.0, 16.0]
    """The lowest and the highest spatial frequency."""
    spatial_bins: Bins = 64
    """Spatial frequencies for each of the three axes."""
    spacing: Literal["linear", "log"] = "linear"
    """How the spatial frequencies are spread."""


class AudioSettings(_PathSettings):
    """All that the audio features depend on."""

    audio_channel: int = Field(default=0, ge=0, le=1023)
    """The channel that is used, counted from 0."""
    audio_start_s: float = Field(default=0.0, ge=-1e6, le=1e6)
    """How long after the first logged position the audio starts."""
    audio_window: int = Field(default=4096, ge=16, le=2**22)
    """Samples in a Welch window of audio. Windows overlap by half."""
    audio_hz: Range = [100.0, 18000.0]
    """The outer edges of the audio bands."""
    audio_bands: Bins = 32
    """Bands, evenly spread in log frequency."""


class SignalSettings(AudioSettings, AccelSettings):
    """How a recording becomes features."""

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        for name, (low, high) in {"cycles_per_mm": self.cycles_per_mm, "audio_hz": self.audio_hz}.items():
            if low >= high:
                raise ValueError(f"{name} is [{low:g}, {high:g}]. Give the lower end first.")
        if self.cycles_per_mm[0] * self.window_mm < 1:
            raise ValueError(
                f"a window of {self.window_mm:g} mm holds no whole cycle at {self.cycles_per_mm[0]:g} "
                "cycles/mm. Raise window_mm or cycles_per_mm."
            )
        return self

    def deciding(self, modality: str) -> dict[str, Json]:
        """The settings that can change this modality's features."""
        fields = (AccelSettings if modality == "accel" else AudioSettings).model_fields
        return self.model_dump(mode="json", include=set(fields))

    def width(self, modality: str) -> int:
        return 3 * self.spatial_bins if modality == "accel" else self.audio_bands


class ScanSettings(SignalSettings, SourceSettings):
    """A source of scans."""

    reference: Annotated[list[float], Field(min_length=3, max_length=3)] = [0.0, 40.0, 500.0]
    """Direction, speed and force of the reference scan. It and its single changes make the panels."""
    shares: Shares = list(SHARES)
    """The proportions of train, dev and test surfaces in each category."""
