"""Inputs that can be read only once: standard input, FIFOs and process substitutions."""

from __future__ import annotations

import io
import os
import select
import time
from contextlib import closing
from pathlib import Path
from typing import Callable, Iterator

from edgefer.capture.base import STANDARD_INPUT, Frame, Source
from edgefer.capture.signatures import HEADER_BYTES, JPEG_SIGNATURE, PILLOW_ONLY_FORMATS, PNG_SIGNATURE, detect_format
from edgefer.errors import SourceError

CHUNK_BYTES = 1 << 16
MAX_BUFFERED_BYTES = 256_000_000
CANCEL_POLL_MS = 100
JPEG_START_OF_SCAN = 0xDA
JPEG_SEGMENT_HEADER_BYTES = 4
MP4_BOX_HEADER_BYTES = 8


class PipeReader:
    """A read-only file object with look-ahead, whose reads end once `is_cancelled` returns true."""

    def __init__(self, path: Path, is_cancelled: Callable[[], bool]) -> None:
        self.path = path
        self.is_cancelled = is_cancelled
        # A socket on standard input cannot be opened by name. O_NONBLOCK keeps open() from waiting for a writer.
        is_stdin = path in (STANDARD_INPUT, Path("/dev/stdin"))
        self.descriptor = os.dup(0) if is_stdin else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.poller = select.poll()
        self.poller.register(self.descriptor, select.POLLIN)
        self.buffer = bytearray()

    def fill_buffer(self) -> bool:
        """Append one chunk to `buffer`. Return False at the end of the input."""
        if len(self.buffer) > MAX_BUFFERED_BYTES:
            raise SourceError(
                f"{self.path} is a pipe with a format that needs seeking, and exceeds the limit of "
                f"{MAX_BUFFERED_BYTES // 10**6} MB for that. Pass the file's path, or pipe Matroska or MPEG-TS."
            )
        while not self.is_cancelled():
            if self.poller.poll(CANCEL_POLL_MS):
                chunk = os.read(self.descriptor, CHUNK_BYTES)
                self.buffer += chunk
                return bool(chunk)
        return False

    def peek(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes from `offset` without consuming them."""
        while len(self.buffer) < offset + size and self.fill_buffer():
            pass
        return bytes(self.buffer[offset : offset + size])

    def contains(self, pattern: bytes, offset: int) -> bool:
        """Read ahead until `pattern` occurs at or after `offset`, or the input ends."""
        while self.buffer.find(pattern, offset) < 0:
            offset = max(offset, len(self.buffer) - len(pattern))
            if not self.fill_buffer():
                return False
        return True

    def read(self, size: int) -> bytes:
        """Consume up to `size` bytes."""
        if not self.buffer:
            self.fill_buffer()
        chunk = bytes(self.buffer[:size])
        del self.buffer[:size]
        return chunk

    def read_all(self) -> io.BytesIO:
        """Consume the rest of the input, and return it as a seekable file."""
        while self.fill_buffer():
            pass
        return io.BytesIO(self.read(len(self.buffer)))

    def close(self) -> None:
        """Close the descriptor."""
        os.close(self.descriptor)


def is_single_image(pipe: PipeReader, format_name: str | None) -> bool:
    """Return whether `pipe` contains one image file. Concatenated JPEG or PNG files are a video."""
    if format_name == "PNG":
        return not pipe.contains(PNG_SIGNATURE, 1)
    if format_name == "JPEG":
        offset = 2  # Skip the header segments, which may contain a thumbnail.
        while len(header := pipe.peek(offset, JPEG_SEGMENT_HEADER_BYTES)) == JPEG_SEGMENT_HEADER_BYTES:
            if header[0] != 0xFF or header[1] == JPEG_START_OF_SCAN:
                break
            offset += 2 + int.from_bytes(header[2:], "big")
        return not pipe.contains(JPEG_SIGNATURE, offset)
    return format_name in PILLOW_ONLY_FORMATS


def has_trailing_index(pipe: PipeReader) -> bool:
    """Return whether an MP4 file's `moov` box follows its data, as it does by default."""
    offset = 0
    while len(header := pipe.peek(offset, MP4_BOX_HEADER_BYTES)) == MP4_BOX_HEADER_BYTES:
        box_size = int.from_bytes(header[:4], "big")
        box_type = header[4:]
        if box_type == b"moov":
            return False
        if box_type == b"mdat" or box_size < MP4_BOX_HEADER_BYTES:
            return True
        offset += box_size
    return False


class PipeSource(Source):
    """The video or image in the pipe at `path`.

    A video is decoded as it arrives. An image, or an MP4 file that needs seeking, is first read into memory.
    """

    def __init__(self, path: Path, colour: bool) -> None:
        self.name = str(path)
        self.path = path
        self.colour = colour
        self.is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True

    def read_frames(self) -> Iterator[Frame]:
        from edgefer.capture.video import VideoSource

        try:
            with closing(PipeReader(self.path, lambda: self.is_cancelled)) as pipe:
                format_name = detect_format(pipe.peek(0, HEADER_BYTES))
                if is_single_image(pipe, format_name):
                    yield from self._read_image(pipe.read_all())
                else:
                    needs_seeking = format_name == "MP4" and has_trailing_index(pipe)
                    yield from VideoSource(self.path, pipe.read_all() if needs_seeking else pipe).read_frames()
        except OSError as error:
            raise SourceError(f"Cannot read {self.name}: {error.strerror}. For a camera, use --camera.") from None

    def _read_image(self, content: io.BytesIO) -> Iterator[Frame]:
        from edgefer.capture.pages import decode_pages

        started_at = time.perf_counter()
        for number, page in enumerate(decode_pages(content, self.colour, self.name)):
            yield page.build_frame(started_at=started_at, number=number, file=self.path.name)
            started_at = time.perf_counter()
