"""Posting unacknowledged alerts and reminders to a webhook."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from edgefer.errors import DeliveryError
from edgefer.hub.db.alerts import serialize_alert
from edgefer.hub.db.connection import get_error_cause
from edgefer.hub.db.schema import LAST_ACKNOWLEDGED_AT, alerts
from edgefer.messaging.delivery_worker import DeliveryWorker
from edgefer.messaging.schema import SCHEMA
from edgefer.messaging.webhook import RETRY_TIMEOUT_S, TIMEOUT_S, WebhookClient

SENT_AT_COLUMNS = {"unacknowledged": "escalated_at", "still_active": "reminded_at"}


class Escalation(NamedTuple):
    """One pending webhook post."""

    event: str  # A key of `SENT_AT_COLUMNS`.
    alert_number: int


class Escalator:
    """Posts `unacknowledged` once for an alert, and `still_active` repeatedly while its reminder is unacknowledged.

    An alert is posted `escalate_after_s` after it was received. A reminder is due `remind_after_s` after the last
    acknowledgement; it is posted `escalate_after_s` later, and then every `remind_after_s`.
    """

    def __init__(
        self, database: sa.Engine, webhook: WebhookClient, escalate_after_s: float, remind_after_s: float
    ) -> None:
        self._database = database
        self._webhook = webhook
        self._escalate_after_s = escalate_after_s
        self._remind_after_s = remind_after_s
        self._worker = DeliveryWorker("escalation", self._post_escalation)

    def submit_due_escalations(self) -> None:
        """Queue every escalation that is due. Call it periodically."""
        with self._database.connect() as connection:
            for event in SENT_AT_COLUMNS:
                query = sa.select(alerts.c.number).where(*self._build_due_conditions(event)).order_by(alerts.c.number)
                for alert_number in connection.scalars(query):
                    self._worker.submit(Escalation(event=event, alert_number=alert_number))

    def get_errors(self) -> list[str]:
        """Return the error of a post that is being retried, or an empty list."""
        error = self._worker.get_error()
        return [f"Escalation failed. {error}"] if error else []

    def close(self) -> None:
        """Stop posting."""
        self._worker.close()

    def _build_due_conditions(self, event: str) -> list[Any]:
        now = time.time()
        has_no_lease = sa.func.coalesce(alerts.c.escalating_until, 0) < now
        if event == "unacknowledged":
            return [
                has_no_lease,
                alerts.c.acknowledged_at.is_(None),
                alerts.c.escalated_at.is_(None),
                alerts.c.received_at <= now - self._escalate_after_s,
            ]
        return [
            has_no_lease,
            alerts.c.cleared_at.is_(None),
            now - self._remind_after_s - self._escalate_after_s >= LAST_ACKNOWLEDGED_AT,
            sa.func.coalesce(alerts.c.reminded_at, 0) <= now - self._remind_after_s,
        ]

    def _post_escalation(self, escalation: Escalation, is_retry: bool) -> None:
        """If `escalation` is still due, acquire a lease on its alert, which excludes other hubs, and post it."""
        update = alerts.update().where(alerts.c.number == escalation.alert_number)
        lease_duration_s = 2 * TIMEOUT_S + (RETRY_TIMEOUT_S if is_retry else 0)
        due_update = update.where(*self._build_due_conditions(escalation.event))
        acquire_lease = due_update.values(escalating_until=time.time() + lease_duration_s)
        try:
            with self._database.begin() as connection:
                row = connection.execute(acquire_lease.returning(alerts)).first()
            if row is None:
                return
            values: dict[str, float | None] = {"escalating_until": None}
            try:
                body = {"schema": SCHEMA, "event": escalation.event, **serialize_alert(row)}
                self._webhook.post(msgspec.json.encode(body), is_retry)
                values[SENT_AT_COLUMNS[escalation.event]] = time.time()
            finally:
                with self._database.begin() as connection:
                    connection.execute(update.values(values))
        except sa.exc.SQLAlchemyError as error:
            raise DeliveryError(f"The database cannot be written: {get_error_cause(error)}.") from None
