"""The timer behind one alert: it counts seconds of evidence for and against, at any frame rate."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Mapping, NamedTuple

from edgefer.vision.face import Face

MAX_FIRST_STEP_S = 0.5  # What one frame counts for when the frame before it did not agree.
MAX_UNOBSERVED_S = 1.0  # Agreeing frames count for the time between them, across this many unobserved seconds.
MAX_UNOBSERVED_FRAMES = 2.5  # The same in frame intervals, if that is longer.
TOLERANCE_S = 1e-6


class Measurement(NamedTuple):
    """A score of `face`, and the strengths of the expressions behind it."""

    score: float
    expressions: Mapping[str, float]
    face: Face | None = None


class Evidence(NamedTuple):
    """One frame's evidence about one condition."""

    holds: bool | None  # None if the frame shows something, but nothing conclusive.
    measurement: Measurement | None = None
    held_s: float = 0.0  # How long the condition is known to have held before this frame.


class Cause(NamedTuple):
    """Why an alert was raised. `score` and `expressions` are means over `duration_s`."""

    duration_s: float
    score: float | None
    expressions: Mapping[str, float]
    face: Face | None  # In the last frame that counted.


class Condition:
    """Raised after `raise_s` of net evidence for it, and cleared after `clear_s` of net evidence against it.

    It cannot be raised again for `cooldown_s` after it clears. A frame without evidence changes nothing.
    """

    def __init__(self, raise_s: float, clear_s: float, cooldown_s: float) -> None:
        self.raise_s = raise_s
        self.clear_s = clear_s
        self.cooldown_s = cooldown_s
        self.is_raised = False
        self.against_s = 0.0
        self.cooldown_until_s = -math.inf
        self.last_holds: bool | None = None
        self.updated_s = -math.inf
        self.reset_count()

    def reset_count(self) -> None:
        """Discard the evidence for the condition."""
        self.for_s = 0.0
        self.measured_s = 0.0
        self.score_sum = 0.0
        self.expression_sums: defaultdict[str, float] = defaultdict(float)
        self.face: Face | None = None

    def set_raised(self) -> None:
        """Put the condition in the raised state, from which only `clear_s` of evidence against it leads."""
        self.is_raised = True
        self.against_s = 0.0

    def update(self, evidence: Evidence, time_s: float, frame_interval_s: float) -> bool:
        """Count the evidence of the frame at `time_s`. Return whether `is_raised` changed."""
        step_s = time_s - self.updated_s
        if evidence.holds != self.last_holds or step_s > max(
            MAX_UNOBSERVED_S, MAX_UNOBSERVED_FRAMES * frame_interval_s
        ):
            step_s = min(frame_interval_s, MAX_FIRST_STEP_S)
        self.last_holds = evidence.holds
        self.updated_s = time_s
        if evidence.holds is None:
            return False
        if evidence.holds:
            return self.count_for(evidence, max(step_s, evidence.held_s - self.for_s), time_s)
        return self.count_against(step_s, time_s)

    def count_for(self, evidence: Evidence, step_s: float, time_s: float) -> bool:
        """Add `step_s` of evidence for the condition. Return whether that raises it."""
        self.against_s = max(self.against_s - step_s, 0.0)
        if self.is_raised:
            return False
        self.for_s += step_s
        if measurement := evidence.measurement:
            self.measured_s += step_s
            self.score_sum += step_s * measurement.score
            self.face = measurement.face
            for name, strength in measurement.expressions.items():
                self.expression_sums[name] += step_s * strength
        if self.for_s < self.raise_s - TOLERANCE_S or time_s < self.cooldown_until_s:
            return False
        self.set_raised()
        return True

    def count_against(self, step_s: float, time_s: float) -> bool:
        """Add `step_s` of evidence against the condition. Return whether that clears it."""
        self.against_s = min(self.against_s + step_s, self.clear_s)
        is_refuted = self.against_s >= self.clear_s - TOLERANCE_S
        if self.for_s:
            self.for_s = min(self.for_s, self.raise_s) - step_s
            if self.for_s <= 0 or is_refuted:
                self.reset_count()
        if not (is_refuted and self.is_raised):
            return False
        self.is_raised = False
        self.cooldown_until_s = time_s + self.cooldown_s
        return True

    def get_cause(self) -> Cause:
        """Return the evidence that has been counted for the condition."""
        if not self.measured_s:
            return Cause(duration_s=self.for_s, score=None, expressions={}, face=None)
        expressions = {name: total / self.measured_s for name, total in self.expression_sums.items()}
        score = self.score_sum / self.measured_s
        return Cause(duration_s=self.for_s, score=score, expressions=expressions, face=self.face)
