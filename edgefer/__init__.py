"""Facial-expression recognition for edge boards."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from edgefer.errors import EdgeferError

if TYPE_CHECKING:
    from edgefer.kernels import Image
    from edgefer.kernels.geometry import HeadPose
    from edgefer.vision.analyzer import Analyzer
    from edgefer.vision.face import Face

__version__ = "0.1.0"
__all__ = ["Analyzer", "EdgeferError", "Face", "HeadPose", "Image"]

_MODULE_BY_NAME = {
    "Analyzer": "edgefer.vision.analyzer",
    "Face": "edgefer.vision.face",
    "HeadPose": "edgefer.kernels.geometry",
    "Image": "edgefer.kernels",
}


def __getattr__(name: str) -> Any:
    """Import the public classes on first use, so that `edgefer --help` does not load NumPy."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'edgefer' has no attribute '{name}'")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
