"""Ingesting messages from the broker into the database. A message is acknowledged only after it is stored."""

from __future__ import annotations

import time
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

import msgspec
import sqlalchemy as sa

from edgefer.hub.db.connection import get_error_cause
from edgefer.hub.db.messages import store_messages
from edgefer.hub.db.rejections import build_rejection_row, store_rejections
from edgefer.hub.gaps import GapTracker
from edgefer.hub.probe import SubscriptionProbe
from edgefer.messaging.config import BrokerConfig
from edgefer.messaging.mqtt import IncomingMessage, MqttClient
from edgefer.messaging.schema import build_topic
from edgefer.utils.concurrency import BackgroundLoop

MAX_BATCH_SIZE = 500
MAX_BACKLOG_SIZE = 20_000
QUEUE_TIMEOUT_S = 0.2
RETRY_DELAY_S = 0.5
SHARED_SUBSCRIPTION_PREFIX = "$share/edgefer-hubs/"
REPLAY_PATTERN = build_topic("+", "replay")
DATABASE_FAILURES = (
    sa.exc.OperationalError,
    sa.exc.InterfaceError,
    sa.exc.InternalError,
    sa.exc.ProgrammingError,
    sa.exc.TimeoutError,
)


def _is_database_failure(error: Exception) -> bool:
    """Return whether the database itself failed. Any other error is attributed to a message's content."""
    return isinstance(error, DATABASE_FAILURES) or type(error) is sa.exc.DatabaseError


class MessageIngestor:
    """Stores the messages that robots publish, and replies to their statuses with receipts.

    Args:
        database: Where messages are stored.
        broker: The broker to subscribe to.
        hub_name: Identifies this hub's persistent session at the broker.
        is_shared: Whether statuses and summaries are split between hubs by a shared subscription.

    Attributes:
        receiving_since: The monotonic time of the last connection or database failure.
    """

    def __init__(self, database: sa.Engine, broker: BrokerConfig, hub_name: str, is_shared: bool) -> None:
        self._database = database
        self._client_id = f"edgefer-hub-{hub_name}"
        self._client = MqttClient(broker)
        self._client.on_connect = self._handle_connect
        self._client.on_message = self._handle_message
        prefix = SHARED_SUBSCRIPTION_PREFIX if is_shared else ""
        self._qos_by_pattern = {
            # Never shared: the broker would queue an offline hub's alerts until that hub reconnected.
            build_topic("+", "alerts"): 1,
            REPLAY_PATTERN: 0,  # A lost replay is requested again.
            prefix + build_topic("+", "summary"): 1,
            # At QoS 0, statuses are not queued for an offline hub. Stale ones would show an offline robot as online.
            prefix + build_topic("+", "status"): 0,
        }
        self._denied_patterns: set[str] = set()
        self._backlog: SimpleQueue[IncomingMessage] = SimpleQueue()
        self._batch: list[IncomingMessage] = []  # Kept across iterations until it is stored.
        self._probe = SubscriptionProbe(self._client, self._get_local_error)
        self._gap_tracker = GapTracker()
        self._database_error: str | None = None
        self.receiving_since = time.monotonic()
        self._loop = BackgroundLoop("ingest", self._ingest_messages)

    def start(self) -> None:
        """Connect and ingest in the background."""
        self._loop.start()
        self._client.start(self._client_id)
        self._probe.start()

    def get_error(self) -> str | None:
        """Return why no new alert can be received or stored, or None."""
        return self._client.get_error() or self._get_local_error() or self._probe.get_error()

    def get_gap_errors(self) -> list[str]:
        """Return the errors for robots whose alerts stay missing."""
        return self._gap_tracker.get_errors()

    def close(self) -> None:
        """Finish the current batch, and disconnect. The broker redelivers unacknowledged messages."""
        self._loop.stop()
        self._probe.close()
        self._client.close()

    def _get_local_error(self) -> str | None:
        if denied_patterns := self._denied_patterns.copy():
            return f"The broker denies the subscription to {min(denied_patterns)}. Check its access list."
        return self._database_error

    def _handle_connect(self, _session_present: bool) -> None:
        self.receiving_since = time.monotonic()
        self._denied_patterns = set()
        for pattern, qos in self._qos_by_pattern.items():
            self._client.subscribe(pattern, qos, partial(self._handle_subscribe_reply, pattern))
        self._probe.handle_connect()

    def _handle_subscribe_reply(self, pattern: str, is_granted: bool) -> None:
        if not is_granted and pattern != REPLAY_PATTERN:  # Denied replays are an error only once there is a gap.
            self._denied_patterns.add(pattern)

    def _handle_message(self, message: IncomingMessage) -> None:
        if self._probe.handle_message(message):
            message.acknowledge()
        elif message.packet_id or self._backlog.qsize() < MAX_BACKLOG_SIZE:  # MQTT flow control bounds QoS 1.
            self._backlog.put(message)

    def _ingest_messages(self) -> None:
        """Fill one batch from the backlog, store it and acknowledge it."""
        with suppress(Empty):
            while len(self._batch) < MAX_BATCH_SIZE:
                self._batch.append(self._backlog.get(block=not self._batch, timeout=QUEUE_TIMEOUT_S))
        if not self._batch:
            return
        try:
            self._store_batch(self._batch)
        except sa.exc.SQLAlchemyError as error:
            self._database_error = f"The database cannot be written: {get_error_cause(error)}."
            self.receiving_since = time.monotonic()
            self._loop.wait_for_stop(RETRY_DELAY_S)
            return
        for message in self._batch:
            message.acknowledge()
        self._batch = []
        self._database_error = None

    def _store_batch(self, batch: list[IncomingMessage]) -> None:
        """Store `batch`, and publish receipts. A message that cannot be stored is found by bisection, and rejected."""
        try:
            with self._database.begin() as connection:
                comparisons = store_messages(connection, batch)
        except Exception as error:
            if _is_database_failure(error):
                raise
            if len(batch) == 1:
                self._reject_message(batch[0], f"it cannot be stored: {get_error_cause(error)}")
            else:
                middle = len(batch) // 2
                self._store_batch(batch[:middle])
                self._store_batch(batch[middle:])
            return
        for comparison in comparisons:
            self._gap_tracker.add_comparison(comparison)
            if comparison.needs_receipt:
                receipt = comparison.receipt
                self._client.publish_unacknowledged(build_topic(receipt.robot, "receipt"), msgspec.json.encode(receipt))

    def _reject_message(self, message: IncomingMessage, reason: str) -> None:
        row = build_rejection_row(message.topic, message.payload, message.received_at, reason)
        with self._database.begin() as connection:
            store_rejections(connection, [row])
