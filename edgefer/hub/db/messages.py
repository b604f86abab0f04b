"""Decoding and storing a batch of MQTT messages. Any message may be duplicated, delayed or reordered."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from edgefer.hub.db import schema
from edgefer.hub.db.alerts import (
    ReceivedAlert,
    ReceivedStatus,
    get_column_values,
    get_event_time,
    insert_beds,
    reconcile_alerts,
    store_alerts,
)
from edgefer.hub.db.connection import insert_or_ignore
from edgefer.hub.db.cursors import (
    CursorComparison,
    RobotPosition,
    advance_cursors,
    compare_statuses,
    delete_assumed_cursors,
)
from edgefer.hub.db.rejections import build_rejection_row, store_rejections
from edgefer.hub.db.robots import OFFLINE_TIMEOUT_S, store_statuses
from edgefer.messaging.mqtt import IncomingMessage
from edgefer.messaging.schema import Alert, Message, Position, Status, Summary, build_topic
from edgefer.messaging.wire import decode_message

MESSAGE_TYPES: dict[str, type[Message]] = {"alerts": Alert, "replay": Alert, "status": Status, "summary": Summary}


@dataclass
class _DecodedBatch:
    """The contents of a batch, grouped by destination table."""

    alerts: list[ReceivedAlert] = field(default_factory=list)
    statuses: list[ReceivedStatus] = field(default_factory=list)
    positions: list[RobotPosition] = field(default_factory=list)
    replaying_robots: set[str] = field(default_factory=set)
    summary_rows: list[dict[str, Any]] = field(default_factory=list)
    rejection_rows: list[dict[str, Any]] = field(default_factory=list)

    def add_message(self, incoming: IncomingMessage) -> None:
        _, robot, subject = incoming.topic.split("/")
        if subject == "replay":
            self.replaying_robots.add(robot)
        if not incoming.payload:  # An empty payload only deletes a retained message.
            return
        message_type = MESSAGE_TYPES[subject]
        if message_type is Alert:
            # Decoded separately, so that the cursor passes a rejected alert instead of requesting it indefinitely.
            with suppress(ValueError):
                self.positions.append(RobotPosition(robot=robot, position=decode_message(incoming.payload, Position)))
        received_at = incoming.received_at
        try:
            message = decode_message(incoming.payload, message_type)
            if message.robot != robot:  # The broker authorizes only the topic.
                raise ValueError(f"the robot field '{message.robot}' does not match the topic")
        except ValueError as error:
            self.rejection_rows.append(build_rejection_row(incoming.topic, incoming.payload, received_at, str(error)))
            return
        if isinstance(message, Alert):
            self.alerts.append(ReceivedAlert(alert=message, received_at=received_at))
        elif isinstance(message, Status):
            received = ReceivedStatus(
                status=message, received_at=received_at, retained=incoming.retained, json_text=incoming.payload.decode()
            )
            self.statuses.append(received)
        elif isinstance(message, Summary):
            row = get_column_values(message, schema.summaries)
            self.summary_rows.append({**row, "at": get_event_time(message, received_at), "received_at": received_at})


def _is_current(received: ReceivedStatus) -> bool:
    """Return whether the status describes an online robot now. A retained status may be of any age."""
    status = received.status
    if received.retained and status.at and received.received_at - status.at.timestamp() > OFFLINE_TIMEOUT_S:
        return False
    return status.online


def store_messages(connection: sa.Connection, batch: list[IncomingMessage]) -> list[CursorComparison]:
    """Store `batch`, and return the comparison of each outbox's newest status with its updated cursor.

    Invalid messages go to `rejected_messages`.
    """
    decoded = _DecodedBatch()
    for incoming in batch:
        decoded.add_message(incoming)

    shared_names = store_statuses(connection, decoded.statuses)
    store_alerts(connection, decoded.alerts)
    delete_assumed_cursors(connection, decoded.replaying_robots)
    for robot, lost_count in advance_cursors(connection, decoded.positions).items():
        reason = f"{lost_count} alert messages never arrived, and the robot's outbox no longer has them"
        row = build_rejection_row(build_topic(robot, "alerts"), b"", batch[-1].received_at, reason)
        decoded.rejection_rows.append(row)
    current_statuses = [received for received in decoded.statuses if _is_current(received)]
    reconcile_alerts(connection, current_statuses, shared_names)
    insert_or_ignore(connection, schema.summaries, decoded.summary_rows)
    insert_beds(connection, decoded.summary_rows)
    store_rejections(connection, decoded.rejection_rows)
    return compare_statuses(connection, [received.status for received in current_statuses])
