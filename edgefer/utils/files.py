"""Atomic writes, overwrite protection and secret files."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Sequence

from edgefer.errors import InputError, OutputError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block succeeds, and is deleted otherwise."""
    temporary_path = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def is_same_file(first: Path, second: Path) -> bool:
    """Return whether two paths, which need not exist, refer to one file. Symbolic and hard links are detected."""
    return first.resolve() == second.resolve() or (first.exists() and second.exists() and first.samefile(second))


def check_replaceable(outputs: Sequence[Path], inputs: Sequence[Path], overwrite: bool) -> None:
    """Raise `OutputError` if one of `outputs` is in `inputs`, is repeated, or exists while `overwrite` is false."""
    for index, path in enumerate(outputs):
        if any(is_same_file(path, other) for other in (*inputs, *outputs[:index])):
            raise OutputError(f"{path} is already an input or another output. Choose another name.")
        if path.is_file() and not overwrite:
            raise OutputError(f"{path} already exists. Choose another name, or pass --overwrite.")


@contextmanager
def reserve_output_paths(outputs: Sequence[Path], inputs: Sequence[Path], overwrite: bool) -> Iterator[None]:
    """Verify that all `outputs` are writable before any is modified, and create the missing ones.

    Created files that are still empty after the block are deleted.

    Raises:
        OutputError: An output is not writable, or `check_replaceable` rejects it.
    """
    check_replaceable(outputs, inputs, overwrite)
    created_paths = []
    try:
        for path in outputs:
            try:
                if not path.exists():
                    path.touch(exist_ok=False)
                    created_paths.append(path)
                elif not (path.is_fifo() or path.is_char_device()):
                    path.open("ab").close()
            except OSError as error:
                raise OutputError(f"Cannot write {path}: {error.strerror}. Choose a writable directory.") from None
        yield
    finally:
        for path in created_paths:
            if path.is_file() and not path.stat().st_size:
                path.unlink()


def read_secret(path: str) -> str:
    """Return the stripped text of the file at `path`. Raise `InputError` if it is empty or not UTF-8."""
    try:
        secret = Path(path).read_text(encoding="utf-8-sig").strip()
    except UnicodeError:
        secret = ""
    if not secret:
        raise InputError(f"{path} is empty, or is not UTF-8 text. Write the secret in it, on one line.")
    return secret
