"""Background threads, ordered parallel maps, and child processes that run this installation."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import BinaryIO, Callable, Generator, Generic, Iterable, Iterator, TypeVar

WORKER_COUNT = min(len(os.sched_getaffinity(0)), 4)  # Capped because each worker keeps its own frames in memory.

Item = TypeVar("Item")
Result = TypeVar("Result")
Resource = TypeVar("Resource")


class BackgroundLoop:
    """Calls `step` repeatedly on a daemon thread. As a context manager, it starts on entry and stops on exit.

    Args:
        name: The thread's name.
        step: One iteration. An exception ends the loop.
        interval_s: The pause after each step. 0 suits a step that blocks by itself; None waits for `trigger`.
        delay_first: Whether to pause before the first step too.
    """

    def __init__(
        self, name: str, step: Callable[[], object], interval_s: float | None = 0.0, *, delay_first: bool = False
    ) -> None:
        self._step = step
        self._interval_s = interval_s
        self._delay_first = delay_first
        self._stopping = threading.Event()
        self._triggered = threading.Event()
        self._thread = threading.Thread(target=self._run_steps, name=name, daemon=True)

    def __enter__(self) -> BackgroundLoop:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_stopping(self) -> bool:
        return self._stopping.is_set()

    def start(self) -> None:
        """Start the thread."""
        self._thread.start()

    def trigger(self) -> None:
        """End the current pause, or skip the next one if a step is running."""
        self._triggered.set()

    def wait_for_stop(self, timeout_s: float) -> bool:
        """Sleep inside a step for up to `timeout_s`. Return whether a stop was requested."""
        return self._stopping.wait(timeout_s)

    def request_stop(self) -> None:
        """Start no further step. This does not block, so a step may call it."""
        self._stopping.set()
        self._triggered.set()

    def stop(self, timeout_s: float | None = None) -> None:
        """Request a stop, and wait up to `timeout_s` for the running step. None waits without limit."""
        self.request_stop()
        if self._thread.is_alive():
            self._thread.join(timeout_s)

    def _run_steps(self) -> None:
        if self._delay_first:
            self._pause()
        while not self.is_stopping:
            self._step()
            self._pause()

    def _pause(self) -> None:
        if self._triggered.wait(self._interval_s):
            self._triggered.clear()


class ResourcePool(Generic[Resource]):
    """Shares `resources` between threads, so that each resource is used by one thread at a time."""

    def __init__(self, resources: Iterable[Resource]) -> None:
        self._idle: SimpleQueue[Resource] = SimpleQueue()
        for resource in resources:
            self._idle.put(resource)

    def apply_function(self, function: Callable[[Resource, Item], Result], item: Item) -> Result:
        """Return `function(resource, item)`, blocking until a resource is idle."""
        resource = self._idle.get()
        try:
            return function(resource, item)
        finally:
            self._idle.put(resource)


def map_ordered(
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each of `items`, in order, computed on `thread_count` threads.

    Unlike `Executor.map`, it consumes at most `thread_count + 1` items ahead. An exception from iterating `items` is
    raised after the results of all earlier items.
    """
    if thread_count == 1:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    iteration_error = None

    def iterate_until_error() -> Iterator[Item]:
        nonlocal iteration_error
        try:
            yield from items
        except Exception as error:
            iteration_error = error

    with ThreadPoolExecutor(thread_count) as executor:
        for item in iterate_until_error():
            pending.append(executor.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    if iteration_error:
        raise iteration_error


def build_module_command(module: str) -> list[str]:
    """Return the argv that runs `module` as `__main__` with this process's `sys.path`.

    `python -m` would prepend the working directory, and so import a source checkout instead of this installation.
    """
    run_module = f"import runpy; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {run_module}"]


def open_result_pipe() -> BinaryIO:
    """Return a child process's stdout, and redirect descriptor 1 to stderr so that no library can write to it."""
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return pipe
