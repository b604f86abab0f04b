"""The interface that every back end implements."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

MAX_BATCH = 16
GPU_BATCHES = (1, 4, MAX_BATCH)  # A GPU compiles each shape separately, so a batch is padded to the next of these.
PROVIDERS = ("cpu", "cuda", "tensorrt")

Device = Literal["cpu", "gpu", "tpu"]


@dataclass(frozen=True)
class TensorSpec:
    """The tensor of one sample. Its real value is (stored - zero_point) * scale."""

    shape: tuple[int, ...]
    dtype: np.dtype
    scale: float = 1.0
    zero_point: int = 0


@dataclass(frozen=True)
class EngineOptions:
    """Settings for opening an engine. A back end ignores those that do not apply to it."""

    threads: int = 1
    provider: str = "cpu"  # For ONNX files: one of PROVIDERS.
    allow_cpu_fallback: bool = False  # Whether ONNX Runtime may use the CPU for what `provider` cannot run.
    dla_core: int | None = None  # For a plan that was built for a DLA.


class Engine(Protocol):
    """A loaded model with one input and one output. Any thread may use it, but only one at a time.

    An engine may also have `details`, a dict of strings that reports include.
    """

    backend: str  # Its name in reports.
    device: Device
    input: TensorSpec
    output: TensorSpec
    max_batch: int

    def get_input_buffer(self) -> np.ndarray:
        """Return a writable array of `max_batch` samples. Drop every reference to it before calling `infer`."""

    def infer(self, count: int) -> np.ndarray:
        """Return a new array with the outputs of the first `count` samples. Raise `EngineError` on failure."""

    def close(self) -> None:
        """Release the model and its buffers. Further calls of `close` have no effect."""
