"""Filtering of stdout and stderr, and escaping of terminal control characters."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import threading
from contextlib import contextmanager, redirect_stdout
from typing import Any, Iterator, TextIO, cast

REDIRECTION_LOCK = threading.RLock()  # Overlapping redirections would restore the wrong descriptors.
STDERR_FILENO = 2
MFD_CLOEXEC = 1


class GlibcFile(ctypes.Structure):
    """The start of glibc's `struct _IO_FILE`, whose layout is part of its ABI."""

    _fields_ = (("flags", ctypes.c_int), ("pointers", ctypes.c_void_p * 13), ("fileno", ctypes.c_int))


def find_c_stderr() -> GlibcFile | None:
    """Return the C library's `stderr` stream, or None if it is not glibc's or is already redirected."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version"):
        return None
    stream = GlibcFile.from_address(ctypes.c_void_p.in_dll(libc, "stderr").value or 0)
    return stream if stream.fileno == libc.fileno(ctypes.byref(stream)) == STDERR_FILENO else None


def remove_log_records(text: bytes, pattern: bytes) -> bytes:
    """Remove the lines that match `pattern`. A record that opens with a colour code lasts until the colour is reset."""
    records = re.findall(rb"\x1b\[[0-9;]+m.*?\x1b\[m\n?|[^\n]*\n?", text, re.DOTALL)
    return b"".join(record for record in records if not re.search(pattern, record))


@contextmanager
def filter_native_stderr(pattern: bytes) -> Iterator[None]:
    """Drop the lines matching `pattern` that C and C++ code writes to stderr during the block.

    Only the C library's stream is redirected, and its other lines are forwarded afterwards. Descriptor 2 is
    untouched, so Python threads, direct writes and child processes are unaffected.
    """
    with REDIRECTION_LOCK:
        stream = find_c_stderr()
        if stream is None:
            yield
            return
        libc = ctypes.CDLL(None)

        def set_descriptor(descriptor: int) -> None:
            libc.flockfile(ctypes.byref(stream))  # Wait for a write in progress on another thread.
            stream.fileno = descriptor
            libc.funlockfile(ctypes.byref(stream))

        # Some builds of Python lack os.memfd_create, and a read-only system may have no temporary directory.
        with open(libc.memfd_create(b"edgefer-stderr", MFD_CLOEXEC), "r+b") as captured:
            set_descriptor(captured.fileno())
            try:
                yield
            finally:
                set_descriptor(STDERR_FILENO)
                captured.seek(0)
                if forwarded := remove_log_records(captured.read(), pattern):
                    libc.fwrite(forwarded, 1, len(forwarded), ctypes.byref(stream))


class ThreadFilteredStream:
    """Forwards to `stream`, except for what the thread that created it writes."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.thread_id = threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self.thread_id else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def suppress_thread_stdout() -> Iterator[None]:
    """Discard what Python code on the calling thread prints to stdout during the block."""
    with REDIRECTION_LOCK, redirect_stdout(cast(TextIO, ThreadFilteredStream(sys.stdout))):
        yield


@contextmanager
def suppress_output(*descriptors: int) -> Iterator[None]:
    """Discard writes to `descriptors` during the block. This affects every thread, so only commands may use it."""

    def flush_streams() -> None:
        sys.stdout.flush()
        sys.stderr.flush()

    with REDIRECTION_LOCK:
        flush_streams()
        originals = [os.dup(descriptor) for descriptor in descriptors]
        try:
            with open(os.devnull, "wb") as null_device:
                for descriptor in descriptors:
                    os.dup2(null_device.fileno(), descriptor)
            yield
        finally:
            flush_streams()
            for descriptor, original in zip(descriptors, originals):
                os.dup2(original, descriptor)
                os.close(original)


def escape_control_characters(text: str) -> str:
    """Return `text` with each non-printable character, including newline, replaced by its escape sequence."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
