"""Detecting robots whose statuses announce alert messages that never arrive."""

from __future__ import annotations

import time
from typing import Callable, NamedTuple

from edgefer.hub.db.cursors import CursorComparison, OutboxKey
from edgefer.messaging.schema import STATUS_INTERVAL_S

GAP_TIMEOUT_S = 4 * STATUS_INTERVAL_S
GAP_EXPIRY_S = 3 * GAP_TIMEOUT_S  # A gap that no status confirms for this long starts again.
MAX_LISTED_ROBOTS = 5


class Gap(NamedTuple):
    """A cursor that has stayed at `sequence` although its outbox has later messages."""

    sequence: int
    first_seen_at: float
    last_seen_at: float


class GapTracker:
    """Reports each gap that persists for `GAP_TIMEOUT_S`. `clock` returns monotonic seconds."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._gaps: dict[OutboxKey, Gap] = {}

    def add_comparison(self, comparison: CursorComparison) -> None:
        """Start, extend or end the gap of the outbox in `comparison`."""
        key = OutboxKey(robot=comparison.receipt.robot, outbox_id=comparison.receipt.outbox_id)
        now = self._clock()
        gap = self._gaps.get(key)
        if not comparison.has_gap:
            self._gaps.pop(key, None)
        elif gap and gap.sequence == comparison.cursor_sequence and now - gap.last_seen_at < GAP_EXPIRY_S:
            self._gaps[key] = gap._replace(last_seen_at=now)
        else:
            self._gaps[key] = Gap(sequence=comparison.cursor_sequence, first_seen_at=now, last_seen_at=now)

    def get_errors(self) -> list[str]:
        """Return one message that names the robots with a persistent gap, or an empty list. It is thread-safe."""
        now = self._clock()
        robots = set()
        for key, gap in self._gaps.copy().items():
            is_persistent = gap.last_seen_at - gap.first_seen_at >= GAP_TIMEOUT_S
            if is_persistent and now - gap.last_seen_at < GAP_TIMEOUT_S:
                robots.add(key.robot)
        if not robots:
            return []
        names = ", ".join(sorted(robots)[:MAX_LISTED_ROBOTS])
        if len(robots) > MAX_LISTED_ROBOTS:
            names += " and others"
        return [
            f"Alerts from {names} are missing, and requests for them go unanswered. "
            "Install the current deploy/mosquitto.acl, and reload the broker."
        ]
