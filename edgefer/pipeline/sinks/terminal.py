"""Sinks that print progress and results on the terminal."""

from __future__ import annotations

import sys
import time
from typing import Any, NamedTuple

from edgefer.capture.base import Frame, Source
from edgefer.pipeline.sinks.formatting import format_face, format_faces
from edgefer.pipeline.statistics import Statistics
from edgefer.telemetry.power import PowerMeter
from edgefer.utils.stdio import escape_control_characters
from edgefer.vision.face import Face

TERMINAL_INTERVAL_S = 0.2
LOG_INTERVAL_S = 2.0
PROGRESS_BAR_FORMAT = "{percentage:3.0f}%|{bar:15}| {remaining} left | {desc}"
ELAPSED_TIME_FORMAT = "{elapsed} | {desc}"


def format_source_prefix(frame: Frame) -> str:
    """Return a prefix that names the source of `frame`, in a run that has several."""
    return "" if frame.source is None else f"{frame.source}: "


class Snapshot(NamedTuple):
    """The totals of a `Statistics` at one `time.perf_counter` value."""

    taken_at: float
    frame_count: int
    total_latency_s: float


class StatusLineSink:
    """Prints the frame rate, latency, power and faces on stderr.

    A terminal gets one line that is redrawn, with a progress bar if the length of `source` is known. Any other
    stream gets a line every `LOG_INTERVAL_S`. Timings come from `statistics`, so the time that other sinks take is
    never counted as latency.
    """

    def __init__(self, source: Source, statistics: Statistics, power_meter: PowerMeter) -> None:
        self._source = source
        self._statistics = statistics
        self._power_meter = power_meter
        self._is_terminal = sys.stderr.isatty()
        self._interval_s = TERMINAL_INTERVAL_S if self._is_terminal else LOG_INTERVAL_S
        self._progress_bar: Any = None
        self._previous_snapshot = self._take_snapshot()

    def write(self, frame: Frame, faces: list[Face]) -> None:
        previous = self._previous_snapshot
        if time.perf_counter() - previous.taken_at < self._interval_s:
            return
        current = self._take_snapshot()
        frame_count = current.frame_count - previous.frame_count
        if not frame_count:  # `statistics` counts a frame only after the sinks have written it.
            return
        self._previous_snapshot = current
        fps = frame_count / (current.taken_at - previous.taken_at)
        latency_ms = 1000 * (current.total_latency_s - previous.total_latency_s) / frame_count
        power_w = self._power_meter.latest_w
        power_text = "power n/a" if power_w is None else f"{power_w:.1f} W"
        faces_text = escape_control_characters(format_source_prefix(frame) + format_faces(faces))
        status = f"{fps:.0f} FPS | {latency_ms:.2f} ms | {power_text} | {faces_text}"
        if self._is_terminal:
            self._redraw_line(frame, status)
        else:
            self._print_line(frame, status)

    def close(self) -> None:
        if self._progress_bar is not None:
            self._progress_bar.close()

    def _take_snapshot(self) -> Snapshot:
        return Snapshot(
            taken_at=time.perf_counter(),
            frame_count=self._statistics.frame_count,
            total_latency_s=self._statistics.latencies.total_s,
        )

    def _print_line(self, frame: Frame, status: str) -> None:
        total_frames = self._source.total_frames
        total_text = f" of {total_frames}" if total_frames else ""
        print(f"frame {frame.number + 1}{total_text} | {status}", file=sys.stderr)

    def _redraw_line(self, frame: Frame, status: str) -> None:
        total_frames = self._source.total_frames
        if self._progress_bar is None:
            from tqdm import tqdm  # Imported here, so that it does not delay the first result.

            self._progress_bar = tqdm(
                total=total_frames,
                initial=frame.number,
                bar_format=PROGRESS_BAR_FORMAT if total_frames else ELAPSED_TIME_FORMAT,
                dynamic_ncols=True,
                leave=False,
            )
        position = frame.number + 1
        self._progress_bar.n = min(position, total_frames or position)
        self._progress_bar.set_description_str(status)


class ImageLineSink:
    """Prints each image's name and faces on one line of stdout."""

    def write(self, frame: Frame, faces: list[Face]) -> None:
        faces_text = "; ".join(map(format_face, faces)) or "no face"
        print(escape_control_characters(f"{format_source_prefix(frame)}{frame.file}: {faces_text}"), flush=True)

    def close(self) -> None:
        """`write` flushes each line."""
