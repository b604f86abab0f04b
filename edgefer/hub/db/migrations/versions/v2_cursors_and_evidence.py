"""Version 2: alert evidence, reminders, robot instances and outbox cursors.

New columns are nullable, so a version 1 hub that is still running on a shared database can still write.
"""

from typing import Annotated, Any, Dict

import msgspec
import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

NEW_COLUMNS: Dict[str, Dict[str, Any]] = {
    "alerts": {
        "face": sa.Text,
        "expressions": sa.JSON,
        "score": sa.Double,
        "duration_s": sa.Double,
        "last_acknowledged_at": sa.Double,
        "last_acknowledged_by": sa.Text,
        "reminded_at": sa.Double,
    },
    "robots": {"instance": sa.Text, "replaced_instances": sa.JSON},
    "summaries": {"pain_expression_mean": sa.Double, "pain_expression_peak": sa.Double, "yawn_count": sa.Integer},
}


class StatusPosition(msgspec.Struct):
    """The fields of a stored status that identify its outbox's newest message."""

    outbox_id: Annotated[str, msgspec.Meta(pattern=r"^\w{1,64}\Z")]
    last_sequence: Annotated[int, msgspec.Meta(gt=0, le=2**53)]
    last_id: Annotated[str, msgspec.Meta(pattern=r"^\w{1,64}\Z")]


def upgrade() -> None:
    """Add `NEW_COLUMNS` and the `cursors` table, with an assumed cursor for each robot that has an outbox."""
    for table_name, columns in NEW_COLUMNS.items():
        for column_name, column_type in columns.items():
            op.add_column(table_name, sa.Column(column_name, column_type))
    op.create_index("ix_alerts_cleared_at", "alerts", ["cleared_at", "robot"])
    cursors = op.create_table(
        "cursors",
        sa.Column("robot", sa.Text, primary_key=True),
        sa.Column("outbox_id", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("message_id", sa.Text, nullable=False),
        sa.Column("is_assumed", sa.Boolean),
    )
    # A version 1 hub stored the alerts of robots that were upgraded first, but not their sequence numbers.
    for robot, status_text in op.get_bind().execute(sa.text("SELECT name, status FROM robots")).all():
        try:
            position = msgspec.json.decode(status_text, type=StatusPosition)
        except msgspec.DecodeError:
            continue
        row = {"robot": robot, "outbox_id": position.outbox_id, "message_id": position.last_id, "is_assumed": True}
        op.bulk_insert(cursors, [{**row, "sequence": position.last_sequence}])
