import itertools
import threading
from queue import SimpleQueue

import pytest

from edgefer.utils.concurrency import BackgroundLoop, map_ordered

TIMEOUT_S = 30


def test_loop_repeats_until_a_step_requests_a_stop():
    steps = []
    finished = threading.Event()

    def run_step():
        steps.append(threading.current_thread().name)
        if len(steps) == 3:
            loop.request_stop()
            finished.set()

    loop = BackgroundLoop("counter", run_step)
    with loop:
        assert finished.wait(TIMEOUT_S)
    assert steps == ["counter"] * 3


def test_stop_interrupts_the_initial_pause_without_running_a_step():
    steps = []
    with BackgroundLoop("idle", lambda: steps.append(1), 3600, delay_first=True):
        pass
    assert steps == []


def test_trigger_during_a_step_skips_exactly_one_pause():
    started = SimpleQueue()
    may_finish = threading.Event()

    def run_step():
        started.put(None)
        may_finish.wait(TIMEOUT_S)

    with BackgroundLoop("triggered", run_step, None) as loop:
        started.get(timeout=TIMEOUT_S)
        loop.trigger()
        may_finish.set()
        started.get(timeout=TIMEOUT_S)
        assert not loop.wait_for_stop(0.05)
    assert started.empty()


def test_stop_with_a_timeout_abandons_a_blocked_step():
    started = threading.Event()
    may_finish = threading.Event()
    results = []

    def run_step():
        started.set()
        results.append(may_finish.wait(TIMEOUT_S))

    loop = BackgroundLoop("blocked", run_step)
    loop.start()
    assert started.wait(TIMEOUT_S)
    loop.stop(0.01)
    assert results == []
    may_finish.set()
    loop.stop()
    assert results == [True]


def test_stop_is_allowed_before_start():
    loop = BackgroundLoop("unstarted", lambda: None)
    loop.stop()
    assert loop.is_stopping


def test_ordered_map_bounds_read_ahead_and_raises_an_iteration_error_last():
    consumed_items = []

    def generate_items():
        for item in range(10):
            consumed_items.append(item)
            yield item
        raise OSError("truncated")

    results = map_ordered(str, generate_items(), thread_count=2)
    assert next(results) == "0"
    assert consumed_items == [0, 1, 2]
    assert list(itertools.islice(results, 9)) == list("123456789")
    with pytest.raises(OSError, match="truncated"):
        next(results)
