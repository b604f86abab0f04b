"""Storing alerts, and reconciling them with the alerts that each robot's status lists."""

from __future__ import annotations

import time
import uuid
from collections import defaultdict
from datetime import datetime, timezone
from typing import Any, NamedTuple, Sequence

import msgspec
import sqlalchemy as sa

from edgefer.hub.db.connection import insert_or_ignore
from edgefer.hub.db.schema import alerts, beds
from edgefer.messaging.schema import DISPLAY_NAMES, Alert, Status, Summary

MIN_TIMESTAMP = 86_400  # One day after the epoch, so that it is a valid local time in every zone.
HUB_KINDS = ("robot_silent", "name_conflict")  # The kinds that the hub raises itself.
PLACEHOLDER_PREFIX = "status#"  # A robot's alert_id cannot contain "#".
IS_PLACEHOLDER = alerts.c.alert_id.startswith(PLACEHOLDER_PREFIX)
PLACEHOLDER_TOLERANCE_S = 1  # How much later than its placeholder an alert may have been raised.
INFERRED_CLEARING = "The robot no longer reports it"  # The `cleared_text` of an alert that a status cleared.
REORDERING_WINDOW_S = 10  # A status and an alert that were sent within this window may arrive in either order.


class ReceivedAlert(NamedTuple):
    """An alert message, and the Unix time at which the hub received it."""

    alert: Alert
    received_at: float


class ReceivedStatus(NamedTuple):
    """A status message, and how the hub received it."""

    status: Status
    received_at: float
    retained: bool
    json_text: str  # The payload, including any keys that this version does not know.


def get_event_time(message: Alert | Summary, received_at: float) -> float:
    """Return `message.at` as Unix time, capped so that a clock which is ahead cannot make an old event look new."""
    latest_possible_time = received_at - (message.age_s or 0)
    return max(min(message.at.timestamp(), latest_possible_time), MIN_TIMESTAMP)


def get_column_values(message: Alert | Summary, table: sa.Table) -> dict[str, Any]:
    """Return the fields of `message` for which `table` has a column."""
    return {name: value for name, value in msgspec.structs.asdict(message).items() if name in table.c}


def serialize_alert(row: Any) -> dict[str, Any]:
    """Return a `row` of `alerts` as the JSON object of the API and the webhook. Times are ISO 8601, in UTC."""
    values: dict[str, Any] = row._asdict()
    del values["escalating_until"]
    for name, value in values.items():
        if value and name.endswith("_at"):
            values[name] = datetime.fromtimestamp(value, timezone.utc).isoformat()
    return values


def load_newest_alerts(connection: sa.Connection, before_number: int, limit: int) -> Sequence[Any]:
    """Return up to `limit` alerts whose number is below `before_number`, newest first."""
    query = sa.select(alerts).where(alerts.c.number < before_number).order_by(alerts.c.number.desc())
    return connection.execute(query.limit(limit)).all()


def insert_beds(connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
    """Add each new bed name in `rows` to the `beds` table."""
    insert_or_ignore(connection, beds, [{"name": bed} for bed in sorted({row["bed"] for row in rows})])


def raise_alert(
    connection: sa.Connection, alert_id: str, *, robot: str, kind: str, text: str, camera: str = "", bed: str = ""
) -> None:
    """Store an alert that the hub raises itself, at the current time."""
    now = time.time()
    row = {
        "alert_id": alert_id,
        "robot": robot,
        "kind": kind,
        "camera": camera,
        "bed": bed,
        "text": text,
        "raised_at": now,
        "received_at": now,
        "clock_synchronised": True,
    }
    insert_or_ignore(connection, alerts, [row])
    insert_beds(connection, [row])


def clear_alert(connection: sa.Connection, robot: str, alert_id: str, cleared_at: float, text: str) -> None:
    """Set `cleared_at` and `cleared_text` of an alert. An earlier clearing is replaced only if it was inferred."""
    is_replaceable = alerts.c.cleared_at.is_(None) | (alerts.c.cleared_text == INFERRED_CLEARING)
    update = alerts.update().where(alerts.c.robot == robot, alerts.c.alert_id == alert_id, is_replaceable)
    connection.execute(update.values(cleared_at=cleared_at, cleared_text=text))


def _build_alert_row(alert: Alert, received_at: float) -> dict[str, Any]:
    elapsed_s = max(alert.at.timestamp() - alert.raised_at.timestamp(), 0)
    raised_at = max(get_event_time(alert, received_at) - elapsed_s, MIN_TIMESTAMP)
    return {**get_column_values(alert, alerts), "raised_at": raised_at, "received_at": received_at}


def _matches_placeholder(row: dict[str, Any], placeholder: Any) -> bool:
    has_same_source = all(getattr(placeholder, column) == row[column] for column in ("robot", "camera", "kind", "bed"))
    return has_same_source and bool(row["raised_at"] <= placeholder.raised_at + PLACEHOLDER_TOLERANCE_S)


def _replace_placeholders(connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
    """Overwrite each placeholder whose alert is among `rows`, so that the alert is stored only once."""
    query = sa.select(alerts).where(alerts.c.robot.in_({row["robot"] for row in rows}), IS_PLACEHOLDER)
    placeholders = list(connection.execute(query.order_by(alerts.c.number)))
    for row in rows:
        placeholder = next((candidate for candidate in placeholders if _matches_placeholder(row, candidate)), None)
        if placeholder is None:
            continue
        has_same_id = (alerts.c.robot == row["robot"]) & (alerts.c.alert_id == row["alert_id"])
        if connection.scalar(sa.select(alerts.c.number).where(has_same_id)) is None:
            update = alerts.update().where(alerts.c.number == placeholder.number, IS_PLACEHOLDER)
            connection.execute(update.values({**row, "received_at": placeholder.received_at}))
            placeholders.remove(placeholder)


def store_alerts(connection: sa.Connection, received_alerts: Sequence[ReceivedAlert]) -> None:
    """Store `raised` and `cleared` messages. Duplicates and reordering do not change the result."""
    if not received_alerts:
        return
    rows = [_build_alert_row(alert, received_at) for alert, received_at in received_alerts]
    _replace_placeholders(connection, rows)
    insert_or_ignore(connection, alerts, rows)
    insert_beds(connection, rows)
    for alert, received_at in received_alerts:
        if alert.event == "cleared":
            clear_alert(connection, alert.robot, alert.alert_id, get_event_time(alert, received_at), alert.text)


def _add_listed_alerts(connection: sa.Connection, received: ReceivedStatus, uncleared_rows: list[Any]) -> list[Any]:
    """Store the status's `open_alerts` that the hub lacks. Return the `uncleared_rows` that it does not list."""
    status = received.status
    listed_alerts = {alert.alert_id: alert for alert in status.open_alerts or () if alert.robot == status.robot}
    missing_ids = sorted(listed_alerts.keys() - {row.alert_id for row in uncleared_rows})
    if missing_ids:
        missing_alerts = [ReceivedAlert(listed_alerts[alert_id], received.received_at) for alert_id in missing_ids]
        store_alerts(connection, missing_alerts)
        # The status disproves any inferred clearing of these alerts.
        update = alerts.update().where(
            alerts.c.robot == status.robot,
            alerts.c.alert_id.in_(missing_ids),
            alerts.c.cleared_text == INFERRED_CLEARING,
        )
        connection.execute(update.values(cleared_at=None, cleared_text=None))
    return [row for row in uncleared_rows if row.alert_id not in listed_alerts]


def _add_placeholders(connection: sa.Connection, received: ReceivedStatus, uncleared_rows: list[Any]) -> list[Any]:
    """Like `_add_listed_alerts`, for a status that lists only kinds. Each missing alert gets a placeholder row."""
    status = received.status
    listed_beds = {(camera.camera, kind): camera.bed for camera in status.cameras for kind in camera.alerts}
    for camera, kind in sorted(listed_beds.keys() - {(row.camera, row.kind) for row in uncleared_rows}):
        recently_cleared = sa.select(alerts.c.number).where(
            alerts.c.cleared_at > received.received_at - REORDERING_WINDOW_S,
            alerts.c.cleared_text != INFERRED_CLEARING,
            alerts.c.robot == status.robot,
            alerts.c.camera == camera,
            alerts.c.kind == kind,
        )
        if connection.scalar(recently_cleared.limit(1)) is None:
            raise_alert(
                connection,
                PLACEHOLDER_PREFIX + uuid.uuid4().hex,
                robot=status.robot,
                kind=kind,
                camera=camera,
                bed=listed_beds[camera, kind],
                text=f"{DISPLAY_NAMES[kind]}. The robot's status lists it, but its own message has not arrived.",
            )
    return [row for row in uncleared_rows if (row.camera, row.kind) not in listed_beds]


def _is_superseded(row: Any, received: ReceivedStatus) -> bool:
    """Return whether `received`, which does not list the alert in `row`, proves that the alert has ended."""
    status = received.status
    if received.retained or not status.cameras:
        return False
    if row.alert_id.startswith(PLACEHOLDER_PREFIX):
        return True
    if status.at is None or status.unsent:
        return False
    return bool(received.received_at - row.received_at > REORDERING_WINDOW_S)


def reconcile_alerts(connection: sa.Connection, statuses: list[ReceivedStatus], shared_names: set[str]) -> None:
    """Store each alert that `statuses` list, and clear those that they do not.

    Nothing is cleared for a robot in `shared_names`, since the alert may belong to another robot of that name.
    """
    newest_statuses = {(received.status.robot, received.status.instance): received for received in statuses}
    if not newest_statuses:
        return
    query = sa.select(alerts.c.robot, alerts.c.alert_id, alerts.c.camera, alerts.c.kind, alerts.c.received_at).where(
        alerts.c.cleared_at.is_(None),
        alerts.c.robot.in_({received.status.robot for received in statuses}),
        alerts.c.kind.not_in(HUB_KINDS),
    )
    uncleared_rows: defaultdict[str, list[Any]] = defaultdict(list)
    for row in connection.execute(query):
        uncleared_rows[row.robot].append(row)
    for received in newest_statuses.values():
        robot = received.status.robot
        add_missing_alerts = _add_placeholders if received.status.open_alerts is None else _add_listed_alerts
        unlisted_rows = add_missing_alerts(connection, received, uncleared_rows[robot])
        for row in unlisted_rows:
            if robot not in shared_names and _is_superseded(row, received):
                clear_alert(connection, robot, row.alert_id, received.received_at, INFERRED_CLEARING)
