"""Reading a source on a background thread, so that capture overlaps inference."""

from __future__ import annotations

import threading
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Iterator, Protocol

from edgefer.capture.base import MAX_STALL_TIMEOUT_S, STALL_TIMEOUT_S, Frame, Source
from edgefer.errors import SourceError

MAX_PREFETCHED_FRAMES = 4  # For a source that is not live.
STOP_POLL_S = 0.1
CLOSE_TIMEOUT_S = 1.0
STALL_INTERVAL_COUNT = 2.5  # A slow camera has stalled after this many of its frame intervals.
STALL_TIMEOUT_MARGIN_S = 0.5  # Lets a source with the same timeout raise its more specific SourceError first.
ARRIVAL_WINDOW_FRAMES = 6  # Fewer may arrive in one initial burst, which does not indicate the frame rate.


class FrameReader(Protocol):
    """A context manager that iterates over the frames of `source` until it ends or `stop` is called."""

    source: Source
    dropped: int  # The number of frames that were never yielded.
    stopping: bool

    def __enter__(self) -> object: ...

    def __exit__(self, *_: object) -> None: ...

    def __iter__(self) -> Iterator[Frame]: ...

    def stop(self) -> None: ...


class ThreadedFrameReader:
    """A `FrameReader` that decodes `source` on its own thread.

    For a live source, it keeps only the newest frame and counts the others as dropped. For any other source, it keeps
    every frame and prefetches `MAX_PREFETCHED_FRAMES`. Iteration raises `SourceError` if the source fails or stalls.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.dropped = 0
        self.stopping = False
        self._error: BaseException | None = None
        self._queue: SimpleQueue[Frame | None] = SimpleQueue()  # None marks the end.
        self._arrival_times: deque[float] = deque(maxlen=ARRIVAL_WINDOW_FRAMES)
        self._free_slots = threading.Semaphore(MAX_PREFETCHED_FRAMES)
        self._thread = threading.Thread(target=self._enqueue_frames, name="capture", daemon=True)

    def __enter__(self) -> ThreadedFrameReader:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.source.cancel()
        self._free_slots.release()
        self._thread.join(CLOSE_TIMEOUT_S if self.source.live else None)  # A hung driver must not block the exit.

    def __iter__(self) -> Iterator[Frame]:
        waited_s = 0.0
        while not self.stopping:
            try:
                frame = self._queue.get(timeout=STOP_POLL_S)
            except Empty:
                waited_s += STOP_POLL_S
                if self.source.live and waited_s >= self.get_stall_timeout_s():
                    message = f"{self.source.name} sent no frame for {waited_s:.0f} s. Check the camera and its cable."
                    raise SourceError(message) from None
                continue
            if frame is None:
                if self._error:
                    raise self._error
                return
            if not self.source.live:
                self._free_slots.release()
            yield frame
            waited_s = 0.0

    def stop(self) -> None:
        """End the iteration at the next frame. It acquires no lock, so a signal handler may call it."""
        self.stopping = True

    def get_stall_timeout_s(self) -> float:
        """Return how long a live source may send no frame, based on its recent frame intervals."""
        arrival_times = list(self._arrival_times.copy())
        if not arrival_times:
            return self.source.open_timeout_s
        timeout_s = MAX_STALL_TIMEOUT_S
        if len(arrival_times) == ARRIVAL_WINDOW_FRAMES:
            interval_s = max(later - earlier for earlier, later in zip(arrival_times, arrival_times[1:]))
            timeout_s = min(max(STALL_TIMEOUT_S, STALL_INTERVAL_COUNT * interval_s), timeout_s)
        return timeout_s + STALL_TIMEOUT_MARGIN_S

    def _enqueue_frames(self) -> None:
        expected_number = 0
        try:
            for frame in self.source.read_frames():
                if self.source.live:
                    self._arrival_times.append(frame.captured_at)
                    self.dropped += frame.number - expected_number  # Corrupt frames, and those in a dropped backlog.
                    expected_number = frame.number + 1
                    with suppress(Empty):
                        self._queue.get_nowait()
                        self.dropped += 1
                else:
                    self._free_slots.acquire()
                if self.stopping:
                    break
                self._queue.put(frame)
        except BaseException as error:  # Re-raised on the iterating thread, after the queued frames.
            self._error = error
        finally:
            self._queue.put(None)
