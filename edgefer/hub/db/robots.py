"""Each robot's last status, and the alerts for an offline robot (`robot_silent`) or a duplicate name.

A new instance under a known name takes over that name's row, as a reinstalled robot should. If the replaced instance
reports again, both are running, and the replaced one gets a separate row, NAME#INSTANCE.
"""

from __future__ import annotations

import time
import uuid
from collections import defaultdict
from typing import Any

import sqlalchemy as sa

from edgefer.hub.db.alerts import ReceivedStatus, clear_alert, raise_alert
from edgefer.hub.db.connection import build_insert
from edgefer.hub.db.schema import alerts, robots
from edgefer.messaging.schema import DISPLAY_NAMES, STATUS_INTERVAL_S, Status
from edgefer.messaging.wire import decode_message

OFFLINE_TIMEOUT_S = 4 * STATUS_INTERVAL_S
# Robots that share a user name disconnect each other, so a last will from one counts only after this timeout.
SHARED_NAME_OFFLINE_TIMEOUT_S = 2 * STATUS_INTERVAL_S
MAX_REPLACED_INSTANCES = 16
STATUS_COLUMNS = ("online", "heard_at", "status", "instance", "replaced_instances")
IS_DUPLICATE_ROW = robots.c.name.contains("#")


def decode_last_status(row: Any) -> Status:
    """Return the status that is stored in `row` of `robots`."""
    return decode_message(row.status.encode(), Status)


def _get_robot_name(row_name: str) -> str:
    return row_name.partition("#")[0]


def _apply_status(rows: dict[str, dict[str, Any]], received: ReceivedStatus) -> str | None:
    """Update `rows`, keyed by name, with one status. Return the name of the changed row, or None."""
    status = received.status
    duplicate_name = f"{status.robot}#{status.instance or ''}"
    name = duplicate_name if duplicate_name in rows else status.robot
    row = rows.get(name)
    is_live = status.online and not received.retained
    if row and not is_live:
        # A retained status may be of any age, and a last will lists no cameras. Neither replaces the stored status.
        if status.online or row["instance"] != status.instance:
            return None
        row["online"] = False
        return name
    if received.retained and not status.online:  # A retained last will must not recreate a removed robot.
        return None
    replaced_instances = list(row["replaced_instances"] or ()) if row else []
    if row and row["instance"] != status.instance:
        is_row_active = row["online"] or received.received_at - row["heard_at"] < OFFLINE_TIMEOUT_S
        if is_row_active and status.instance in replaced_instances:
            name = duplicate_name
            replaced_instances = []
        else:
            replaced_instances = [*replaced_instances, row["instance"]][-MAX_REPLACED_INSTANCES:]
    last_seen_at = received.received_at
    if status.at and not is_live:
        last_seen_at = min(status.at.timestamp(), last_seen_at)
    rows[name] = {
        "name": name,
        "online": status.online,
        "heard_at": last_seen_at,
        "status": received.json_text,
        "instance": status.instance,
        "replaced_instances": replaced_instances,
    }
    return name


def store_statuses(connection: sa.Connection, statuses: list[ReceivedStatus]) -> set[str]:
    """Store `statuses` in order. Return the names that more than one robot uses."""
    if not statuses:
        return set()
    robot_names = {received.status.robot for received in statuses}
    query = sa.select(robots.c.name, *(robots.c[column] for column in STATUS_COLUMNS))
    # Rows are locked and written in name order, so that two hubs cannot deadlock.
    query = query.where(robots.c.name.in_(robot_names) | IS_DUPLICATE_ROW).order_by(robots.c.name).with_for_update()
    rows = {row["name"]: dict(row) for row in connection.execute(query).mappings()}
    changed_names = set()
    for received in statuses:
        if name := _apply_status(rows, received):
            changed_names.add(name)
    if changed_names:
        insert = build_insert(connection, robots)
        new_values = {column: insert.excluded[column] for column in STATUS_COLUMNS}
        upsert = insert.on_conflict_do_update(index_elements=["name"], set_=new_values)
        connection.execute(upsert, [rows[name] for name in sorted(changed_names)])
    return {_get_robot_name(name) for name in rows if "#" in name}


def delete_robot(connection: sa.Connection, robot: str) -> bool:
    """Delete the rows of `robot`, and clear its alerts, which nothing else would. Return whether it had either."""
    is_duplicate = sa.func.substr(robots.c.name, 1, len(robot) + 1) == f"{robot}#"
    update = alerts.update().where(alerts.c.robot == robot, alerts.c.cleared_at.is_(None))
    cleared = connection.execute(update.values(cleared_at=time.time(), cleared_text="The robot was removed"))
    deleted = connection.execute(robots.delete().where((robots.c.name == robot) | is_duplicate))
    return bool(deleted.rowcount or cleared.rowcount)


def _list_beds(rows: list[Any]) -> list[str]:
    """Return the distinct beds in the last statuses of `rows`, in order."""
    return list(dict.fromkeys(camera.bed for row in rows for camera in decode_last_status(row).cameras))


def _replace_offline_alert_id(connection: sa.Connection, row: Any, alert_id: str | None) -> bool:
    """Compare and swap `row.silence_id`. Return False if another hub changed it first."""
    update = robots.update().where(robots.c.name == row.name, robots.c.silence_id.is_not_distinct_from(row.silence_id))
    return connection.execute(update.values(silence_id=alert_id)).rowcount > 0


def _raise_offline_alert(connection: sa.Connection, row: Any) -> None:
    alert_id = uuid.uuid4().hex
    if not _replace_offline_alert_id(connection, row, alert_id):
        return
    beds = _list_beds([row])
    location = f"bed {', '.join(beds)}" if any(beds) else "its bed"
    raise_alert(
        connection,
        alert_id,
        robot=_get_robot_name(row.name),
        kind="robot_silent",
        bed=beds[0] if beds else "",
        text=f"Robot silent. Nothing is watching {location}.",
    )


def update_offline_alerts(database: sa.Engine, receiving_duration_s: float) -> None:
    """Raise and clear `robot_silent` alerts.

    `receiving_duration_s` is how long this hub has been able to receive. Until it exceeds `OFFLINE_TIMEOUT_S`, a
    missing status proves nothing, so only a last will raises an alert.
    """
    now = time.time()
    is_overdue = robots.c.heard_at < now - OFFLINE_TIMEOUT_S
    is_offline: sa.ColumnElement[bool] = ~robots.c.online
    if receiving_duration_s > OFFLINE_TIMEOUT_S:
        is_offline |= is_overdue
    needs_alert = is_offline & robots.c.silence_id.is_(None)
    has_recovered = robots.c.online & ~is_overdue & robots.c.silence_id.is_not(None)
    with database.begin() as connection:
        rows = connection.execute(sa.select(robots).where(needs_alert | has_recovered).order_by(robots.c.name)).all()
        if not rows:
            return
        shared_names = set(map(_get_robot_name, _load_duplicate_row_names(connection)))
        for row in rows:
            robot = _get_robot_name(row.name)
            if row.silence_id:
                if _replace_offline_alert_id(connection, row, None):
                    clear_alert(connection, robot, row.silence_id, now, "The robot is back")
            elif robot not in shared_names or now - row.heard_at >= SHARED_NAME_OFFLINE_TIMEOUT_S:
                _raise_offline_alert(connection, row)


def _load_duplicate_row_names(connection: sa.Connection) -> list[str]:
    return list(connection.scalars(sa.select(robots.c.name).where(IS_DUPLICATE_ROW)))


def _lock_duplicate_rows(connection: sa.Connection) -> dict[str, list[Any]]:
    """Lock the rows of each name that several robots use, and return them by that name."""
    rows_by_robot: defaultdict[str, list[Any]] = defaultdict(list)
    if duplicate_names := _load_duplicate_row_names(connection):
        row_names = {*duplicate_names, *map(_get_robot_name, duplicate_names)}
        query = sa.select(robots).where(robots.c.name.in_(row_names)).order_by(robots.c.name).with_for_update()
        for row in connection.execute(query):
            rows_by_robot[_get_robot_name(row.name)].append(row)
    return rows_by_robot


def _delete_retired_duplicates(connection: sa.Connection, robot: str, rows: list[Any]) -> list[Any]:
    """Delete the `rows` whose offline alert was acknowledged, as after a rename. Return the rest: at least one."""
    remaining_rows = list(rows)
    for row in rows:
        if not row.silence_id or len(remaining_rows) == 1:
            continue
        query = sa.select(alerts.c.acknowledged_at).where(alerts.c.robot == robot, alerts.c.alert_id == row.silence_id)
        if connection.scalar(query):
            connection.execute(robots.delete().where(robots.c.name == row.name))
            clear_alert(connection, robot, row.silence_id, time.time(), "The robot was taken off the board")
            remaining_rows.remove(row)
    if all(row.name != robot for row in remaining_rows):
        connection.execute(robots.update().where(robots.c.name == remaining_rows[0].name).values(name=robot))
    return remaining_rows


def _raise_name_conflict(connection: sa.Connection, robot: str, rows: list[Any]) -> None:
    beds = [bed for bed in _list_beds(rows) if bed]
    location = f", at beds {', '.join(beds)}" if beds else ""
    text = f"{DISPLAY_NAMES['name_conflict']}. {len(rows)} robots are named {robot}{location}. Rename them."
    raise_alert(connection, uuid.uuid4().hex, robot=robot, kind="name_conflict", text=text)


def update_name_conflicts(database: sa.Engine) -> None:
    """Keep one uncleared `name_conflict` alert for each name that several online robots use, and clear the others."""
    with database.begin() as connection:
        rows_by_robot = _lock_duplicate_rows(connection)
        query = sa.select(alerts).where(alerts.c.cleared_at.is_(None), alerts.c.kind == "name_conflict")
        alert_ids = {row.robot: row.alert_id for row in connection.execute(query)}
        conflicting_names = set()
        for robot, rows in rows_by_robot.items():
            online_rows = [row for row in _delete_retired_duplicates(connection, robot, rows) if not row.silence_id]
            if len(online_rows) > 1:
                conflicting_names.add(robot)
                if robot not in alert_ids:
                    _raise_name_conflict(connection, robot, online_rows)
        for robot, alert_id in alert_ids.items():
            if robot not in conflicting_names:
                clear_alert(connection, robot, alert_id, time.time(), "Only one robot uses the name")
