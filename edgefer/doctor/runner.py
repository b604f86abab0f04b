"""The sequence of all diagnostic checks."""

from __future__ import annotations

from typing import Iterator, Sequence

from edgefer.doctor import engines, system
from edgefer.doctor.finding import Finding
from edgefer.engines.tensorrt.plan_cache import resolve_model


def run_checks(engine_names: Sequence[str] = ()) -> Iterator[Finding]:
    """Yield each finding as its check completes. `engine_names` are tested in addition to the files in ./engines.

    Raises:
        EdgeferError: One of `engine_names` does not exist. No check has run yet.
    """
    engine_paths = [resolve_model(name) for name in engine_names]
    yield from system.check_versions()
    yield from system.check_processor()
    yield from system.check_cameras()
    yield from system.check_permissions()
    yield from system.check_power()
    yield from engines.check_backends()
    yield from engines.check_engines(engine_paths)
