"""Encoding precision in an ONNX graph, the only method that TensorRT 8.5 to 11 all support."""

from __future__ import annotations

import copy
from typing import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgefer.export.loaders.onnx import get_graph_inputs, get_opset
from edgefer.export.onnx_evaluator import open_evaluator
from edgefer.export.targets.onnx_rewriter import GraphRewriter
from edgefer.metadata.manifest import Precision, Ranges

WEIGHTED_OPERATORS = {"Conv", "Gemm", "MatMul"}
# These run in fp16 if their inputs do. The operators of a normalization are excluded, so that it stays fp32.
FP16_SAFE_OPERATORS = {
    *("Add", "Mul", "Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softmax", "Resize"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Concat", "Split", "Slice", "Gather", "Identity"),
    *("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"),
}
PER_CHANNEL_OPSET = 13
FP16_MAX = 65504
INT8_MAX = 127


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` in fp16, except for its inputs, its outputs and normalizations, whose variance would overflow."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    rewriter = GraphRewriter(model)
    typed_tensors = (*inferred.input, *inferred.value_info, *inferred.output)
    float_names = {tensor.name for tensor in typed_tensors if tensor.type.tensor_type.elem_type == TensorProto.FLOAT}
    float_names |= {name for name, value in rewriter.constants.items() if value.dtype == np.float32}
    converted_names: set[str] = set()  # The tensors that a node now produces in fp16.

    def cast_to_fp16(name: str) -> str:
        fp16_name = f"{name}.fp16"
        if name in rewriter.constants:
            value = rewriter.constants[name].clip(-FP16_MAX, FP16_MAX)
            return rewriter.add_constant(fp16_name, np.asarray(value, np.float16))
        if name in converted_names:
            return fp16_name
        return rewriter.add_node(fp16_name, "Cast", [name], to=TensorProto.FLOAT16)

    def should_convert(node: onnx.NodeProto, float_inputs: list[str]) -> bool:
        if node.op_type in WEIGHTED_OPERATORS:
            return bool(float_inputs) and float_names.issuperset(filter(None, node.input))
        is_square = node.op_type == "Mul" and node.input[0] == node.input[1]
        if node.op_type not in FP16_SAFE_OPERATORS or is_square:
            return False
        activations = [name for name in float_inputs if name not in rewriter.constants]
        return bool(activations) and converted_names.issuperset(activations)

    for node in rewriter.original_nodes:
        data_inputs = node.input[:1] if node.op_type == "Resize" else node.input  # Resize's scales must be fp32.
        float_inputs = [name for name in data_inputs if name in float_names]
        if not should_convert(node, float_inputs):
            rewriter.graph.node.append(node)
            continue
        float_outputs = [name for name in node.output if name in float_names or name == node.output[0]]
        node.input[:] = [cast_to_fp16(name) if name in float_inputs else name for name in node.input]
        node.output[:] = [f"{name}.fp16" if name in float_outputs else name for name in node.output]
        rewriter.graph.node.append(node)
        converted_names.update(float_outputs)
        for name in float_outputs:  # For consumers that stay fp32. Unused casts are pruned.
            rewriter.add_node(name, "Cast", [f"{name}.fp16"], to=TensorProto.FLOAT)
    return rewriter.build_model()


def list_quantized_activations(model: onnx.ModelProto) -> list[str]:
    """Return the names of the non-constant inputs of the weighted operators, without duplicates."""
    rewriter = GraphRewriter(model)
    names = [name for node in rewriter.original_nodes if node.op_type in WEIGHTED_OPERATORS for name in node.input[:2]]
    return [name for name in dict.fromkeys(names) if name not in rewriter.constants]


def measure_ranges(model: onnx.ModelProto, batches: Iterable[np.ndarray], use_onnxruntime: bool = True) -> Ranges:
    """Return the minimum and maximum, over `batches`, of each activation that int8 quantizes."""
    names = list_quantized_activations(model)
    if not names:
        return {}
    instrumented = copy.deepcopy(model)
    del instrumented.graph.output[:]
    instrumented.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names)
    evaluator = open_evaluator(instrumented, "the model", use_onnxruntime)
    input_name = get_graph_inputs(model)[0].name
    minima = np.full(len(names), np.inf)
    maxima = np.full(len(names), -np.inf)
    for batch in batches:
        for sample in batch:
            activations = evaluator.run(names, {input_name: sample[None]})
            minima = np.minimum(minima, [values.min() for values in activations])
            maxima = np.maximum(maxima, [values.max() for values in activations])
    return dict(zip(names, zip(minima.tolist(), maxima.tolist())))


def get_output_channel_axis(node: onnx.NodeProto, weights: np.ndarray) -> int:
    """Return the axis of `weights` that indexes the output channels of `node`."""
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    return 0 if node.op_type == "Conv" or is_transposed else weights.ndim - 1


def quantize_to_int8(model: onnx.ModelProto, ranges: Ranges) -> onnx.ModelProto:
    """Return `model` with symmetric Q/DQ pairs: per channel on weights, and from `ranges` on activations.

    Biases stay fp32, because TensorRT rejects int32 ones.
    """
    if get_opset(model) < PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    rewriter = GraphRewriter(model)

    def add_qdq_pair(name: str, max_magnitude: np.ndarray, **attributes: int) -> str:
        scale_value = np.asarray(np.maximum(max_magnitude, 1e-6) / INT8_MAX, np.float32)
        scale = rewriter.add_constant(f"{name}.scale", scale_value)
        zero_point = rewriter.add_constant(f"{name}.zero", np.zeros(max_magnitude.shape, np.int8))
        quantized = rewriter.add_node(f"{name}.q", "QuantizeLinear", [name, scale, zero_point], **attributes)
        return rewriter.add_node(f"{name}.dq", "DequantizeLinear", [quantized, scale, zero_point], **attributes)

    for node_index, node in enumerate(rewriter.original_nodes):
        is_weighted = node.op_type in WEIGHTED_OPERATORS
        for input_index, name in enumerate(node.input[:2]):
            # A residual Add reads the int8 tensor too, so that TensorRT fuses it into the convolution.
            is_quantized_residual = node.op_type == "Add" and f"{name}.dq" in rewriter.added_names
            if is_weighted and name in rewriter.constants:
                weights = rewriter.constants[name]
                axis = get_output_channel_axis(node, weights)
                max_magnitudes = np.abs(np.moveaxis(weights, axis, 0)).reshape(weights.shape[axis], -1).max(1)
                # Each node gets a copy, because TensorRT 8 cannot share a weight's QuantizeLinear.
                copy_name = rewriter.add_constant(f"{name}.{node_index}", weights)
                node.input[input_index] = add_qdq_pair(copy_name, max_magnitudes, axis=axis)
            elif is_weighted or is_quantized_residual:
                node.input[input_index] = add_qdq_pair(name, np.asarray(np.abs(ranges[name]).max()))
        rewriter.graph.node.append(node)
    return rewriter.build_model()


def lower_precision(model: onnx.ModelProto, precision: Precision, ranges: Ranges) -> onnx.ModelProto:
    """Convert the fp32 `model` to `precision`. Only int8 reads `ranges`."""
    if precision == "int8":
        return quantize_to_int8(model, ranges)
    return convert_to_fp16(model) if precision == "fp16" else model
