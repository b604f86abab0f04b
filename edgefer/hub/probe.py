"""Verifying, by a round trip through the broker, that the hub receives messages.

A broker may grant a subscription and then deliver nothing, as Mosquitto does when its access list denies reading.
"""

from __future__ import annotations

import math
import re
import time
import uuid
from contextlib import suppress
from typing import Callable

import msgspec

from edgefer.errors import DeliveryError
from edgefer.messaging.mqtt import IncomingMessage, MqttClient, PublishDeniedError
from edgefer.messaging.schema import NAME_PATTERN, SCHEMA, STATUS_INTERVAL_S, HubError, build_topic
from edgefer.utils.concurrency import BackgroundLoop

PROBE_INTERVAL_S = STATUS_INTERVAL_S
PROBE_TIMEOUT_S = 3.0  # Also the retry interval until the first round trip.
RECEIVE_TIMEOUT_S = 2 * PROBE_INTERVAL_S + PROBE_TIMEOUT_S
MAX_ROBOT_MESSAGE_AGE_S = PROBE_INTERVAL_S + 2
SCHEDULE_INTERVAL_S = 0.25
MAX_ERROR_LENGTH = 400
PROBE_PREFIX = b'{"probe":'


class SubscriptionProbe:
    """Publishes probes to `edgefer/USER/probe`, and any ingestion error to `edgefer/USER/hub`.

    If the access list denies `probe`, robots' messages verify the subscription. While none arrive, probes go to
    `edgefer/USER/summary`, which every user may write. `get_ingest_error` returns the ingestor's own error, or None.
    """

    def __init__(self, client: MqttClient, get_ingest_error: Callable[[], str | None]) -> None:
        self._client = client
        self._get_ingest_error = get_ingest_error
        self._topic_user = client.username if re.match(NAME_PATTERN, client.username) else "hub"
        self._connected_at = time.monotonic()
        self._probed_at = self._connected_at
        self._verified_at: float | None = None
        self._robot_message_at = -math.inf
        self._is_probe_denied = False
        self._loop = BackgroundLoop("probe", self._probe_if_due, SCHEDULE_INTERVAL_S)

    def start(self) -> None:
        """Start probing in the background."""
        self._loop.start()

    def handle_connect(self) -> None:
        """Subscribe on a new connection, and probe it immediately."""
        self._connected_at = time.monotonic()
        self._verified_at = None
        self._robot_message_at = -math.inf
        self._client.subscribe(build_topic(self._topic_user, "probe"), 0)
        self._probed_at = -math.inf
        self._loop.trigger()

    def handle_message(self, message: IncomingMessage) -> bool:
        """Record that `message` arrived, and return whether it is a probe."""
        now = time.monotonic()
        is_fallback_probe = message.topic.endswith("/summary") and message.payload.startswith(PROBE_PREFIX)
        is_probe = message.topic.endswith("/probe") or is_fallback_probe
        if is_probe or self._is_probe_denied:
            self._verified_at = now
        if not is_probe:
            self._robot_message_at = now
        return is_probe

    def get_error(self) -> str | None:
        """Return why the subscription is not known to work, or None."""
        if self._has_timed_out():
            return (
                f"The broker {self._client.address} delivers nothing to the user '{self._client.username}'. "
                "Let that user read edgefer/# in the broker's access list."
            )
        return "The subscription is not yet verified." if self._verified_at is None else None

    def close(self) -> None:
        """Stop probing. It does not wait, since a probe may block until the client is closed."""
        self._loop.request_stop()

    def _has_timed_out(self) -> bool:
        verified_at = self._verified_at
        if verified_at is None:
            return time.monotonic() - self._connected_at > PROBE_TIMEOUT_S
        return time.monotonic() - verified_at > RECEIVE_TIMEOUT_S

    def _probe_if_due(self) -> None:
        interval_s = PROBE_TIMEOUT_S if self._verified_at is None else PROBE_INTERVAL_S
        if time.monotonic() - self._probed_at < interval_s:
            return
        self._probed_at = time.monotonic()
        with suppress(DeliveryError):  # `get_error` reports the missing round trip.
            self._send_probe()
        error = self._get_ingest_error()
        if not error and self._has_timed_out():
            error = self.get_error()
        if error:
            payload = msgspec.json.encode(HubError(schema=SCHEMA, error=error[:MAX_ERROR_LENGTH]))
            self._client.publish_unacknowledged(build_topic(self._topic_user, "hub"), payload)

    def _send_probe(self) -> None:
        payload = msgspec.json.encode({"probe": uuid.uuid4().hex})
        try:
            self._client.publish(build_topic(self._topic_user, "probe"), payload)
            self._is_probe_denied = False
        except PublishDeniedError:
            self._is_probe_denied = True
            if time.monotonic() - self._robot_message_at <= MAX_ROBOT_MESSAGE_AGE_S:
                self._verified_at = self._robot_message_at
                return
            fallback_topic = build_topic(self._topic_user, "summary")
            self._client.subscribe(fallback_topic, 0)  # A shared subscription may deliver it to another hub.
            self._client.publish(fallback_topic, payload)
