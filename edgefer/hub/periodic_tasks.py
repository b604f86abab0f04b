"""The hub's periodic tasks, and their scheduler."""

from __future__ import annotations

import logging
import time
from functools import partial
from typing import Callable

import sqlalchemy as sa

from edgefer.hub.db.connection import get_error_cause
from edgefer.hub.db.robots import update_name_conflicts, update_offline_alerts
from edgefer.hub.ingest import MessageIngestor
from edgefer.messaging.schema import STATUS_INTERVAL_S
from edgefer.utils.concurrency import BackgroundLoop

logger = logging.getLogger(__name__)


class PeriodicTasks:
    """Runs each task on its own thread. A task that raises is reported by `get_errors` until it next succeeds."""

    def __init__(self) -> None:
        self._errors: dict[str, str] = {}
        self._loops: list[BackgroundLoop] = []

    def start_task(self, name: str, task: Callable[[], None], interval_s: float) -> None:
        """Call `task` every `interval_s`, starting after one interval. `name` identifies it in error messages."""
        loop = BackgroundLoop(name, partial(self._run_task, name, task), interval_s, delay_first=True)
        self._loops.append(loop)
        loop.start()

    def get_errors(self) -> list[str]:
        """Return a message for each task whose last run raised."""
        return list(self._errors.copy().values())

    def close(self) -> None:
        """Stop every task, and wait for those that are running."""
        for loop in self._loops:
            loop.request_stop()
        for loop in self._loops:
            loop.stop()

    def _run_task(self, name: str, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            self._errors[name] = f"{name} failed. {get_error_cause(error)}"
        else:
            self._errors.pop(name, None)


class ErrorLogger:
    """Logs each message of `get_errors` once when it appears, and logs the recovery when none is left."""

    def __init__(self, get_errors: Callable[[], list[str]]) -> None:
        self._get_errors = get_errors
        self._previous_errors: set[str] = set()

    def log_new_errors(self) -> None:
        """Log what has changed since the previous call."""
        errors = set(self._get_errors())
        for error in sorted(errors - self._previous_errors):
            logger.error(error)
        if self._previous_errors and not errors:
            logger.info("The hub has recovered.")
        self._previous_errors = errors


class RobotMonitor:
    """Raises and clears the alerts about robots themselves: `robot_silent` and `name_conflict`."""

    def __init__(self, database: sa.Engine, ingestor: MessageIngestor) -> None:
        self._database = database
        self._ingestor = ingestor
        self._checked_at = time.monotonic()
        self._healthy_since = self._checked_at

    def check_robots(self) -> None:
        """Update the alerts. A robot's timeout counts only the time in which this hub could receive."""
        now = time.monotonic()
        was_suspended = now - self._checked_at > STATUS_INTERVAL_S
        if self._ingestor.get_error() or was_suspended:
            self._healthy_since = now
        self._checked_at = now
        receiving_duration_s = now - max(self._healthy_since, self._ingestor.receiving_since)
        update_offline_alerts(self._database, receiving_duration_s)
        update_name_conflicts(self._database)
