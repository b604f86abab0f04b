"""Keeping frames out of swap, from which images of patients could be recovered."""

from __future__ import annotations

import ctypes
import logging
import os
import resource

logger = logging.getLogger(__name__)

# With MCL_ONFAULT a page is locked only once it is used, so resident memory does not grow.
MCL_CURRENT = 1
MCL_FUTURE = 2
MCL_ONFAULT = 4


def lock_memory() -> None:
    """Lock the process's memory if RLIMIT_MEMLOCK is unlimited, as the unit sets it. A limit would fail allocations."""
    if resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY:
        return
    if ctypes.CDLL(None, use_errno=True).mlockall(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT):
        logger.warning(f"mlockall failed: {os.strerror(ctypes.get_errno())}. Frames may reach swap; disable swap.")
