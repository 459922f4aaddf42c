"""Decoding frames of video files by their times, with PyAV."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.errors import InputError, missing_extra
from latentcert.inputs import files

_SEEK_SECONDS = 5.0


class Player:
    """Decodes one file at a time, onward from the last frame that was asked for, so that each is decoded once."""

    def __init__(self, stack: ExitStack, folder: Path, period: float) -> None:
        """`period` is the time between two frames, in seconds."""
        try:
            import av
        except ImportError:
            raise missing_extra("video", f"Reading the videos of {folder.name}") from None
        self._av, self._folder, self._slack = av, folder, period / 2
        self._open = stack.enter_context(ExitStack())
        self._path: Path | None = None
        self._frames: Iterator[Any] = iter(())
        self._time = 0.0

    def require(self, path: Path, until: float) -> None:
        """Refuse a file that is missing, does not open, or lacks its frame at this time, the last that is needed."""
        self.frames(path, np.array([until]))

    def frames(self, path: Path, times: Floats) -> Array:
        """The RGB frames (n, height, width, 3) at these times, which rise. Refuses a time that has no frame."""
        pixels = None
        with self._decoding(path):
            for index, time in enumerate(times):
                frame = self._frame_at(path, time).to_ndarray(format="rgb24")
                pixels = np.empty((len(times), *frame.shape), np.uint8) if pixels is None else pixels
                pixels[index] = frame
        assert pixels is not None
        return pixels

    def _frame_at(self, path: Path, time: float) -> Any:
        """Decode up to the frame at this time."""
        stream = self._stream(path)
        if not self._time + self._slack < time < self._time + _SEEK_SECONDS:
            stream.container.seek(int(max(time - self._slack, 0) / stream.time_base), stream=stream)
            self._frames = stream.container.decode(stream)
        for frame in self._frames:
            self._time = frame.time
            if frame.is_corrupt or frame.time > time + self._slack:
                break
            if frame.time >= time - self._slack:
                return frame
        raise ValueError(f"it has no whole frame at {time:.3f} s")

    def _stream(self, path: Path) -> Any:
        """The video stream of a file, which is opened if another was."""
        if path != self._path:
            self._open.close()
            files.check_file(path)
            # An open file and a fixed format leave FFmpeg no playlist or address to follow.
            container = self._av.open(self._open.enter_context(path.open("rb")), "r", format="mp4")
            self._video = self._open.enter_context(container).streams.video[0]
            # A decoder would otherwise paint over damage.
            self._video.codec_context.options = {"err_detect": "explode"}
            self._path, self._time = path, np.inf
        return self._video

    def _name(self, path: Path) -> str:
        """A file's name from the data set's folder on."""
        return path.relative_to(self._folder.parent).as_posix()

    @contextmanager
    def _decoding(self, path: Path) -> Iterator[None]:
        """Turn PyAV's errors within the block into an `InputError` that names the file."""
        try:
            yield
        except InputError:
            raise
        except (self._av.FFmpegError, ValueError, IndexError, OSError) as error:
            raise InputError(
                f"{self._name(path)} is cut short or damaged ({files.first_line(error)}). Copy it again."
            ) from None
