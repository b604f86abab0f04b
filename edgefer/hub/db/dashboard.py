"""Queries for the dashboard: each camera's current state, and the alerts that need attention."""

from __future__ import annotations

import re
import time
from collections import Counter
from typing import Any, NamedTuple, Sequence

import sqlalchemy as sa

from edgefer.hub.db.robots import OFFLINE_TIMEOUT_S, decode_last_status
from edgefer.hub.db.schema import LAST_ACKNOWLEDGED_AT, alerts, robots
from edgefer.messaging.schema import PATIENT_KINDS, CameraStatus, Status

MAX_LISTED_ALERTS = 100
MAX_NOTE_LENGTH = 500
IS_OPEN = alerts.c.acknowledged_at.is_(None)
IS_ONGOING = alerts.c.cleared_at.is_(None) & ~IS_OPEN
IS_PATIENT_ALERT = alerts.c.kind.in_(PATIENT_KINDS)
# Displayed for a robot whose status lists no camera yet.
PLACEHOLDER_CAMERA = CameraStatus(camera="", bed="", state="starting", alerts=[], fps=0)


class Tile(NamedTuple):
    """One camera of one robot."""

    status: Status
    camera: CameraStatus
    state: str  # The camera's state, or "robot_silent" if the robot is offline.
    age_s: float  # Since the status was received.
    has_duplicate_name: bool


class AlertCounts(NamedTuple):
    """Aggregates that change whenever the alert lists do."""

    open_count: int  # Unacknowledged alerts.
    newest_number: int  # Of the open alerts.
    cleared_count: int  # Of the open alerts.
    ongoing_count: int  # Acknowledged alerts that have not cleared.
    due_count: int  # Ongoing alerts whose reminder is due.
    last_acknowledged_at: float  # Of the ongoing alerts.

    @property
    def revision(self) -> str:
        """The token with which a page polls for changes."""
        return "-".join(map(str, self))


class AlertLists(NamedTuple):
    """The alerts that every page displays. Each list has up to `MAX_LISTED_ALERTS` rows."""

    counts: AlertCounts
    open_alerts: Sequence[Any]
    ongoing_alerts: Sequence[Any]  # With the extra column `is_due`.

    @property
    def sounding_alerts(self) -> list[Any]:
        """The open alerts and the due reminders, with patient alerts first."""
        due_alerts = [alert for alert in self.ongoing_alerts if alert.is_due]
        return sorted([*self.open_alerts, *due_alerts], key=lambda alert: alert.kind not in PATIENT_KINDS)


def get_natural_sort_key(text: str) -> list[Any]:
    """Return a case-insensitive key that compares runs of digits as numbers, so that "2" sorts before "10"."""
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def load_tiles(connection: sa.Connection) -> list[Tile]:
    """Return a tile for each camera, sorted by bed and then by robot."""
    rows = connection.execute(sa.select(robots)).all()
    statuses = [decode_last_status(row) for row in rows]
    name_counts = Counter(status.robot for status in statuses)
    tiles = []
    for row, status in zip(rows, statuses):
        age_s = max(time.time() - row.heard_at, 0)
        is_online = row.online and age_s < OFFLINE_TIMEOUT_S
        for camera in status.cameras or [PLACEHOLDER_CAMERA]:
            tile = Tile(
                status=status,
                camera=camera,
                state=camera.state if is_online else "robot_silent",
                age_s=age_s,
                has_duplicate_name=name_counts[status.robot] > 1,
            )
            tiles.append(tile)
    tiles.sort(key=lambda tile: (get_natural_sort_key(tile.camera.bed), get_natural_sort_key(tile.status.robot)))
    return tiles


def _is_reminder_due(remind_after_s: float) -> sa.ColumnElement[bool]:
    return time.time() - remind_after_s >= LAST_ACKNOWLEDGED_AT


def count_alerts(connection: sa.Connection, remind_after_s: float) -> AlertCounts:
    """Return the aggregates, from two indexed queries that are cheap enough for every open page to poll."""
    open_query = sa.select(
        sa.func.count().label("open_count"),
        sa.func.max(alerts.c.number).label("newest_number"),
        sa.func.count(alerts.c.cleared_at).label("cleared_count"),
    ).where(IS_OPEN)
    ongoing_query = sa.select(
        sa.func.count().label("ongoing_count"),
        sa.func.count(sa.case((_is_reminder_due(remind_after_s), 1))).label("due_count"),
        sa.func.max(LAST_ACKNOWLEDGED_AT).label("last_acknowledged_at"),
    ).where(IS_ONGOING)
    values = connection.execute(open_query).one()._asdict()
    values.update(connection.execute(ongoing_query).one()._asdict())
    return AlertCounts(**{name: value or 0 for name, value in values.items()})


def load_alert_lists(connection: sa.Connection, remind_after_s: float) -> AlertLists:
    """Return the lists with patient alerts first and then the newest, so that a backlog never hides a new one."""
    ordering = (IS_PATIENT_ALERT.desc(), alerts.c.raised_at.desc())
    is_due = _is_reminder_due(remind_after_s).label("is_due")
    open_query = sa.select(alerts).where(IS_OPEN).order_by(*ordering)
    ongoing_query = sa.select(alerts, is_due).where(IS_ONGOING).order_by(is_due.desc(), *ordering)
    return AlertLists(
        counts=count_alerts(connection, remind_after_s),
        open_alerts=connection.execute(open_query.limit(MAX_LISTED_ALERTS)).all(),
        ongoing_alerts=connection.execute(ongoing_query.limit(MAX_LISTED_ALERTS)).all(),
    )


def acknowledge_alert(connection: sa.Connection, alert_number: int, user_name: str, note: str) -> bool:
    """Record that `user_name` acknowledged the alert, and return whether `alert_number` exists.

    A repeated acknowledgement postpones the reminder, and appends `note` to the existing note.
    """
    update = alerts.update().where(alerts.c.number == alert_number)
    note = note.replace("\0", "").strip()
    now = time.time()
    first_update = update.where(IS_OPEN).values(acknowledged_at=now, acknowledged_by=user_name, note=note)
    is_first = connection.execute(first_update).rowcount > 0
    if note and not is_first:
        combined_note = sa.func.ltrim(alerts.c.note + f" [{user_name}: {note}]")
        connection.execute(update.where(alerts.c.note != note).values(note=combined_note))
    return connection.execute(update.values(last_acknowledged_at=now, last_acknowledged_by=user_name)).rowcount > 0
