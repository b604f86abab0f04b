"""The outbox's file under kills, full disks and corruption."""

import random
import resource
import signal
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from edgefer.errors import OutputError
from edgefer.messaging import outbox as outbox_module
from edgefer.messaging.outbox import Outbox, OutboxProgress
from edgefer.messaging.schema import Alert, Receipt, Summary
from support.servers import build_alert, build_summary, kill_writers, wait_until

PATH = Path("outbox")


@contextmanager
def open_outbox(retention_s=1000, path=PATH):
    with closing(Outbox(path, retention_s)) as outbox:
        outbox.logged = []
        outbox.start({}, outbox.logged.append)
        yield outbox


def add_alerts(outbox, *ids, event="cleared"):
    expected_count = len(outbox.logged) + len(ids)
    for alert_id in ids:
        outbox.add_alert(msgspec.convert(build_alert("r", alert_id, event=event), Alert), ["alerts"])
    wait_until(lambda: len(outbox.logged) == expected_count)


def get_unsent_ids(outbox, queue="alerts"):
    return [int(message.content.id) for message in outbox.get_unsent(queue)]


def mark_all_sent(outbox):
    for message in outbox.get_unsent("alerts"):
        outbox.mark_sent(message)


def apply_receipt(outbox, sequence, message_id):
    receipt = Receipt(schema=1, robot="r", outbox_id=outbox.get_progress().outbox_id, sequence=sequence, id=message_id)
    return outbox.apply_receipt(receipt)


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(outbox_module, "MAINTENANCE_INTERVAL_S", 0.02)
    monkeypatch.setattr(outbox_module, "REPLAY_MIN_AGE_S", -1)


@pytest.fixture
def clock(monkeypatch):
    """The outbox's monotonic clock, which advances only when a test sets `time_s`."""
    clock = SimpleNamespace(time_s=0.0, monotonic=lambda: 500 + clock.time_s)
    monkeypatch.setattr(outbox_module, "time", clock)
    return clock


def test_killed_process_loses_no_logged_alert():
    logged, stored = kill_writers(8)
    assert [alert_id for alert_id in stored if alert_id in logged] == logged


def test_open_alerts_are_restored_until_they_clear():
    with open_outbox() as outbox:
        add_alerts(outbox, 1, 2, event="raised")
        add_alerts(outbox, 1)
        mark_all_sent(outbox)
    with open_outbox(retention_s=1e-9) as outbox:
        assert [alert.alert_id for alert in outbox.pop_restored_alerts()] == ["2"]
        assert not outbox.pop_restored_alerts()


def test_clearing_closes_only_its_own_open_alert():
    with open_outbox() as outbox:
        add_alerts(outbox, 1, 2, 3, event="raised")
        add_alerts(outbox, 2)
        assert get_unsent_ids(outbox, "open") == [1, 3]


def test_progress_reports_the_age_of_the_oldest_unconfirmed_alert(clock):
    with open_outbox() as outbox:
        outbox_id = outbox.get_progress().outbox_id
        assert outbox.get_progress() == OutboxProgress(outbox_id, 0, "", confirmed_sequence=None, unconfirmed_s=0)
        for alert_id, sent_at_s in ((101, 10), (102, 20)):
            clock.time_s = sent_at_s
            add_alerts(outbox, alert_id)
            mark_all_sent(outbox)
        clock.time_s = 50
        assert outbox.get_progress() == OutboxProgress(outbox_id, 2, "102", confirmed_sequence=None, unconfirmed_s=40)
        apply_receipt(outbox, 1, "101")
        assert outbox.get_progress() == OutboxProgress(outbox_id, 2, "102", confirmed_sequence=1, unconfirmed_s=30)
        apply_receipt(outbox, 2, "102")
        apply_receipt(outbox, 1, "101")  # From a second hub, which is behind.
        assert outbox.get_progress() == OutboxProgress(outbox_id, 2, "102", confirmed_sequence=2, unconfirmed_s=0)


def test_hub_is_expected_for_the_retention_period_after_its_last_receipt(clock):
    with open_outbox(retention_s=1000) as outbox:
        for time_s in (0, 900):
            clock.time_s = time_s
            apply_receipt(outbox, 0, "")
        clock.time_s = 1899
        assert outbox.get_progress().confirmed_sequence == 0
        clock.time_s = 1901
        assert outbox.get_progress().confirmed_sequence is None


def test_replay_is_limited_and_omits_alerts_that_were_just_sent(clock, monkeypatch):
    monkeypatch.setattr(outbox_module, "MAX_REPLAYED_ALERTS", 3)
    monkeypatch.setattr(outbox_module, "REPLAY_MIN_AGE_S", 2)
    with open_outbox() as outbox:
        add_alerts(outbox, *range(1, 7))
        mark_all_sent(outbox)
        assert apply_receipt(outbox, 1, "1") == []
        clock.time_s = 3
        assert [message.sequence for message in apply_receipt(outbox, 1, "1")] == [2, 3, 4]


def test_oldest_sent_alerts_are_deleted_past_the_limit(monkeypatch):
    monkeypatch.setattr(outbox_module, "MAX_RETAINED_ALERTS", 2)
    with open_outbox() as outbox:
        add_alerts(outbox, *range(1, 5))
        mark_all_sent(outbox)
        add_alerts(outbox, 5)
        assert [message.sequence for message in apply_receipt(outbox, 0, "")] == [3, 4]
        assert get_unsent_ids(outbox) == [5]


def test_sent_alert_expires_after_the_retention_period_and_unsent_alert_never_does():
    with open_outbox() as outbox:
        add_alerts(outbox, 101, 102)
        mark_all_sent(outbox)
        add_alerts(outbox, 103)
    with open_outbox() as outbox:
        assert [message.sequence for message in apply_receipt(outbox, 0, "")] == [1, 2]
    with open_outbox(retention_s=1e-9) as outbox:
        assert (apply_receipt(outbox, 0, ""), get_unsent_ids(outbox)) == ([], [103])
        mark_all_sent(outbox)
    assert b"Distress" not in b"".join(path.read_bytes() for path in Path().glob("outbox*"))
    with open_outbox() as outbox:
        add_alerts(outbox, 104)
        assert outbox.get_progress().last_sequence == 4


@pytest.mark.parametrize(("sequence", "message_id"), [(2, "another"), (3, "3")])
def test_reused_sequence_numbers_start_a_new_outbox_id(sequence, message_id):
    with open_outbox() as outbox:
        add_alerts(outbox, 1, 2)
        first_id = outbox.get_progress().outbox_id
        apply_receipt(outbox, 2, "2")
        assert outbox.get_progress().outbox_id == first_id
        apply_receipt(outbox, sequence, message_id)
        assert outbox.get_progress().outbox_id != first_id
        assert outbox.get_progress().confirmed_sequence == 0


def test_oldest_summaries_are_deleted_past_the_limit(monkeypatch):
    monkeypatch.setattr(outbox_module, "MAX_SUMMARIES", 3)
    with open_outbox() as outbox:
        for number in range(5):
            outbox.add_summary(msgspec.convert(build_summary("r", number), Summary))
    with open_outbox() as outbox:
        assert get_unsent_ids(outbox, "summary") == [2, 3, 4]


def test_full_disk_stops_neither_sending_nor_later_storing():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with open_outbox() as outbox:
        add_alerts(outbox, 0)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        try:
            mark_all_sent(outbox)
            add_alerts(outbox, 1)
            errors = outbox.get_errors()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        assert "Free space" in errors[0]
        wait_until(lambda: not outbox.get_errors())
    with open_outbox() as outbox:
        assert get_unsent_ids(outbox) == [1]


def test_file_that_opens_late_is_merged_with_memory():
    with open_outbox(path=Path("mounted/outbox")) as outbox:
        add_alerts(outbox, 1, event="raised")
    Path("state").symlink_to("missing/directory")
    with open_outbox(path=Path("state/outbox")) as outbox:
        add_alerts(outbox, 2)
        assert "cannot be written" in outbox.get_errors()[0]
        Path("link").symlink_to("mounted")
        Path("link").replace("state")
        wait_until(lambda: not outbox.get_errors())
        assert len(outbox.pop_restored_alerts()) == 1
    with open_outbox(path=Path("state/outbox")) as outbox:
        assert [message.sequence for message in outbox.get_unsent("alerts")] == [1, 2]
        assert sorted(get_unsent_ids(outbox)) == [1, 2]


def test_file_that_is_deleted_while_open_is_written_again():
    with open_outbox() as outbox:
        add_alerts(outbox, 1, event="raised")
        mark_all_sent(outbox)
        add_alerts(outbox, 2)
        PATH.unlink()
        add_alerts(outbox, 3)
        Path("copy").write_bytes(PATH.read_bytes())  # What a kill would leave, without the write on closing.
    with open_outbox(path=Path("copy")) as outbox:
        assert get_unsent_ids(outbox) == [2, 3]
        assert get_unsent_ids(outbox, "open") == [1]
        assert [message.sequence for message in apply_receipt(outbox, 0, "")] == [1]


@pytest.mark.parametrize("replacement", [b'"id":\xff1"', b'"id":"7"'], ids=["invalid", "still valid JSON"])
def test_corrupt_row_is_quarantined_and_reported_until_the_file_is_deleted(replacement):
    with open_outbox() as outbox:
        add_alerts(outbox, 0, 1, 2)
    PATH.write_bytes(PATH.read_bytes().replace(b'"id":"1"', replacement))
    for _ in range(2):
        with open_outbox() as outbox:
            assert get_unsent_ids(outbox) == [0, 2]
            assert outbox.get_position(outbox.get_unsent("alerts")[1]).previous_sequence == 1
            assert "quarantined" in outbox.get_errors()[0]
    (quarantined,) = Path().glob("outbox.corrupt-*")
    assert ('"alert_id":"1"' in quarantined.read_text(), quarantined.stat().st_mode & 0o777) == (True, 0o600)
    with open_outbox() as outbox:
        quarantined.unlink()
        wait_until(lambda: not outbox.get_errors())


@pytest.mark.parametrize(("kept_fraction", "min_salvaged_count"), [(0, 0), (0.001, 0), (0.5, 25), (0.99, 85)])
def test_truncated_file_is_quarantined_and_its_intact_rows_are_kept(kept_fraction, min_salvaged_count):
    with open_outbox() as outbox:
        add_alerts(outbox, *range(100))
    PATH.write_bytes(PATH.read_bytes()[: int(kept_fraction * PATH.stat().st_size)])
    with open_outbox() as outbox:
        add_alerts(outbox, 100)
        assert ["quarantined" in error for error in outbox.get_errors()] == [True]
    with open_outbox() as outbox:
        assert len(get_unsent_ids(outbox)) > min_salvaged_count
        assert get_unsent_ids(outbox)[-1] == 100


def test_no_corrupt_byte_loses_or_alters_an_alert_unreported():
    with open_outbox() as outbox:
        add_alerts(outbox, *range(30))
        expected = [message.content for message in outbox.get_unsent("alerts")]
    original = PATH.read_bytes()
    rng = random.Random(0)
    page_headers = [start + offset for start in range(0, len(original), 4096) for offset in range(12)]
    used_offsets = [offset for offset, value in enumerate(original) if value and offset not in range(60, 64)]
    for offset in rng.sample(page_headers, 30) + rng.sample(used_offsets, 90):
        path = Path(f"{offset}-{rng.random()}")
        corrupt = bytearray(original)
        corrupt[offset] ^= 1 << rng.randrange(8)
        path.write_bytes(corrupt)
        with open_outbox(path=path) as outbox:
            loaded = [message.content for message in outbox.get_unsent("alerts")]
            assert all(alert in expected for alert in loaded), offset
            assert loaded == expected or outbox.get_errors(), offset


def test_locked_file_and_newer_format_version_are_rejected():
    with open_outbox(), pytest.raises(OutputError, match="Another edgefer"):
        Outbox(PATH, 1)
    with closing(sqlite3.connect(PATH)) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(OutputError, match="Upgrade"):
        Outbox(PATH, 1)
