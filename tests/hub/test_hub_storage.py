"""How messages change the hub's tables, on SQLite and on PostgreSQL."""

import json
import random
import time
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.workstation

pytest.importorskip("sqlalchemy")

from edgefer.hub.db import history, schema
from edgefer.hub.db.alerts import INFERRED_CLEARING, serialize_alert
from edgefer.hub.db.connection import use_database
from edgefer.hub.db.retention import DAY_S, delete_expired_rows
from edgefer.hub.db.robots import update_name_conflicts, update_offline_alerts
from edgefer.hub.gaps import GapTracker
from support.hub_database import (
    RobotMessage,
    build_alert_message,
    build_status_message,
    ingest_messages,
    load_rows,
    update_alerts,
)
from support.servers import build_alert, build_status, build_summary

OLD_TIMESTAMP = 1e9


@pytest.fixture(autouse=True)
def frozen_clock(monkeypatch):
    """Freeze `time.time`, so that a slow machine cannot exceed a timeout or the reordering window."""
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)


def build_sequenced_alert(sequence, previous_sequence=None, **fields):
    """Return the alert message at `sequence` in the outbox "o". Each message's ID is its sequence number."""
    if previous_sequence is None:
        previous_sequence = sequence - 1
    position = {
        "outbox_id": "o",
        "sequence": sequence,
        "previous_sequence": previous_sequence,
        "previous_id": str(previous_sequence or ""),
    }
    return build_alert_message(sequence, **{**position, **fields})


def compare_status(database, last_sequence, **fields):
    """Ingest a status whose outbox ends at `last_sequence`, and return its cursor comparison."""
    position = {"outbox_id": "o", "last_sequence": last_sequence, "last_id": str(last_sequence), **fields}
    (comparison,) = ingest_messages(database, build_status_message(**position))
    return comparison


def check_robots(database):
    """Run the periodic robot checks, and return the kind and bed of each uncleared alert."""
    update_offline_alerts(database, receiving_duration_s=60)
    update_name_conflicts(database)
    return sorted((row.kind, row.bed) for row in load_rows(database) if not row.cleared_at)


def test_duplicated_and_reordered_messages_store_one_alert(database):
    cleared = build_alert_message(1, ago_s=60, id="c", event="cleared", at=build_alert("r", 1, ago_s=50)["at"])
    ingest_messages(database, cleared, build_alert_message(1, ago_s=60), cleared)
    (row,) = load_rows(database)
    assert row.cleared_at - row.raised_at == pytest.approx(10)


def test_alert_times_from_a_wrong_clock_are_clamped(database):
    ingest_messages(database, build_alert_message(1, ago_s=-9000, age_s=600))
    ingest_messages(database, build_alert_message(2, at="0001-01-01T00:00:00Z"))
    future_row, past_row = load_rows(database)
    assert future_row.received_at - future_row.raised_at == pytest.approx(600)
    assert serialize_alert(past_row)["raised_at"].startswith("1970")


def test_offline_robot_raises_one_alert_despite_a_retained_status(database):
    status = RobotMessage("status", build_status("r"))
    ingest_messages(database, RobotMessage("status", build_status("r", bed="7")), ago_s=60)
    ingest_messages(database, status, retained=True)
    update_offline_alerts(database, receiving_duration_s=1)
    assert not load_rows(database)
    for _ in range(2):
        update_offline_alerts(database, receiving_duration_s=60)
    assert [(row.kind, row.bed, row.cleared_at) for row in load_rows(database)] == [("robot_silent", "7", None)]

    ingest_messages(database, status)
    update_offline_alerts(database, receiving_duration_s=60)
    last_will = RobotMessage("status", {"schema": 1, "robot": "r", "online": False})
    ingest_messages(database, last_will)
    update_offline_alerts(database, receiving_duration_s=1)
    assert [(row.bed, bool(row.cleared_at)) for row in load_rows(database)] == [("7", True), ("4", False)]


@pytest.mark.parametrize("failed_instance", ["a", "b"])
def test_failure_of_either_robot_with_a_duplicate_name_raises_an_alert(database, failed_instance):
    statuses = {instance: build_status_message(instance=instance, bed=instance) for instance in "ab"}
    ingest_messages(database, statuses["a"], statuses["b"], statuses["a"], ago_s=15)
    assert check_robots(database) == [("name_conflict", "")]

    del statuses[failed_instance]
    ((running_instance, running_status),) = statuses.items()
    ingest_messages(database, build_status_message(instance=failed_instance, online=False), running_status)
    assert check_robots(database) == [("robot_silent", failed_instance)]

    update_alerts(database, acknowledged_at=time.time())
    assert check_robots(database) == []
    ingest_messages(database, running_status)
    assert [(row.name, row.instance) for row in load_rows(database, schema.robots)] == [("r", running_instance)]


def test_upgraded_or_reinstalled_robot_is_not_a_name_conflict(database):
    ingest_messages(database, *(build_status_message(instance=instance) for instance in (None, "a", "b")))
    ingest_messages(database, build_status_message(instance="a", online=False))
    assert check_robots(database) == []
    assert len(load_rows(database, schema.robots)) == 1


def test_retention_deletes_expired_rows_but_keeps_unacknowledged_alerts(database):
    old_summary = RobotMessage("summary", build_summary("r", 1))
    ingest_messages(database, build_alert_message(1), build_alert_message(2), old_summary, ago_s=40 * DAY_S)
    ingest_messages(database, RobotMessage("summary", build_summary("r", 2)))
    update_alerts(database, alert_id="1", acknowledged_at=OLD_TIMESTAMP)
    delete_expired_rows(database, keep_days=30)
    assert [row.alert_id for row in load_rows(database)] == ["2"]
    assert [row.id for row in load_rows(database, schema.summaries)] == ["2"]


def test_retention_keeps_an_acknowledged_alert_that_its_robot_still_reports(database):
    ingest_messages(database, build_alert_message(1), ago_s=40 * DAY_S)
    ingest_messages(database, build_status_message("distress"))
    update_alerts(database, acknowledged_at=OLD_TIMESTAMP)
    delete_expired_rows(database, keep_days=30)
    assert len(load_rows(database)) == 1


def test_receipts_recover_every_alert_after_loss_duplication_and_reordering(database):
    rng = random.Random(0)
    last_sequence = 30
    all_sequences = range(1, last_sequence + 1)
    requested = all_sequences
    while requested:
        sent = [*requested, *rng.sample(all_sequences, 2)]
        delivered = [sequence for sequence in sent if rng.random() > 0.15]
        delivered.sort(key=lambda sequence: sequence + rng.uniform(0, 1.2))
        ingest_messages(database, *map(build_sequenced_alert, [*delivered, last_sequence]))
        comparison = compare_status(database, last_sequence)
        assert {int(row.alert_id) for row in load_rows(database)} >= set(range(1, comparison.receipt.sequence + 1))
        requested = range(comparison.receipt.sequence + 1, last_sequence + 1)
        assert comparison.has_gap == bool(requested)
    assert sorted(int(row.alert_id) for row in load_rows(database)) == list(all_sequences)
    assert not compare_status(database, last_sequence, confirmed_sequence=last_sequence).needs_receipt


def test_cursor_skips_rejected_and_expired_alerts_but_not_reused_sequence_numbers(database):
    ingest_messages(database, build_sequenced_alert(1), build_sequenced_alert(2, kind="unknown"))
    ingest_messages(database, build_sequenced_alert(5, previous_sequence=0))
    assert compare_status(database, 5).receipt.sequence == 5
    assert "2 alert messages never arrived" in load_rows(database, schema.rejected_messages)[-1].reason
    assert compare_status(database, 5, last_id="another", confirmed_sequence=5).needs_receipt
    ingest_messages(database, build_sequenced_alert(6, previous_id="another"))
    assert compare_status(database, 6).receipt.sequence == 5


def test_alerts_received_by_a_version_1_hub_are_requested_but_are_not_a_gap(stack, database_address):
    status = build_status_message(outbox_id="o", last_sequence=2, last_id="2")
    row = {"name": "r", "online": True, "heard_at": time.time(), "status": json.dumps(status.body)}
    with use_database(database_address, revision="1") as version_1, version_1.begin() as connection:
        connection.execute(schema.robots.insert().values(row))
    database = stack.enter_context(use_database(database_address))

    ingest_messages(database, build_sequenced_alert(3))
    comparison = compare_status(database, 3, confirmed_sequence=3)
    assert not comparison.has_gap
    assert comparison.needs_receipt
    assert comparison.receipt.sequence == 0

    ingest_messages(database, build_sequenced_alert(1)._replace(subject="replay"))
    comparison = compare_status(database, 3)
    assert comparison.has_gap
    assert comparison.receipt.sequence == 1


def test_gap_is_reported_after_its_timeout_and_until_it_closes(database):
    clock = SimpleNamespace(now=0)
    tracker = GapTracker(lambda: clock.now)
    for now in range(0, 25, 5):
        clock.now = now
        assert not tracker.get_errors()
        tracker.add_comparison(compare_status(database, 1))
    assert "mosquitto.acl" in tracker.get_errors()[0]
    ingest_messages(database, build_sequenced_alert(1))
    tracker.add_comparison(compare_status(database, 1))
    assert not tracker.get_errors()


def test_alert_listed_in_a_status_is_stored_once(database):
    raised = build_alert_message(1, ago_s=30, kind="pain_expression", face="other", expressions={"sad": 0.7}, score=0.8)
    status = build_status_message("distress", open_alerts=[raised.body])
    ingest_messages(database, status, status)
    (row,) = load_rows(database)
    assert (row.kind, row.face, row.expressions, row.cleared_at) == ("pain_expression", "other", {"sad": 0.7}, None)
    cleared = RobotMessage("alerts", {**raised.body, "event": "cleared"})
    ingest_messages(database, raised, cleared, build_status_message(open_alerts=[raised.body]))
    assert [bool(row.cleared_at) for row in load_rows(database)] == [True]


def test_kind_listed_in_a_status_has_a_placeholder_until_its_message_arrives(database):
    status = build_status_message("distress", "face_lost")
    ingest_messages(database, status, status)
    expected = [("distress", "4", None), ("face_lost", "4", None)]
    assert [(row.kind, row.bed, row.cleared_at) for row in load_rows(database)] == expected

    ingest_messages(database, build_alert_message(1, ago_s=5), build_status_message("distress"))
    distress, face_lost = load_rows(database)
    assert (distress.alert_id, distress.cleared_at) == ("1", None)
    assert face_lost.cleared_text == INFERRED_CLEARING

    delayed_status = build_status_message("distress")
    ingest_messages(database, build_alert_message(1, event="cleared"), delayed_status)
    assert len(load_rows(database)) == 2


def test_later_alert_does_not_replace_an_earlier_placeholder(database):
    ingest_messages(database, build_status_message("distress"), ago_s=600)
    update_alerts(database, raised_at=time.time() - 600, acknowledged_at=OLD_TIMESTAMP)
    ingest_messages(database, build_alert_message(1))
    assert [row.acknowledged_at for row in load_rows(database)] == [OLD_TIMESTAMP, None]


def test_alert_missing_from_a_current_status_is_cleared(database):
    old_alert = build_alert_message(1, ago_s=60)
    ingest_messages(database, old_alert, ago_s=60)
    ingest_messages(database, build_alert_message(2), build_status_message(unsent=1))
    ingest_messages(database, build_status_message(), retained=True)
    assert not any(row.cleared_at for row in load_rows(database))

    ingest_messages(database, build_status_message())
    assert [row.cleared_text for row in load_rows(database)] == [INFERRED_CLEARING, None]
    ingest_messages(database, build_status_message(open_alerts=[old_alert.body]))
    assert not any(row.cleared_at for row in load_rows(database))
    ingest_messages(database, build_status_message(), build_alert_message(1, event="cleared", text="Distress: ended"))
    assert load_rows(database)[0].cleared_text == "Distress: ended"


def test_timeline_merges_adjacent_states_and_keeps_the_pain_peak(database):
    period = history.Period(first_day=history.get_current_day(), day_count=1, bed="4")
    minutes = [({"watching": 60}, 0.1), ({"watching": 60}, 0.9), ({"watching": 59, "distress": 1}, 0.2)]
    for minute, (state_seconds, pain_peak) in enumerate(minutes, 1):
        ago_s = time.time() - period.start - 60 * minute
        summary = {**build_summary("r", minute, ago_s, **state_seconds), "pain_expression_peak": pain_peak}
        ingest_messages(database, RobotMessage("summary", summary), ago_s=ago_s)

    with database.connect() as connection:
        timeline = history.load_timeline(connection, period)
        assert not history.load_timeline(connection, period._replace(bed="5")).intervals

    intervals = timeline.intervals["r, main"]
    assert [(item.state, round(item.end - item.start)) for item in intervals] == [("watching", 120), ("distress", 60)]
    assert [point.value for point in timeline.metrics[history.PAIN_METRIC]["r, main"]] == [0.9]
