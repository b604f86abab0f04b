"""Video files and pipes, through FFmpeg."""

from __future__ import annotations

import itertools
import logging
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Generator, Iterator

import av

from edgefer.capture.base import Frame, Source
from edgefer.capture.decoding import METADATA_OPTIONS, FrameBuilder
from edgefer.errors import InputError, SourceError
from edgefer.utils.concurrency import WORKER_COUNT, ResourcePool, map_ordered

logger = logging.getLogger(__name__)

DURATION_TOLERANCE_S = 0.25
DEFAULT_FPS = 25  # FFmpeg's default for raw streams without timestamps.
EXTRA_DECODER_THREADS = 4  # Frame threads block on reference frames, so one per core would leave cores idle.


def is_cover_art(stream: Any) -> bool:
    """Return whether the video `stream` is a single attached image."""
    # Older versions of PyAV do not expose the disposition. Cover art has no frame rate.
    return (
        not stream.average_rate and stream.codec_context is not None and stream.codec_context.name in ("mjpeg", "png")
    )


class VideoSource(Source):
    """Every frame of the video at `path`, or in the file object `pipe`.

    Corrupt packets are skipped. A corrupt or truncated video raises `SourceError` after its last decodable frame.
    """

    def __init__(self, path: Path, pipe: Any = None) -> None:
        self.name = str(path)
        self._path = path
        self._pipe = pipe
        self._is_first_open = True
        self._is_corrupt = False
        self._demuxed_duration_s = 0.0

    def read_frames(self) -> Iterator[Frame]:
        frame_count = 0
        time_s = 0.0
        try:
            with self._open_container() as container, ExitStack() as stack:
                stream = self._select_stream(container)
                interval_s = 1 / float(stream.guessed_rate or DEFAULT_FPS)
                declared_duration_s = (container.duration or 0) / av.time_base
                self.total_frames = stream.frames or round(declared_duration_s / interval_s) or None
                builder = FrameBuilder(stream)
                origin_s = 0.0
                started_at = time.perf_counter()
                for video_frame in stack.enter_context(closing(self._decode_stream(container, stream))):
                    if not frame_count:
                        origin_s = video_frame.time or 0.0
                    else:
                        timestamp_s = (video_frame.time or 0.0) - origin_s
                        time_s = timestamp_s if timestamp_s > time_s else time_s + interval_s
                    yield builder.build_frame(video_frame, started_at=started_at, number=frame_count, time_s=time_s)
                    frame_count += 1
                    started_at = time.perf_counter()
        except av.FFmpegError as error:
            raise self._build_error(error.strerror or "it is corrupt", frame_count, time_s) from None
        except InputError as error:
            raise SourceError(f"{self.name}: {error}") from None
        if frame_count and self._demuxed_duration_s < declared_duration_s - DURATION_TOLERANCE_S - interval_s:
            raise self._build_error(f"its declared duration is {declared_duration_s:.1f} s", frame_count, time_s)
        if self._is_corrupt or not frame_count:
            raise self._build_error("some packets are corrupt or missing", frame_count, time_s)

    def _open_container(self) -> Any:
        # The whitelist prevents network access by a playlist that has a video's suffix.
        options = {"protocol_whitelist": "file"}
        return av.open(self._pipe or f"file:{self._path}", "r", options=options, **METADATA_OPTIONS)

    def _select_stream(self, container: Any) -> Any:
        """Return the first video stream, configured for threaded decoding."""
        streams = container.streams.video
        # FFmpeg's "tty" format renders a text file as a video.
        if not streams or container.format.name == "tty" or streams[0].codec_context is None:
            raise SourceError(f"{self.name} contains no video that can be decoded. Pass a video, images or --camera.")
        if self._is_first_open and (stream_count := sum(not is_cover_art(stream) for stream in streams)) > 1:
            logger.warning(
                f"{self.name} has {stream_count} video streams, and only the first is read. "
                "Extract another with `ffmpeg -i FILE -map 0:v:1 -c copy second.mkv`."
            )
        self._is_first_open = False  # A looped video is reopened for each iteration.
        decoder = streams[0].codec_context
        decoder.thread_type = "AUTO"
        decoder.thread_count = WORKER_COUNT + EXTRA_DECODER_THREADS
        return streams[0]

    def _demux_packets(self, container: Any, stream: Any) -> Iterator[Any]:
        """Yield the packets of `stream`. All streams count towards the duration, since audio may be the longest."""
        for packet in container.demux():
            if packet.pts is not None:
                end_s = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                self._demuxed_duration_s = max(self._demuxed_duration_s, end_s)
            if packet.stream is stream:
                yield packet

    def _decode_stream(self, container: Any, stream: Any) -> Generator[Any, None, None]:
        """Yield each `av.VideoFrame` of `stream`."""
        packets = self._demux_packets(container, stream)
        decoder = stream.codec_context
        first_frames = [
            video_frame
            for packet in itertools.islice(packets, 1)
            for video_frame in self._decode_packet(decoder, packet)
        ]
        yield from first_frames
        with ExitStack() as stack:
            decoders = [decoder]
            # FFmpeg decodes MJPEG on one core, but packets that each contain a complete frame are independent.
            # Each extra decoder opens the file again, which would consume a pipe's data.
            if first_frames and decoder.name == "mjpeg" and not self._pipe:
                for _ in range(WORKER_COUNT - 1):
                    decoders.append(stack.enter_context(self._open_container()).streams.video[0].codec_context)
            decode_packet = partial(ResourcePool(decoders).apply_function, self._decode_packet)
            results = map_ordered(decode_packet, packets, thread_count=len(decoders))
            for video_frames in stack.enter_context(closing(results)):  # Join the threads before closing the decoders.
                yield from video_frames

    def _decode_packet(self, decoder: Any, packet: Any) -> list[Any]:
        """Return the frames that `packet` completes. Corruption is recorded instead of raised."""
        try:
            video_frames: list[Any] = decoder.decode(packet)
        except av.InvalidDataError:
            self._is_corrupt = True
            return []
        if packet.is_corrupt or any(video_frame.is_corrupt for video_frame in video_frames):
            self._is_corrupt = True
        return video_frames

    def _build_error(self, cause: str, frame_count: int, time_s: float) -> SourceError:
        if not frame_count:
            return SourceError(f"Cannot read the video {self.name}: {cause}. Copy it again, or convert it to MP4.")
        return SourceError(
            f"{self.name} is truncated or corrupt: {cause}. The results for {frame_count} frames, up to "
            f"{time_s:.1f} s, are kept. Copy the file again to get the rest."
        )
