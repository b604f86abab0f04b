"""Sources that replay a video like a camera."""

from __future__ import annotations

import itertools
import time
from pathlib import Path
from typing import Iterator

from edgefer.capture.base import Frame, Source
from edgefer.capture.factory import is_pipe, open_file_source
from edgefer.errors import InputError

LOOP_GAP_S = 1 / 30  # Between the last frame of one iteration and the first of the next.


class LoopingSource(Source):
    """Repeats the video at `path` indefinitely. Raises `InputError` if `path` is a pipe, image or directory."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._video = open_file_source(path, colour=True)
        if is_pipe(path):
            raise InputError(f"{path} is a pipe, which cannot be replayed. Pass a video file.")
        if self._video.is_image_set:
            raise InputError(f"{path} is not a video, so it cannot be replayed. Pass a video file.")

    def read_frames(self) -> Iterator[Frame]:
        frame_numbers = itertools.count()
        offset_s = 0.0
        time_s = 0.0
        while True:
            for frame in self._video.read_frames():
                time_s = offset_s + frame.time_s
                yield frame._replace(number=next(frame_numbers), time_s=time_s)
            offset_s = time_s + LOOP_GAP_S


class RateLimitedSource(Source):
    """A live source that yields the frames of `source` at `fps`, or at their own timestamps if `fps` is None."""

    live = True

    def __init__(self, source: Source, fps: float | None = None) -> None:
        self.name = source.name
        self._source = source
        self._fps = fps

    def read_frames(self) -> Iterator[Frame]:
        started_at = time.perf_counter()
        for frame in self._source.read_frames():
            due_s = frame.number / self._fps if self._fps else frame.time_s
            time.sleep(max(started_at + due_s - time.perf_counter(), 0))
            yield frame._replace(time_s=due_s, captured_at=time.perf_counter())
