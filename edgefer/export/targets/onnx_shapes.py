"""Replacing an ONNX graph's shape arithmetic with constants.

PyTorch writes each size as a chain of Shape, Gather and Cast nodes. TensorRT 8.5 restricts such shape tensors, and they
prevent fusions.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from edgefer.export.loaders.onnx import get_graph_inputs
from edgefer.export.targets.onnx_rewriter import GraphRewriter, has_subgraphs

MAX_FOLDED_ELEMENTS = 1024  # Anything larger is a weight, which TensorRT folds itself.


class ShapeTrace:
    """The shape of every tensor, and the value of every tensor that depends only on shapes, at one batch size."""

    def __init__(self, model: onnx.ModelProto, constants: dict[str, np.ndarray], batch_size: int) -> None:
        self.opset_imports = list(model.opset_import)
        self.opsets = {entry.domain: entry.version for entry in model.opset_import}
        self.values: dict[str, np.ndarray] = {}
        self.types: dict[str, onnx.TypeProto] = {}
        for name, value in constants.items():
            self.add_value(name, value)
        graph_input = get_graph_inputs(model)[0]
        tensor_type = graph_input.type.tensor_type
        shape = [batch_size, *(dim.dim_value or None for dim in tensor_type.shape.dim[1:])]
        self.types[graph_input.name] = helper.make_tensor_type_proto(tensor_type.elem_type, shape)
        for node in model.graph.node:
            # A node that ONNX cannot evaluate or infer stays in the graph. The errors can be of any type.
            with suppress(Exception):
                if node.output[0] not in self.types:
                    self.trace_node(node)

    def add_value(self, name: str, value: np.ndarray) -> None:
        """Record the type of tensor `name`, and its `value` if that is small enough to fold."""
        self.types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        if value.size <= MAX_FOLDED_ELEMENTS:
            self.values[name] = value

    def get_shape(self, name: str) -> tuple[int, ...] | None:
        """Return the shape of tensor `name`, or None unless every dimension is known."""
        if name not in self.types or not self.types[name].tensor_type.HasField("shape"):
            return None
        dims = self.types[name].tensor_type.shape.dim
        return tuple(dim.dim_value for dim in dims) if all(dim.HasField("dim_value") for dim in dims) else None

    def trace_node(self, node: onnx.NodeProto) -> None:
        """Evaluate `node` if all its inputs are known; otherwise, infer the types of its outputs."""
        names = [name for name in node.input if name]
        feeds = {name: self.values[name] for name in names if name in self.values}
        if node.op_type == "Shape" and (shape := self.get_shape(names[0])) is not None:
            feeds = {names[0]: np.broadcast_to(np.float32(0), shape)}
        if set(feeds) == set(names) and not node.op_type.startswith("Random"):
            graph = helper.make_graph([node], "node", [], [])
            results = ReferenceEvaluator(graph, opsets=self.opsets).run(list(node.output), feeds)
            for name, value in zip(node.output, results):
                self.add_value(name, np.asarray(value))
            return
        schema = onnx.defs.get_schema(node.op_type, self.opsets[node.domain], node.domain)
        types = {name: self.types[name] for name in names}
        tensors = {name: numpy_helper.from_array(value, name) for name, value in feeds.items()}
        self.types.update(
            onnx.shape_inference.infer_node_outputs(schema, node, types, tensors, opset_imports=self.opset_imports)
        )


def get_common_value(traces: Sequence[ShapeTrace], name: str) -> np.ndarray | None:
    """Return the value of tensor `name` if it is the same at every batch size, or else None."""
    if not all(name in trace.values for trace in traces):
        return None
    value = traces[0].values[name]
    return value if all(np.array_equal(trace.values[name], value) for trace in traces) else None


def get_common_shape(traces: Sequence[ShapeTrace], name: str) -> np.ndarray | None:
    """Return the shape of tensor `name` as a Reshape target, with -1 for the one batch-dependent dimension."""
    shapes = [trace.get_shape(name) for trace in traces]
    if None in shapes:
        return None
    sizes = np.array(shapes, np.int64)
    is_dynamic = (sizes != sizes[0]).any(0)
    return np.where(is_dynamic, -1, sizes[0]) if is_dynamic.sum() <= 1 and sizes.all() else None


def fold_shapes(model: onnx.ModelProto, batch_sizes: Sequence[int]) -> onnx.ModelProto:
    """Return a graph that equals `model` at each of `batch_sizes`. With one size, its input shape is static."""
    if static_batch_size := get_graph_inputs(model)[0].type.tensor_type.shape.dim[0].dim_value:
        batch_sizes = [static_batch_size]
    if has_subgraphs(model.graph):
        return model  # Subgraphs read outer tensors implicitly, so pruning could remove their inputs.
    rewriter = GraphRewriter(model)
    traces = [ShapeTrace(model, rewriter.constants, batch_size) for batch_size in batch_sizes]
    for node in rewriter.original_nodes:
        values = {name: get_common_value(traces, name) for name in node.output}
        constants = {name: value for name, value in values.items() if value is not None}
        if len(constants) == len(values):
            for name, value in constants.items():
                rewriter.add_constant(name, value)
            continue
        if node.op_type == "Reshape" and (shape := get_common_shape(traces, node.output[0])) is not None:
            node.input[1] = rewriter.add_constant(f"{node.output[0]}.shape", shape)
        while node.input and not node.input[-1]:  # Older parsers mistake an omitted last input for a tensor.
            del node.input[-1]
        rewriter.graph.node.append(node)
    folded = rewriter.build_model()
    if len(batch_sizes) == 1:
        for tensor in (get_graph_inputs(folded)[0], *folded.graph.output):
            for dim in tensor.type.tensor_type.shape.dim[:1]:
                dim.dim_value = batch_sizes[0]
    return folded
