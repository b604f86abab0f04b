"""The log of rejected messages."""

from __future__ import annotations

from typing import Any, Sequence

import sqlalchemy as sa

from edgefer.hub.db.schema import rejected_messages

MAX_STORED_REJECTIONS = 1000
MAX_TOPIC_LENGTH = 200
MAX_REASON_LENGTH = 300
PAYLOAD_PREFIX_BYTES = 500


def build_rejection_row(topic: str, payload: bytes, received_at: float, reason: str) -> dict[str, Any]:
    """Return a row of `rejected_messages`. `reason` is escaped, since it may quote text that cannot be stored."""
    return {
        "received_at": received_at,
        "topic": topic[:MAX_TOPIC_LENGTH],
        "reason": ascii(reason)[1:-1][:MAX_REASON_LENGTH],
        "opening": payload[:PAYLOAD_PREFIX_BYTES],
    }


def store_rejections(connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
    """Insert `rows`, and delete all but the newest `MAX_STORED_REJECTIONS`."""
    if rows:
        connection.execute(rejected_messages.insert(), rows)
        last_deleted_number = count_rejections(connection) - MAX_STORED_REJECTIONS
        connection.execute(rejected_messages.delete().where(rejected_messages.c.number <= last_deleted_number))


def count_rejections(connection: sa.Connection) -> int:
    """Return the total number of rejected messages, including those whose rows were deleted."""
    return connection.scalar(sa.select(sa.func.max(rejected_messages.c.number))) or 0


def load_rejections(connection: sa.Connection, limit: int) -> Sequence[Any]:
    """Return the newest `limit` rejected messages."""
    query = sa.select(rejected_messages).order_by(rejected_messages.c.number.desc())
    return connection.execute(query.limit(limit)).all()
