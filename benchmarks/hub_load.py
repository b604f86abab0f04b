"""Load test of one hub on SQLite: page latency, alert-to-screen latency in Chromium, and recovery after a crash.

Each simulated robot has its own MQTT connection, and publishes at the real rates.
"""

from __future__ import annotations

import argparse
import json
import select
import shutil
import statistics
import threading
import time

import numpy as np
from common import enter_temporary_directory, print_table
from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5
from playwright.sync_api import sync_playwright

from edgefer.hub.db.connection import use_database
from edgefer.utils.concurrency import BackgroundLoop
from support.servers import PASSWORD, Broker, Hub, build_alert, build_status, build_summary, wait_until

ALERTS_PER_BED_PER_DAY = 10
STATUS_PERIOD_S = 5
STATUSES_PER_SUMMARY = 12
PAGE_REQUEST_COUNT = 7
TIMED_ALERT_INTERVAL_S = 0.13
PAGE_PATHS = (
    "/",
    "/fleet",
    "/history",
    "/history?days=30",
    "/history?bed=:7",
    "/history?bed=:7&days=30",
    "/api/alerts",
)
# Records, by the marker in its text, when each alert is first painted.
PAINT_OBSERVER_SCRIPT = """
window.paintTimesMs = {};
new MutationObserver(() => {
  for (const row of document.querySelectorAll(".alert:not([data-timed])")) {
    row.dataset.timed = "";
    const marker = row.textContent.match(/timed-\\d+/);
    if (marker) requestAnimationFrame(() => (paintTimesMs[marker] = Date.now()));
  }
}).observe(document.getElementById("alerts"), { childList: true });
"""


def build_range_cte(row_count: int) -> str:
    """Return a common table expression `n`, whose column `i` runs from 0 to `row_count` - 1."""
    return f"WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {row_count})"


def fill_history(robot_count: int, day_count: int, summary_bed_count: int) -> None:
    """Insert `day_count` days of alerts for every robot, and of summaries for the first `summary_bed_count`."""
    minute_count = day_count * 1440 - 60  # One hour less, so that no row expires during the benchmark.
    start = time.time() - 60 * minute_count
    alert_count = robot_count * day_count * ALERTS_PER_BED_PER_DAY
    alert_time = f"{start} + i * {minute_count * 60 / alert_count}"
    summary_time = f"{start} + i / {summary_bed_count} * 60"
    with use_database("hub.sqlite") as database, database.begin() as connection:
        connection.exec_driver_sql("PRAGMA cache_size = -1000000")
        connection.exec_driver_sql(f"INSERT INTO beds {build_range_cte(robot_count)} SELECT i FROM n")
        connection.exec_driver_sql(
            "INSERT INTO alerts (robot, alert_id, kind, camera, bed, text, raised_at, received_at, clock_synchronised, "
            f"cleared_at, acknowledged_at, acknowledged_by, note) {build_range_cte(alert_count)} "
            f"SELECT 'r' || (i % {robot_count}), 'old' || i, 'distress', 'main', i % {robot_count}, 'Distress.', "
            f"{alert_time}, {alert_time}, 1, {alert_time} + 30, {alert_time} + 40, 'nurse', 'Seen' FROM n"
        )
        connection.exec_driver_sql(
            "INSERT INTO summaries (id, robot, camera, bed, at, received_at, seconds, labels, fps, power_w, "
            f"temperature_c) {build_range_cte(summary_bed_count * minute_count)} "
            f"SELECT printf('%032d', i), 'r' || (i % {summary_bed_count}), 'main', i % {summary_bed_count}, "
            f"{summary_time}, {summary_time}, "
            """'{"watching": 60}', '{"neutral": 60}', 30, 5.5, 50 FROM n"""
        )


def read_packet(client: Client) -> None:
    """Wait for and process one packet. paho's own loop uses select(), which is limited to 1,024 descriptors."""
    poller = select.poll()
    poller.register(client.socket(), select.POLLIN)
    assert poller.poll(10_000), "the broker did not reply within 10 s"
    assert not client.loop_read(), "the broker closed the connection"


class Fleet:
    """`robot_count` MQTT clients. While `status_loop` runs, one thread publishes their statuses and summaries."""

    def __init__(self, port: int, robot_count: int) -> None:
        self._clients = [
            Client(CallbackAPIVersion.VERSION2, f"r{index}", protocol=MQTTv5) for index in range(robot_count)
        ]
        for client in self._clients:
            client.connect("127.0.0.1", port, keepalive=600)
            read_packet(client)
        self._lock = threading.Lock()
        self._status_count = 0
        self._started_at = time.monotonic()
        self.status_loop = BackgroundLoop("fleet", self._publish_next_status)

    def publish_alert(self, alert_index: int, alert_id: str, **fields: str) -> None:
        """Publish an alert from the robot that `alert_index` selects, round-robin."""
        robot_index = alert_index % len(self._clients)
        self._publish(robot_index, "alerts", build_alert(f"r{robot_index}", alert_id, **fields))

    def _publish(self, robot_index: int, subject: str, body: dict) -> None:
        client = self._clients[robot_index]
        with self._lock:
            message_info = client.publish(f"edgefer/{body['robot']}/{subject}", json.dumps(body), qos=1)
            while not message_info.is_published():
                read_packet(client)

    def _publish_next_status(self) -> None:
        round_index, robot_index = divmod(self._status_count, len(self._clients))
        robot = f"r{robot_index}"
        bed = str(robot_index)
        self._publish(robot_index, "status", build_status(robot, bed))
        if (round_index + robot_index) % STATUSES_PER_SUMMARY == 0:
            self._publish(robot_index, "summary", build_summary(robot, f"new{self._status_count}", bed=bed))
        self._status_count += 1
        next_due_at = self._started_at + self._status_count * STATUS_PERIOD_S / len(self._clients)
        self.status_loop.wait_for_stop(max(next_due_at - time.monotonic(), 0))


def measure_page_latency(hub: Hub, path: str) -> list[str]:
    """Return a table row with the median response time of `path`."""
    durations_s = []
    for _ in range(PAGE_REQUEST_COUNT):
        started_at = time.perf_counter()
        status_code, _ = hub.browser.open(path)
        durations_s.append(time.perf_counter() - started_at)
        assert status_code == 200, f"{path} returned HTTP {status_code}"
    return [f"`{path}`, median of {PAGE_REQUEST_COUNT}", f"{1000 * statistics.median(durations_s):.0f} ms"]


def measure_alert_latency(hub: Hub, fleet: Fleet, alert_count: int) -> list[str]:
    """Return a table row with percentiles of the time from publishing an alert to painting it."""
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"http://127.0.0.1:{hub.port}/")
        page.get_by_label("Name").fill("nurse")
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button").click()
        page.wait_for_selector(".tile")
        page.evaluate(PAINT_OBSERVER_SCRIPT)
        publish_times_ms = {}
        for index in range(alert_count):
            marker = f"timed-{index}"
            publish_times_ms[marker] = 1000 * time.time()
            fleet.publish_alert(index, marker, text=f"Distress. {marker}")
            time.sleep(TIMED_ALERT_INTERVAL_S)
        wait_until(lambda: len(page.evaluate("window.paintTimesMs")) == alert_count)
        paint_times_ms = page.evaluate("window.paintTimesMs")
    latencies_ms = [paint_times_ms[marker] - published_ms for marker, published_ms in publish_times_ms.items()]
    p50_ms, p99_ms = np.percentile(latencies_ms, [50, 99])
    return [f"Alert to screen, {alert_count} alerts", f"p50 {p50_ms:.0f} ms, p99 {p99_ms:.0f} ms"]


def measure_crash_recovery(hub: Hub, broker: Broker, fleet: Fleet, alert_count: int) -> list[str]:
    """Kill the hub midway through a burst, and restart the broker. Return a table row with the stored count."""

    def count_stored_alerts() -> int:
        with hub.database.connect() as connection:
            return connection.exec_driver_sql("SELECT count(*) FROM alerts WHERE alert_id LIKE 'burst%'").scalar()

    for index in range(alert_count):
        fleet.publish_alert(index, f"burst{index}")
        if index == alert_count // 2:
            hub.kill()
    fleet.status_loop.stop()
    broker.stop()
    broker.start()
    hub.start()
    wait_until(lambda: count_stored_alerts() >= alert_count, timeout_s=60)
    time.sleep(2)  # Any duplicates would arrive in this time.
    description = f"{alert_count:,} alerts across `kill -9` of the hub and a restart of the broker"
    return [description, f"{count_stored_alerts():,} stored"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("summary_beds", type=int, nargs="?", help="beds with a history of summaries (default: all)")
    parser.add_argument("--robots", type=int, default=500, help="simulated robots (default: 500)")
    parser.add_argument("--days", type=int, default=30, help="days of history, up to 30 (default: 30)")
    parser.add_argument("--timed-alerts", type=int, default=200, help="alerts timed to the screen (default: 200)")
    parser.add_argument("--burst-alerts", type=int, default=2000, help="alerts sent during the crash (default: 2000)")
    args = parser.parse_args()
    summary_bed_count = args.summary_beds or args.robots

    with enter_temporary_directory() as stack:
        fill_history(args.robots, args.days, summary_bed_count)
        broker = Broker(stack)
        hub = Hub(stack, broker)
        fleet = Fleet(broker.port, args.robots)
        stack.enter_context(fleet.status_loop)
        time.sleep(STATUS_PERIOD_S + 1)  # Until every robot has a tile.
        rows = [measure_page_latency(hub, path) for path in PAGE_PATHS]
        rows.append(measure_alert_latency(hub, fleet, args.timed_alerts))
        rows.append(measure_crash_recovery(hub, broker, fleet, args.burst_alerts))
    title = f"{args.robots} robots; {args.days} days of alerts for all, and of summaries for {summary_bed_count}"
    print_table([title, "Result"], rows)


if __name__ == "__main__":
    main()
