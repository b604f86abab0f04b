"""One camera's open alerts, and the messages that raise and clear them."""

from __future__ import annotations

import time
import uuid
from typing import Callable

from msgspec.structs import replace

from edgefer.messaging.schema import DISPLAY_NAMES, MAX_TEXT_LENGTH, SCHEMA, Alert, Region
from edgefer.service import clock
from edgefer.service.alerts.condition import Cause
from edgefer.service.alerts.policy import AlertKey
from edgefer.service.alerts.text import select_expressions

NO_LONGER_WATCHED = "no longer watched"


def build_clearing(alert: Alert, reason: str, duration_s: float | None = None) -> Alert:
    """Return the message that clears `alert` for `reason`, after the condition has lasted `duration_s`."""
    title = DISPLAY_NAMES[alert.kind] + (" of a face that is not the patient's" if alert.face == "other" else "")
    return replace(
        alert,
        id=uuid.uuid4().hex,
        event="cleared",
        text=f"{title}: {reason}",
        at=clock.get_utc_now(),
        duration_s=duration_s,
    )


class OpenAlerts:
    """Passes each message to `publish_alert`. The caller provides the locking."""

    def __init__(self, robot: str, camera: str, publish_alert: Callable[[Alert], None]) -> None:
        self.robot = robot
        self.camera = camera
        self.publish_alert = publish_alert
        self.alerts: dict[AlertKey, Alert] = {}
        self.started_at: dict[AlertKey, float] = {}  # Of each cause, on time.monotonic's clock.

    def raise_alert(self, key: AlertKey, cause: Cause, bed: str, description: str, box: Region | None) -> None:
        """Open and publish the alert of `key`."""
        alert_id = uuid.uuid4().hex
        now = clock.get_utc_now()
        self.started_at[key] = time.monotonic() - cause.duration_s
        self.alerts[key] = Alert(
            schema=SCHEMA,
            robot=self.robot,
            id=alert_id,
            alert_id=alert_id,
            event="raised",
            kind=key.kind,
            camera=self.camera,
            bed=bed,
            text=f"{DISPLAY_NAMES[key.kind]}. {description}"[:MAX_TEXT_LENGTH],
            raised_at=now,
            at=now,
            face=key.face,
            box=box,
            expressions=select_expressions(cause.expressions),
            score=None if cause.score is None else round(cause.score, 2),
            duration_s=round(cause.duration_s, 1),
        )
        self.publish_alert(self.alerts[key])

    def restore_alert(self, key: AlertKey, alert: Alert) -> None:
        """Take over an alert that an earlier process published. Its duration is unknown from here on."""
        self.alerts[key] = alert

    def clear_alert(self, key: AlertKey, reason: str) -> None:
        """Close the open alert of `key`, and publish its clearing."""
        started_at = self.started_at.pop(key, None)
        duration_s = None if started_at is None else round(time.monotonic() - started_at, 1)
        self.publish_clearing(self.alerts.pop(key), reason, duration_s)

    def publish_clearing(self, alert: Alert, reason: str, duration_s: float | None = None) -> None:
        """Publish the clearing of `alert`."""
        self.publish_alert(build_clearing(alert, reason, duration_s))
