"""Rebuilding an ONNX graph node by node."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgefer.errors import ExportError


def has_subgraphs(graph: onnx.GraphProto) -> bool:
    """Return whether `graph` has a loop or branch node."""
    return any(attribute.HasField("g") for node in graph.node for attribute in node.attribute)


class GraphRewriter:
    """A copy of `model` without nodes. The caller appends each of `original_nodes` to `graph`, with any new nodes.

    Attributes:
        constants: The value of each constant tensor of the original graph, by name.
        added_names: The names of the tensors that `add_constant` and `add_node` created.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = copy.deepcopy(model)
        self.graph = self.model.graph
        self.original_nodes = list(copy.deepcopy(model.graph).node)
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.graph.initializer}
        for node in self.original_nodes:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            elif node.op_type == "Identity" and node.input[0] in self.constants:
                self.constants[node.output[0]] = self.constants[node.input[0]]
        self.added_names: set[str] = set()
        del self.graph.node[:]
        del self.graph.value_info[:]

    def add_constant(self, name: str, value: np.ndarray) -> str:
        """Add the initializer `name` unless it was already added, and return `name`."""
        if name not in self.added_names:
            self.added_names.add(name)
            self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def add_node(self, name: str, op_type: str, inputs: list[str], **attributes: Any) -> str:
        """Append a node with the output `name` unless it was already added, and return `name`."""
        if name not in self.added_names:
            self.added_names.add(name)
            self.graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def build_model(self) -> onnx.ModelProto:
        """Return the model without unused nodes and initializers. Raise `ExportError` if it has subgraphs."""
        if has_subgraphs(self.graph):
            raise ExportError("The model has loops or branches, so its precision cannot be reduced. Use fp32.")
        used_names = {tensor.name for tensor in self.graph.output}
        for index in reversed(range(len(self.graph.node))):
            if used_names.isdisjoint(self.graph.node[index].output):
                del self.graph.node[index]
            else:
                used_names.update(self.graph.node[index].input)
        for tensors in (self.graph.initializer, self.graph.input):
            for index in reversed(range(len(tensors))):
                if tensors[index].name not in used_names:
                    del tensors[index]
        return self.model
