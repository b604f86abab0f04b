"""Estimation of a live stream's lag from its timestamps, and the limits at which its backlog is dropped."""

from __future__ import annotations

from typing import NamedTuple

# The tolerated relative drift of a camera's clock. Timestamping 29.97 FPS as 30 accounts for 0.001.
MAX_CLOCK_DRIFT = 0.002


class LagLimit(NamedTuple):
    """A backlog is dropped once the lag has exceeded `lag_s` continuously for `duration_s`."""

    lag_s: float
    duration_s: float


# The durations let a stream recover without reconnecting after a network stall.
SEVERE_LAG = LagLimit(lag_s=2.0, duration_s=1.0)
LAG_LIMITS = (SEVERE_LAG, LagLimit(lag_s=0.5, duration_s=10.0))


class LagEstimator:
    """Tracks one connection's lag: the delay of the latest frame, minus the minimum delay of any frame.

    It compares intervals only, so the camera's clock needs no synchronisation.
    """

    def __init__(self) -> None:
        self.lag_s = 0.0
        self.uncorrected_lag_s = 0.0  # Without the allowance for clock drift.
        self.last_timestamp_s: float | None = None
        self.last_arrival_s = 0.0
        self.frame_interval_s = 0.0
        self.exceeded_since: dict[LagLimit, float] = {}

    def update(self, timestamp_s: float | None, arrival_s: float) -> float:
        """Return the lag of a frame that has `timestamp_s` and arrived at monotonic time `arrival_s`.

        A timestamp that is missing, repeated or lower than the previous one leaves the lag unchanged.
        """
        if timestamp_s is not None and self.last_timestamp_s is not None and timestamp_s > self.last_timestamp_s:
            elapsed_s = arrival_s - self.last_arrival_s
            self.frame_interval_s = timestamp_s - self.last_timestamp_s
            delay_s = elapsed_s - self.frame_interval_s
            self.lag_s = max(self.lag_s + delay_s - MAX_CLOCK_DRIFT * elapsed_s, 0.0)
            self.uncorrected_lag_s = max(self.uncorrected_lag_s + delay_s, 0.0)
        if timestamp_s is not None:
            self.last_timestamp_s = timestamp_s
            self.last_arrival_s = arrival_s
        for limit in LAG_LIMITS:
            # The severe limit ignores the drift allowance, which could otherwise hide a slowly growing backlog.
            lag_s = self.uncorrected_lag_s if limit is SEVERE_LAG else self.lag_s
            if lag_s - self.frame_interval_s > limit.lag_s:  # A parser may buffer one frame on any connection.
                self.exceeded_since.setdefault(limit, arrival_s)
            else:
                self.exceeded_since.pop(limit, None)
        return self.lag_s

    def mark_discontinuity(self) -> None:
        """Keep the current lag, and do not compare the next timestamp with the last."""
        self.last_timestamp_s = None

    def get_overdue_s(self, now_s: float) -> float | None:
        """Return how long ago the backlog became due to be dropped, or None if it is not due."""
        if not self.exceeded_since:
            return None
        overdue_s = max(now_s - since_s - limit.duration_s for limit, since_s in self.exceeded_since.items())
        return overdue_s if overdue_s >= 0 else None
