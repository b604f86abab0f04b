"""Error messages for missing optional dependencies."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from edgefer.errors import EdgeferError


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Convert `ModuleNotFoundError` into an `EdgeferError` that names `purpose` and the command to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise EdgeferError(
            f"{purpose} needs the package '{error.name}'. In the edgefer checkout, run: pip install \".[{extra}]\""
        ) from None
