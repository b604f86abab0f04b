"""The state that the live page shows for one camera."""

from __future__ import annotations

import time
from collections import deque
from typing import NamedTuple

from edgefer.service.monitor import Monitor, MonitoredFrame
from edgefer.vision.face import Face

TIMELINE_S = 60
TIMELINE_STEP_S = 0.5
LATENCY_SMOOTHING = 0.1  # The weight of the newest frame.
ACTION_UNIT_NAMES = {
    "AU01": "inner brow raiser",
    "AU02": "outer brow raiser",
    "AU04": "brow lowerer",
    "AU07": "lid tightener",
    "AU10": "upper lip raiser",
    "AU12": "lip corner puller",
    "AU26": "jaw drop",
}


class Sample(NamedTuple):
    """The patient's face at one time on the timeline."""

    time_s: float
    face: Face


class LiveView:
    """Subscribes to `monitor`, and holds its newest frame and a timeline of the patient's `labels`."""

    action_unit_names = ACTION_UNIT_NAMES

    def __init__(self, monitor: Monitor, labels: tuple[str, ...]) -> None:
        self.monitor = monitor
        self.labels = labels
        self.newest: MonitoredFrame | None = None
        self.timeline: deque[Sample] = deque(maxlen=round(TIMELINE_S / TIMELINE_STEP_S))
        self.latency_s = 0.0
        monitor.on_frame = self.set_frame

    def set_frame(self, newest: MonitoredFrame | None) -> None:
        """Hold `newest`, which is drawn only on request. None releases the last frame."""
        self.newest = newest
        if newest is None:
            return
        now = time.perf_counter()
        self.latency_s += LATENCY_SMOOTHING * (newest.frame.get_age_s(now) - self.latency_s)
        is_sample_due = not self.timeline or now - self.timeline[-1].time_s >= TIMELINE_STEP_S
        if is_sample_due and newest.patient and newest.patient.readable:
            self.timeline.append(Sample(time_s=now, face=newest.patient))

    def get_newest_frame(self) -> MonitoredFrame | None:
        """Return the newest frame, or None if it is stale or the camera is paused."""
        newest = self.newest
        if newest and time.perf_counter() - newest.frame.captured_at > self.monitor.frame_timeout_s:
            self.newest = None
            return None
        return newest

    def get_patient(self) -> Face | None:
        """Return the patient's face, unless the newest frame is stale."""
        newest = self.get_newest_frame()
        return newest.patient if newest else None

    def get_samples(self) -> list[Sample]:
        """Return the samples of the last TIMELINE_S, with times from its start."""
        start_s = time.perf_counter() - TIMELINE_S
        return [Sample(time_s - start_s, face) for time_s, face in list(self.timeline) if time_s > start_s]

    def get_label_series(self) -> dict[str, list[tuple[float, float]]]:
        """Return the (time, probability) points of each label."""
        samples = self.get_samples()
        return {label: [(time_s, face.probabilities[label]) for time_s, face in samples] for label in self.labels}

    def get_pain_series(self) -> list[tuple[float, float]]:
        """Return (time, score) points, with a gap wherever the face could not be scored."""
        return [
            (time_s, face.pain_expression) for time_s, face in self.get_samples() if face.pain_expression is not None
        ]
