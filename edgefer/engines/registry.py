"""The registry of back ends. To add one, write a module that implements `Engine` and add an entry to `BACKENDS`.

A file's suffix selects the back end, whose module and vendor library are imported only when it opens a file.
"""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from edgefer.errors import EngineError

if TYPE_CHECKING:
    from edgefer.engines.base import Engine, EngineOptions
    from edgefer.metadata.manifest import Precision


@dataclass(frozen=True)
class Backend:
    """A model file format, and the `Engine` class that runs it."""

    target: str  # The format's name as an export target.
    suffixes: tuple[str, ...]  # In lower case. The first is the preferred one.
    default_precision: Precision  # For export.
    module: str
    class_name: str  # The constructor takes the file's path and `EngineOptions`.
    supports_providers: bool = False  # Whether `EngineOptions.provider` applies.


BACKENDS = (
    Backend(
        target="tflite",
        suffixes=(".tflite",),
        default_precision="int8",
        module="edgefer.engines.litert",
        class_name="LiteRtEngine",
    ),
    Backend(
        target="onnx",
        suffixes=(".onnx",),
        default_precision="fp32",
        module="edgefer.engines.onnxruntime",
        class_name="OrtEngine",
        supports_providers=True,
    ),
    Backend(
        target="plan",
        suffixes=(".plan", ".engine"),
        default_precision="fp16",
        module="edgefer.engines.tensorrt.engine",
        class_name="TensorRtEngine",
    ),
    Backend(
        target="edgetpu",
        suffixes=("_edgetpu.tflite",),
        default_precision="int8",
        module="edgefer.engines.edgetpu",
        class_name="EdgeTpuEngine",
    ),
)


def list_suffixes() -> tuple[str, ...]:
    """Return every suffix that selects a back end."""
    return tuple(suffix for backend in BACKENDS for suffix in backend.suffixes)


def get_backend(target: str) -> Backend:
    """Return the back end of the export target `target`. Raise `KeyError` if there is none."""
    return {backend.target: backend for backend in BACKENDS}[target]


def find_backend(path: Path) -> Backend | None:
    """Return the back end with the longest suffix that matches `path` in any letter case, or None."""
    name = path.name.lower()
    matches = {suffix: backend for backend in BACKENDS for suffix in backend.suffixes if name.endswith(suffix)}
    return matches[max(matches, key=len)] if matches else None


def open_engine(path: Path, options: EngineOptions) -> Engine:
    """Open `path` with the back end that its suffix selects. Raise `EngineError` if none matches or loading fails."""
    backend = find_backend(path)
    if backend is None:
        suffixes = ", ".join(list_suffixes())
        raise EngineError(f"{path} is not an engine file ({suffixes}). Convert it with `edgefer export`.")
    engine: Engine = getattr(import_module(backend.module), backend.class_name)(path, options)
    return engine
