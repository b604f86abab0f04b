"""Distinguishing a yawn from speech and from a prolonged open mouth, by the duration of the jaw drop."""

from __future__ import annotations

OPEN_JAW = 0.3  # The AU26 intensity of a wide-open jaw.
CLOSED_JAW = 0.2  # Once a yawn has begun, it lasts until AU26 falls below this.
MIN_SQUINT = 0.12  # A yawn narrows the eyes. Below this AU07 intensity they are wide, as in surprise or fear.
MIN_YAWN_S = 0.4  # A spoken syllable is shorter.
MAX_YAWN_S = 10.0  # A yawn lasts about 6 s. A longer opening may be a scream, so it must not suppress alerts.
MAX_ACCUMULATED_S = 2 * MAX_YAWN_S  # Bounds the time until yawns are recognized again.


class YawnTimer:
    """Times the jaw openings of one track."""

    def __init__(self) -> None:
        self.is_open = False
        self.open_s = 0.0  # The duration of the current opening.
        # Time open minus time closed, so that screams with breaths between them also reach MAX_YAWN_S.
        self.accumulated_s = 0.0
        self.is_prolonged = False  # Whether the jaw has been open for too long to be a yawn.

    def update(self, jaw_drop: float, interval_s: float) -> bool:
        """Add a frame that came `interval_s` after the previous one. Return whether it is part of a yawn."""
        self.is_open = jaw_drop >= (CLOSED_JAW if self.open_s >= MIN_YAWN_S else OPEN_JAW)
        if self.is_open:
            self.open_s += interval_s
            self.accumulated_s = min(self.accumulated_s + interval_s, MAX_ACCUMULATED_S)
        elif self.accumulated_s:
            self.open_s = 0.0
            self.accumulated_s = max(self.accumulated_s - interval_s, 0.0)
        self.is_prolonged = self.accumulated_s > MAX_YAWN_S
        return self.open_s >= MIN_YAWN_S and not self.is_prolonged
