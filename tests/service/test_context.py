"""The newest context wins across restarts of the service and of a real broker."""

import json
import threading
import time
from contextlib import ExitStack
from datetime import datetime, timezone
from pathlib import Path

import msgspec
import pytest

from edgefer.errors import InputError
from edgefer.messaging.schema import Context
from edgefer.service import context_store
from edgefer.service.config import Settings
from edgefer.service.context_store import ContextStore
from support.servers import Robot, start_publisher, wait_until

TOPIC = "edgefer/r/context"


def load_store(**camera):
    settings = {"robot": "r", "state_folder": ".", "cameras": [{"source": "0", **camera}]}
    store = ContextStore(msgspec.convert(settings, Settings))
    store.reload()
    return store


def set_locally(**fields):
    """Store a command, as `edgefer service context` does."""
    load_store().update_context(Context(**fields))


class Service:
    """The service's context side, in this process."""

    def __init__(self, stack, broker):
        self.broker = broker
        self.client = broker.connect_client()
        self.stack = stack.enter_context(ExitStack())

    def start(self):
        self.publisher = start_publisher(self.stack, mqtt={"url": self.broker.url})
        assert self.publisher.receiver.is_synchronised.wait(30)

    def stop(self):
        self.wait_until_idle()
        self.stack.close()

    def restart(self):
        self.stop()
        self.start()

    def restart_broker(self, stop):
        self.wait_until_idle()
        self.publisher.receiver.is_synchronised.clear()
        stop()
        self.broker.start()
        assert self.publisher.receiver.is_synchronised.wait(30)
        self.client = self.broker.connect_client()

    def wait_until_idle(self):
        """Wait until the stored context needs no further round trip."""

        def is_idle():
            store = load_store()
            is_stored = store.entries == self.publisher.contexts.entries
            return is_stored and not (
                store.history.unclassified or any(entry.is_local for entry in store.entries.values())
            )

        wait_until(is_idle)

    def publish(self, retain=False, qos=1, **fields):
        self.client.send(TOPIC, fields, retain, qos)
        self.client.send("flush", {})  # Its PUBACK shows that the broker has handled a QoS 0 message too.

    def apply_context(self, retain=False, **fields):
        self.publish(retain, **fields)
        wait_until(lambda: all(getattr(self.context, key) == value for key, value in fields.items()))
        self.wait_until_idle()

    @property
    def context(self):
        return self.publisher.contexts.get_context("main")

    @property
    def notices(self):
        return self.publisher.receiver.get_notices()


@pytest.fixture
def service(stack, broker):
    service = Service(stack, broker)
    service.start()
    return service


def test_retained_resume_does_not_undo_a_later_pause(service):
    service.apply_context(paused=True)
    service.apply_context(retain=True, paused=False)
    set_locally(paused=True)
    for _ in range(2):
        service.restart()
        assert (service.context.paused, service.notices) == (True, [])
    service.apply_context(paused=False)


def test_retained_pause_does_not_undo_a_later_resume(service):
    service.apply_context(retain=True, paused=True)
    set_locally(paused=False)
    service.restart()
    assert not service.context.paused


@pytest.mark.parametrize(("retain", "qos"), [(False, 1), (True, 1), (True, 0)])
def test_undelivered_resume_does_not_undo_a_local_pause(service, retain, qos):
    service.stop()
    for number in range(40):  # More than the broker sends at once by default.
        service.publish(retain, qos, paused=False, bed=number)
    set_locally(paused=True)
    service.start()
    assert (service.context.paused, service.context.bed) == (True, "39")
    assert "paused was ignored" in service.notices[0]
    service.restart()
    assert service.context.paused


def test_retained_resume_does_not_undo_a_queued_pause(service):
    service.stop()
    service.publish(retain=True, qos=0, paused=False)
    service.publish(paused=True)
    service.start()
    assert service.context.paused


def test_queued_pause_is_applied_even_if_its_order_is_unknown(service):
    service.stop()
    set_locally(paused=False)
    service.publish(paused=True)
    service.start()
    assert service.context.paused


def test_retained_bed_does_not_undo_a_later_plain_one(service):
    service.apply_context(retain=True, bed="7")
    service.apply_context(bed="9")
    service.restart_broker(service.broker.stop)
    assert service.context.bed == "9"
    service.restart()
    assert service.context.bed == "9"


def test_broker_restart_from_a_stale_database_reverts_no_command(service):
    service.stop()
    service.publish(retain=True, bed="7", paused=False)
    service.broker.stop()  # It saves the retained message, and its copy in the session's queue.
    service.broker.start()
    service.client = service.broker.connect_client()
    service.start()
    assert service.context.bed == "7"
    service.apply_context(retain=True, bed="9", paused=True)
    service.restart_broker(service.broker.kill)
    assert (service.context.bed, service.context.paused) == ("9", True)
    service.restart()
    assert (service.context.bed, service.context.paused) == ("9", True)


@pytest.mark.parametrize(("retain", "qos"), [(False, 1), (True, 1), (True, 0)])
def test_context_that_is_published_during_a_restart_is_applied(service, retain, qos):
    service.apply_context(retain, driving=True)
    service.apply_context(retain, driving=False)
    service.apply_context(retain, driving=True)
    service.stop()
    service.publish(retain, qos, driving=False)
    service.start()
    assert (service.context.driving, service.notices) == (False, [])


def test_dated_context_is_ordered_by_its_time(service):
    def format_time(offset_s):
        return datetime.fromtimestamp(time.time() + offset_s, timezone.utc).isoformat()

    service.stop()
    set_locally(bed="3", driving=True, paused=True)
    service.publish(bed="2", at=format_time(-60))
    service.publish(driving=False, paused=False, at=format_time(3600))
    service.start()
    assert (service.context.bed, service.context.driving, service.context.paused) == ("3", False, True)
    service.apply_context(driving=True)


def test_version_1_pause_is_not_undone_by_a_retained_message(stack, broker):
    Path("r.context.json").write_text('{"format_version":1,"cameras":{"main":{"paused":true}}}')
    service = Service(stack, broker)
    service.publish(retain=True, paused=False, bed="7")
    service.start()
    assert (service.context.paused, service.context.bed) == (True, "7")


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b'{"bde": 5}', "bde"),
        (b'{"camera": "door", "bed": 5}', "no camera 'door'"),
        (b'{"region": [0, 0, 0, 0]}', "region"),
        (b'{"bed": true}', "bed"),
        (b'{"bed": 1' + b"0" * 99 + b"}", "bed"),
        (b"\xff", "utf-8"),
        (b"[" * 70_000, "bytes"),
    ],
    ids=range(7),
)
def test_rejected_context_is_reported_and_blocks_no_other(service, payload, cause):
    service.client.send(TOPIC, payload)
    assert cause in wait_until(lambda: service.notices)[0]
    service.apply_context(bed="1")
    assert not service.notices


def test_repeated_context_causes_no_write(service):
    service.apply_context(bed="7")
    written_at = Path("r.context.json").stat().st_mtime_ns
    service.publish(bed="7")
    service.client.send(TOPIC, b"")
    time.sleep(0.3)  # Several poll intervals. No condition signals that nothing was written.
    assert Path("r.context.json").stat().st_mtime_ns == written_at


def test_pause_that_cannot_be_stored_holds_and_is_delivered_again_after_a_restart(service, monkeypatch):
    def fail_write(path):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(context_store, "write_atomically", fail_write)
        service.publish(paused=True)
        assert "No space" in wait_until(service.publisher.receiver.get_errors)[0]
        assert service.context.paused
        service.stack.close()
    service.start()
    assert service.context.paused


def test_concurrent_writers_lose_no_field():
    stores = {"bed": load_store(), "paused": load_store(), "driving": load_store()}
    threads = [
        threading.Thread(target=store.update_context, args=(Context(**{field: "7" if field == "bed" else True}),))
        for field, store in stores.items()
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert load_store().get_context("main") == Context("main", "7", True, True, (0, 0, 1, 1))


def test_edit_of_the_settings_replaces_an_older_command():
    load_store(bed="4").update_context(Context(bed="7", region=(0, 0, 0.5, 1)))
    for configured_bed, expected_bed in (("4", "7"), ("", "7"), ("12", "12")):
        store = load_store(bed=configured_bed)
        store.apply_settings(is_bed_from_flag=False)
        assert (store.get_context("main").bed, store.get_context("main").region) == (expected_bed, (0, 0, 0.5, 1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "corrupt"),
        ('{"format_version": 3}', "Upgrade"),
        ('{"format_version": 2, "entries": [{"camera": "main", "field": "paused", "value": "no"}]}', "corrupt"),
    ],
)
def test_unreadable_file_is_an_error_since_it_may_have_held_a_pause(content, message):
    Path("r.context.json").write_text(content)
    with pytest.raises(InputError, match=message):
        load_store()


def get_camera(listener):
    """Return the first camera of the last status, or an empty mapping."""
    return next(iter((listener.get_bodies("status") or [{}])[-1].get("cameras", [])), {})


def test_service_reports_a_rejected_context_and_accepts_an_integer_bed(stack, broker):
    listener = broker.connect_client("edgefer/r/status")
    Robot(stack, broker, video="face")
    wait_until(lambda: get_camera(listener))
    listener.send(TOPIC, {"bde": 7})
    wait_until(lambda: "bde" in str(listener.get_bodies("status")[-1]["problems"]))
    listener.send(TOPIC, {"bed": 7, "driving": False})
    wait_until(lambda: get_camera(listener)["bed"] == "7" and not listener.get_bodies("status")[-1]["problems"])


def test_service_analyses_no_frame_when_a_pause_was_published_during_its_restart(stack, broker):
    listener = broker.connect_client("edgefer/r/status")
    robot = Robot(stack, broker, "--report", "report.json", "--overwrite", video="face")
    wait_until(lambda: get_camera(listener))
    robot.stop()
    listener.send(TOPIC, {"paused": True})
    Path("report.json").unlink()
    robot.start()
    wait_until(lambda: get_camera(listener).get("state") == "paused")
    robot.stop()
    assert not Path("report.json").exists() or not json.loads(Path("report.json").read_text())["frames"]


def test_service_stays_paused_after_a_restart_despite_a_retained_resume(stack, broker):
    listener = broker.connect_client("edgefer/r/status")
    listener.send(TOPIC, {"paused": False}, retain=True)
    robot = Robot(stack, broker, video="face")
    wait_until(lambda: get_camera(listener))
    robot.set_context("--pause")
    robot.kill()
    wait_until(lambda: not get_camera(listener))
    robot.start()
    wait_until(lambda: get_camera(listener))
    listener.send(TOPIC, {"bed": "5"})
    wait_until(lambda: get_camera(listener).get("bed") == "5")
    assert get_camera(listener)["state"] == "paused"


def test_service_keeps_its_bed_after_a_broker_restart_despite_a_retained_one(stack, broker):
    listener = broker.connect_client("edgefer/r/status")
    listener.send(TOPIC, {"bed": "7"}, retain=True)
    Robot(stack, broker, video="face")
    wait_until(lambda: get_camera(listener).get("bed") == "7")
    listener.send(TOPIC, {"bed": "9"})
    wait_until(lambda: get_camera(listener)["bed"] == "9")
    broker.stop()
    broker.start()
    listener = broker.connect_client("edgefer/r/status")
    wait_until(lambda: len(listener.received) > 1 and get_camera(listener))  # The first is the retained status.
    listener.send(TOPIC, {"driving": True})
    wait_until(lambda: get_camera(listener)["state"] == "driving")
    assert get_camera(listener)["bed"] == "9"


def test_bed_flag_replaces_a_stored_bed(stack, broker):
    Path("r.context.json").write_text('{"format_version":1,"cameras":{"main":{"bed":"7"}}}')
    listener = broker.connect_client("edgefer/r/alerts")
    Robot(stack, broker, "--bed", "12", directory=".")
    assert wait_until(lambda: listener.get_bodies("alerts"))[0]["bed"] == "12"
