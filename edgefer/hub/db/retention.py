"""Deleting expired history."""

from __future__ import annotations

import time

import sqlalchemy as sa

from edgefer.hub.db.schema import alerts, rejected_messages, robots, sessions, sign_in_attempts, summaries

DAY_S = 86_400
DELETE_BATCH_SIZE = 2000


def _delete_batch(database: sa.Engine, table: sa.Table, condition: sa.ColumnElement[bool]) -> None:
    """Delete up to `DELETE_BATCH_SIZE` rows that match `condition`. No write lock is taken if there are none."""
    key_columns = table.primary_key.columns.values()
    query = sa.select(*key_columns).where(condition).limit(DELETE_BATCH_SIZE)
    with database.begin() as connection:
        if keys := connection.execute(query).mappings().all():
            delete = table.delete().where(*(column == sa.bindparam(column.name) for column in key_columns))
            connection.execute(delete, [dict(key) for key in keys])


def delete_expired_rows(database: sa.Engine, keep_days: float) -> None:
    """Delete history older than `keep_days`. Each call deletes one batch per table, so that it never delays ingestion.

    An alert is kept while it is unacknowledged, or uncleared on a robot that still reports.
    """
    now = time.time()
    cutoff = now - keep_days * DAY_S
    reporting_robots = sa.select(robots.c.name).where(robots.c.heard_at >= cutoff)
    has_ended = alerts.c.cleared_at.is_not(None) | alerts.c.robot.not_in(reporting_robots)
    _delete_batch(database, summaries, summaries.c.received_at < cutoff)
    _delete_batch(database, alerts, (alerts.c.received_at < cutoff) & (alerts.c.acknowledged_at < cutoff) & has_ended)
    _delete_batch(database, sessions, sessions.c.used_at < now - DAY_S)
    _delete_batch(database, sign_in_attempts, sign_in_attempts.c.at < now - DAY_S)
    # Only the payload of a rejected message is erased, because `count_rejections` needs its row.
    has_expired_payload = (rejected_messages.c.received_at < cutoff) & (rejected_messages.c.opening != b"")
    with database.begin() as connection:
        connection.execute(rejected_messages.update().where(has_expired_payload).values(opening=b""))
