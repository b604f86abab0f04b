"""The running hub with a real broker, on SQLite and on PostgreSQL."""

import csv
import io
import json
import logging
import re
from contextlib import closing
from pathlib import Path

import pytest

pytestmark = pytest.mark.workstation

sa = pytest.importorskip("sqlalchemy")

from edgefer.errors import InputError
from edgefer.hub import admin
from edgefer.hub.app import run_hub
from edgefer.hub.config import HubConfig
from edgefer.hub.db import schema
from edgefer.hub.ingest import MessageIngestor
from edgefer.hub.periodic_tasks import ErrorLogger, PeriodicTasks
from edgefer.messaging.config import BrokerConfig
from support.helpers import EDGEFER
from support.hub_database import load_rows
from support.servers import (
    PASSWORD,
    Browser,
    Hub,
    Process,
    WebhookServer,
    build_alert,
    build_status,
    build_summary,
    find_free_port,
    is_listening,
    wait_until,
)


def get_status_code(browser, path, *arguments, **headers):
    status_code, _ = browser.open(path, *arguments, **headers)
    return status_code


def get_text(browser, path):
    _, text = browser.open(path)
    return text


def test_hub_runs_and_is_administered_as_a_library(broker):
    config = HubConfig(broker=BrokerConfig(url=broker.url), database_address="hub.sqlite", port=find_free_port())
    admin.add_user(config.database_address, "nurse", PASSWORD)
    browser = Browser(config.port)
    with run_hub(config):
        wait_until(lambda: get_text(browser, "/healthz") == "ok\n")
        browser.submit("/sign-in", name="nurse", password=PASSWORD)
        broker.connect_client().send("edgefer/r/alerts", build_alert("r", 1))
        wait_until(browser.get_alerts)
        admin.remove_robot(config.database_address, "r")
        assert browser.get_alerts()[0]["cleared_text"] == "The robot was removed"
    assert not is_listening(config.port)
    with pytest.raises(InputError, match="no robot 'r'"):
        admin.remove_robot(config.database_address, "r")
    with pytest.raises(InputError, match="no user 'doctor'"):
        admin.remove_user(config.database_address, "doctor")


@pytest.mark.parametrize(
    ("name", "value"), [("port", 65_536), ("keep_days", 0), ("remind_after_s", -1), ("escalate_after_s", float("nan"))]
)
def test_config_rejects_an_out_of_range_value(name, value):
    with pytest.raises(InputError, match=f"{name} must be .*, got {value}"):
        HubConfig(broker=BrokerConfig(), database_address="hub.sqlite", **{name: value})


def test_failing_task_is_logged_once_and_retried(stack, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("edgefer"), "propagate", True)
    caplog.set_level(logging.INFO, "edgefer")
    failures = [OSError("disk full")]

    def run_task():
        for error in failures.copy():
            raise error

    tasks = stack.enter_context(closing(PeriodicTasks()))
    error_logger = ErrorLogger(tasks.get_errors)
    tasks.start_task("Cleanup", run_task, interval_s=0.01)
    wait_until(tasks.get_errors)
    error_logger.log_new_errors()
    error_logger.log_new_errors()
    failures.clear()
    wait_until(lambda: not tasks.get_errors())
    error_logger.log_new_errors()

    records = [record for record in dict.fromkeys(caplog.records) if record.name.startswith("edgefer.hub")]
    expected = [("ERROR", "Cleanup failed. disk full"), ("INFO", "The hub has recovered.")]
    assert [(record.levelname, record.getMessage()) for record in records] == expected


def test_message_that_the_database_rejects_does_not_block_others(stack, broker, database):
    @sa.event.listens_for(database, "before_cursor_execute")
    def reject_value(_connection, _cursor, statement, parameters, *_):
        if "INTO alerts" in statement and "unstorable" in str(parameters):
            raise ValueError("this value cannot be stored")

    ingestor = MessageIngestor(database, BrokerConfig(url=broker.url), "test", is_shared=False)
    stack.enter_context(closing(ingestor)).start()
    wait_until(lambda: not ingestor.get_error())
    robot = broker.connect_client()
    for index in range(9):
        alert = build_alert("r", index, text="unstorable" if index == 4 else "")
        robot.publish("edgefer/r/alerts", json.dumps(alert), qos=1)
    wait_until(lambda: len(load_rows(database)) == 8)
    assert "cannot be stored" in wait_until(lambda: load_rows(database, schema.rejected_messages))[0].reason


def test_alert_is_escalated_acknowledged_and_exported_with_text_escaped(stack, broker, database_address):
    robot_name = "=<img src=x>"
    webhook = WebhookServer(stack)
    robot = broker.connect_client()
    hub = Hub(stack, broker, "--webhook", webhook.url, "--escalate-after", "0.1", db=database_address)
    browser = hub.browser
    invalid_payloads = [
        b"{",
        b"\xff",
        b" " * 70_000,
        b"[" * 60_000,
        build_alert("another robot", 1),
        build_alert(robot_name, 1, bed="\0"),
        build_alert(robot_name, 1, schema=2),
    ]
    for payload in invalid_payloads:
        robot.send(f"edgefer/{robot_name}/alerts", payload)
    robot.send(f"edgefer/{robot_name}/status", build_status(robot_name))
    robot.send(f"edgefer/{robot_name}/summary", build_summary(robot_name, 1))
    robot.send(f"edgefer/{robot_name}/alerts", build_alert(robot_name, 1))
    (alert,) = wait_until(browser.get_alerts)
    assert wait_until(lambda: webhook.received)[0]["number"] == alert["number"]
    assert f"set aside: {len(invalid_payloads)}" in get_text(browser, "/fleet")

    acknowledge_path = f"/alerts/{alert['number']}/acknowledge"
    assert get_status_code(browser, acknowledge_path, {"note": "without a CSRF token"}) == 400
    assert browser.submit(f"/alerts/{alert['number'] + 100}/acknowledge")[0] == 404
    assert "Acknowledged by nurse" in browser.submit(acknowledge_path, note="@SUM(A1) <b>turned</b>")[1]
    for path in ("/", "/fleet", "/history", "/history?bed=:4&days=30"):
        status_code, text = browser.open(path)
        assert status_code == 200
        assert "&lt;img src=x&gt;" in text
        assert not re.search("<img|<b>turned", text)
    (row,) = csv.DictReader(io.StringIO(get_text(browser, "/history.csv")))
    assert row["robot"] == f"'{robot_name}"
    assert row["note"] == "'@SUM(A1) <b>turned</b>"
    assert row["acknowledged_by"] == "nurse"
    assert get_status_code(browser, "/history?day=yesterday") == 400
    assert len(webhook.received) == 1


def test_alerts_are_stored_exactly_once_across_hub_kill_and_broker_restart(stack, broker):
    alert_count = 300
    hub = Hub(stack, broker)
    robot = broker.connect_client()
    for index in range(alert_count):
        robot.send("edgefer/r/alerts", build_alert("r", index))
        if index == 100:
            hub.kill()
    broker.stop()
    broker.start()
    hub.start()
    wait_until(lambda: len(hub.browser.get_alerts()) >= alert_count)
    assert sorted(int(alert["alert_id"]) for alert in hub.browser.get_alerts()) == list(range(alert_count))


def test_two_hubs_split_summaries_and_each_receives_every_alert(stack, broker, postgres):
    database_address = postgres()
    robot = broker.connect_client()
    first_hub, second_hub = (Hub(stack, broker, "--share-as", name, db=database_address) for name in "ab")
    second_hub.kill()
    for index in range(20):
        robot.send("edgefer/r/summary", build_summary("r", index))
        robot.send("edgefer/r/alerts", build_alert("r", index))
    wait_until(lambda: len(first_hub.browser.get_alerts()) == 20)
    assert len(load_rows(first_hub.database, schema.summaries)) == 10
    second_hub.start()
    wait_until(lambda: len(load_rows(first_hub.database, schema.summaries)) == 20)
    assert len(second_hub.browser.get_alerts()) == 20


def test_pages_require_an_account_and_sign_in_is_rate_limited(stack, broker, edgefer, monkeypatch):
    port = find_free_port()
    hub = Process(stack, *EDGEFER, "hub", "--mqtt", broker.url, "--port", port, port=port)
    browser = Browser(port)
    assert get_status_code(browser, "/healthz") == 200
    assert get_status_code(browser, "/api/alerts") == 401
    assert get_status_code(browser, "/api/board/tiles") == 401
    assert get_status_code(browser, "/healthz", Host="rebound.example") == 403
    assert "--add-user" in get_text(browser, "/history.csv")
    wait_until(lambda: "--add-user" in hub.output)

    def add_user(password):
        monkeypatch.setattr("sys.stdin", io.StringIO(password + "\n"))
        return edgefer("hub", "--add-user", "Nurse").returncode

    assert add_user("short") == 1
    assert add_user(PASSWORD) == 0
    assert PASSWORD.encode() not in b"".join(path.read_bytes() for path in Path().glob("hub.sqlite*"))
    browser.submit("/sign-in", name=" nurse", password=PASSWORD)
    assert browser.get_alerts() == []

    second_browser = Browser(port)
    passwords = ["wrong"] * 5 + [PASSWORD]
    status_codes = [second_browser.submit("/sign-in", name="nurse", password=password)[0] for password in passwords]
    assert status_codes == [401] * 5 + [429]
    edgefer.assert_success("hub", "--remove-user", "nurse")
    assert get_status_code(browser, "/api/alerts") == 401
    assert hub.stop() == 0
