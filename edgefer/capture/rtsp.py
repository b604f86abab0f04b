"""RTSP streams, through FFmpeg."""

from __future__ import annotations

import math
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from typing import Any, Generator, Iterable, Iterator

import av

from edgefer.capture.base import MAX_STALL_TIMEOUT_S, Frame, Source
from edgefer.capture.decoding import METADATA_OPTIONS, FrameBuilder
from edgefer.capture.lag import LagEstimator
from edgefer.errors import InputError, SourceError
from edgefer.utils.urls import redact_url

# TCP loses no packets, and the short probe reduces the time to the first frame.
DEMUXER_OPTIONS = {"rtsp_transport": "tcp", "analyzeduration": "200000", "allowed_media_types": "video"}
KEY_FRAME_LEAD_S = 0.4  # A replacement connection opens this long before the camera's next key frame.
MAX_KEY_FRAME_WAIT_S = 4.0
MIN_TIME_STEP_S = 1e-6  # Keeps frame times strictly increasing.
INTERVAL_SMOOTHING = 0.1  # The weight of the newest frame interval in the moving average.


class RtspConnection:
    """One session with a camera. `frames` yields its frames, with `time_s` on time.perf_counter's clock."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.estimator = LagEstimator()
        self.is_cancelled = False
        self.key_frame_time_s: float | None = None
        self.key_frame_interval_s = 0.0
        self.frames = self._decode_frames()

    def _decode_frames(self) -> Generator[Frame, None, None]:
        with av.open(self.url, options=DEMUXER_OPTIONS, timeout=MAX_STALL_TIMEOUT_S, **METADATA_OPTIONS) as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise InputError("it has no video that can be decoded")
            stream = container.streams.video[0]
            builder = FrameBuilder(stream)
            frame_count = 0
            for packet in container.demux(stream):
                if self.is_cancelled:
                    return
                started_at = time.perf_counter()
                if not frame_count:
                    self._measure_packet_lag(packet, started_at)
                try:
                    video_frames = packet.decode()
                except av.InvalidDataError:  # Expected until the first key frame.
                    continue
                for video_frame in video_frames:
                    if not frame_count:
                        self.estimator.mark_discontinuity()
                    lag_s = self.estimator.update(video_frame.time, started_at)
                    if video_frame.key_frame:
                        self._record_key_frame(video_frame.time)
                    yield builder.build_frame(
                        video_frame, started_at=started_at, number=frame_count, time_s=started_at - lag_s, lag_s=lag_s
                    )
                    frame_count += 1

    def _measure_packet_lag(self, packet: Any, arrival_s: float) -> None:
        """Measure the lag that accumulates before the first key frame. Reordered packets are skipped."""
        if packet.pts is not None:
            timestamp_s = float(packet.pts * packet.time_base)
            if self.estimator.last_timestamp_s is None or timestamp_s > self.estimator.last_timestamp_s:
                self.estimator.update(timestamp_s, arrival_s)

    def _record_key_frame(self, timestamp_s: float | None) -> None:
        if timestamp_s is not None and self.key_frame_time_s is not None:
            self.key_frame_interval_s = timestamp_s - self.key_frame_time_s
        self.key_frame_time_s = timestamp_s

    def should_reconnect(self) -> bool:
        """Return whether to drop the backlog now.

        A new session decodes nothing until a key frame, so reconnection is delayed until just before the next one.
        """
        estimator = self.estimator
        overdue_s = estimator.get_overdue_s(estimator.last_arrival_s)
        if overdue_s is None:
            return False
        interval_s = self.key_frame_interval_s
        if self.key_frame_time_s is None or overdue_s >= min(interval_s, MAX_KEY_FRAME_WAIT_S):
            return True
        camera_time_s = (estimator.last_timestamp_s or 0.0) + estimator.lag_s
        return (self.key_frame_time_s - camera_time_s) % interval_s <= KEY_FRAME_LEAD_S


class PendingConnection:
    """Connects to `url` on a background thread, while the connection to be replaced still supplies frames."""

    def __init__(self, url: str) -> None:
        self.connection = RtspConnection(url)
        self.first_frame: Future[Frame] = Future()
        threading.Thread(target=self._read_first_frame, name="reconnect", daemon=True).start()

    def _read_first_frame(self) -> None:
        try:
            self.first_frame.set_result(next(self.connection.frames))
        except Exception as error:
            self.first_frame.set_exception(error)

    def close(self) -> None:
        """Cancel the connection without blocking."""
        self.connection.is_cancelled = True
        self.first_frame.add_done_callback(lambda _: self.connection.frames.close())


def join_timelines(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Give the `frames` of successive connections increasing numbers and times, starting at 0."""
    origin_s: float | None = None
    frame_number = 0
    time_s = 0.0
    interval_s = math.inf
    for frame in frames:
        if origin_s is None:
            origin_s = frame.time_s
        else:
            step_s = max(frame.time_s - origin_s - time_s, MIN_TIME_STEP_S)
            time_s += step_s
            if frame.number == 0:  # A new connection. The time step gives the number of frames in the backlog.
                frame_number += max(round(step_s / interval_s), 1)
            else:
                frame_number += 1
                if math.isinf(interval_s):
                    interval_s = step_s
                interval_s += INTERVAL_SMOOTHING * (step_s - interval_s)
        yield frame._replace(number=frame_number, time_s=time_s)


class RtspSource(Source):
    """The RTSP stream at `url`. It reconnects to drop a backlog, which may be in any buffer on the network path."""

    live = True
    open_timeout_s = 60.0  # Key frames may be this far apart. An unresponsive server times out sooner.

    def __init__(self, url: str) -> None:
        self.url = url
        self.name = redact_url(url)

    def read_frames(self) -> Iterator[Frame]:
        has_frames = False
        cause = "it ended"
        try:
            with closing(self._read_connections()) as frames:
                for frame in join_timelines(frames):
                    has_frames = True
                    yield frame
        except av.ExitError:
            cause = f"no data arrived for {MAX_STALL_TIMEOUT_S:.0f} s"
        except av.FFmpegError as error:
            cause = error.strerror or cause
        except InputError as error:
            cause = str(error).rstrip(".")
        if has_frames:
            raise SourceError(f"Lost the stream {self.name}: {cause}. Earlier results are kept. Check the network.")
        raise SourceError(f"Cannot open the stream {self.name}: {cause}. Check the address, password and network.")

    def _read_connections(self) -> Generator[Frame, None, None]:
        """Yield the frames of successive connections. Each connection numbers its frames from 0."""
        connection = RtspConnection(self.url)
        pending: PendingConnection | None = None
        try:
            while (frame := next(connection.frames, None)) is not None:
                yield frame
                if pending is None and connection.should_reconnect():
                    pending = PendingConnection(self.url)
                elif pending and pending.first_frame.done():
                    connection.frames.close()
                    self.backlog_drop_count += 1
                    replacement = pending
                    pending = None
                    if replacement.first_frame.exception():  # Some cameras allow only one session.
                        connection = RtspConnection(self.url)
                    else:
                        connection = replacement.connection
                        yield replacement.first_frame.result()
        finally:
            connection.frames.close()
            if pending:
                pending.close()
