"""Log output: one line per record on stderr, with journald priorities under systemd."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from contextlib import contextmanager
from typing import Iterator

from edgefer.utils.stdio import escape_control_characters

PACKAGE_LOGGER = logging.getLogger("edgefer")
CLEAR_STATUS_LINE = "\r\x1b[K"
SYSLOG_PRIORITY_BY_LEVEL = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6}
SYSLOG_DEBUG_PRIORITY = 7


def is_stderr_journal() -> bool:
    """Return whether stderr is the stream that JOURNAL_STREAM names. A redirected child inherits the variable too."""
    try:
        status = os.fstat(sys.stderr.fileno())
    except (AttributeError, OSError, ValueError):  # stderr is None, closed or in memory.
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def get_syslog_priority(level: int) -> int:
    """Return the syslog priority of a `logging` level."""
    for min_level, priority in SYSLOG_PRIORITY_BY_LEVEL.items():
        if level >= min_level:
            return priority
    return SYSLOG_DEBUG_PRIORITY


def format_traceback(error: BaseException) -> list[str]:
    """Return the lines of the stack traces of `error` and of the exceptions behind it, even suppressed ones.

    Exception messages are omitted, since a dependency's may contain a URL with a password.
    """
    lines: list[str] = []
    visited_ids = set()
    current: BaseException | None = error
    while current is not None and id(current) not in visited_ids:
        visited_ids.add(id(current))
        heading = "Caused by" if lines else "Traceback of"
        lines.append(f"{heading} {type(current).__qualname__} (most recent call last):")
        lines += "".join(traceback.format_tb(current.__traceback__)).splitlines()
        current = current.__cause__ or current.__context__
    return lines


class ConsoleHandler(logging.Handler):
    """Writes each record as one line on the current `sys.stderr`, with control characters escaped.

    `with_tracebacks` adds the traceback of a record that has one. `with_priorities` starts each line with `<N>`,
    which journald reads as its priority.
    """

    def __init__(self, with_tracebacks: bool, with_priorities: bool) -> None:
        super().__init__()
        self._with_tracebacks = with_tracebacks
        self._with_priorities = with_priorities

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self._format_line(record.levelno, " ".join(record.getMessage().splitlines()))
            if self._with_tracebacks and record.exc_info and record.exc_info[1]:
                text += "".join(self._format_line(logging.DEBUG, line) for line in format_traceback(record.exc_info[1]))
            sys.stderr.write(CLEAR_STATUS_LINE + text if sys.stderr.isatty() else text)
        except Exception:
            self.handleError(record)

    def _format_line(self, level: int, message: str) -> str:
        prefix = f"<{get_syslog_priority(level)}>" if self._with_priorities else ""
        return f"{prefix}edgefer: {escape_control_characters(message)}\n"


class MessageCollector(logging.Handler):
    """Appends the text of each warning and error to `messages`."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def attach_handler(handler: logging.Handler) -> Iterator[None]:
    """Send edgefer's log records to `handler` inside the block."""
    PACKAGE_LOGGER.addHandler(handler)
    try:
        yield
    finally:
        PACKAGE_LOGGER.removeHandler(handler)


def configure_logging(level: int = logging.INFO) -> None:
    """Print edgefer's records of `level` and above on stderr. Only a program's entry point calls this.

    Dependencies' loggers keep their own levels, since their debug records may contain credentials.
    """
    handler = ConsoleHandler(with_tracebacks=level <= logging.DEBUG, with_priorities=is_stderr_journal())
    PACKAGE_LOGGER.handlers = [handler]
    PACKAGE_LOGGER.propagate = False  # Some dependencies add a root handler, which would repeat each line.
    PACKAGE_LOGGER.setLevel(level)
