"""The `Source` interface and the `Frame` record."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, NamedTuple

from edgefer.kernels import Image

if TYPE_CHECKING:
    from fractions import Fraction

# Formats that may lack a decoder are listed too, so that they get an error with a remedy.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".jp2", ".jxl", ".heic", ".heif", ".hif"),
)
STANDARD_INPUT = Path("-")
STALL_TIMEOUT_S = 4.0
MAX_STALL_TIMEOUT_S = 12.5  # For a camera at 0.2 FPS.


class PixelGrid(NamedTuple):
    """The upright dimensions at which an image with non-square pixels is stored."""

    width: int
    height: int
    sample_aspect_ratio: Fraction  # The width of one stored pixel divided by its height.


class Frame(NamedTuple):
    """One decoded image and its timing. `image` is upright and has square pixels."""

    number: int  # Counts dropped frames too.
    time_s: float  # From the source's first frame.
    image: Image
    file: str | None  # An image file's path within its directory. None for a video or camera.
    captured_at: float  # The time.perf_counter value at the end of decoding.
    capture_s: float  # The time to read and decode. For a live source, it excludes the wait for the frame.
    lag_s: float = 0.0  # The delay at `captured_at`, relative to the stream's timestamps.
    stored_grid: PixelGrid | None = None  # None if the stored pixels are square.
    source: str | None = None  # The name of its input or camera, in a run that has several.

    @classmethod
    def from_decoded_image(
        cls,
        image: Image,
        *,
        started_at: float,
        number: int,
        time_s: float,
        file: str | None = None,
        lag_s: float = 0.0,
        stored_grid: PixelGrid | None = None,
    ) -> Frame:
        """Build a frame whose decoding began at the time.perf_counter value `started_at` and has just ended."""
        now = time.perf_counter()
        return cls(
            number=number,
            time_s=time_s,
            image=image,
            file=file,
            captured_at=now,
            capture_s=now - started_at,
            lag_s=lag_s,
            stored_grid=stored_grid,
        )

    def get_age_s(self, now: float) -> float:
        """Return the frame's latency at `now`, a time.perf_counter value, including `lag_s`."""
        return now - self.captured_at + self.lag_s


class Source(ABC):
    """A camera, video or set of images. To add one, implement `read_frames` and select it in `factory`."""

    name: str  # Safe to display: it contains no password.
    live = False  # Whether frames arrive in real time, so that a slow consumer must drop some.
    is_image_set = False  # Whether frames are independent images, without tracking between them.
    total_frames: int | None = None  # An estimate for progress reports, if known.
    open_timeout_s = 15.0  # For a live source's first frame.
    backlog_drop_count = 0  # How many times a live source reconnected to drop a backlog.

    @abstractmethod
    def read_frames(self) -> Iterator[Frame]:
        """Open the source, yield frames that own their pixels, and close it, all on the iterating thread.

        Raises:
            SourceError: The source cannot be opened, or fails after the frames already yielded.
        """

    def is_single_image(self) -> bool:
        """Return whether the source is known to have exactly one frame."""
        return False

    def cancel(self) -> None:  # noqa: B027
        """Interrupt a read that could otherwise block indefinitely. Another thread calls it."""
