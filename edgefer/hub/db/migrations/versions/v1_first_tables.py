"""Version 1: the initial schema. A released migration must keep its effect, so it does not import schema.py."""

from typing import Any, List

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def build_columns(column_type: Any, *names: str, nullable: bool = False) -> List[Any]:
    """Return one column of `column_type` for each of `names`."""
    return [sa.Column(name, column_type, nullable=nullable) for name in names]


def create_table(name: str, key_columns: List[Any], *item_groups: List[Any], **options: Any) -> None:
    """Create the table `name` from its primary `key_columns`, and the columns and constraints in `item_groups`."""
    primary_key = sa.PrimaryKeyConstraint(*(column.name for column in key_columns))
    items = [item for group in item_groups for item in group]
    op.create_table(name, *key_columns, *items, primary_key, **options)


def upgrade() -> None:
    """Create the tables and their indexes."""
    create_table(
        "alerts",
        build_columns(sa.Integer, "number"),
        build_columns(sa.Text, "robot", "alert_id", "kind", "camera", "bed", "text"),
        build_columns(sa.Double, "raised_at", "received_at"),
        build_columns(sa.Boolean, "clock_synchronised"),
        build_columns(sa.Double, "cleared_at", "acknowledged_at", "escalating_until", "escalated_at", nullable=True),
        build_columns(sa.Text, "cleared_text", "acknowledged_by", "note", nullable=True),
        [sa.UniqueConstraint("robot", "alert_id")],
        sqlite_autoincrement=True,
    )
    create_table(
        "robots",
        build_columns(sa.Text, "name"),
        build_columns(sa.Boolean, "online"),
        build_columns(sa.Double, "heard_at"),
        build_columns(sa.Text, "status"),
        build_columns(sa.Text, "silence_id", nullable=True),
    )
    create_table("beds", build_columns(sa.Text, "name"))
    create_table(
        "summaries",
        build_columns(sa.Text, "id", "robot"),
        build_columns(sa.Text, "camera", "bed"),
        build_columns(sa.Double, "at", "received_at", "fps"),
        build_columns(sa.JSON, "seconds", "labels"),
        build_columns(sa.Double, "power_w", "temperature_c", nullable=True),
    )
    create_table(
        "set_aside",
        build_columns(sa.Integer, "number"),
        build_columns(sa.Double, "received_at"),
        build_columns(sa.Text, "topic", "reason"),
        build_columns(sa.LargeBinary, "opening"),
        sqlite_autoincrement=True,
    )
    create_table("users", build_columns(sa.Text, "name"), build_columns(sa.Text, "password_hash"))
    create_table(
        "sign_ins",
        build_columns(sa.Text, "token_hash"),
        build_columns(sa.Text, "user_name"),
        build_columns(sa.Double, "used_at"),
    )
    create_table(
        "attempts",
        build_columns(sa.Integer, "number"),
        build_columns(sa.Text, "user_name", "address"),
        build_columns(sa.Double, "at"),
    )
    create_table("secrets", build_columns(sa.Text, "name"), build_columns(sa.Text, "value"))
    for column in ("raised_at", "received_at", "acknowledged_at"):
        op.create_index(f"ix_alerts_{column}", "alerts", [column])
    op.create_index("ix_alerts_bed", "alerts", ["bed", "raised_at"])
    op.create_index("ix_summaries_received_at", "summaries", ["received_at"])
    op.create_index("ix_summaries_bed", "summaries", ["bed", "at"])
