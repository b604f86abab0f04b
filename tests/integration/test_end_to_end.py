"""Alert delivery through complete services, a real Mosquitto with its default limits, and a hub."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest

from support.helpers import CHECKOUT
from support.servers import (
    Broker,
    Browser,
    Hub,
    Robot,
    WebhookServer,
    build_alert,
    build_status,
    build_summary,
    create_secure_broker,
    find_free_port,
    wait_until,
)

pytestmark = pytest.mark.workstation
pytest.importorskip("sqlalchemy")

CURRENT_ACL = (CHECKOUT / "deploy/mosquitto.acl").read_text()
FIRST_ACL = (Path(__file__).parents[1] / "support" / "first_mosquitto.acl").read_text()


@pytest.fixture(autouse=True)
def require_mosquitto(find_program):
    find_program("mosquitto")


def get_kinds(hub):
    return sorted(row["kind"] for row in hub.browser.get_alerts())


def get_problems(listener):
    return " ".join(problem for body in listener.get_bodies("/r/status")[-1:] for problem in body.get("problems", []))


def is_cleared(hub, alert_id):
    return any(row["alert_id"] == alert_id and row["cleared_at"] for row in hub.browser.get_alerts())


def wait_for_cycle(listener):
    """Return the alert_id of the next alert that an intermittent face raises and clears."""
    start = len(listener.get_bodies("alerts"))

    def find_cycle():
        bodies = listener.get_bodies("alerts")[start:]
        raised_ids = {body["alert_id"] for body in bodies if body["event"] == "raised"}
        return [body["alert_id"] for body in bodies if body["event"] == "cleared" and body["alert_id"] in raised_ids]

    return wait_until(find_cycle)[0]


def test_hub_receives_alerts_acknowledged_for_another_subscriber_before_its_first_start(stack):
    broker = create_secure_broker(stack, CURRENT_ACL, "r", "hub")
    listener = broker.connect_client("edgefer/#", user="hub")
    Robot(stack, broker, video="intermittent", user="r")
    alert_id = wait_for_cycle(listener)
    hub = Hub(stack, broker, user="hub")
    wait_until(lambda: is_cleared(hub, alert_id))
    assert [body["alert_id"] for body in listener.get_bodies("alerts")].count(alert_id) == 2


@pytest.mark.parametrize("fault", ["broker killed", "queue full"])
def test_hub_receives_alerts_that_the_broker_acknowledged_and_lost(stack, fault):
    broker = Broker(stack, default_limits=True)
    hub = Hub(stack, broker)
    hub.kill()
    listener = broker.connect_client("edgefer/r/alerts")
    if fault == "queue full":
        for number in range(1100):
            sent = listener.publish("edgefer/other/summary", json.dumps(build_summary("other", number)), 1)
        sent.wait_for_publish(30)
    Robot(stack, broker, video="intermittent")
    alert_id = wait_for_cycle(listener)
    if fault == "broker killed":
        broker.kill()
        broker.start()
    hub.start()
    wait_until(lambda: is_cleared(hub, alert_id))


def test_robot_and_hub_report_a_hub_without_read_access(stack):
    broker = create_secure_broker(stack, CURRENT_ACL, "r", "hub", "ward-hub")
    listener = broker.connect_client("edgefer/#", user="hub")
    port = find_free_port()
    robot = Robot(stack, broker, "--serve", port, video="face", user="r")
    own_status = broker.connect_client(user="ward-hub")  # Reading one topic of its own proves nothing.
    own_status.send("edgefer/ward-hub/status", build_status("ward-hub"), retain=True)
    hub = Hub(stack, broker, user="ward-hub", health="degraded\n")
    wait_until(lambda: "delivers nothing to the user 'ward-hub'" in hub.output)
    wait_until(lambda: "'ward-hub'" in get_problems(listener) and "'ward-hub'" in robot.output)
    assert "ward-hub" in hub.browser.open("/")[1]
    assert (hub.browser.open("/healthz")[1], Browser(port).open("/healthz")[0]) == ("degraded\n", 503)


def test_first_release_acl_delivers_alerts_and_reports_a_hub_without_read_access(stack):
    broker = create_secure_broker(stack, FIRST_ACL, "r", "hub", "ward-hub")
    denied_hub = Hub(stack, broker, db="other.sqlite", user="ward-hub", health="degraded\n")
    hub = Hub(stack, broker, user="hub")
    listener = broker.connect_client("edgefer/#", user="hub")
    Robot(stack, broker, user="r")
    assert wait_until(lambda: get_kinds(hub)) == ["face_lost"]
    wait_until(lambda: "delivers nothing" in denied_hub.output)
    assert (hub.browser.open("/healthz")[1], get_problems(listener)) == ("ok\n", "")
    assert "set aside: 0" in hub.browser.open("/fleet")[1]


@pytest.mark.parametrize("settings", ["", "use_username_as_clientid true"], ids=["two sessions", "one session"])
def test_robots_with_one_name_both_report_the_conflict(stack, settings):
    broker = create_secure_broker(stack, CURRENT_ACL, "r", "hub", settings=settings)
    hub = Hub(stack, broker, user="hub")
    first = Robot(stack, broker, "--bed", "1", video="face", user="r", directory="first")
    wait_until(first.outbox_path.exists)
    shutil.copytree("first", "second")  # As when one card is copied for two boards.
    second = Robot(stack, broker, "--bed", "2", video="face", user="r", directory="second")
    wait_until(lambda: all("Another robot has the name 'r'" in robot.output for robot in (first, second)))
    wait_until(lambda: "name_conflict" in get_kinds(hub))
    wait_until(lambda: {"1", "2"} <= set(re.findall(r"Bed (\d)", hub.browser.open("/api/board/tiles")[1])))


def test_open_alert_continues_after_a_kill_and_clears_after_a_restart(stack, broker):
    listener = broker.connect_client("edgefer/#")
    robot = Robot(stack, broker)
    alert_id = wait_until(lambda: listener.get_bodies("alerts"))[0]["alert_id"]
    robot.kill()
    wait_until(lambda: not listener.get_bodies("status")[-1]["online"])
    robot.start()
    wait_until(lambda: [camera["alerts"] for camera in listener.get_bodies("status")[-1]["cameras"]] == [["face_lost"]])
    assert {body["event"] for body in listener.get_bodies("alerts")} == {"raised"}
    robot.stop()
    robot.set_video("face")
    robot.start()
    wait_until(lambda: listener.get_bodies("alerts")[-1]["event"] == "cleared")
    assert {body["alert_id"] for body in listener.get_bodies("alerts")} == {alert_id}


@pytest.mark.parametrize("corruption", ["one byte", "truncated"])
def test_service_reports_a_corrupt_outbox_and_continues_sending(stack, broker, corruption):
    robot = Robot(stack, broker, video="intermittent")  # No subscriber yet, so its alerts stay queued.
    wait_until(lambda: ": cleared:" in robot.output)
    robot.stop()
    content = robot.outbox_path.read_bytes()
    if corruption == "truncated":
        robot.outbox_path.write_bytes(content[: len(content) // 2])
    else:
        robot.outbox_path.write_bytes(content.replace(b'"event":"cleared"', b'"event":\xffcleared"'))
    listener = broker.connect_client("edgefer/#")
    robot.start()
    wait_until(lambda: "quarantined" in get_problems(listener))
    wait_for_cycle(listener)


@pytest.mark.parametrize("failure", ["answers 400", "did not answer within 5 s"])
def test_service_posts_later_alerts_while_the_webhook_fails_on_one(stack, failure):
    def respond(body):
        if body["id"] != server.requests[0]["id"]:
            return 200
        if "400" in failure:
            return 400
        time.sleep(6)  # Longer than the webhook's timeout.
        return 200

    server = WebhookServer(stack, respond=respond)
    robot = Robot(stack, None, "--webhook", server.url, video="intermittent")
    wait_until(lambda: len({body["id"] for body in server.received}) >= 3 and failure in robot.output)


def test_hub_opens_an_alert_that_only_a_status_lists_and_escalates_past_a_rejected_one(stack, broker):
    server = WebhookServer(stack, respond=lambda body: 400 if body["robot"] == "first" else 200)
    hub = Hub(stack, broker, "--webhook", server.url, "--escalate-after", "0.1")
    robot = broker.connect_client()
    body = build_status("second")
    robot.send("edgefer/first/alerts", build_alert("first", 1))
    body["cameras"][0]["alerts"] = ["face_lost"]
    robot.send("edgefer/second/status", body)
    assert wait_until(lambda: server.received)[0]["kind"] == "face_lost"
    assert (get_kinds(hub), hub.browser.open("/healthz")[1]) == (["distress", "face_lost"], "degraded\n")
