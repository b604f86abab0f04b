"""Sinks that write annotated videos and images."""

from __future__ import annotations

from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, Iterator

import av
import cv2
import numpy as np

from edgefer.capture.base import Frame, PixelGrid
from edgefer.errors import OutputError
from edgefer.pipeline.sinks.drawing import annotate_image, letterbox_image
from edgefer.vision.face import Face

TIME_BASE_S = Fraction(1, 90_000)  # The duration of one tick of the presentation timestamps.
SLIDE_SIZE = (1280, 720)
SLIDE_DURATION_TICKS = round(1 / TIME_BASE_S)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Re-raise an I/O or FFmpeg error in the block as an `OutputError` that names `path`."""
    try:
        yield
    except (OSError, av.FFmpegError) as error:
        raise OutputError(f"Cannot write {path}: {error.strerror}. Free disk space, or use another path.") from None


def resize_to_stored_grid(pixels: np.ndarray, grid: PixelGrid | None) -> np.ndarray:
    """Return `pixels` at the size of `grid`, or unchanged if `grid` is None."""
    if grid is None or pixels.shape[:2] == (grid.height, grid.width):
        return pixels
    return cv2.resize(pixels, (grid.width, grid.height), interpolation=cv2.INTER_AREA)


class AnnotatedVideoSink:
    """Writes H.264 to `path`, with the first frame's size and sample aspect ratio, and each frame's own time.

    Images become one-second slides. Raises `OutputError` if the file cannot be written.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with translate_write_errors(path):
            self._container = av.open(f"file:{path}", "w")
        self._stream: Any = None
        self._stored_grid: PixelGrid | None = None
        self._display_size = SLIDE_SIZE
        self._previous_frame: Frame | None = None
        self._previous_pts = 0
        self._offset_ticks = 0
        self._interval_ticks = SLIDE_DURATION_TICKS

    def write(self, frame: Frame, faces: list[Face]) -> None:
        if self._stream is None:
            self._add_stream(frame)
        encoder = self._stream.codec_context
        pixels = letterbox_image(annotate_image(frame.image, faces), *self._display_size)
        pixels = resize_to_stored_grid(pixels, self._stored_grid)
        pixels = letterbox_image(pixels, encoder.width, encoder.height)
        planes: Any = cv2.cvtColor(pixels, cv2.COLOR_BGR2YUV_I420)
        video_frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
        video_frame.pts = self._advance_pts(frame)
        video_frame.time_base = TIME_BASE_S
        self._encode_frame(video_frame)

    def close(self) -> None:
        with translate_write_errors(self._path), self._container:
            if self._stream is not None:
                self._encode_frame(None)

    def _add_stream(self, first_frame: Frame) -> None:
        if first_frame.file is None:
            self._stored_grid = first_frame.stored_grid
            self._display_size = (first_frame.image.width, first_frame.image.height)
        grid = self._stored_grid
        width, height = (grid.width, grid.height) if grid else self._display_size
        self._stream = self._container.add_stream("libx264", rate=30, options={"preset": "superfast", "bf": "0"})
        self._stream.time_base = TIME_BASE_S
        encoder = self._stream.codec_context
        encoder.width = width + width % 2  # 4:2:0 chroma subsampling requires even dimensions.
        encoder.height = height + height % 2
        if grid:
            encoder.sample_aspect_ratio = grid.sample_aspect_ratio
        encoder.time_base = TIME_BASE_S
        encoder.thread_type = "AUTO"

    def _advance_pts(self, frame: Frame) -> int:
        """Return the presentation timestamp of `frame`. Each input, image and page follows the previous one."""
        previous = self._previous_frame
        pts = round(frame.time_s / TIME_BASE_S)
        if previous is not None:
            is_after_slide = previous.file is not None
            is_same_file = (frame.source, frame.file) == (previous.source, previous.file)
            if not is_same_file or (is_after_slide and frame.time_s <= previous.time_s):
                gap_ticks = SLIDE_DURATION_TICKS if is_after_slide else self._interval_ticks
                self._offset_ticks = self._previous_pts + gap_ticks - pts
            pts = max(pts + self._offset_ticks, self._previous_pts + 1)
            self._interval_ticks = pts - self._previous_pts
        self._previous_frame = frame
        self._previous_pts = pts
        return pts

    def _encode_frame(self, video_frame: av.VideoFrame | None) -> None:
        """Encode `video_frame` and mux its packets. None flushes the encoder."""
        with translate_write_errors(self._path):
            for packet in self._stream.encode(video_frame):
                packet.duration = self._interval_ticks  # Players drop a last frame that has no duration.
                self._container.mux(packet)


class AnnotatedImageSink:
    """Writes one annotated image to `path`, in the format of its suffix. Raises `OutputError` if that fails."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, frame: Frame, faces: list[Face]) -> None:
        _, encoded = cv2.imencode(self._path.suffix, annotate_image(frame.image, faces))
        with translate_write_errors(self._path):
            self._path.write_bytes(encoded.tobytes())

    def close(self) -> None:
        """`write` leaves nothing open."""
