"""Messages that await delivery, sent alerts that a hub may request again, and the alerts that are open.

Everything is served from memory. One thread writes the changes to an `OutboxFile`, so no caller waits for the disk.
"""

from __future__ import annotations

import bisect
import copy
import itertools
import sqlite3
import threading
import time
from collections import OrderedDict, deque
from contextlib import suppress
from pathlib import Path
from typing import Callable, Mapping, NamedTuple, Sequence

from msgspec.structs import replace

from edgefer.errors import OutputError
from edgefer.messaging.delivery_worker import DeliveryWorker
from edgefer.messaging.outbox_file import (
    ALERT_QUEUE,
    OPEN_ALERT_QUEUE,
    QUEUES,
    SUMMARY_QUEUE,
    OutboxFile,
    OutboxMessage,
    OutboxState,
    generate_id,
)
from edgefer.messaging.schema import Alert, Position, Receipt, Summary

MAX_SUMMARIES = 10_000  # A week of one camera's. Unsent alerts have no limit.
MAX_RETAINED_ALERTS = 50_000
MAX_REPLAYED_ALERTS = 500  # For one receipt: half of Mosquitto's default queue length.
REPLAY_MIN_AGE_S = 2.0  # A message that was sent more recently may be newer than the receipt.
STORAGE_TIMEOUT_S = 1.0  # A message that is not stored by then is sent from memory.
STORAGE_STALL_S = 5.0
MAINTENANCE_INTERVAL_S = 1.0
CLOCK_SAVE_INTERVAL_S = 600.0
STORAGE_ERRORS = (sqlite3.Error, OSError, UnicodeError)


class OutboxProgress(NamedTuple):
    """How far hubs have confirmed the numbered alerts."""

    outbox_id: str
    last_sequence: int
    last_id: str
    confirmed_sequence: int | None  # None if no hub has sent a receipt within the retention period.
    unconfirmed_s: float  # Since the oldest unconfirmed message was sent, or 0.


class Outbox:
    """The message queues of one robot.

    If the file cannot be written, it works from memory, reports the error, and stores everything once it can.
    """

    def __init__(self, path: Path | None, retention_s: float) -> None:
        """Load `path`, or store nothing if it is None. Sent alerts are kept for `retention_s` of running time.

        Raise `OutputError` if the file is locked, or has a newer format version.
        """
        self._file = OutboxFile(path) if path else None
        self._retention_s = retention_s
        self._condition = threading.Condition()
        self._state = OutboxState()
        self._clock_origin = time.monotonic()
        self._row_ids = itertools.count(1)
        self._queues: dict[str, OrderedDict[int, OutboxMessage]] = {queue: OrderedDict() for queue in QUEUES}
        self._by_sequence: dict[int, OutboxMessage] = {}  # `ALERT_QUEUE` by sequence, sent or not.
        self._sequences: list[int] = []  # Its keys, sorted.
        self._restored_alerts: list[Alert] = []
        self._workers: Mapping[str, DeliveryWorker[OutboxMessage]] = {}
        self._undispatched: deque[tuple[float, OutboxMessage]] = deque()  # With the time of insertion.
        self._unlogged: deque[Alert] = deque()
        self._changes: dict[int, OutboxMessage | None] = {}  # By row ID. None deletes the row.
        self._saved_state: OutboxState | None = None
        self._is_write_requested = True
        self._write_started_at: float | None = None
        self._write_error: str | None = None
        self._quarantine_error: str | None = None
        self._is_loaded = False
        self._closed = False
        self._thread: threading.Thread | None = None
        try:
            self._load()
        except STORAGE_ERRORS as error:
            self._set_write_error(error)
        self.instance_token = self._state.instance_token

    def start(self, workers: Mapping[str, DeliveryWorker[OutboxMessage]], on_stored: Callable[[Alert], None]) -> None:
        """Submit each queue's messages to its worker. `on_stored` gets each added alert after its write."""
        self._workers = workers
        self._on_stored = on_stored
        self._write_changes()
        self._thread = threading.Thread(target=self._run_writer, name="outbox", daemon=True)
        self._thread.start()

    def add_alert(self, alert: Alert, queues: Sequence[str]) -> None:
        """Add `alert` to each of `queues`, and update the open alerts in the same transaction."""
        with self._condition:
            for queue in queues:
                self._insert(OutboxMessage(row_id=next(self._row_ids), queue=queue, content=alert))
            if alert.event == "raised":
                self._insert(OutboxMessage(row_id=next(self._row_ids), queue=OPEN_ALERT_QUEUE, content=alert))
            else:
                for message in self.get_open_alerts():
                    if isinstance(message.content, Alert) and message.content.alert_id == alert.alert_id:
                        self._delete(message)
            self._unlogged.append(alert)
            self._request_write()

    def add_summary(self, summary: Summary) -> None:
        """Add `summary`, and delete the oldest past `MAX_SUMMARIES`."""
        with self._condition:
            self._insert(OutboxMessage(row_id=next(self._row_ids), queue=SUMMARY_QUEUE, content=summary))
            while len(self._queues[SUMMARY_QUEUE]) > MAX_SUMMARIES:
                _, oldest = self._queues[SUMMARY_QUEUE].popitem(last=False)
                self._delete(oldest)
                if SUMMARY_QUEUE in self._workers:
                    self._workers[SUMMARY_QUEUE].cancel(oldest)
            self._request_write()

    def mark_sent(self, message: OutboxMessage) -> None:
        """Delete `message`, or start its retention period if it is numbered."""
        with self._condition:
            if message.queue == ALERT_QUEUE:
                self._queues[ALERT_QUEUE].pop(message.row_id, None)
                message.sent_at_s = self._get_running_time_s()
                self._changes[message.row_id] = message
            else:
                self._delete(message)
            self._request_write()

    def apply_receipt(self, receipt: Receipt) -> list[OutboxMessage]:
        """Record a hub's receipt, and return the sent messages that the hub lacks."""
        with self._condition:
            state = self._state
            if receipt.outbox_id != state.outbox_id:
                return []
            now_s = self._get_running_time_s()
            if state.receipt_at_s < 0 or now_s - state.receipt_at_s > min(CLOCK_SAVE_INTERVAL_S, self._retention_s):
                state.receipt_at_s = now_s  # Not at every receipt, since each change costs a write.
            confirmed = self._by_sequence.get(receipt.sequence)
            if receipt.sequence > state.last_sequence or (confirmed and confirmed.content.id != receipt.id):
                # Sequence numbers were reused, after a failed write or in a copied file. Restart under a new ID.
                state.outbox_id = generate_id()
                state.confirmed_sequence = 0
                self._request_write()
                return []
            if receipt.sequence > state.confirmed_sequence:
                state.confirmed_sequence = receipt.sequence
                self._request_write()
            start = bisect.bisect_right(self._sequences, receipt.sequence)
            sequences = self._sequences[start : start + MAX_REPLAYED_ALERTS]
            missing = [self._by_sequence[sequence] for sequence in sequences]
            return [
                message
                for message in missing
                if message.sent_at_s is not None and now_s - message.sent_at_s > REPLAY_MIN_AGE_S
            ]

    def get_position(self, message: OutboxMessage) -> Position:
        """Return the position of a message of `ALERT_QUEUE`."""
        with self._condition:
            position = Position(outbox_id=self._state.outbox_id, sequence=message.sequence, id=message.content.id)
            if index := bisect.bisect_left(self._sequences, message.sequence):
                previous = self._by_sequence[self._sequences[index - 1]]
                return replace(position, previous_sequence=previous.sequence, previous_id=previous.content.id)
            return position

    def get_progress(self) -> OutboxProgress:
        """Return the last sequence number, and how far hubs have confirmed."""
        with self._condition:
            state = self._state
            now_s = self._get_running_time_s()
            last = self._by_sequence[self._sequences[-1]] if self._sequences else None
            has_hub = state.receipt_at_s >= 0 and now_s - state.receipt_at_s < self._retention_s
            index = bisect.bisect_right(self._sequences, state.confirmed_sequence)
            sent_at_s = self._by_sequence[self._sequences[index]].sent_at_s if index < len(self._sequences) else None
            return OutboxProgress(
                outbox_id=state.outbox_id,
                last_sequence=last.sequence if last else 0,
                last_id=last.content.id if last else "",
                confirmed_sequence=state.confirmed_sequence if has_hub else None,
                unconfirmed_s=0.0 if sent_at_s is None else now_s - sent_at_s,
            )

    def get_unsent(self, queue: str) -> list[OutboxMessage]:
        """Return the unsent messages of `queue`, oldest first."""
        with self._condition:
            return list(self._queues[queue].values())

    def get_open_alerts(self) -> list[OutboxMessage]:
        """Return the `raised` message of each alert that has not cleared."""
        return self.get_unsent(OPEN_ALERT_QUEUE)

    def pop_restored_alerts(self) -> list[Alert]:
        """Return, once, the alerts that an earlier run left open."""
        with self._condition:
            alerts = self._restored_alerts
            self._restored_alerts = []
            return alerts

    def count_unsent(self, queues: Sequence[str], timeout_s: float = 0) -> int:
        """Return how many messages of `queues` are unsent, after waiting up to `timeout_s` for all to be sent."""

        def count_messages() -> int:
            return sum(len(self._queues[queue]) for queue in queues)

        with self._condition:
            self._condition.wait_for(lambda: not count_messages(), timeout_s)
            return count_messages()

    def dispatch_overdue(self) -> None:
        """Submit the messages that have waited `STORAGE_TIMEOUT_S` for their write. Call it periodically."""
        self._dispatch(added_before=time.monotonic() - STORAGE_TIMEOUT_S)

    def get_errors(self) -> list[str]:
        """Return the current storage errors: a failed write, quarantined data, or a stalled write."""
        started_at = self._write_started_at
        errors = [self._write_error, self._quarantine_error]
        if started_at is not None and time.monotonic() - started_at > STORAGE_STALL_S:
            errors.append("A write to the outbox has stalled, so a restart would lose alerts. Check the disk.")
        return [error for error in errors if error]

    def close(self) -> None:
        """Write the remaining changes, waiting at most `STORAGE_STALL_S` for the disk."""
        with self._condition:
            self._closed = True
            self._request_write()
        if self._thread:
            self._thread.join(STORAGE_STALL_S)
        elif self._file:
            self._file.close()

    def _get_running_time_s(self) -> float:
        return time.monotonic() - self._clock_origin

    def _request_write(self) -> None:
        self._is_write_requested = True
        self._condition.notify_all()

    def _insert(self, message: OutboxMessage) -> None:
        if message.queue == ALERT_QUEUE:
            message.sequence = message.sequence or self._state.last_sequence + 1
            self._state.last_sequence = max(self._state.last_sequence, message.sequence)
            self._by_sequence[message.sequence] = message
            bisect.insort(self._sequences, message.sequence)
        if message.sent_at_s is None:
            self._queues[message.queue][message.row_id] = message
            self._undispatched.append((time.monotonic(), message))
        self._changes[message.row_id] = message

    def _delete(self, message: OutboxMessage) -> None:
        self._queues[message.queue].pop(message.row_id, None)
        self._changes[message.row_id] = None

    def _load(self) -> None:
        state, messages = self._file.load() if self._file else (None, [])
        with self._condition:
            is_late = self._write_error is not None  # Row IDs and sequences may already be in use in memory.
            if not is_late:
                self._state = state or self._state
                self._row_ids = itertools.count(max((message.row_id for message in messages), default=0) + 1)
                sent_times = [message.sent_at_s or 0 for message in messages]
                self._clock_origin -= max([self._state.running_time_s, *sent_times])
            for message in messages:
                if is_late:
                    message.row_id = next(self._row_ids)
                    message.sequence = 0
                    message.sent_at_s = message.sent_at_s and self._get_running_time_s()
                self._insert(message)
                if message.queue == OPEN_ALERT_QUEUE and isinstance(message.content, Alert):
                    self._restored_alerts.append(message.content)
            if not is_late:
                self._changes.clear()
            elif self._file:
                self._file.needs_rewrite = True
            self._is_loaded = True

    def _dispatch(self, added_before: float) -> None:
        with self._condition:
            while self._undispatched and self._undispatched[0][0] <= added_before:
                _, message = self._undispatched.popleft()
                if message.queue in self._workers and message.row_id in self._queues[message.queue]:
                    self._workers[message.queue].submit(message)

    def _delete_expired(self) -> None:
        """Delete sent alerts past the retention period or `MAX_RETAINED_ALERTS`, oldest first."""
        cutoff_s = self._get_running_time_s() - self._retention_s
        excess_count = len(self._sequences) - len(self._queues[ALERT_QUEUE]) - MAX_RETAINED_ALERTS
        expired: list[int] = []
        for sequence in self._sequences:
            sent_at_s = self._by_sequence[sequence].sent_at_s
            if sent_at_s is not None:
                if sent_at_s > cutoff_s and len(expired) >= excess_count:
                    break
                expired.append(sequence)
        for sequence in expired:
            self._delete(self._by_sequence.pop(sequence))
        if expired:
            self._sequences = list(filter(self._by_sequence.__contains__, self._sequences))

    def _run_writer(self) -> None:
        is_closing = False
        while not is_closing:
            with self._condition:
                self._condition.wait_for(lambda: self._is_write_requested, MAINTENANCE_INTERVAL_S)
                is_closing = self._closed
            self._write_changes()
        if self._file:
            self._file.close()

    def _write_changes(self) -> None:
        """Commit what has changed. Then, even if that failed, send and log the messages that it covered."""
        with self._condition:
            self._is_write_requested = False
            started_at = self._write_started_at = time.monotonic()
            alerts = self._unlogged
            self._unlogged = deque()
        try:
            if not self._is_loaded:
                self._load()
            self._commit()
            self._write_error = None
        except (*STORAGE_ERRORS, OutputError) as error:
            self._set_write_error(error)
        self._write_started_at = None
        for alert in alerts:
            with suppress(OSError):  # A closed or full log must not stop delivery.
                self._on_stored(alert)
        self._dispatch(added_before=started_at)
        self._check_quarantine()

    def _commit(self) -> None:
        file = self._file
        if file:
            file.check_path()
        with self._condition:
            self._delete_expired()
            changes = self._changes
            self._changes = {}
            if not file:
                return
            now_s = self._get_running_time_s()
            is_clock_due = bool(self._sequences) and now_s - self._state.running_time_s > CLOCK_SAVE_INTERVAL_S
            is_state_changed = self._state != self._saved_state
            if not (changes or file.needs_rewrite or is_clock_due or is_state_changed or self._closed):
                return
            self._state.running_time_s = now_s
            state = copy.copy(self._state)
            messages = [message for message in changes.values() if message]
            if file.needs_rewrite:
                unnumbered = (queue.values() for name, queue in self._queues.items() if name != ALERT_QUEUE)
                messages = list(itertools.chain(self._by_sequence.values(), *unnumbered))
            messages = [copy.copy(message) for message in messages]
        try:
            file.write(state, messages, [row_id for row_id, message in changes.items() if message is None])
        except BaseException:
            with self._condition:
                self._changes = {**changes, **self._changes}
            raise
        self._saved_state = state

    def _set_write_error(self, error: Exception) -> None:
        self._write_error = (
            f"The outbox cannot be written ({error}), so a restart would lose unsent alerts. "
            "Free space, or check the state directory's permissions."
        )

    def _check_quarantine(self) -> None:
        with suppress(OSError):
            paths = self._file.list_quarantined() if self._file else []
            if not paths:
                self._quarantine_error = None
            else:
                self._quarantine_error = (
                    f"The outbox was corrupt, so alerts may be lost. The corrupt data is quarantined in {paths[0]}. "
                    "Check the disk, then delete the *.corrupt-* files."
                )
