"""The constants of the pain-expression score, and its per-track baseline.

The raw score adapts Prkachin and Solomon's index, AU4 + max(AU6, AU7) + max(AU9, AU10) + AU43, to the available units:

    (AU04 + AU07 + AU10 + EYES_CLOSED_WEIGHT * eyes_closed) * distress ** DISTRESS_EXPONENT * (1 - AU26)
"""

from __future__ import annotations

EYES_CLOSED_WEIGHT = 0.2
DISTRESS_EXPONENT = 0.1
DISTRESS_LABELS = ("sad", "angry", "disgust", "fear", "painful")
# The raw score that about 5% of unposed images exceed. `pain_expression` is raw ** 2 / (raw ** 2 + MIDPOINT ** 2).
MIDPOINT = 0.77

TYPICAL_RESTING_INTENSITY = 0.5  # The median of AU04 + AU07 on neutral faces.
MIN_OFFSET = -0.1
MAX_OFFSET = 0.2
CALIBRATION_S = 10.0
AVERAGING_S = 30.0
SAMPLE_INTERVAL_S = 0.2  # Scores are already smoothed, so sampling every frame would only cost time.


class PainBaseline:
    """Estimates `offset`: how far one person's resting AU04 + AU07 is above TYPICAL_RESTING_INTENSITY.

    Three rules exclude pain from the estimate. The caller adds only frames whose uncorrected score is below MIDPOINT,
    so a face that is in pain from its first frame keeps an offset of 0. After CALIBRATION_S of such frames the offset
    can only decrease, so a gradual onset is not absorbed. And it never exceeds MAX_OFFSET.
    """

    def __init__(self) -> None:
        self.offset = 0.0
        self.mean_intensity = 0.0
        self.observed_s = 0.0
        self.pending_s = 0.0

    def update(self, intensity: float, interval_s: float) -> None:
        """Add a calm frame with AU04 + AU07 equal to `intensity`, which lasted `interval_s`."""
        self.pending_s += interval_s
        if self.pending_s < SAMPLE_INTERVAL_S:
            return
        is_calibrating = self.observed_s < CALIBRATION_S
        self.observed_s += self.pending_s
        self.mean_intensity += (intensity - self.mean_intensity) * self.pending_s / min(self.observed_s, AVERAGING_S)
        self.pending_s = 0.0
        excess = self.mean_intensity - TYPICAL_RESTING_INTENSITY
        if is_calibrating:  # Ramp the offset up, so that the score is continuous.
            self.offset = min(max(excess, MIN_OFFSET), MAX_OFFSET) * min(self.observed_s / CALIBRATION_S, 1.0)
        elif excess < self.offset:
            self.offset = max(excess, MIN_OFFSET)
