"""Running totals for one run of the loop."""

from __future__ import annotations

from collections import Counter
from typing import Any, Sequence

from edgefer.pipeline.frame_result import FrameResult
from edgefer.telemetry.latency import LatencyHistogram

STAGES = ("capture", "locate", "classify", "output")


class Statistics:
    """Frame counts, latencies, lag, stage times and labels, in constant memory.

    Attributes whose names end in `_at` are `time.perf_counter` values.
    """

    def __init__(self) -> None:
        self.latencies = LatencyHistogram()
        self.stage_totals_s = dict.fromkeys(STAGES, 0.0)
        self.labels: Counter[str] = Counter()
        self.started_at = 0.0
        self.first_result_at = 0.0
        self.last_result_at = 0.0
        self.total_lag_s = 0.0
        self.max_lag_s = 0.0

    @property
    def frame_count(self) -> int:
        """The number of results added."""
        return self.latencies.count

    def add_result(self, result: FrameResult, result_at: float, output_s: float) -> None:
        """Count `result`, which was ready at `result_at` and then spent `output_s` in the sinks."""
        frame = result.frame
        if not self.frame_count:
            self.started_at = frame.captured_at - frame.capture_s
            self.first_result_at = result_at
        self.last_result_at = result_at
        self.latencies.add(frame.get_age_s(result_at))
        if frame.lag_s:
            self.total_lag_s += frame.lag_s
            self.max_lag_s = max(self.max_lag_s, frame.lag_s)
        totals_s = self.stage_totals_s
        totals_s["capture"] += frame.capture_s
        totals_s["locate"] += result.locate_s
        totals_s["classify"] += result.classify_s
        totals_s["output"] += output_s
        for face in result.faces:
            self.labels[face.label] += 1

    @classmethod
    def merge(cls, parts: Sequence[Statistics]) -> Statistics:
        """Return the totals of `parts`, at least one of which must have a frame."""
        parts = [part for part in parts if part.frame_count]
        total = cls()
        for part in parts:
            total.latencies.update(part.latencies)
            total.labels.update(part.labels)
        total.stage_totals_s = {stage: sum(part.stage_totals_s[stage] for part in parts) for stage in STAGES}
        total.started_at = min(part.started_at for part in parts)
        total.first_result_at = min(part.first_result_at for part in parts)
        total.last_result_at = max(part.last_result_at for part in parts)
        total.total_lag_s = sum(part.total_lag_s for part in parts)
        total.max_lag_s = max(part.max_lag_s for part in parts)
        return total

    def get_summary(self) -> dict[str, Any]:
        """Return the statistics under the report's keys. Without frames, `fps` and `latency_ms` are None."""
        frame_count = self.frame_count
        fps = None
        mean_lag_s = 0.0
        stage_ms = {}
        if frame_count:
            fps = round(frame_count / (self.last_result_at - self.started_at), 2)
            mean_lag_s = self.total_lag_s / frame_count
            stage_ms = {stage: round(1000 * total_s / frame_count, 4) for stage, total_s in self.stage_totals_s.items()}
        return {
            "frames": frame_count,
            "fps": fps,
            "latency_ms": self.latencies.get_percentiles_ms(),
            "lag_s": {"max": round(self.max_lag_s, 3), "mean": round(mean_lag_s, 3)},
            "stage_ms": stage_ms,
            "labels": dict(self.labels.most_common()),
        }
