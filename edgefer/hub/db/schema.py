"""The schema after the newest migration. Times are Unix timestamps.

SQL names are part of the stored format, so some differ from the Python names of their tables.
"""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

METADATA = sa.MetaData()


def _build_required_column(name: str, column_type: Any = sa.Text, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, column_type, nullable=False, **options)


alerts = sa.Table(
    "alerts",
    METADATA,
    _build_required_column("number", sa.Integer, primary_key=True),
    _build_required_column("robot"),
    _build_required_column("alert_id"),
    _build_required_column("kind"),
    _build_required_column("camera"),
    _build_required_column("bed"),
    _build_required_column("text"),
    _build_required_column("raised_at", sa.Double, index=True),
    _build_required_column("received_at", sa.Double, index=True),
    _build_required_column("clock_synchronised", sa.Boolean),
    sa.Column("cleared_at", sa.Double),
    sa.Column("cleared_text", sa.Text),
    sa.Column("acknowledged_at", sa.Double, index=True),
    sa.Column("acknowledged_by", sa.Text),
    sa.Column("note", sa.Text),
    sa.Column("escalating_until", sa.Double),  # When a hub's lease on posting the alert to the webhook expires.
    sa.Column("escalated_at", sa.Double),
    sa.Column("face", sa.Text),
    sa.Column("expressions", sa.JSON),
    sa.Column("score", sa.Double),
    sa.Column("duration_s", sa.Double),
    sa.Column("last_acknowledged_at", sa.Double),  # NULL means acknowledged_at.
    sa.Column("last_acknowledged_by", sa.Text),
    sa.Column("reminded_at", sa.Double),  # When a reminder was last posted to the webhook.
    sa.UniqueConstraint("robot", "alert_id"),
    sa.Index("ix_alerts_cleared_at", "cleared_at", "robot"),
    sa.Index("ix_alerts_bed", "bed", "raised_at"),
    sqlite_autoincrement=True,  # Never reuse a number: a stale page could acknowledge the wrong alert.
)
LAST_ACKNOWLEDGED_AT = sa.func.coalesce(alerts.c.last_acknowledged_at, alerts.c.acknowledged_at)

robots = sa.Table(
    "robots",
    METADATA,
    _build_required_column("name", primary_key=True),  # NAME, or NAME#INSTANCE for a duplicate of NAME.
    _build_required_column("online", sa.Boolean),
    _build_required_column("heard_at", sa.Double),  # When the last status was received.
    _build_required_column("status"),  # The last status, as JSON.
    sa.Column("silence_id", sa.Text),  # The alert_id of the uncleared robot_silent alert, if any.
    sa.Column("instance", sa.Text),  # NULL for a robot that sends none.
    sa.Column("replaced_instances", sa.JSON),  # The most recent previous values of `instance`.
)
# For each robot's outbox, the message up to which the hub has every alert.
cursors = sa.Table(
    "cursors",
    METADATA,
    _build_required_column("robot", primary_key=True),
    _build_required_column("outbox_id", primary_key=True),
    _build_required_column("sequence", sa.BigInteger),
    _build_required_column("message_id"),
    sa.Column("is_assumed", sa.Boolean),  # From the last status that a version 1 hub stored.
)
beds = sa.Table("beds", METADATA, _build_required_column("name", primary_key=True))
summaries = sa.Table(
    "summaries",
    METADATA,
    _build_required_column("id", primary_key=True),
    _build_required_column("robot", primary_key=True),
    _build_required_column("camera"),
    _build_required_column("bed"),
    _build_required_column("at", sa.Double),
    _build_required_column("received_at", sa.Double, index=True),
    _build_required_column("seconds", sa.JSON),  # Seconds by state.
    _build_required_column("labels", sa.JSON),  # Seconds by expression label.
    _build_required_column("fps", sa.Double),
    sa.Column("power_w", sa.Double),
    sa.Column("temperature_c", sa.Double),
    sa.Column("pain_expression_mean", sa.Double),
    sa.Column("pain_expression_peak", sa.Double),
    sa.Column("yawn_count", sa.Integer),
    sa.Index("ix_summaries_bed", "bed", "at"),
)
rejected_messages = sa.Table(
    "set_aside",
    METADATA,
    _build_required_column("number", sa.Integer, primary_key=True),
    _build_required_column("received_at", sa.Double),
    _build_required_column("topic"),
    _build_required_column("reason"),
    _build_required_column("opening", sa.LargeBinary),  # A prefix of the payload.
    sqlite_autoincrement=True,
)
users = sa.Table(
    "users", METADATA, _build_required_column("name", primary_key=True), _build_required_column("password_hash")
)
sessions = sa.Table(
    "sign_ins",
    METADATA,
    _build_required_column("token_hash", primary_key=True),
    _build_required_column("user_name"),
    _build_required_column("used_at", sa.Double),
)
sign_in_attempts = sa.Table(
    "attempts",
    METADATA,
    _build_required_column("number", sa.Integer, primary_key=True),
    _build_required_column("user_name"),
    _build_required_column("address"),
    _build_required_column("at", sa.Double),
)
secrets = sa.Table(
    "secrets", METADATA, _build_required_column("name", primary_key=True), _build_required_column("value")
)
