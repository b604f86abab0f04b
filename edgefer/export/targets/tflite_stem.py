"""A faster, bit-identical form of the first convolution of a single-channel int8 model.

Integer kernels multiply four or eight channels per instruction, so a single channel wastes most of their work.
A strided convolution can instead treat each block of stride x stride pixels as one pixel with many channels.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

OPERATORS = schema.BuiltinOperator
OPTIONS = schema.BuiltinOptions
INT8_VERSIONS = {OPERATORS.RESHAPE: 1, OPERATORS.PAD: 2, OPERATORS.SPACE_TO_DEPTH: 2, OPERATORS.CONV_2D: 3}


def can_fold_stem(graph: Any) -> bool:
    """Return whether `graph` starts with an int8 single-channel convolution whose stride divides all its sizes."""
    stem = graph.operators[0]
    if stem.builtinOptionsType != OPTIONS.DepthwiseConv2DOptions:  # The converter's form for one channel.
        return False
    if graph.tensors[stem.inputs[0]].type != schema.TensorType.INT8:
        return False
    options = stem.builtinOptions
    stride = options.strideH
    _, height, width, channel_count = graph.tensors[stem.inputs[0]].shape
    _, kernel_height, kernel_width, _ = graph.tensors[stem.inputs[1]].shape
    is_undilated = options.dilationHFactor == options.dilationWFactor == 1
    is_square = kernel_height == kernel_width and options.strideW == stride
    is_divisible = all(size % stride == 0 for size in (height, width, kernel_height))
    has_symmetric_padding = (kernel_height - stride) % 2 == 0
    return all((channel_count == 1, stride > 1, is_undilated, is_square, is_divisible, has_symmetric_padding))


def register_opcode(model: Any, operator: int) -> int:
    """Return the index of `operator` in the model's operator codes, adding it if it is missing."""
    codes = [code.builtinCode for code in model.operatorCodes]
    if operator not in codes:
        model.operatorCodes.append(schema.OperatorCodeT(operator, None, INT8_VERSIONS[operator], operator))
    return [*codes, operator].index(operator)


def fold_filters(weights: np.ndarray, block_size: int) -> np.ndarray:
    """Rearrange (rows, columns, outputs) over pixels to (outputs, rows, columns, channels) over blocks."""
    size = len(weights) // block_size
    blocks = weights.reshape(size, block_size, size, block_size, -1)
    return blocks.transpose(4, 0, 2, 1, 3).reshape(-1, size, size, block_size**2)


def insert_before_stem(model: Any, stem: Any, operator: int, output_shape: list[int]) -> Any:
    """Insert and return an operator between `stem` and its input. Its output keeps the input's quantization."""
    graph = model.subgraphs[0]
    output = copy.deepcopy(graph.tensors[stem.inputs[0]])
    output.name = f"stem_input_{len(graph.tensors)}".encode()
    output.shape = output_shape
    graph.tensors.append(output)
    inserted = schema.OperatorT(register_opcode(model, operator), [stem.inputs[0]], [len(graph.tensors) - 1])
    stem_index = next(index for index, candidate in enumerate(graph.operators) if candidate is stem)
    graph.operators.insert(stem_index, inserted)
    stem.inputs = [*inserted.outputs, *stem.inputs[1:]]
    return inserted


def add_constant(model: Any, values: np.ndarray) -> int:
    """Add `values` as an int32 tensor, and return its index."""
    tensors = model.subgraphs[0].tensors
    model.buffers.append(schema.BufferT(values.astype(np.int32).ravel().view(np.uint8)))
    name = f"stem_constant_{len(tensors)}".encode()
    tensors.append(schema.TensorT(list(values.shape), schema.TensorType.INT32, len(model.buffers) - 1, name))
    return len(tensors) - 1


def reshape_stem_input(model: Any, stem: Any, shape: list[int]) -> None:
    """Insert a RESHAPE to `shape` before `stem`."""
    reshape = insert_before_stem(model, stem, OPERATORS.RESHAPE, shape)
    reshape.inputs.append(add_constant(model, np.array(shape)))


def pad_stem_input(model: Any, stem: Any, margin: int) -> None:
    """Pad before the blocks are formed. That aligns a 4x4 filter with them, so that it spans 2x2 blocks, not 3x3."""
    batch_size, height, width, _ = model.subgraphs[0].tensors[stem.inputs[0]].shape
    padded_size = [height + 2 * margin, width + 2 * margin]
    # XNNPACK pads with one call per innermost vector, so that vector must be a row and not a single pixel.
    reshape_stem_input(model, stem, [batch_size, 1, height, width])
    pad = insert_before_stem(model, stem, OPERATORS.PAD, [batch_size, 1, *padded_size])
    pad.inputs.append(add_constant(model, np.array([(0, 0), (0, 0), (margin, margin), (margin, margin)])))
    pad.builtinOptionsType = OPTIONS.PadOptions
    pad.builtinOptions = schema.PadOptionsT()
    reshape_stem_input(model, stem, [batch_size, *padded_size, 1])


def fold_grey_stem(model: Any) -> None:
    """Rewrite the first convolution in place, if `can_fold_stem` allows it."""
    graph = model.subgraphs[0]
    if not can_fold_stem(graph):
        return
    stem = graph.operators[0]
    options = stem.builtinOptions
    block_size = options.strideH
    filters = graph.tensors[stem.inputs[1]]
    if options.padding == schema.Padding.SAME and (margin := (filters.shape[1] - block_size) // 2):
        pad_stem_input(model, stem, margin)

    batch_size, height, width, _ = graph.tensors[stem.inputs[0]].shape
    folded_shape = [batch_size, height // block_size, width // block_size, block_size**2]
    space_to_depth = insert_before_stem(model, stem, OPERATORS.SPACE_TO_DEPTH, folded_shape)
    space_to_depth.builtinOptionsType = OPTIONS.SpaceToDepthOptions
    space_to_depth.builtinOptions = schema.SpaceToDepthOptionsT(block_size)

    filter_buffer = model.buffers[filters.buffer]
    weights = fold_filters(np.frombuffer(bytes(filter_buffer.data), np.uint8).reshape(filters.shape[1:]), block_size)
    filter_buffer.data = weights.flatten()
    filters.shape = weights.shape
    filters.quantization.quantizedDimension = 0
    stem.opcodeIndex = register_opcode(model, OPERATORS.CONV_2D)
    stem.builtinOptionsType = OPTIONS.Conv2DOptions
    stem.builtinOptions = schema.Conv2DOptionsT(
        padding=schema.Padding.VALID, strideW=1, strideH=1, fusedActivationFunction=options.fusedActivationFunction
    )
