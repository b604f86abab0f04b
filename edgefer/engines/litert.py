"""TFLite files on the CPU, through LiteRT's XNNPACK kernels."""

from __future__ import annotations

import sys
from importlib import import_module
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from edgefer.engines.base import Device, EngineOptions, TensorSpec
from edgefer.errors import EngineError
from edgefer.utils.stdio import filter_native_stderr

# LiteRT logs its delegate on stderr, and has no option to disable that.
LITERT_LOG_LINE = rb"(INFO|VERBOSE): .*(TensorFlow Lite|XNNPACK|[Dd]elegate)"


def import_interpreter() -> Any:
    """Return the `interpreter` module of the installed TFLite runtime. Raise `EngineError` if there is none."""
    # tflite-runtime has priority: Python 3.8 needs it, and so does a libedgetpu that was built against it.
    for package in ("tflite_runtime", "ai_edge_litert"):
        try:
            return import_module(f"{package}.interpreter")
        except ModuleNotFoundError:
            continue
    requirement = "ai-edge-litert" if sys.version_info >= (3, 10) else "tflite-runtime"
    raise EngineError(f"TFLite models need a runtime. Run: pip install {requirement}")


def build_tensor_spec(details: dict[str, Any]) -> TensorSpec:
    """Convert an interpreter's tensor `details`, in which a scale of 0 means that the tensor is not quantized."""
    scale, zero_point = details["quantization"]
    shape = tuple(details["shape"][1:].tolist())
    return TensorSpec(shape=shape, dtype=np.dtype(details["dtype"]), scale=scale or 1.0, zero_point=zero_point)


class LiteRtEngine:
    """An `Engine` for the TFLite file at `path`, with optional `delegates`. Raises `EngineError` if loading fails."""

    backend = "litert"
    device: Device = "cpu"
    max_batch = 1

    def __init__(self, path: Path, options: EngineOptions, delegates: Sequence[Any] = ()) -> None:
        self.path = path
        try:
            with filter_native_stderr(LITERT_LOG_LINE):
                self.interpreter = import_interpreter().Interpreter(
                    model_content=path.read_bytes(), num_threads=options.threads, experimental_delegates=list(delegates)
                )
                self.interpreter.allocate_tensors()
            (input_details,) = self.interpreter.get_input_details()
            (output_details,) = self.interpreter.get_output_details()
        except (OSError, ValueError, RuntimeError) as error:
            raise EngineError(
                f"Cannot load {path} as a model with one input and one output: {error}. Export it again."
            ) from None
        self.input = build_tensor_spec(input_details)
        self.output = build_tensor_spec(output_details)
        self._get_input_view = self.interpreter.tensor(input_details["index"])
        self._output_index = output_details["index"]

    def get_input_buffer(self) -> np.ndarray:
        buffer: np.ndarray = self._get_input_view()
        return buffer

    def infer(self, count: int) -> np.ndarray:
        try:
            self.interpreter.invoke()
        except RuntimeError as error:
            raise EngineError(f"Inference failed for {self.path}: {error}. Run `edgefer doctor`.") from None
        outputs: np.ndarray = self.interpreter.get_tensor(self._output_index)
        return outputs

    def close(self) -> None:
        self.interpreter = None
        self._get_input_view = None
