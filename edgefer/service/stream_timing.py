"""The interval and the lag of one camera's frames, on `time.monotonic`'s clock."""

from __future__ import annotations

from collections import deque

from edgefer.service.alerts.policy import MAX_FRAME_INTERVAL_S

OVERDUE_TIMEOUT_S = 3.0  # A camera is down when its next frame is this much overdue.
FIRST_FRAME_TIMEOUT_S = 10.0  # The timeout until its frame interval is known, unless it fails sooner.
LAG_WINDOW_S = 30  # Dropping a backlog makes lag a sawtooth, so its peak over this time is reported.
MAX_LAG_S = 1.0
SUSTAINED_LAG_SECOND_COUNT = 3


class StreamTiming:
    """Learns the frame interval, so that a slow camera is not taken for a failed one."""

    def __init__(self, now: float) -> None:
        self.frame_at: float | None = None
        self.waiting_since = now
        self.intervals_s: deque[float] = deque(maxlen=4)
        self.peak_lags_s: dict[int, float] = {}  # By whole second, oldest first.

    def add_frame(self, now: float, lag_s: float) -> None:
        """Record a frame that was analysed at `now`."""
        if self.frame_at is not None and now - self.frame_at <= MAX_FRAME_INTERVAL_S:
            self.intervals_s.append(now - self.frame_at)
        self.frame_at = self.waiting_since = now
        second = int(now)
        if second not in self.peak_lags_s and len(self.peak_lags_s) >= LAG_WINDOW_S:
            del self.peak_lags_s[next(iter(self.peak_lags_s))]
        self.peak_lags_s[second] = max(lag_s, self.peak_lags_s.get(second, 0.0))

    def get_timeout_s(self, has_source_error: bool) -> float:
        """Return the time without a frame after which the camera is down."""
        if self.intervals_s:
            return OVERDUE_TIMEOUT_S + max(self.intervals_s)
        return OVERDUE_TIMEOUT_S if has_source_error else FIRST_FRAME_TIMEOUT_S

    def get_recent_lags_s(self, now: float) -> list[float]:
        """Return the peak lag of each second with a frame in the last `LAG_WINDOW_S`."""
        return [lag_s for second, lag_s in self.peak_lags_s.items() if now - second <= LAG_WINDOW_S]

    def has_sustained_lag(self, now: float) -> bool:
        """Return whether the lag exceeded `MAX_LAG_S` more than momentarily."""
        return sum(lag_s > MAX_LAG_S for lag_s in self.get_recent_lags_s(now)) >= SUSTAINED_LAG_SECOND_COUNT
