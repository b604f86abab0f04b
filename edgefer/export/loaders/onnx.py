"""ONNX files as sources. They need no PyTorch, so a board can build its own plan."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from edgefer.errors import InputError
from edgefer.export.loaders.base import ModelSource, build_model_spec, check_no_description
from edgefer.export.onnx_evaluator import open_evaluator
from edgefer.metadata.manifest import get_manifest_path, load_manifest
from edgefer.metadata.recipe import ModelDescription

QUANTIZED_OPERATORS = {"QuantizeLinear", "DequantizeLinear", "QLinearConv", "DynamicQuantizeLinear"}
IMAGE_CHANNEL_COUNTS = (1, 3)


def get_opset(model: onnx.ModelProto) -> int:
    """Return the version of the standard operator set that `model` uses."""
    return max(int(entry.version) for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def get_graph_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs of `model`, excluding initializers."""
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    return [tensor for tensor in model.graph.input if tensor.name not in initializer_names]


def load_fp32_model(path: Path) -> onnx.ModelProto:
    """Load `path`. Raise `InputError` unless it is a valid fp32 model with one image input and one output."""
    try:
        model = onnx.load(path)
        onnx.checker.check_model(model)
    except Exception as error:  # Protobuf's errors and the checker's have no narrower common base class.
        raise InputError(f"{path} is not a valid ONNX file ({error}). Copy or export it again.") from None
    input_ranks = [len(tensor.type.tensor_type.shape.dim) for tensor in get_graph_inputs(model)]
    if input_ranks != [4] or len(model.graph.output) != 1:
        raise InputError(
            f"{path} must have one input of rank 4 and one output, got input ranks {input_ranks} and "
            f"{len(model.graph.output)} outputs. Export it with one batch of images as its input."
        )
    has_fp16_weights = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
    if has_fp16_weights or any(node.op_type in QUANTIZED_OPERATORS for node in model.graph.node):
        raise InputError(f"{path} already has reduced precision. Export the fp32 file, with --precision.")
    return model


class OnnxSource(ModelSource):
    """The fp32 ONNX file at `path`, described by its manifest if it has one, or else by `description`."""

    def __init__(self, path: Path, description: ModelDescription, use_onnxruntime: bool = True) -> None:
        self.model = load_fp32_model(path)
        (graph_input,) = get_graph_inputs(self.model)
        dimensions = graph_input.type.tensor_type.shape.dim
        shape = [dimension.dim_value for dimension in dimensions]  # 0 for a dynamic dimension.

        if get_manifest_path(path).exists():
            check_no_description(str(path), description)
            manifest = load_manifest(path)
            self.spec = manifest.model
            self.layout = manifest.layout
            self.ranges = manifest.ranges
        else:
            is_channels_last = shape[3] in IMAGE_CHANNEL_COUNTS and shape[1] not in IMAGE_CHANNEL_COUNTS
            self.layout = "NHWC" if is_channels_last else "NCHW"
            height, width = shape[1:3] if is_channels_last else shape[2:]
            self.spec = build_model_spec(path.stem, description, (width, height) if width and height else None)

        for dimension, expected_size in zip(dimensions[1:], self.spec.input.get_shape(self.layout)[1:]):
            if dimension.dim_value not in (0, expected_size):
                formatted_shape = [size or "any" for size in shape]
                raise InputError(f"{path} has input shape {formatted_shape}, which --size or --colour contradicts.")
            dimension.dim_value = expected_size
        self.evaluator = open_evaluator(self.model, str(path), use_onnxruntime)
        self.input_name = graph_input.name

    def run(self, batch: np.ndarray) -> np.ndarray:
        # The graph's batch size may be fixed at 1.
        return np.concatenate([self.evaluator.run(None, {self.input_name: sample[None]})[0] for sample in batch])

    def to_onnx(self) -> onnx.ModelProto:
        return self.model
