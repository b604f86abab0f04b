"""Sending messages in order, with retries, so that one which fails or is slow does not block the later ones."""

from __future__ import annotations

import heapq
import itertools
import math
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Callable, Generic, Hashable, TypeVar

from edgefer.errors import DeliveryError

Message = TypeVar("Message", bound=Hashable)

MIN_RETRY_DELAY_S = 0.25
MAX_RETRY_DELAY_S = 8.0
MAX_UNREACHABLE_DELAY_S = 2.0
SLOW_ATTEMPT_S = 1.0  # After this long, the next attempt starts in parallel.
ORDERING_TIMEOUT_S = 2.5  # How long new messages wait behind the first failure, so that a brief error keeps the order.
MAX_ATTEMPTS_IN_FLIGHT = 16
MAX_RETRIES_IN_FLIGHT = 8


class UnreachableError(DeliveryError):
    """The receiver accepts no message at all, so the failure is not specific to this one."""


@dataclass(order=True)
class Job(Generic[Message]):
    """A message and its delivery state. Jobs sort by `due_at`, then in order of submission."""

    due_at: float
    index: int
    message: Message = field(compare=False)
    failure_count: int = field(default=0, compare=False)
    started_at: float | None = field(default=None, compare=False)


class DeliveryWorker(Generic[Message]):
    """Calls `send(message, is_retry)` on background threads until it returns without raising.

    Messages are sent one at a time, in order, while the receiver accepts them or is unreachable. A message that it
    rejects or is slow to accept is retried separately, with exponential backoff.
    """

    def __init__(self, name: str, send: Callable[[Message, bool], None]) -> None:
        self._name = name
        self._send = send
        self._condition = threading.Condition()
        self._indices = itertools.count()
        self._jobs: dict[Message, Job[Message]] = {}
        self._queue: OrderedDict[Message, Job[Message]] = OrderedDict()  # Jobs that have not failed.
        self._retry_heap: list[Job[Message]] = []
        self._in_flight: list[Job[Message]] = []
        self._errors: dict[Message, str] = {}
        self._unreachable_error: str | None = None
        self._unreachable_delay_s = MIN_RETRY_DELAY_S
        self._paused_until = 0.0
        self._queue_paused_until = 0.0
        self._retries_paused_until = 0.0
        self._last_retry_failed = False
        self._closed = False
        threading.Thread(target=self._dispatch_jobs, name=name, daemon=True).start()

    def submit(self, message: Message) -> None:
        """Queue `message`, unless it is already pending. This never blocks on I/O."""
        with self._condition:
            if message not in self._jobs:
                job = Job(due_at=0.0, index=next(self._indices), message=message)
                self._jobs[message] = job
                self._queue[message] = job
                self._condition.notify()

    def cancel(self, message: Message) -> None:
        """Make no further attempt to send `message`."""
        with self._condition:
            self._jobs.pop(message, None)
            self._queue.pop(message, None)
            self._errors.pop(message, None)

    def get_error(self) -> str | None:
        """Return why messages are pending, or None if none of them has failed."""
        with self._condition:
            if self._unreachable_error and self._jobs:
                return self._unreachable_error
            first_error = next(iter(self._errors.values()), None)
            return first_error and f"{first_error} Messages being retried: {len(self._errors)}."

    def close(self) -> None:
        """Start no further attempt. Those in flight are abandoned."""
        with self._condition:
            self._closed = True
            self._condition.notify()

    def _dispatch_jobs(self) -> None:
        with self._condition:
            while not self._closed:
                job, start_at = self._select_job()
                delay_s = start_at - time.monotonic()
                if job is None or delay_s > 0:
                    self._condition.wait(None if job is None else delay_s)
                    continue
                if job.failure_count:
                    heapq.heappop(self._retry_heap)
                job.started_at = time.monotonic()
                self._in_flight.append(job)
                threading.Thread(target=self._attempt_job, args=(job,), name=self._name, daemon=True).start()

    def _select_job(self) -> tuple[Job[Message] | None, float]:
        """Return the job to attempt next, if any, and the time at which it may start."""
        if len(self._in_flight) >= MAX_ATTEMPTS_IN_FLIGHT:
            return None, math.inf
        slow_at = max(((job.started_at or 0) + SLOW_ATTEMPT_S for job in self._in_flight), default=0)
        earliest = max(time.monotonic(), self._paused_until, slow_at)
        new_job = next((job for job in self._queue.values() if job.started_at is None), None)
        new_job_at = max(earliest, self._queue_paused_until) if new_job else math.inf

        while self._retry_heap and self._jobs.get(self._retry_heap[0].message) is not self._retry_heap[0]:
            heapq.heappop(self._retry_heap)  # Cancelled.
        retry_count = sum(job.failure_count > 0 for job in self._in_flight)
        if self._retry_heap and retry_count < MAX_RETRIES_IN_FLIGHT:
            retry_at = max(earliest, self._retry_heap[0].due_at, self._retries_paused_until)
            if retry_at < new_job_at:
                return self._retry_heap[0], retry_at
        return new_job, new_job_at

    def _attempt_job(self, job: Job[Message]) -> None:
        failure: Exception | None = None
        try:
            self._send(job.message, job.failure_count > 0)
        except Exception as error:  # An unexpected error must not stop the other messages either.
            failure = error
        with self._condition:
            self._in_flight.remove(job)
            if isinstance(failure, UnreachableError):
                self._record_unreachable(job, failure)
            else:
                self._unreachable_error = None
                self._unreachable_delay_s = MIN_RETRY_DELAY_S
                if failure is None:
                    self._record_success(job)
                elif self._jobs.get(job.message) is job:
                    self._record_failure(job, failure)
            job.started_at = None
            self._condition.notify()

    def _record_unreachable(self, job: Job[Message], error: UnreachableError) -> None:
        self._unreachable_error = str(error)
        self._paused_until = time.monotonic() + self._unreachable_delay_s
        self._unreachable_delay_s = min(2 * self._unreachable_delay_s, MAX_UNREACHABLE_DELAY_S)
        if job.failure_count:
            heapq.heappush(self._retry_heap, job)
        if self._errors:  # When the receiver is reachable again, the older messages are sent first.
            self._queue_paused_until = self._paused_until + SLOW_ATTEMPT_S
            self._reschedule_retries()

    def _record_success(self, job: Job[Message]) -> None:
        self.cancel(job.message)
        if not self._errors:
            self._queue_paused_until = 0.0
        if job.failure_count and self._last_retry_failed:  # The receiver may have recovered.
            self._last_retry_failed = False
            self._reschedule_retries()

    def _record_failure(self, job: Job[Message], error: Exception) -> None:
        now = time.monotonic()
        if not self._errors:
            self._queue_paused_until = (job.started_at or now) + ORDERING_TIMEOUT_S
        self._errors[job.message] = str(error) if isinstance(error, DeliveryError) else f"Sending failed: {error!r}."
        self._queue.pop(job.message, None)
        job.due_at = now + min(MIN_RETRY_DELAY_S * 2 ** min(job.failure_count, 10), MAX_RETRY_DELAY_S)
        job.failure_count += 1
        heapq.heappush(self._retry_heap, job)
        self._retries_paused_until = now + MIN_RETRY_DELAY_S
        self._last_retry_failed = True

    def _reschedule_retries(self) -> None:
        """Make every failed job due now, in order of submission."""
        for job in self._retry_heap:
            job.due_at = 0.0
        heapq.heapify(self._retry_heap)
