"""Applying context messages so that the newest command wins.

MQTT does not date a message. One that arrives live is the newest. One from the session's queue, or the retained one,
may be older than a command that is already applied. Where the order is unknown, the applied command stays, except
that a privacy pause is always accepted.
"""

from __future__ import annotations

import hashlib
import logging
import threading
import time
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Callable

import msgspec
from msgspec.structs import replace

from edgefer.errors import InputError
from edgefer.messaging.mqtt import IncomingMessage, MqttClient
from edgefer.messaging.schema import ContextMessage, build_topic
from edgefer.messaging.wire import decode_message
from edgefer.service.context_store import ContextStore, Entry, Key
from edgefer.utils.concurrency import BackgroundLoop

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.1
LIVE_DELAY_S = 1.0  # If a round trip to the broker takes longer, even a live message may predate a local command.
MAX_HISTORY_LENGTH = 1000
MAX_PENDING_EVENTS = 5000
NOTICE_DURATION_S = 600


def append_digest(digests: tuple[str, ...], digest: str) -> tuple[str, ...]:
    """Return `digests` with `digest` last and only once, limited to the newest `MAX_HISTORY_LENGTH`."""
    return (*(other for other in digests if other != digest), digest)[-MAX_HISTORY_LENGTH:]


def is_pause(entry: Entry) -> bool:
    """Return whether `entry` starts a privacy pause."""
    return entry.field == "paused" and bool(entry.value)


def is_resume(entry: Entry) -> bool:
    """Return whether `entry` ends a privacy pause."""
    return entry.field == "paused" and not entry.value


class ContextReceiver:
    """Owns `store` once started: its thread polls the file, applies messages, and acknowledges them once stored."""

    def __init__(self, store: ContextStore, client: MqttClient | None, robot: str) -> None:
        self.topic = build_topic(robot, "context")
        self.is_synchronised = threading.Event()  # Set once the first connection's backlog is applied.
        self._store = store
        self._client = client
        self._barrier_topic = build_topic(robot, "receipt")
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._unacknowledged: list[IncomingMessage] = []
        self._connection_count = 0
        self._is_reading_backlog = True
        self._is_barrier_pending = False
        self._newer_than_retained: set[Key] = set()
        self._file_error: str | None = None
        self._subscription_error: str | None = None
        self._notice: str | None = None
        self._notice_at = 0.0
        self._loop = BackgroundLoop("context", self._process_events)

    def start(self) -> None:
        """Start the thread that owns the store."""
        self._loop.start()

    def handle_connect(self, session_present: bool) -> None:
        """Subscribe. For the network thread."""
        self._events.put(partial(self._begin_connection, session_present))
        self._request_barrier()

    def handle_message(self, message: IncomingMessage) -> None:
        """Queue `message`. For the network thread."""
        if message.packet_id or self._events.qsize() < MAX_PENDING_EVENTS:  # The broker limits those at QoS 1.
            self._events.put(partial(self._apply_message, message))

    def get_errors(self) -> list[str]:
        """Return the current errors of the context file and of the subscription."""
        return [error for error in (self._file_error, self._subscription_error) if error]

    def get_notices(self) -> list[str]:
        """Return why the last message was rejected or ignored, if it was."""
        notice = self._notice
        return [notice] if notice and time.monotonic() - self._notice_at < NOTICE_DURATION_S else []

    def close(self) -> None:
        """Stop the thread. Messages that are not yet stored stay unacknowledged at the broker."""
        self._loop.request_stop()
        self._events.put(lambda: None)  # Ends the wait for an event.
        self._loop.stop(LIVE_DELAY_S)

    def _process_events(self) -> None:
        events = []
        with suppress(Empty):
            events.append(self._events.get(timeout=POLL_INTERVAL_S))
            events += [self._events.get_nowait() for _ in range(self._events.qsize())]
        file_error = self._reload_store()
        for event in events:
            self._newer_than_retained.update(entry.key for entry in self._get_local_entries())
            event()
        try:
            self._store.save()
        except OSError as error:
            file_error = f"The context cannot be stored ({error.strerror}), so a restart would lose it."
        else:
            while self._unacknowledged:
                self._unacknowledged.pop(0).acknowledge()
        self._file_error = file_error
        needs_barrier = self._store.history.unclassified or self._get_local_entries()
        if needs_barrier and not self._is_barrier_pending and self._client and self._client.is_connected:
            self._is_barrier_pending = True
            self._request_barrier()

    def _reload_store(self) -> str | None:
        try:
            self._store.reload()
        except InputError as error:
            return str(error)
        except OSError as error:
            return f"Cannot read {self._store.path}: {error.strerror}. Check its permissions."
        return None

    def _get_local_entries(self) -> list[Entry]:
        return [entry for entry in self._store.entries.values() if entry.is_local]

    def _request_barrier(self) -> None:
        """Subscribe again, which fetches the retained message. The second SUBACK follows every older message."""
        if self._client:
            finish = partial(self._pass_barrier, self._get_local_entries(), self._store.history.unclassified)
            self._client.subscribe(self.topic, 1, self._record_subscription)
            self._client.subscribe(self._barrier_topic, 0, lambda _: self._events.put(finish))

    def _record_subscription(self, granted: bool) -> None:
        error = f"The broker denies the subscription to {self.topic}. Check its access list."
        self._subscription_error = None if granted else error

    def _begin_connection(self, session_present: bool) -> None:
        self._connection_count += 1
        self._is_reading_backlog = True
        self._is_barrier_pending = True
        self._newer_than_retained = set()
        if not session_present:  # Packet IDs start again.
            self._store.history = replace(self._store.history, dequeued=())

    def _pass_barrier(self, local_entries: list[Entry], classified: tuple[str, ...]) -> None:
        """Record that every message from now on is newer than `local_entries`."""
        store = self._store
        store.set_entries(replace(entry, is_local=False) for entry in local_entries if entry in store.entries.values())
        unclassified = tuple(digest for digest in store.history.unclassified if digest not in classified)
        store.history = replace(store.history, unclassified=unclassified)
        self._is_reading_backlog = False
        self._is_barrier_pending = False
        self.is_synchronised.set()

    def _apply_message(self, message: IncomingMessage) -> None:
        if message.packet_id:
            self._unacknowledged.append(message)
        if not message.payload:  # It only deletes the retained message.
            return
        history = self._store.history
        digest = hashlib.sha256(message.payload).hexdigest()[:16]
        is_repeat = self._is_repeat(message, digest)
        self._record_message(message, digest)
        if message.retained and (digest == history.retained or digest in history.unclassified):
            return
        is_live = not message.retained and not self._is_reading_backlog
        try:
            decoded = decode_message(message.payload, ContextMessage)
            issued_at = message.received_at if is_live else None
            if decoded.at:
                issued_at = min(decoded.at.timestamp(), message.received_at)
            entries = self._store.create_entries(decoded.to_context(), issued_at)
        except (ValueError, msgspec.ValidationError) as error:
            self._report_notice(f"A context was rejected: {error}")
            return

        if message.retained and is_repeat and self._connection_count > 1:
            accepted = []  # The broker has restarted from an older save.
        else:
            is_dated = decoded.at is not None
            accepted = [entry for entry in entries if self._is_newest(entry, message, is_dated, is_repeat)]
        self._notice = None
        ignored = {entry.field for entry in entries if entry not in accepted and self._is_change(entry)}
        if ignored:
            self._report_notice(
                f"A context's {', '.join(sorted(ignored))} was ignored, since it may be older than the last command. "
                "If it is not, publish it again."
            )
        self._newer_than_retained.update(entry.key for entry in accepted if not message.retained)
        if is_live and not decoded.at and history.seen[-1:] == (digest,) and not any(map(self._is_change, entries)):
            self._store.history = history  # A publisher that repeats its state causes no write.
        else:
            self._store.set_entries(accepted)

    def _is_repeat(self, message: IncomingMessage, digest: str) -> bool:
        history = self._store.history
        if message.retained:
            return digest in history.seen
        return self._is_reading_backlog and f"{digest}:{message.packet_id}" in history.dequeued

    def _record_message(self, message: IncomingMessage, digest: str) -> None:
        history = self._store.history
        if not (message.retained and digest in history.seen):
            history = replace(history, seen=append_digest(history.seen, digest))
        if message.retained:
            history = replace(history, retained=digest)
        else:
            history = replace(history, unclassified=append_digest(history.unclassified, digest))
            if self._is_reading_backlog and message.packet_id:
                history = replace(history, dequeued=append_digest(history.dequeued, f"{digest}:{message.packet_id}"))
        self._store.history = history

    def _is_newest(self, entry: Entry, message: IncomingMessage, is_dated: bool, is_repeat: bool) -> bool:
        """Return whether `entry`, from `message`, replaces the stored one."""
        current = self._store.entries.get(entry.key)
        is_live = not message.retained and not self._is_reading_backlog
        if current is None or (is_live and is_pause(entry)):
            return True
        is_ordered = is_dated and current.issued_at is not None
        if is_ordered and (entry.issued_at or 0) < (current.issued_at or 0):
            return False
        if is_pause(entry):
            return True
        if is_repeat and (is_resume(entry) or not message.retained):
            return False
        if is_ordered and not is_resume(entry):  # A wrong clock must not end a pause.
            return True
        if message.retained:
            return entry.key not in self._newer_than_retained
        return not current.is_local or (is_live and abs(message.received_at - (current.issued_at or 0)) < LIVE_DELAY_S)

    def _is_change(self, entry: Entry) -> bool:
        current = self._store.entries.get(entry.key)
        return current is None or bool(current.value != entry.value)

    def _report_notice(self, notice: str) -> None:
        self._notice = notice
        self._notice_at = time.monotonic()
        logger.warning(notice)
