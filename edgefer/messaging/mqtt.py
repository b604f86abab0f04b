"""An MQTT 5 client that reconnects automatically."""

from __future__ import annotations

import socket
import ssl
import threading
import time
from functools import partial
from typing import Any, Callable, NamedTuple
from urllib.parse import unquote

from paho.mqtt.client import Client, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

from edgefer.errors import DeliveryError, InputError
from edgefer.messaging.config import BrokerConfig
from edgefer.messaging.delivery_worker import UnreachableError
from edgefer.utils.concurrency import BackgroundLoop
from edgefer.utils.files import read_secret
from edgefer.utils.urls import redact_url, split_url

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
KEEP_ALIVE_S = 10
CONNECT_TIMEOUT_S = 1.0
ACKNOWLEDGEMENT_TIMEOUT_S = 30.0
MIN_RECONNECT_DELAY_S = 0.25
MAX_RECONNECT_DELAY_S = 2.0
STABLE_CONNECTION_S = 5.0
UNSTABLE_CONNECTION_COUNT = 3
RECEIVE_MAXIMUM = 1000  # Mosquitto's default queue length, so that it sends a whole queue before any SUBACK.
NO_MATCHING_SUBSCRIBERS = 0x10
SESSION_NEVER_EXPIRES = 0xFFFFFFFF
PACKET_OVERHEAD_BYTES = 8


class PublishDeniedError(DeliveryError):
    """The broker's PUBACK has a failure reason code."""


class IncomingMessage(NamedTuple):
    """A received message. `acknowledge` must be called once it is stored; until then the broker keeps it."""

    topic: str
    payload: bytes
    retained: bool
    received_at: float
    packet_id: int = 0  # 0 at QoS 0.
    acknowledge: Callable[[], object] = lambda: None


def create_tls_context(broker: BrokerConfig) -> ssl.SSLContext:
    """Return a context that verifies the broker. Raise `InputError` if a file of `broker` cannot be loaded."""
    try:
        context = ssl.create_default_context(cafile=broker.ca_file)
        if broker.cert_file:
            context.load_cert_chain(broker.cert_file, broker.key_file, password="")
    except OSError as error:
        raise InputError(f"Cannot load the broker's ca_file, cert_file or key_file: {error}. Check them.") from None
    return context


class MqttClient:
    """Holds a persistent session, so the broker queues QoS 1 messages while this client is offline.

    Each connection uses a new paho client. paho would otherwise send every unacknowledged message again on
    reconnecting, and one that makes the broker disconnect would block all others.
    """

    def __init__(self, broker: BrokerConfig) -> None:
        """Validate `broker`, and raise `InputError` if it is inconsistent. Nothing is opened until `start`."""
        self.url = split_url(broker.url or "", tuple(DEFAULT_PORTS))
        self.address = redact_url(broker.url or "")
        self.username = broker.username or unquote(self.url.username or "")
        self._password = read_secret(broker.password_file) if broker.password_file else unquote(self.url.password or "")
        if self._password and not self.username:
            raise InputError(f"The broker {self.address} has a password but no username. Set username.")
        self._tls_context = create_tls_context(broker) if self.url.scheme == "mqtts" else None
        if not self._tls_context and (broker.ca_file or broker.cert_file):
            raise InputError(f"ca_file or cert_file is set, but {self.address} does not use TLS. Use an mqtts:// URL.")

        # The callbacks run on the network thread. `on_connect` gets whether the broker had kept the session.
        self.on_connect: Callable[[bool], None] = lambda session_present: None
        self.on_message: Callable[[IncomingMessage], None] = lambda message: None
        self.sent_bytes = 0
        self.is_connecting = True  # Until the first attempt has succeeded or failed.
        self._error = f"Not yet connected to the broker {self.address}."
        self._client: Client | None = None  # While connected.
        self._publish_replies: dict[int, Any] = {}
        self._abandoned_packet_ids: set[int] = set()
        self._subscribe_callbacks: dict[int, Callable[[bool], None]] = {}
        self._connected_at: float | None = None
        self._short_connection_count = 0
        self._condition = threading.Condition()
        self._reconnect_delay_s = MIN_RECONNECT_DELAY_S

    def start(self, client_id: str, will: tuple[str, bytes] | None = None) -> None:
        """Connect in the background. `will` is the topic and payload of the retained last will."""
        self._loop = BackgroundLoop("mqtt", partial(self._connect_with_backoff, client_id, will))
        self._loop.start()

    @property
    def is_connected(self) -> bool:
        return self._client is not None

    def get_error(self) -> str | None:
        """Return why the broker cannot be used, or None."""
        connected_at = self._connected_at
        is_stable = connected_at is not None and time.monotonic() - connected_at > STABLE_CONNECTION_S
        if self._short_connection_count >= UNSTABLE_CONNECTION_COUNT and not is_stable:
            return (
                f"The broker {self.address} keeps closing the connection. "
                "Another client may have the same name or username: make each unique."
            )
        return None if self.is_connected else self._error

    def subscribe(
        self, pattern: str, qos: int, on_reply: Callable[[bool], None] = lambda granted: None, no_local: bool = False
    ) -> None:
        """Subscribe on the current connection, if any. `on_reply` gets whether the broker granted it."""
        with self._condition:
            if self._client:
                _, packet_id = self._client.subscribe(pattern, options=SubscribeOptions(qos, noLocal=no_local))
                if packet_id is not None:
                    self._subscribe_callbacks[packet_id] = on_reply

    def publish_unacknowledged(self, topic: str, payload: bytes) -> None:
        """Publish at QoS 0, if connected."""
        if client := self._client:
            self.sent_bytes += len(topic) + len(payload) + PACKET_OVERHEAD_BYTES
            packet_id = client.publish(topic, payload).mid
            with self._condition:
                if self._client is client:
                    self._pop_reply(packet_id)

    def wait_until_connected(self) -> Client:
        """Return the connected paho client, or raise `UnreachableError` after `CONNECT_TIMEOUT_S`."""
        with self._condition:
            if client := self._condition.wait_for(lambda: self._client, CONNECT_TIMEOUT_S):
                return client
        raise UnreachableError(self.get_error() or self._error)

    def publish(self, topic: str, payload: bytes, retain: bool = False) -> bool:
        """Publish at QoS 1 and wait for the PUBACK. Return False if the broker reports no matching subscriber.

        Raises:
            UnreachableError: There is no connection.
            PublishDeniedError: The broker rejected the message.
            DeliveryError: No PUBACK arrived.
        """
        client = self.wait_until_connected()
        self.sent_bytes += len(topic) + len(payload) + PACKET_OVERHEAD_BYTES
        packet_id = client.publish(topic, payload, qos=1, retain=retain).mid
        with self._condition:
            self._condition.wait_for(
                lambda: self._client is not client or packet_id in self._publish_replies, ACKNOWLEDGEMENT_TIMEOUT_S
            )
            reply = self._pop_reply(packet_id) if self._client in (client, None) else None
        if reply is None:
            raise DeliveryError(f"The broker {self.address} did not acknowledge a message on {topic}.")
        if reply.is_failure:
            raise PublishDeniedError(f"The broker rejected a message on {topic}: {reply}. Check its access list.")
        return bool(reply.value != NO_MATCHING_SUBSCRIBERS)

    def close(self) -> None:
        """Disconnect, and stop reconnecting. The broker keeps the session."""
        with self._condition:
            client = self._client
            self._loop.request_stop()
        if client:  # Otherwise, waiting could take as long as a connection attempt.
            client.disconnect()
            self._loop.stop(CONNECT_TIMEOUT_S)

    def _pop_reply(self, packet_id: int) -> Any:
        """Return the reply to `packet_id`. If it has not arrived, return None and discard it when it does."""
        if packet_id not in self._publish_replies:
            self._abandoned_packet_ids.add(packet_id)
        return self._publish_replies.pop(packet_id, None)

    def _connect_with_backoff(self, client_id: str, will: tuple[str, bytes] | None) -> None:
        """Run one connection until it ends, then wait for the reconnect delay."""
        self._run_connection(self._create_client(client_id, will))
        self.is_connecting = False
        connected_at = self._connected_at
        self._connected_at = None
        if connected_at is None:
            self._short_connection_count = 0
        elif time.monotonic() - connected_at < STABLE_CONNECTION_S:
            self._short_connection_count += 1
        else:
            self._short_connection_count = 0
            self._reconnect_delay_s = MIN_RECONNECT_DELAY_S
        self._loop.wait_for_stop(self._reconnect_delay_s)
        self._reconnect_delay_s = min(2 * self._reconnect_delay_s, MAX_RECONNECT_DELAY_S)

    def _create_client(self, client_id: str, will: tuple[str, bytes] | None) -> Client:
        client = Client(
            CallbackAPIVersion.VERSION2, client_id, protocol=MQTTv5, reconnect_on_failure=False, manual_ack=True
        )
        if self.username:
            client.username_pw_set(self.username, self._password or None)
        if self._tls_context:
            client.tls_set_context(self._tls_context)
        if will:
            client.will_set(*will, qos=1, retain=True)
        client.on_socket_open = lambda _, __, opened: opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # type: ignore[attr-defined]
        client.on_socket_register_write = lambda *_: None  # Otherwise each publishing thread writes to the socket.
        client.on_connect = self._handle_connack
        client.on_publish = self._handle_puback
        client.on_subscribe = self._handle_suback
        client.on_message = self._handle_message
        return client

    def _run_connection(self, client: Client) -> None:
        """Connect, and return when the connection has failed or `close` was called."""
        properties = Properties(PacketTypes.CONNECT)
        properties.SessionExpiryInterval = SESSION_NEVER_EXPIRES
        properties.ReceiveMaximum = RECEIVE_MAXIMUM
        port = self.url.port or DEFAULT_PORTS[self.url.scheme]
        try:
            client.connect(self.url.hostname or "", port, KEEP_ALIVE_S, clean_start=False, properties=properties)
            while client.loop() == MQTTErrorCode.MQTT_ERR_SUCCESS:
                if self._loop.is_stopping:
                    client.disconnect()
        except Exception:  # Besides OSError, paho raises several types for a peer that does not implement MQTT.
            self._error = f"The broker {self.address} cannot be reached. Check its address and certificate."
        with self._condition:
            self._client = None
            self._condition.notify_all()
        if connection := client.socket():
            connection.close()

    def _handle_connack(self, client: Client, _: Any, flags: Any, reason: Any, __: Any) -> None:
        if reason.is_failure:
            self._error = f"The broker {self.address} rejected the connection: {reason}. Check the credentials."
            return
        with self._condition:
            self._client = client
            self._connected_at = time.monotonic()
            self._error = f"The connection to the broker {self.address} was lost."
            self._publish_replies.clear()
            self._abandoned_packet_ids.clear()
            self._subscribe_callbacks.clear()
            self.on_connect(flags.session_present)
            self.is_connecting = False
            self._condition.notify_all()

    def _handle_puback(self, _: Client, __: Any, packet_id: int, reason: Any, ___: Any) -> None:
        with self._condition:
            if packet_id in self._abandoned_packet_ids:
                self._abandoned_packet_ids.remove(packet_id)
            else:
                self._publish_replies[packet_id] = reason
                self._condition.notify_all()

    def _handle_suback(self, _: Client, __: Any, packet_id: int, reasons: list[Any], ___: Any) -> None:
        with self._condition:
            on_reply = self._subscribe_callbacks.pop(packet_id, None)
        if on_reply:
            on_reply(not reasons[0].is_failure)

    def _handle_message(self, client: Client, _: Any, message: MQTTMessage) -> None:
        def acknowledge() -> None:
            if self._client is client:  # A packet ID is valid only on its own connection.
                client.ack(message.mid, message.qos)

        incoming = IncomingMessage(
            topic=message.topic,
            payload=bytes(message.payload),
            retained=message.retain,
            received_at=time.time(),
            packet_id=message.mid,
            acknowledge=acknowledge,
        )
        self.on_message(incoming)
