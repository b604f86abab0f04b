"""Notifications to systemd, and the delay between failed starts. Both do nothing outside the unit."""

from __future__ import annotations

import logging
import os
import socket
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

logger = logging.getLogger(__name__)

MAX_BACKOFF_S = 60
MAX_RECORDED_START_COUNT = 8
STABLE_RUN_S = 600  # A run that fails after this long resets the backoff.


def notify_systemd(**fields: object) -> None:
    """Send `fields` to NOTIFY_SOCKET, as sd_notify does. This neither blocks nor raises."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # The abstract namespace.
        address = "\0" + address[1:]
    message = "\n".join(f"{key}={' '.join(str(value).split())}" for key, value in fields.items())
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
        sender.sendto(message.encode(), socket.MSG_DONTWAIT, address)


@contextmanager
def restart_backoff() -> Iterator[None]:
    """Sleep on entry, exponentially longer after each failed run. systemd does this only from version 254."""
    path = Path(os.environ.get("RUNTIME_DIRECTORY", ""), "starts")
    if path.parent.name != "edgefer":
        yield
        return
    start_times = [float(line) for line in path.read_text().split()] if path.exists() else []
    if start_times and time.monotonic() - start_times[-1] >= STABLE_RUN_S:
        start_times = []
    start_times = start_times[-MAX_RECORDED_START_COUNT:]
    path.write_text("\n".join(map(str, [*start_times, time.monotonic()])))
    if delay_s := min(2 ** len(start_times) - 1, MAX_BACKOFF_S):
        logger.warning(f"The last {len(start_times)} starts failed. Waiting {delay_s} s.")
        time.sleep(delay_s)
    yield
    path.unlink()
