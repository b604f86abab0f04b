"""The result of a diagnostic check."""

from __future__ import annotations

from typing import Literal, NamedTuple

Status = Literal["ok", "absent", "fault"]  # "absent" is for optional hardware or software, and is not an error.


class Finding(NamedTuple):
    """One result. The field names are the keys of `edgefer doctor --json`."""

    subject: str  # The component that was checked.
    status: Status
    detail: str  # What was found, and the remedy unless `status` is "ok".
