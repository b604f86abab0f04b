"""The interface of a consumer of results."""

from __future__ import annotations

import threading
from typing import Protocol

from edgefer.capture.base import Frame
from edgefer.vision.face import Face


class Sink(Protocol):
    """Receives every analysed frame. A sink must not depend on the order in which sinks are called."""

    def write(self, frame: Frame, faces: list[Face]) -> None:
        """Consume `frame` and its `faces`. Other sinks get the same objects, so neither may be modified."""

    def close(self) -> None:
        """Flush the output, and release its resources."""


class SynchronizedSink:
    """Lets several threads write to `sink`."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._lock = threading.Lock()

    def write(self, frame: Frame, faces: list[Face]) -> None:
        with self._lock:
            self._sink.write(frame, faces)

    def close(self) -> None:
        self._sink.close()
