"""The wall clock, which a board may not have set yet. It only labels events: durations never come from it."""

from __future__ import annotations

from datetime import datetime, timezone

from edgefer.utils.concurrency import BackgroundLoop
from edgefer.utils.system_info import read_command_output

POLL_INTERVAL_S = 30


def get_utc_now() -> datetime:
    """Return the wall-clock time, in UTC."""
    return datetime.now(timezone.utc)


class ClockWatcher:
    """Polls `timedatectl` until it reports that the clock is synchronised."""

    def __init__(self) -> None:
        self.is_synchronised = False
        self._loop = BackgroundLoop("clock", self._poll_clock, POLL_INTERVAL_S)
        self._loop.start()

    def close(self) -> None:
        """Stop polling."""
        self._loop.request_stop()

    def _poll_clock(self) -> None:
        # The unit's SystemCallFilter forbids adjtimex.
        output = read_command_output("timedatectl", "show", "--value", "-p", "NTPSynchronized")
        if output.strip() == "yes":
            self.is_synchronised = True
            self.close()
