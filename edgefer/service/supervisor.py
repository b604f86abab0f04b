"""The service's main thread: it applies the context to each monitor, and emits statuses, summaries and heartbeats."""

from __future__ import annotations

import logging
import time
from collections import deque
from contextlib import ExitStack, closing
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from edgefer.capture.base import Source
from edgefer.messaging.schema import (
    SCHEMA,
    STATUS_INTERVAL_S,
    SUMMARY_INTERVAL_S,
    Alert,
    CameraStatus,
    Status,
    sanitize_text,
)
from edgefer.service import clock
from edgefer.service.config import Settings
from edgefer.service.context_receiver import ContextReceiver
from edgefer.service.context_store import ContextStore
from edgefer.service.monitor import Monitor
from edgefer.service.open_alerts import NO_LONGER_WATCHED, build_clearing
from edgefer.service.publisher import Publisher
from edgefer.service.reconnecting_reader import ReconnectingReader
from edgefer.service.systemd import notify_systemd
from edgefer.telemetry.power import PowerMeter
from edgefer.telemetry.thermal import read_temperature_c

logger = logging.getLogger(__name__)

TICK_S = 0.1
HEARTBEAT_INTERVAL_S = 1.0
FPS_WINDOW_HEARTBEATS = 10
START_TIMEOUT_EXTENSION_US = 30_000_000
CONTEXT_TIMEOUT_S = 2.0
LOGGED_ID_LENGTH = 8


class FrameCounts(NamedTuple):
    """The frames analysed up to the monotonic time `at`."""

    at: float
    counts: list[int]  # By camera.


def has_changed(before: Status, after: Status) -> bool:
    """Return whether `after` should be published immediately, and not after `STATUS_INTERVAL_S`."""

    def get_key(status: Status) -> object:
        cameras = [(camera.bed, camera.state, camera.alerts) for camera in status.cameras]
        return cameras, status.problems, status.outbox_id, status.last_sequence

    return get_key(before) != get_key(after)


class Supervisor:
    """Call `add_reader` for each camera, then `start`, then `tick` every `TICK_S`."""

    def __init__(self, settings: Settings) -> None:
        """Validate `settings`. Nothing is opened until `start`."""
        self.settings = settings
        self.robot = settings.robot or ""
        self.publisher = Publisher(settings)
        self.contexts = ContextStore(settings)
        self.contexts.reload()
        self.readers: list[ReconnectingReader] = []
        self.status = Status(schema=SCHEMA, robot=self.robot, online=True)
        self.delivery_errors: list[str] = []  # Why an alert may not reach a person, as of the last heartbeat.
        self._context_receiver = ContextReceiver(self.contexts, self.publisher.mqtt, self.robot)
        self._is_ready = False
        self._logged_errors: set[str] = set()

    def add_reader(self, camera: str, source: Source) -> ReconnectingReader:
        """Create the monitor of `camera`, and return the reader that supplies its frames."""
        monitor = Monitor(self.robot, self.contexts.get_context(camera), self.settings.alerts, self.publisher.add_alert)
        self.readers.append(ReconnectingReader(source, monitor))
        return self.readers[-1]

    def start(self, stack: ExitStack, power: PowerMeter, is_bed_from_flag: bool = False) -> None:
        """Open the outbox and the connections. With `is_bed_from_flag`, the settings' bed replaces a stored one."""
        self._power = power
        self._clock = stack.enter_context(closing(clock.ClockWatcher()))
        self.publisher.is_clock_synchronised = lambda: self._clock.is_synchronised
        self.publisher.open_outbox(stack, is_live=all(reader.source.live for reader in self.readers))
        self.contexts.reload()  # A pause may have been stored while the models loaded.
        self.contexts.apply_settings(is_bed_from_flag)
        self.publisher.start(stack, self._context_receiver, self._log_alert)
        stack.enter_context(closing(self._context_receiver)).start()
        self._wait_for_queued_contexts()

        self.started_at = self._heartbeat_at = self._summarised_at = time.monotonic()
        self._published_at = self.started_at - STATUS_INTERVAL_S
        self._frame_counts = deque([FrameCounts(self.started_at, [0] * len(self.readers))], FPS_WINDOW_HEARTBEATS)
        self._update_monitors()
        stack.callback(self._publish_summaries, self.readers)
        stack.callback(notify_systemd, STOPPING=1)

    def tick(self) -> None:
        """Update the monitors, and emit the summaries, readiness notification and heartbeat that are due."""
        self._update_monitors()
        self.publisher.outbox.dispatch_overdue()
        now = time.monotonic()
        if now - self._summarised_at >= SUMMARY_INTERVAL_S:
            self._summarised_at = now
            self._publish_summaries(self.readers)
        if not self._is_ready and any(reader.monitor.frame_count for reader in self.readers):
            self._is_ready = True
            notify_systemd(READY=1)
            self._send_heartbeat(now)
        elif now - self._heartbeat_at >= HEARTBEAT_INTERVAL_S:
            self._send_heartbeat(now)

    def _wait_for_queued_contexts(self) -> None:
        """Keep the cameras closed until a pause that waits at the broker is applied, if the broker answers."""
        client = self.publisher.mqtt
        deadline = time.monotonic() + CONTEXT_TIMEOUT_S
        while client and (client.is_connecting or client.is_connected) and time.monotonic() < deadline:
            if self._context_receiver.is_synchronised.wait(0.01):
                return

    def _update_monitors(self) -> None:
        is_quiet = self._clock.is_synchronised and self.settings.alerts.is_in_quiet_hours(datetime.now().time())
        for reader in self.readers:
            context = self.contexts.get_context(reader.monitor.camera)
            if context.bed != reader.monitor.context.bed:  # A summary is of one bed.
                self._publish_summaries([reader])
            reader.monitor.tick(context, is_quiet)
        if alerts := self.publisher.outbox.pop_restored_alerts():
            self._restore_alerts(alerts)

    def _restore_alerts(self, alerts: list[Alert]) -> None:
        """Continue each alert that an earlier run left open on a live camera. Clear the others."""
        monitors = {reader.monitor.camera: reader.monitor for reader in self.readers if reader.source.live}
        for camera, monitor in monitors.items():
            monitor.restore_open_alerts([alert for alert in alerts if alert.camera == camera])
        for alert in alerts:
            if alert.camera not in monitors:
                self.publisher.add_alert(build_clearing(alert, NO_LONGER_WATCHED))

    def _log_alert(self, alert: Alert) -> None:
        location = alert.camera + (f", bed {alert.bed}" if alert.bed else "")
        logger.warning(f"{location}: {alert.event}: {alert.text} (alert {alert.alert_id[:LOGGED_ID_LENGTH]})")

    def _get_power_w(self) -> float | None:
        power_w = self._power.latest_w
        return None if power_w is None else round(power_w, 2)

    def _publish_summaries(self, readers: list[ReconnectingReader]) -> None:
        for reader in readers:
            if summary := reader.monitor.flush_summary(self._get_power_w(), read_temperature_c()):
                self.publisher.add_summary(summary)

    def _get_camera_statuses(self, now: float) -> list[CameraStatus]:
        oldest = self._frame_counts[0]
        newest = FrameCounts(now, [reader.monitor.frame_count for reader in self.readers])
        self._frame_counts.append(newest)
        cameras = [
            reader.monitor.get_status(fps=(new_count - old_count) / (now - oldest.at))
            for reader, old_count, new_count in zip(self.readers, oldest.counts, newest.counts)
        ]
        return [replace(camera, detail=sanitize_text(camera.detail)) for camera in cameras]

    def _send_heartbeat(self, now: float) -> None:
        self._heartbeat_at = now
        self.delivery_errors = self.publisher.get_errors()
        status_errors = self.delivery_errors + self._context_receiver.get_errors()
        source_errors: list[str] = []  # The status has these as each camera's `detail`.
        for reader in self.readers:
            if reader.monitor.source_error:
                source_errors += reader.monitor.get_errors()
            else:
                status_errors += reader.monitor.get_errors()
        context_notices = self._context_receiver.get_notices()  # Logged as they occur.
        status = Status(
            schema=SCHEMA,
            robot=self.robot,
            online=True,
            at=clock.get_utc_now(),
            cameras=self._get_camera_statuses(now),
            power_w=self._get_power_w(),
            temperature_c=read_temperature_c(),
            uplink_bytes_per_s=round(self.publisher.sent_bytes / (now - self.started_at)),
            problems=[sanitize_text(error) for error in status_errors + context_notices],
        )
        status = self.publisher.add_delivery_fields(status)
        if has_changed(self.status, status) or now - self._published_at >= STATUS_INTERVAL_S:
            self.publisher.publish_status(status)
            self._published_at = now
        self.status = status

        errors = {*status_errors, *source_errors, *self.publisher.get_warnings()}
        for error in sorted(errors - self._logged_errors):
            logger.warning(error)
        self._logged_errors = errors
        if not any(reader.is_hung for reader in self.readers):
            self._notify_watchdog(status.cameras, sorted(errors))

    def _notify_watchdog(self, cameras: list[CameraStatus], errors: list[str]) -> None:
        states = [f"{camera.camera}: {camera.state}" for camera in cameras]
        fields: dict[str, object] = {"WATCHDOG": 1, "STATUS": "; ".join(states + errors)}
        if not self._is_ready:
            fields["EXTEND_TIMEOUT_USEC"] = START_TIMEOUT_EXTENSION_US
        notify_systemd(**fields)
