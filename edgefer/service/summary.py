"""The totals of one summary message."""

from __future__ import annotations

import math
from collections import defaultdict

from edgefer.vision.face import Face

YAWN_GAP_S = 2.0  # Yawning frames that are closer than this belong to one yawn.


class YawnCounter:
    """Counts the patient's yawns. It persists across summaries, so that a yawn across two is counted once."""

    def __init__(self) -> None:
        self.count: int | None = None  # None until a face shows that the model has action units.
        self.yawning_s = -math.inf
        self.is_yawning = False

    def add_face(self, patient: Face, time_s: float) -> None:
        """Count one frame of the patient."""
        if patient.yawning:
            is_new = not self.is_yawning and abs(time_s - self.yawning_s) > YAWN_GAP_S
            self.count = (self.count or 0) + is_new
            self.yawning_s = time_s
        elif self.count is None and "AU26" in patient.action_units:
            self.count = 0
        self.is_yawning = patient.yawning

    def pop_count(self) -> int | None:
        """Return the count since the last call."""
        count = self.count
        self.count = None if count is None else 0
        return count


class SummaryTotals:
    """The totals since the last summary."""

    def __init__(self) -> None:
        self.state_seconds: defaultdict[str, float] = defaultdict(float)
        self.label_seconds: defaultdict[str, float] = defaultdict(float)
        self.frame_count = 0
        self.pain_frame_count = 0
        self.pain_sum = 0.0
        self.pain_peak = 0.0

    def add_time(self, duration_s: float, state: str, label: str | None) -> None:
        """Count `duration_s` in `state`, with the patient's `label` if it is known."""
        self.state_seconds[state] += duration_s
        if label:
            self.label_seconds[label] += duration_s

    def add_face(self, patient: Face) -> None:
        """Count the pain expression of one frame of the patient, unless it is unknown or a yawn."""
        if patient.readable and patient.pain_expression is not None and not patient.yawning:
            self.pain_frame_count += 1
            self.pain_sum += patient.pain_expression
            self.pain_peak = max(self.pain_peak, patient.pain_expression)
