"""Tracking which of each robot's sequence-numbered alert messages the hub has stored.

A cursor is the position in an outbox up to which the hub has every message. A message after a gap is stored but does
not advance the cursor, so the receipt requests it again with the missing ones.

An assumed cursor estimates what a version 1 hub received. Receipts request those messages too, but their absence is
not an error: under the first release's access list, requests never reach a robot. A replay deletes an assumed cursor.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import sqlalchemy as sa

from edgefer.hub.db.connection import build_insert
from edgefer.hub.db.schema import cursors
from edgefer.messaging.schema import SCHEMA, Position, Receipt, Status


class OutboxKey(NamedTuple):
    """The primary key of `cursors`."""

    robot: str
    outbox_id: str


class Cursor(NamedTuple):
    """The last message of an outbox's gapless prefix. The default is the position before the first message."""

    sequence: int = 0
    message_id: str = ""
    is_assumed: bool = False


class RobotPosition(NamedTuple):
    """The outbox position of a message, and the robot that published it."""

    robot: str
    position: Position


class CursorComparison(NamedTuple):
    """The result of comparing a status with its outbox's cursor."""

    receipt: Receipt
    cursor_sequence: int
    needs_receipt: bool  # The robot and the hub disagree, so `receipt` must be published.
    has_gap: bool  # The outbox has messages beyond the cursor.


def _load_cursors(connection: sa.Connection, robots: set[str]) -> dict[OutboxKey, Cursor]:
    if not robots:
        return {}
    stored_cursors = {}
    for row in connection.execute(sa.select(cursors).where(cursors.c.robot.in_(sorted(robots)))):
        key = OutboxKey(robot=row.robot, outbox_id=row.outbox_id)
        stored_cursors[key] = Cursor(sequence=row.sequence, message_id=row.message_id, is_assumed=bool(row.is_assumed))
    return stored_cursors


def _store_cursors(connection: sa.Connection, new_cursors: dict[OutboxKey, Cursor]) -> None:
    insert = build_insert(connection, cursors)
    upsert = insert.on_conflict_do_update(
        index_elements=OutboxKey._fields,
        set_={column: insert.excluded[column] for column in Cursor._fields},
        where=cursors.c.sequence < insert.excluded.sequence,  # Another hub may have advanced it further.
    )
    connection.execute(upsert, [{**key._asdict(), **new_cursors[key]._asdict()} for key in sorted(new_cursors)])


def delete_assumed_cursors(connection: sa.Connection, robots: set[str]) -> None:
    """Delete the assumed cursors of `robots`, whose replays prove that requests reach them."""
    if robots:
        connection.execute(cursors.delete().where(cursors.c.robot.in_(robots), cursors.c.is_assumed))


def _is_successor(cursor: Cursor, position: Position) -> bool:
    """Return whether `position` is the first message after `cursor` that the outbox still has."""
    if position.previous_sequence == cursor.sequence and position.previous_id != cursor.message_id:
        return False  # The robot has reused sequence numbers, which it detects from the receipt.
    return position.previous_sequence <= cursor.sequence < position.sequence


def advance_cursors(connection: sa.Connection, positions: list[RobotPosition]) -> dict[str, int]:
    """Advance cursors over `positions`. Return, by robot, the number of skipped messages that its outbox has lost."""
    stored_cursors = _load_cursors(connection, {item.robot for item in positions})
    new_cursors: dict[OutboxKey, Cursor] = {}
    lost_counts: Counter[str] = Counter()
    for robot, position in sorted(positions, key=lambda item: item.position.sequence):
        key = OutboxKey(robot=robot, outbox_id=position.outbox_id)
        cursor = new_cursors.get(key) or stored_cursors.get(key, Cursor())
        if not _is_successor(cursor, position):
            continue
        new_cursors[key] = cursor._replace(sequence=position.sequence, message_id=position.id)
        skipped_count = position.sequence - cursor.sequence - 1
        if cursor.sequence and skipped_count:
            lost_counts[robot] += skipped_count
    if new_cursors:
        _store_cursors(connection, new_cursors)
    return lost_counts


def _compare_status(status: Status, key: OutboxKey, cursor: Cursor) -> CursorComparison:
    confirmed = Cursor() if cursor.is_assumed else cursor
    newest = Cursor(sequence=status.last_sequence, message_id=status.last_id)
    is_out_of_sync = newest.sequence > 0 and confirmed != newest
    is_unconfirmed = status.confirmed_sequence is None or status.confirmed_sequence < confirmed.sequence
    receipt = Receipt(
        schema=SCHEMA, robot=key.robot, outbox_id=key.outbox_id, sequence=confirmed.sequence, id=confirmed.message_id
    )
    return CursorComparison(
        receipt=receipt,
        cursor_sequence=cursor.sequence,
        needs_receipt=is_out_of_sync or is_unconfirmed,
        has_gap=cursor.sequence < newest.sequence,
    )


def compare_statuses(connection: sa.Connection, statuses: list[Status]) -> list[CursorComparison]:
    """Compare the newest of `statuses` from each outbox with that outbox's cursor."""
    newest_statuses = {OutboxKey(status.robot, status.outbox_id): status for status in statuses if status.outbox_id}
    stored_cursors = _load_cursors(connection, {key.robot for key in newest_statuses})
    return [_compare_status(status, key, stored_cursors.get(key, Cursor())) for key, status in newest_statuses.items()]
