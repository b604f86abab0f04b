"""Reading a live source that is reopened after each error."""

from __future__ import annotations

import time
from typing import Iterator

from edgefer.capture.base import Frame, Source
from edgefer.capture.reader import STOP_POLL_S, ThreadedFrameReader
from edgefer.errors import SourceError
from edgefer.service.monitor import Monitor

RETRY_DELAY_S = 0.5
HANG_TIMEOUT_S = 5.0


class ReconnectingReader:
    """A frame reader that reopens `source`, and keeps it closed while the context of `monitor` is paused.

    Frame numbers and times continue across reopenings.
    """

    def __init__(self, source: Source, monitor: Monitor) -> None:
        self.source = source
        self.monitor = monitor
        self.stopping = False
        self.dropped = 0
        self.reader: ThreadedFrameReader | None = None
        self.yielded_at: float | None = None  # Of the frame that the consumer is processing.

    def __enter__(self) -> ReconnectingReader:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.yielded_at = None
        if self.reader:
            self.reader.__exit__()

    def stop(self) -> None:
        """End the iteration. Any thread may call this."""
        self.stopping = True
        if self.reader:
            self.reader.stop()

    @property
    def is_hung(self) -> bool:
        """Whether the consumer has been processing one frame for longer than `HANG_TIMEOUT_S`."""
        yielded_at = self.yielded_at
        return yielded_at is not None and time.monotonic() - yielded_at > HANG_TIMEOUT_S

    def __iter__(self) -> Iterator[Frame]:
        origin = time.perf_counter()
        number = -1
        while not self.stopping:
            if self.monitor.context.paused:  # The camera stays closed.
                time.sleep(STOP_POLL_S)
                continue
            first_number = number + 1
            dropped_count = self.dropped
            try:
                with ThreadedFrameReader(self.source) as self.reader:
                    for frame in () if self.stopping else self.reader:
                        if self.monitor.context.paused:
                            break
                        number = first_number + frame.number
                        self.dropped = dropped_count + self.reader.dropped
                        if self.source.live:
                            frame = frame._replace(number=number, time_s=frame.captured_at - origin)
                        self.yielded_at = time.monotonic()
                        yield frame
                        self.yielded_at = None
                    else:
                        return
            except SourceError as error:
                if not self.source.live:
                    raise
                self.monitor.set_source_error(str(error))
                time.sleep(RETRY_DELAY_S)
