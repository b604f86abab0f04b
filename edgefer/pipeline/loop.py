"""The per-frame loop: analyse each frame, and write its result to the sinks."""

from __future__ import annotations

import math
import time
from typing import Iterable, Iterator, Sequence

from edgefer.capture.base import Frame
from edgefer.pipeline.frame_result import FrameResult
from edgefer.pipeline.sinks.base import Sink
from edgefer.pipeline.statistics import Statistics
from edgefer.vision.analyzer import Analyzer


def analyze_frame(frame: Frame, analyzer: Analyzer) -> FrameResult:
    """Analyse `frame`: with tracking if it is from a video, and independently if it is from an image file."""
    faces = analyzer.process(frame.image, frame.time_s) if frame.file is None else analyzer.analyze(frame.image)
    locate_s, classify_s = analyzer.stage_s
    return FrameResult(frame, faces, locate_s, classify_s)


def analyze_frames(frames: Iterable[Frame], analyzer: Analyzer, duration_s: float = math.inf) -> Iterator[FrameResult]:
    """Yield the result of each of `frames`, until a frame's `time_s` reaches `duration_s`."""
    for frame in frames:
        if frame.time_s >= duration_s:
            break
        yield analyze_frame(frame, analyzer)


def run_loop(results: Iterable[FrameResult], sinks: Sequence[Sink], statistics: Statistics) -> None:
    """Write each of `results` to every sink, and add it to `statistics`."""
    for result in results:
        result_at = time.perf_counter()
        for sink in sinks:
            sink.write(result.frame, result.faces)
        statistics.add_result(result, result_at, output_s=time.perf_counter() - result_at)
