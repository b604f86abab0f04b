"""Posting unacknowledged alerts and reminders to a webhook."""

import time
from contextlib import closing

import pytest

pytestmark = pytest.mark.workstation

pytest.importorskip("sqlalchemy")

from edgefer.hub.escalation import Escalator
from edgefer.messaging import delivery_worker
from edgefer.messaging.webhook import WebhookClient
from support.hub_database import build_alert_message, ingest_messages, load_rows, update_alerts
from support.servers import WebhookServer, wait_until


def start_escalator(stack, database, server, escalate_after_s):
    escalator = Escalator(database, WebhookClient(server.url), escalate_after_s, remind_after_s=300)
    return stack.enter_context(closing(escalator))


def test_rejected_escalation_is_retried_and_reported_without_blocking_later_ones(stack, database, monkeypatch):
    monkeypatch.setattr(delivery_worker, "ORDERING_TIMEOUT_S", 0)
    rejected_ids = {"0"}
    server = WebhookServer(stack, respond=lambda body: 400 if body["alert_id"] in rejected_ids else 200)
    ingest_messages(database, *map(build_alert_message, range(3)))
    escalators = [start_escalator(stack, database, server, escalate_after_s=0) for _ in range(2)]

    def escalate_alerts():
        """Return the IDs that the webhook has accepted so far."""
        for escalator in escalators:
            escalator.submit_due_escalations()
        return sorted(body["alert_id"] for body in server.received)

    def get_errors():
        return " ".join(error for escalator in escalators for error in escalator.get_errors())

    wait_until(lambda: escalate_alerts() == ["1", "2"] and " 400" in get_errors())
    rejected_ids.clear()
    wait_until(lambda: escalate_alerts() and all(row.escalated_at for row in load_rows(database)))
    wait_until(lambda: not get_errors())
    assert escalate_alerts() == ["0", "1", "2"]


def test_only_an_overdue_reminder_of_an_uncleared_alert_is_posted(stack, database):
    server = WebhookServer(stack)
    ingest_messages(database, *map(build_alert_message, range(3)), build_alert_message(0, event="cleared"))
    update_alerts(database, acknowledged_at=time.time() - 500)
    update_alerts(database, alert_id="1", last_acknowledged_at=time.time() - 350)
    escalator = start_escalator(stack, database, server, escalate_after_s=120)

    escalator.submit_due_escalations()
    wait_until(lambda: any(row.reminded_at for row in load_rows(database)))
    escalator.submit_due_escalations()
    time.sleep(0.1)  # A duplicate post would arrive within this time.

    assert [(body["event"], body["alert_id"]) for body in server.requests] == [("still_active", "2")]
