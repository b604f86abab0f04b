"""Sending from the outbox to a real broker and webhook, in this process."""

import json
import random
import subprocess
import threading
import time
from contextlib import ExitStack, closing
from datetime import datetime, timedelta, timezone
from pathlib import Path

import msgspec
import pytest

from edgefer.errors import DeliveryError
from edgefer.messaging import delivery_worker as worker
from edgefer.messaging import outbox, webhook
from edgefer.messaging.delivery_worker import DeliveryWorker, UnreachableError
from edgefer.messaging.outbox_file import OutboxFile
from edgefer.messaging.schema import MAX_MESSAGE_BYTES, Alert, Status
from edgefer.messaging.wire import decode_message, encode_status
from edgefer.service import clock
from edgefer.service import publisher as publisher_module
from support.helpers import CHECKOUT
from support.servers import (
    PASSWORD,
    Broker,
    WebhookServer,
    build_alert,
    build_status,
    find_free_port,
    raise_alerts,
    start_publisher,
    wait_until,
)


@pytest.fixture
def short_delays(monkeypatch):
    monkeypatch.setattr(worker, "SLOW_ATTEMPT_S", 0.05)
    for name in ("MIN_RETRY_DELAY_S", "MAX_RETRY_DELAY_S", "MAX_UNREACHABLE_DELAY_S", "ORDERING_TIMEOUT_S"):
        monkeypatch.setattr(worker, name, getattr(worker, name) / 50)


def get_ids(bodies):
    return [body["id"] for body in bodies]


def test_alerts_survive_a_broker_outage_and_keep_their_order(stack, broker):
    listener = broker.connect_client("edgefer/r/alerts", name="kept")
    publisher = start_publisher(stack, mqtt={"url": broker.url})
    wait_until(lambda: not publisher.get_errors())
    broker.stop()
    wait_until(publisher.get_errors)
    raise_alerts(publisher, 1000)
    assert publisher.count_unsent() == 1000
    broker.start()
    wait_until(lambda: len(listener.received) >= 1000 and not publisher.count_unsent(), 120)
    assert get_ids(listener.get_bodies("alerts")) == list(map(str, range(1000)))
    assert [body["sequence"] for body in listener.get_bodies("alerts")] == list(range(1, 1001))


def test_alert_stays_queued_until_there_is_a_subscriber(stack, broker):
    publisher = start_publisher(stack, mqtt={"url": broker.url})
    raise_alerts(publisher, 1)
    wait_until(lambda: "has no subscriber" in str(publisher.get_errors()))
    listener = broker.connect_client("edgefer/#")
    assert wait_until(lambda: listener.get_bodies("alerts"))[0]["age_s"] > 0


def test_message_that_makes_the_broker_disconnect_blocks_no_other(stack, find_program, short_delays):
    find_program("mosquitto")
    broker = Broker(stack, "allow_anonymous true\nmax_packet_size 800")
    listener = broker.connect_client("edgefer/r/alerts")
    publisher = start_publisher(stack, mqtt={"url": broker.url})
    raise_alerts(publisher, 1, text="x" * 500)
    raise_alerts(publisher, 2, start=1)
    wait_until(lambda: {"1", "2"} == set(get_ids(listener.get_bodies("alerts"))))
    assert wait_until(publisher.get_errors)


def test_transient_webhook_error_preserves_order_and_omits_the_url_path(stack, monkeypatch):
    monkeypatch.setattr(worker, "ORDERING_TIMEOUT_S", 30)
    server = WebhookServer(stack, 503, 302)
    publisher = start_publisher(stack, webhook={"url": server.url})
    raise_alerts(publisher, 3)
    assert "s3cret" not in str(wait_until(publisher.get_errors))
    wait_until(lambda: not publisher.count_unsent())
    assert get_ids(server.received) == ["0", "1", "2"]
    assert wait_until(lambda: not publisher.get_errors())


def test_rejected_message_is_retried_and_reported_while_later_messages_are_sent(stack, short_delays):
    rejected_ids = {"0", "2"}
    server = WebhookServer(stack, respond=lambda body: 400 if body["id"] in rejected_ids else 200)
    publisher = start_publisher(stack, webhook={"url": server.url})
    raise_alerts(publisher, 5)
    wait_until(lambda: publisher.count_unsent() == 2 and get_ids(server.requests).count("2") > 1)
    assert sorted(get_ids(server.received)) == ["1", "3", "4"]
    assert "answers 400" in publisher.get_errors()[0]
    rejected_ids.clear()
    wait_until(lambda: not publisher.count_unsent() and not publisher.get_errors())
    assert len(server.received) == 5


def test_slow_response_blocks_no_later_message_and_is_accepted_on_retry(stack, monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_S", 0.5)
    monkeypatch.setattr(worker, "SLOW_ATTEMPT_S", 0.05)
    response_allowed = threading.Event()
    stack.callback(response_allowed.set)
    server = WebhookServer(stack, respond=lambda body: (body["id"] != "0" or response_allowed.wait()) and 200)
    publisher = start_publisher(stack, webhook={"url": server.url})
    raise_alerts(publisher, 3)
    wait_until(lambda: publisher.count_unsent() == 1 and get_ids(server.requests).count("0") == 2)
    assert "did not answer within" in publisher.get_errors()[0]
    time.sleep(0.6)  # Longer than the first attempt's timeout.
    response_allowed.set()
    wait_until(lambda: not publisher.count_unsent())
    assert get_ids(server.requests).count("0") == 2


@pytest.mark.parametrize("seed", range(3))
def test_every_deliverable_message_is_delivered_once_under_random_failures(seed, short_delays):
    rng = random.Random(seed)
    undeliverable = set(rng.sample(range(40), 4))
    delivered = []

    def send(message, is_retry):
        if message in undeliverable:
            raise rng.choice([DeliveryError, KeyError])("rejected")
        if rng.random() < 0.3:
            raise rng.choice([DeliveryError, UnreachableError])("failed")
        delivered.append(message)

    with closing(DeliveryWorker("test", send)) as delivery:
        for message in range(40):
            delivery.submit(message)
        wait_until(lambda: len(delivered) >= 36 and "retried: 4." in str(delivery.get_error()))
    assert sorted(delivered) == sorted(set(range(40)) - undeliverable)


def test_stalled_disk_delays_neither_the_caller_nor_delivery_and_nothing_is_logged_early(stack, monkeypatch):
    server = WebhookServer(stack)
    publisher = start_publisher(stack, webhook={"url": server.url})
    write_allowed = threading.Event()
    writer_threads = set()
    write = OutboxFile.write
    stack.callback(write_allowed.set)

    def write_slowly(*arguments):
        writer_threads.add(threading.current_thread())
        write_allowed.wait()
        write(*arguments)

    monkeypatch.setattr(OutboxFile, "write", write_slowly)
    monkeypatch.setattr(outbox, "STORAGE_TIMEOUT_S", 0.05)
    monkeypatch.setattr(outbox, "STORAGE_STALL_S", 0.05)
    raise_alerts(publisher, 2)
    wait_until(lambda: publisher.outbox.dispatch_overdue() or len(server.received) == 2)
    wait_until(lambda: "stalled" in str(publisher.get_errors()))
    assert not publisher.logged
    write_allowed.set()
    wait_until(lambda: len(publisher.logged) == 2)
    assert threading.current_thread() not in writer_threads


def test_receipt_requests_missing_alerts_and_a_missing_receipt_is_reported(stack, broker, monkeypatch):
    monkeypatch.setattr(outbox, "REPLAY_MIN_AGE_S", 0)
    monkeypatch.setattr(publisher_module, "CONFIRMATION_TIMEOUT_S", 0)
    hub = broker.connect_client("edgefer/r/alerts", "edgefer/r/replay")
    publisher = start_publisher(stack, mqtt={"url": broker.url})
    raise_alerts(publisher, 3)
    wait_until(lambda: len(hub.get_bodies("alerts")) == 3 and not publisher.count_unsent())
    assert publisher.receiver.is_synchronised.wait(30)
    assert (publisher.get_errors(), len(publisher.get_warnings())) == ([], 1)  # The site may have no hub.
    receipt = {
        "schema": 1,
        "robot": "r",
        "outbox_id": hub.get_bodies("alerts")[0]["outbox_id"],
        "sequence": 1,
        "id": "0",
    }
    hub.send("edgefer/r/receipt", b"{")
    hub.send("edgefer/r/receipt", receipt)
    wait_until(lambda: get_ids(hub.get_bodies("replay")) == ["1", "2"])
    assert "has not confirmed" in publisher.get_errors()[0]
    hub.send("edgefer/r/receipt", {**receipt, "sequence": 3, "id": "2"})
    wait_until(lambda: not publisher.get_errors())
    assert len(hub.get_bodies("alerts")) == 3


def test_new_alert_kind_is_sent_with_its_exact_kind_and_with_its_fallback(stack, broker):
    listener = broker.connect_client("edgefer/r/alerts")
    raise_alerts(start_publisher(stack, mqtt={"url": broker.url}), 1, kind="pain_expression")
    wait_until(lambda: len(listener.received) == 2)
    assert [(body["id"], body["kind"]) for body in listener.get_bodies("alerts")] == [
        ("0", "pain_expression"),
        ("0", "distress"),
    ]
    assert decode_message(json.dumps(listener.get_bodies("alerts")[1]).encode(), Alert).kind == "pain_expression"
    future_kind = build_alert("r", 1, exact_kind="fall")
    assert decode_message(json.dumps(future_kind).encode(), Alert).kind == "distress"


def test_status_keeps_its_exact_kinds_and_its_size_limit():
    fields = build_status("r", state="pain_expression")
    fields["cameras"][0]["alerts"] = ["distress", "pain_expression", "unwatched"]
    original = msgspec.convert(fields, Status)
    (camera,) = json.loads(encode_status(original))["cameras"]
    assert (camera["state"], camera["alerts"]) == ("distress", ["distress", "cannot_assess"])
    assert decode_message(encode_status(original), Status) == original
    large = msgspec.convert({**fields, "open_alerts": [build_alert("r", 1, text="x" * 500)] * 150}, Status)
    assert len(encode_status(large)) <= MAX_MESSAGE_BYTES


def test_surrogates_and_control_characters_in_text_are_escaped(stack):
    server = WebhookServer(stack)
    publisher = start_publisher(stack, webhook={"url": server.url})
    publisher.add_alert(msgspec.structs.replace(msgspec.convert(build_alert("r", 1), Alert), text="/dev/\udcff\0"))
    assert wait_until(lambda: server.received)[0]["text"] == "/dev/\\udcff\\x00"
    assert not publisher.get_errors()


def test_timestamps_follow_a_clock_that_is_stepped_after_the_alert(stack, monkeypatch):
    with ExitStack() as first_run:
        monkeypatch.setattr(publisher_module, "SHUTDOWN_TIMEOUT_S", 0)
        raise_alerts(start_publisher(first_run, webhook={"url": f"http://127.0.0.1:{find_free_port()}"}), 1)
    true_time = datetime.now(timezone.utc) + timedelta(hours=9)
    monkeypatch.setattr(clock, "get_utc_now", lambda: true_time)
    server = WebhookServer(stack)
    start_publisher(stack, webhook={"url": server.url})
    received = msgspec.json.decode(json.dumps(wait_until(lambda: server.received)[0]), type=Alert)
    assert (true_time - received.raised_at).total_seconds() == pytest.approx(received.age_s, abs=0.01)


def test_tls_and_credentials_with_the_bundled_broker_configuration(stack, find_program, monkeypatch):
    monkeypatch.setattr(publisher_module, "SHUTDOWN_TIMEOUT_S", 0)
    certificate = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out ca.pem -subj /CN=broker "
    certificate += "-addext subjectAltName=IP:127.0.0.1"
    subprocess.run([find_program("openssl"), *certificate.split()], check=True, capture_output=True)
    Path("passwords").write_text("".join(f"{user}:{PASSWORD}\n" for user in ("r", "other", "hub")))
    subprocess.run([find_program("mosquitto_passwd"), "-U", "passwords"], check=True, capture_output=True)
    Path("secret").write_text(PASSWORD + "\n")
    port = find_free_port()
    broker_config = (CHECKOUT / "deploy/mosquitto.conf").read_text()
    for old, new in {
        "/etc/mosquitto/edgefer.passwords": "passwords",
        "/etc/mosquitto/edgefer.acl": str(CHECKOUT / "deploy/mosquitto.acl"),
        "listener 1883 127.0.0.1": "",
        "listener 8883": f"listener {port} 127.0.0.1",
        "/etc/mosquitto/certs/broker.pem": "ca.pem",
        "/etc/mosquitto/certs/broker.key": "key.pem",
        "max_queued_messages 0": "",
    }.items():
        broker_config = broker_config.replace(old, new)
    listener = Broker(stack, broker_config).connect_client("edgefer/#", user="hub")
    broker = {"url": f"mqtts://127.0.0.1:{port}", "username": "r", "password_file": "secret", "ca_file": "ca.pem"}
    for index, (change, expected_error) in enumerate(
        [
            ({"ca_file": None}, "cannot be reached"),
            ({"username": "nobody"}, "rejected the connection"),
            ({"username": "other"}, "access list"),
        ]
    ):
        publisher = start_publisher(stack, mqtt={**broker, **change}, state_folder=str(index))
        raise_alerts(publisher, 1)
        wait_until(lambda: expected_error in str(publisher.get_errors()))  # noqa: B023
        assert publisher.count_unsent() == 1
    raise_alerts(start_publisher(stack, mqtt=broker), 1)
    assert len(wait_until(lambda: listener.get_bodies("alerts"))) == 1
