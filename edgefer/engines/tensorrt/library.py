"""Importing TensorRT, and collecting its log messages."""

from __future__ import annotations

import logging
from functools import lru_cache
from typing import Any

from edgefer.errors import NoAcceleratorError

MAX_ERROR_COUNT = 3

logger = logging.getLogger(__name__)


def import_tensorrt() -> Any:
    """Return the `tensorrt` module. Raise `NoAcceleratorError` if it cannot be imported."""
    try:
        import tensorrt
    except ImportError as error:
        raise NoAcceleratorError(
            f"TensorRT cannot be loaded ({error}). On a Jetson, run deploy/install-jetson.sh, which uses JetPack's. "
            "Elsewhere, export to .onnx and build the plan on the board."
        ) from None
    return tensorrt


@lru_cache(maxsize=None)
def get_trt_logger(trt: Any) -> Any:
    """Return the one `ILogger` for the module `trt`, which keeps its first logger for the life of the process."""

    class ErrorCollector(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.last_warning = ""  # TensorRT 8 logs a missing driver only as a warning.

        def log(self, severity: Any, message: str) -> None:
            logger.debug("%s: %s", severity, message)
            if severity in (trt.ILogger.Severity.ERROR, trt.ILogger.Severity.INTERNAL_ERROR):
                self.errors = [*self.errors, message][-MAX_ERROR_COUNT:]
            elif severity == trt.ILogger.Severity.WARNING:
                self.last_warning = message

        def pop_errors(self) -> str:
            """Return and clear the latest errors. Without any, return the last warning."""
            errors = self.errors
            self.errors = []
            return "; ".join(errors) or self.last_warning or "TensorRT logged no error"

    return ErrorCollector()
