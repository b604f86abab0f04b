"""Complete services, a Mosquitto with its default limits and a hub, under random kills, stops and freezes."""

import itertools
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import sqlalchemy as sa

from edgefer.hub.db.alerts import HUB_KINDS, INFERRED_CLEARING
from edgefer.hub.db.schema import alerts
from edgefer.messaging.schema import Context
from edgefer.service.config import load_settings
from edgefer.service.context_store import ContextStore
from support.servers import Broker, Hub, Robot, wait_until

FAULTS = ("kill", "kill", "stop", "freeze")  # SIGKILL, SIGTERM, and SIGSTOP until SIGCONT.
MAX_OUTAGE_S = 0.6
MAX_RUNNING_S = 0.8
BROKER_UPTIME_S = (0.1, 2.5)
HUB_UPTIME_S = (0.1, 1.5)
BED_CHANGE_INTERVAL_S = 0.4


class DeliveryResult(NamedTuple):
    """The counts of one run. Each list of IDs is empty if delivery was correct."""

    fault_counts: Counter
    logged_count: int
    replayed_count: int
    missing_ids: list
    duplicate_ids: list
    uncleared_ids: list


class FaultTarget:
    """A process that alternates between running and a fault. Each has a seeded schedule of its own."""

    def __init__(self, role, process, seed, count_progress, running_s=(0, MAX_RUNNING_S)):
        self.role = role
        self.process = process
        self.process.port = None  # So that `start` does not wait.
        self.rng = random.Random(seed)
        self.count_progress = count_progress
        self.running_s = running_s
        self.fault = None
        self.progress_at_start = 0
        self.due_at = None

    def is_ready_for_fault(self):
        """Most faults wait until the process has done some work, so that a slow machine tests as much as a fast one."""
        if self.due_at is None and self.count_progress() >= self.progress_at_start:
            self.due_at = time.monotonic() + self.rng.uniform(*self.running_s)
        status = self.process.process.poll()
        assert status is None, f"the {self.role} exited with status {status}:\n{self.process.output[-2000:]}"
        return self.due_at is not None and time.monotonic() >= self.due_at

    def inject_fault(self):
        self.fault = self.rng.choice(FAULTS)
        signal_number = {"kill": signal.SIGKILL, "stop": signal.SIGTERM, "freeze": signal.SIGSTOP}[self.fault]
        self.process.process.send_signal(signal_number)
        self.due_at = time.monotonic() + self.rng.uniform(0, MAX_OUTAGE_S)

    def recover_if_due(self):
        if time.monotonic() < self.due_at or (self.fault != "freeze" and self.process.process.poll() is None):
            return
        waits_for_work = self.fault != "freeze" and self.rng.random() < 0.7
        self.progress_at_start = self.count_progress() + waits_for_work
        if self.fault == "freeze":
            self.process.process.send_signal(signal.SIGCONT)
        else:
            self.process.start()
        self.fault = None
        self.due_at = None


def inject_faults(targets, fault_count):
    """Inject `fault_count` faults, and return their counts by role and kind.

    Meanwhile each robot moves from one empty bed to the next, which clears its face_lost and raises another.
    """
    counts = Counter()
    stores = {
        target: ContextStore(load_settings(target.process.config)) for target in targets if target.role == "robot"
    }
    beds = itertools.count()
    moved_at = time.monotonic()
    while sum(counts.values()) < fault_count or any(target.fault for target in targets):
        for target in targets:
            if target.fault:
                target.recover_if_due()
            elif sum(counts.values()) < fault_count and target.is_ready_for_fault():
                target.inject_fault()
                counts[target.role, target.fault] += 1
        if time.monotonic() - moved_at > BED_CHANGE_INTERVAL_S:
            moved_at = time.monotonic()
            for target, store in stores.items():
                if target.fault != "freeze":  # A frozen robot may hold the store's lock, and this thread resumes it.
                    store.update_context(Context(bed=str(next(beds))))
        time.sleep(0.01)
    return counts


def compare_logs_with_hub(robots, hub):
    """Return the number of logged alerts, and the IDs that are missing, duplicated and without their clearing."""
    logged = {
        (robot.name, alert_id)
        for robot in robots
        for event in ("raised", "cleared")
        for alert_id in robot.get_logged_ids(event)
    }
    with hub.database.connect() as connection:
        rows = connection.execute(sa.select(alerts).where(alerts.c.kind.not_in(HUB_KINDS))).all()
    counts = Counter((row.robot, row.alert_id[:8]) for row in rows)
    # A placeholder would be a second row for an alert, under another ID.
    duplicates = [key for key, count in counts.items() if count > 1 or "#" in key[1]]
    uncleared = [(row.robot, row.alert_id) for row in rows if row.cleared_text in (None, INFERRED_CLEARING)]
    return len(logged), sorted(logged - counts.keys()), duplicates, uncleared


def run_simulation(stack, seed, fault_count, robot_count=3):
    """Start the processes under `stack`, inject `fault_count` faults, and compare the robots' logs with the hub."""
    broker = Broker(stack, "allow_anonymous true", default_limits=True)
    hub = Hub(stack, broker)
    # A second subscriber makes the broker acknowledge alerts even when it has lost the hub's session.
    listener = broker.connect_client("edgefer/+/alerts", "edgefer/+/replay", name="listener")
    robots = [Robot(stack, broker, name=f"robot-{index}", video="empty") for index in range(robot_count)]
    targets = [
        FaultTarget("broker", broker, f"{seed} broker", lambda: broker.output.count(" running"), BROKER_UPTIME_S),
        FaultTarget("hub", hub, f"{seed} hub", lambda: hub.output.count(" is at http://"), HUB_UPTIME_S),
        *(
            FaultTarget("robot", robot, f"{seed} {robot.name}", lambda robot=robot: len(robot.get_logged_ids()))
            for robot in robots
        ),
    ]
    fault_counts = inject_faults(targets, fault_count)

    for robot in robots:  # Restart alert_id with a face in view, so that its last alert clears.
        robot.kill()
        robot.set_video("face")
        robot.start()

    def is_consistent():
        time.sleep(0.2)
        return not any(compare_logs_with_hub(robots, hub)[1:])

    with suppress(AssertionError):  # The result then lists the inconsistencies.
        wait_until(is_consistent, 90)
    logged_count, missing_ids, duplicate_ids, uncleared_ids = compare_logs_with_hub(robots, hub)
    return DeliveryResult(
        fault_counts=fault_counts,
        logged_count=logged_count,
        replayed_count=len(listener.get_bodies("replay")),
        missing_ids=missing_ids,
        duplicate_ids=duplicate_ids,
        uncleared_ids=uncleared_ids,
    )
