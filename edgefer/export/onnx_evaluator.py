"""Running an ONNX graph on the CPU, as the reference for an export.

The reference for a plan is computed in NumPy, because the ONNX Runtime builds for JetPack 5 and 6 abort when a CPU
core is offline. ONNX's reference evaluator loops over pixels in Python, so the operators below are vectorized.
"""

from __future__ import annotations

from typing import Any, Protocol, Sequence

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op

from edgefer.engines.base import EngineOptions
from edgefer.engines.onnxruntime import open_session
from edgefer.errors import ExportError


class Evaluator(Protocol):
    """The part of an ONNX Runtime session that export uses."""

    def run(self, output_names: list[str] | None, feeds: dict[str, np.ndarray], /) -> list[np.ndarray]: ...


def get_padding(
    sizes: Sequence[int], extents: Sequence[int], strides: Sequence[int], attributes: dict[str, Any]
) -> list[tuple[int, int]]:
    """Return the padding before and after each spatial axis. The onnx of Python 3.8 computes `auto_pad` wrongly."""
    mode = attributes.get("auto_pad")
    if mode not in ("SAME_UPPER", "SAME_LOWER"):
        top, left, bottom, right = attributes.get("pads") or (0, 0, 0, 0)
        return [(top, bottom), (left, right)]
    padding = []
    for size, extent, stride in zip(sizes, extents, strides):
        total = max((size - 1) // stride * stride + extent - size, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        padding.append((before, total - before))
    return padding


def extract_windows(
    images: np.ndarray, kernel_shape: Sequence[int], attributes: dict[str, Any], pad_value: float
) -> np.ndarray:
    """Return a view of the NCHW `images`, shaped (batch, channels, rows, columns, kernel rows, kernel columns)."""
    strides = attributes.get("strides") or (1, 1)
    dilations = attributes.get("dilations") or (1, 1)
    extent = tuple((size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations))
    padding = get_padding(images.shape[2:], extent, strides, attributes)
    padded = np.pad(images, [(0, 0), (0, 0), *padding], constant_values=pad_value)
    windows: np.ndarray = np.lib.stride_tricks.sliding_window_view(padded, extent, (2, 3))
    return windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]


class VectorizedOperator(OpRun):
    """Uses `compute_output` for NCHW tensors, and ONNX's reference implementation for any other case."""

    op_domain = ""

    def __init__(self, node: onnx.NodeProto, run_params: dict[str, Any]) -> None:
        super().__init__(node, run_params)
        self.fallback = load_op("", node.op_type, run_params["opsets"][""])(node, run_params)

    def compute_output(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> np.ndarray | None:
        """Return the operator's output, or None if `inputs` or `attributes` are unsupported."""
        raise NotImplementedError

    def _run(self, *inputs: Any, **attributes: Any) -> Any:
        is_supported = inputs[0].ndim == 4 and not attributes.get("ceil_mode") and len(self.onnx_node.output) == 1
        result = self.compute_output(inputs, attributes) if is_supported else None
        return self.fallback.run(*inputs) if result is None else (result,)


class Conv(VectorizedOperator):
    """ONNX's Conv operator."""

    def compute_output(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> np.ndarray:
        images, weights, *bias = (tensor for tensor in inputs if tensor is not None)
        windows = extract_windows(images, weights.shape[2:], attributes, 0)
        batch_size, _, height, width = windows.shape[:4]
        group_count = attributes["group"]
        columns = windows.transpose(0, 1, 4, 5, 2, 3).reshape(batch_size, group_count, -1, height * width)
        products = weights.reshape(group_count, len(weights) // group_count, -1) @ columns
        result: np.ndarray = products.reshape(batch_size, -1, height, width)
        return result + bias[0][:, None, None] if bias else result


class MaxPool(VectorizedOperator):
    """ONNX's MaxPool operator."""

    def compute_output(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> np.ndarray:
        return np.asarray(extract_windows(inputs[0], attributes["kernel_shape"], attributes, -np.inf).max((4, 5)))


class AveragePool(VectorizedOperator):
    """ONNX's AveragePool operator."""

    def compute_output(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> np.ndarray:
        def sum_windows(images: np.ndarray, pad_value: float) -> Any:
            return extract_windows(images, attributes["kernel_shape"], attributes, pad_value).sum((4, 5))

        counts = sum_windows(np.ones_like(inputs[0][:1, :1]), attributes["count_include_pad"])
        return np.asarray(sum_windows(inputs[0], 0) / counts)


class Resize(VectorizedOperator):
    """ONNX's Resize operator."""

    def compute_output(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> np.ndarray | None:
        """Support only PyTorch's nearest-neighbour upsampling by integer factors."""
        modes = [attributes.get(name) for name in ("mode", "coordinate_transformation_mode", "nearest_mode")]
        if modes != ["nearest", "asymmetric", "floor"] or len(inputs) != 3 or attributes.get("axes"):
            return None
        result: np.ndarray = inputs[0]
        scales = inputs[2]
        if (scales % 1).any():
            return None
        for axis, scale in enumerate(scales):
            result = result.repeat(int(scale), axis)
        return result


class BatchNormalization(OpRun):
    """Inference only. Before opset 14, ONNX's implementation applies `momentum` as in training."""

    op_domain = ""

    def _run(self, *inputs: np.ndarray, **attributes: Any) -> tuple[np.ndarray]:
        values = inputs[0]
        scale, bias, mean, variance = (tensor.reshape(-1, *[1] * (values.ndim - 2)) for tensor in inputs[1:])
        normalized = (values - mean) / np.sqrt(variance + attributes["epsilon"])
        return ((normalized * scale + bias).astype(values.dtype),)


class NumpyEvaluator:
    """An `Evaluator` that needs only the `onnx` package."""

    def __init__(self, model: onnx.ModelProto, name: str) -> None:
        self.model = model
        self.name = name
        self.reference: Any = None

    def run(self, output_names: list[str] | None, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Return `output_names`, or all outputs for None. Raise `ExportError` if the graph cannot be evaluated."""
        try:
            if self.reference is None:
                operators: list[type[OpRun]] = [AveragePool, BatchNormalization, Conv, MaxPool, Resize]
                self.reference = ReferenceEvaluator(self.model, new_ops=operators)
            with np.errstate(all="ignore"):  # Sigmoid overflows harmlessly. The caller rejects non-finite outputs.
                return list(self.reference.run(output_names, feeds))
        except Exception as error:  # The evaluator's errors have no narrower common base class.
            cause = str(error).partition("\n")[0][:300]
            raise ExportError(f"Cannot evaluate {self.name}: {cause} Export it with standard ONNX operators.") from None


def open_evaluator(model: onnx.ModelProto, name: str, use_onnxruntime: bool) -> Evaluator:
    """Return an ONNX Runtime session for `model`, or a `NumpyEvaluator`. `name` identifies the model in errors."""
    if not use_onnxruntime:
        return NumpyEvaluator(model, name)
    session: Evaluator = open_session(model.SerializeToString(), name, EngineOptions())
    return session
