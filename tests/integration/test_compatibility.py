"""Robots and hubs of the first release against the current ones. The first release is taken from git's history."""

import io
import subprocess
import sys
import tarfile
import time

import msgspec
import pytest

from edgefer.messaging.schema import Status
from support.helpers import CHECKOUT
from support.servers import Hub, Robot, build_status, raise_alerts, start_publisher, wait_until

pytestmark = pytest.mark.workstation
pytest.importorskip("sqlalchemy")

from edgefer.hub.db.connection import open_database
from support.postgres import postgres  # noqa: F401

FIRST_RELEASE = "d8a11d3"


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """The directory of its source, with its C extension built."""
    try:
        archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", FIRST_RELEASE], stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"this checkout has no git history with the commit {FIRST_RELEASE}")
    directory = tmp_path_factory.mktemp("first_release")
    with tarfile.open(fileobj=io.BytesIO(archive)) as file:
        file.extractall(directory, filter="data")
    # Without optimisation it builds in a fraction of the time.
    setup = directory / "setup.py"
    setup.write_text(setup.read_text().replace("-O3", "-O0"))
    subprocess.run([sys.executable, "setup.py", "build_ext", "-i"], cwd=directory, check=True, capture_output=True)
    return directory


def get_rows(hub, robot):
    return [row for row in reversed(hub.browser.get_alerts()) if row["robot"] == robot]


def test_first_release_hub_shows_current_robots_and_then_upgrades(stack, broker, first_release, postgres):  # noqa: F811
    db = postgres()
    hub = Hub(stack, broker, db=db, source=first_release)
    Robot(stack, broker, name="current", video="intermittent")
    wait_until(lambda: any(row["cleared_at"] for row in get_rows(hub, "current")))
    wait_until(lambda: "current main" in hub.browser.open("/api/board/tiles")[1])
    assert "set aside: 0" in hub.browser.open("/fleet")[1]

    open_database(db).dispose()  # As when another hub on this database is upgraded first.
    publisher = start_publisher(stack, mqtt={"url": broker.url})
    raise_alerts(publisher, 1, kind="pain_expression", text="Pain expression. The patient winces.", face="patient")
    raise_alerts(publisher, 1, start=1, kind="unwatched", text="Bed unwatched. It is paused.")
    fields = build_status("r", bed="9", state="pain_expression")
    fields["cameras"][0].update(alerts=["pain_expression", "unwatched"], lag_s=0.1)

    def publish_status():
        publisher.publish_status(publisher.add_delivery_fields(msgspec.convert(fields, Status)))

    publish_status()
    wait_until(lambda: [row["kind"] for row in get_rows(hub, "r")] == ["distress", "cannot_assess"])
    wait_until(lambda: 'Bed 9</b>\n<span class="state distress">' in hub.browser.open("/api/board/tiles")[1])
    assert "The patient winces." in hub.browser.open("/")[1]

    hub.stop()
    upgraded = Hub(stack, broker, db=db)

    def is_confirmed():
        publish_status()
        time.sleep(0.2)  # Limits the rate of statuses.
        return publisher.outbox.get_progress().confirmed_sequence == 2

    wait_until(is_confirmed)
    assert [row["alert_id"] for row in get_rows(upgraded, "r")] == ["0", "1"]


def test_first_release_robot_reaches_a_current_hub_and_then_upgrades(stack, broker, first_release):
    hub = Hub(stack, broker)
    listener = broker.connect_client("edgefer/#")
    robot = Robot(stack, broker, source=first_release)
    listener.send("edgefer/r/context", {"bed": "7"}, retain=True)
    wait_until(lambda: "Bed 7" in hub.browser.open("/api/board/tiles")[1] and listener.get_bodies("alerts"))
    assert "instance" not in listener.get_bodies("status")[-1]
    wait_until(
        lambda: [row["alert_id"] for row in get_rows(hub, "r")] == [listener.get_bodies("alerts")[0]["alert_id"]]
    )
    robot.set_context("--bed", "9", "--pause")
    robot.kill()

    # Without a broker, an alert stays in the first release's outbox.
    broker.stop()
    robot.set_context("--resume")
    robot.start()
    wait_until(lambda: "bed 9: raised" in robot.output)
    robot.set_context("--pause")
    robot.kill()
    broker.start()
    upgraded = Robot(stack, broker)
    wait_until(lambda: [row["bed"] for row in get_rows(hub, "r") if row["kind"] == "face_lost"][-1] == "9")
    wait_until(lambda: "Privacy pause" in hub.browser.open("/api/board/tiles")[1])
    assert hub.browser.open("/api/board/tiles")[1].count("Bed 9") == 1
    assert "corrupt" not in upgraded.output
    assert "name_conflict" not in {row["kind"] for row in hub.browser.get_alerts()}
    assert "set aside: 0" in hub.browser.open("/fleet")[1]
