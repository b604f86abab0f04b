"""The schedule of `DeliveryWorker`'s attempts, on simulated time."""

import heapq
import itertools
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest

from edgefer.errors import DeliveryError
from edgefer.messaging import delivery_worker
from edgefer.messaging.delivery_worker import DeliveryWorker, UnreachableError

START_S = 1000.0
REJECTED = DeliveryError("Rejected.")
UNREACHABLE = UnreachableError("Unreachable.")


class Simulation:
    """Runs a worker's threads as events on one thread. It also replaces the worker's `threading.Condition`.

    `get_error(message, time_s)` returns the exception of an attempt that ends at `time_s`, or None for success.
    """

    def __init__(self, get_error, get_duration_s=lambda message: 0):
        self.get_error = get_error
        self.get_duration_s = get_duration_s
        self.time_s = 0.0
        self.events = []
        self.event_indices = itertools.count()
        self.attempts = []  # The start time and message of each.
        self.deliveries = []  # The end time and message of each.

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass

    def notify(self):
        pass

    def wait(self, timeout_s):
        if timeout_s is not None and self.time_s + timeout_s < self.events[0][0]:
            self.time_s += timeout_s
        else:
            self.time_s, _, callback = heapq.heappop(self.events)
            callback()

    def schedule_event(self, time_s, callback):
        heapq.heappush(self.events, (time_s, next(self.event_indices), callback))

    def create_thread(self, target, name, daemon, args=()):
        assert daemon, "a hung receiver must not keep the process alive"
        if args:
            message = args[0].message
            self.attempts.append((self.time_s, message))
            self.schedule_event(self.time_s + self.get_duration_s(message), partial(target, *args))
        else:
            self.dispatch_jobs = target
        return SimpleNamespace(start=lambda: None)

    def send_message(self, message, is_retry):
        if error := self.get_error(message, self.time_s):
            raise error
        self.deliveries.append((self.time_s, message))

    def run(self, submission_times_s, duration_s):
        """Submit each message of the mapping `submission_times_s` at its time, and stop after `duration_s`."""
        threading = SimpleNamespace(Thread=self.create_thread, Condition=lambda: self)
        clock = SimpleNamespace(monotonic=lambda: START_S + self.time_s)
        with mock.patch.multiple(delivery_worker, threading=threading, time=clock):
            self.worker = DeliveryWorker("test", self.send_message)
            for message, time_s in submission_times_s.items():
                self.schedule_event(time_s, partial(self.worker.submit, message))
            self.schedule_event(duration_s, self.worker.close)
            self.dispatch_jobs()
        return self

    def get_start_times(self, message):
        return [time_s for time_s, attempted in self.attempts if attempted == message]


def test_retry_delay_doubles_from_a_quarter_second_to_8_s():
    simulation = Simulation(lambda *_: REJECTED).run({"a": 0}, 32)
    assert simulation.get_start_times("a") == [0, 0.25, 0.75, 1.75, 3.75, 7.75, 15.75, 23.75, 31.75]


def test_unreachable_receiver_is_polled_at_least_every_2_s_with_the_oldest_message():
    simulation = Simulation(lambda _, time_s: UNREACHABLE if time_s < 7 else None).run({"a": 0, "b": 0}, 10)
    assert simulation.get_start_times("a") == [0, 0.25, 0.75, 1.75, 3.75, 5.75, 7.75]
    assert simulation.deliveries == [(7.75, "a"), (7.75, "b")]
    assert simulation.worker.get_error() is None


def test_later_messages_wait_2_5_s_from_the_start_of_the_first_failed_attempt():
    simulation = Simulation(
        lambda message, _: REJECTED if message == "a" else None, lambda message: 0.5 if message == "a" else 0
    )
    simulation.run({"a": 1, "b": 1, "c": 6}, 10)
    assert simulation.deliveries == [(3.5, "b"), (6, "c")]


def test_later_messages_are_sent_as_soon_as_a_transient_failure_ends():
    simulation = Simulation(lambda _, time_s: REJECTED if time_s < 0.5 else None).run({"a": 0, "b": 0}, 10)
    assert simulation.deliveries == [(0.75, "a"), (0.75, "b")]


def test_rejected_message_survives_an_outage_and_is_sent_before_newer_ones():
    def get_error(message, time_s):
        if time_s < 10:
            return REJECTED
        return UNREACHABLE if time_s < 20 else None

    simulation = Simulation(get_error).run({"a": 0, "b": 11}, 40)
    assert [message for _, message in simulation.deliveries] == ["a", "b"]
    assert simulation.deliveries[-1][0] <= 22


def test_successful_retry_makes_the_other_failed_messages_due_immediately():
    simulation = Simulation(lambda _, time_s: REJECTED if time_s < 20 else None).run({"a": 0, "b": 3, "c": 6}, 40)
    assert sorted(message for _, message in simulation.deliveries) == ["a", "b", "c"]
    assert len({time_s for time_s, _ in simulation.deliveries}) == 1


def test_hung_attempts_start_a_second_apart_up_to_the_limit():
    simulation = Simulation(lambda *_: None, lambda _: 100).run(dict.fromkeys(range(20), 0), 50)
    assert simulation.attempts == [(index, index) for index in range(16)]


def test_hung_retries_leave_capacity_for_a_new_message():
    def get_duration_s(message):
        return 1000 if simulation.time_s >= 20 and message != "new" else 0

    simulation = Simulation(lambda message, _: None if message == "new" else REJECTED, get_duration_s)
    simulation.run({**dict.fromkeys(range(20), 0), "new": 60}, 70)
    assert sum(time_s >= 20 for time_s, message in simulation.attempts if message != "new") == 8
    assert simulation.deliveries == [(60, "new")]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (REJECTED, "Rejected. Messages being retried: 1."),
        (KeyError("id"), "Sending failed: KeyError('id'). Messages being retried: 1."),
        (UNREACHABLE, "Unreachable."),
    ],
)
def test_error_is_reported_until_its_message_is_cancelled(error, expected):
    worker = Simulation(lambda *_: error).run({"a": 0}, 1).worker
    assert worker.get_error() == expected
    worker.cancel("a")
    assert worker.get_error() is None
