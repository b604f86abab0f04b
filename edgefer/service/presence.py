"""The robot's retained status at the broker, and the errors that other clients' messages reveal."""

from __future__ import annotations

import hashlib
import threading
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from edgefer.errors import DeliveryError
from edgefer.messaging.mqtt import IncomingMessage, MqttClient, PublishDeniedError
from edgefer.messaging.schema import SCHEMA, STATUS_INTERVAL_S, HubError, Status, build_topic
from edgefer.messaging.wire import decode_message, encode_status
from edgefer.utils.concurrency import BackgroundLoop
from edgefer.utils.system_info import read_system_file

REPORT_DURATION_S = 4 * STATUS_INTERVAL_S
SHUTDOWN_TIMEOUT_S = 2.0


def compute_instance(token: str, state_path: Path) -> str:
    """Return an ID that survives a restart. The serial number and path distinguish copies of one state directory."""
    serial_number = read_system_file("sys/firmware/devicetree/base/serial-number")
    return hashlib.sha256(ascii((token, serial_number, str(state_path.resolve()))).encode()).hexdigest()[:12]


class Presence:
    """Publishes the newest status on its own thread. Detects another robot with this name, and a failing hub."""

    def __init__(self, client: MqttClient, robot: str, instance: str) -> None:
        self._client = client
        self._robot = robot
        self._topic = build_topic(robot, "status")
        self._status = Status(schema=SCHEMA, robot=robot, online=True, instance=instance)
        self.will = self._topic, encode_status(replace(self._status, online=False))
        self._has_published = False
        self._publish_error: str | None = None
        self._conflict_until = 0.0
        self._hub_error = ""
        self._hub_error_until = 0.0
        self._offline_attempted = threading.Event()
        self._loop = BackgroundLoop("status", self._publish_newest_status, interval_s=None, delay_first=True)
        self._loop.start()

    def set_status(self, status: Status) -> None:
        """Publish `status` in the background. It replaces one that is not yet published."""
        self._status = status
        self._loop.trigger()

    def handle_connect(self) -> None:
        """Subscribe, and publish the status again. For the network thread."""
        self._client.subscribe(self._topic, 0, no_local=True)
        self._client.subscribe(build_topic("+", "hub"), 0)
        self._loop.trigger()

    def handle_message(self, message: IncomingMessage) -> None:
        """Process a status under this robot's name, or a `HubError`. For the network thread."""
        until = time.monotonic() + REPORT_DURATION_S
        with suppress(ValueError):
            if message.topic != self._topic:
                self._hub_error = decode_message(message.payload, HubError).error
                self._hub_error_until = until
                return
            status = decode_message(message.payload, Status)
            # Before this robot has published, a retained status or a last will may be its predecessor's.
            is_concurrent = self._has_published if message.retained else status.online
            if status.instance != self._status.instance and is_concurrent:
                if time.monotonic() > self._conflict_until:
                    self._loop.trigger()  # So that the other robot and the hub detect it too.
                self._conflict_until = until

    def get_errors(self) -> list[str]:
        """Return the current errors: a denied status, a name conflict, and a hub's own failure."""
        now = time.monotonic()
        errors = [self._publish_error] if self._publish_error else []
        if now < self._conflict_until:
            errors.append(f"Another robot has the name '{self._robot}'. Make each unique, with `robot` or --robot.")
        if now < self._hub_error_until:
            errors.append(f"A hub reports that it cannot receive alerts. {self._hub_error}")
        return errors

    def close(self) -> None:
        """Publish a last status with `online` false."""
        self.set_status(replace(self._status, online=False))
        self._offline_attempted.wait(SHUTDOWN_TIMEOUT_S if self._client.is_connected else 0)

    def _publish_newest_status(self) -> None:
        is_offline = not self._status.online
        with suppress(DeliveryError):  # The next status, or the next connection, replaces this one.
            self._client.wait_until_connected()
            self._publish_status(self._status)
        if is_offline:
            self._loop.request_stop()
            self._offline_attempted.set()

    def _publish_status(self, status: Status) -> None:
        try:
            self._client.publish(self._topic, encode_status(status), retain=True)
        except PublishDeniedError as error:
            self._publish_error = str(error)
        else:
            self._publish_error = None
            self._has_published = True
