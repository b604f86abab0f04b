"""Reading the operations of a TFLite file."""

from __future__ import annotations

from typing import Any, NamedTuple

import tflite

WEIGHTED_OPERATORS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


class Tensor(NamedTuple):
    """An input or output of an `Operation`."""

    shape: tuple[int, ...]
    dtype: str
    is_constant: bool
    scale_count: int  # More than 1 means per-channel quantization.


class Operation(NamedTuple):
    """A node of the graph. `name` is its builtin operator, such as "CONV_2D"."""

    name: str
    version: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def get_enum_names(enumeration: Any) -> dict[int, str]:
    """Return the name of each value of a FlatBuffers enumeration."""
    return {value: name for name, value in vars(enumeration).items() if name.isupper()}


def read_operations(content: bytes) -> list[Operation]:
    """Return the operations of the TFLite file in `content`, in execution order."""
    model = tflite.Model.GetRootAs(content)
    graph = model.Subgraphs(0)
    operator_names = get_enum_names(tflite.BuiltinOperator)
    type_names = get_enum_names(tflite.TensorType)

    def read_tensor(index: int) -> Tensor:
        tensor = graph.Tensors(index)
        quantization = tensor.Quantization()
        return Tensor(
            shape=tuple(map(tensor.Shape, range(tensor.ShapeLength()))),
            dtype=type_names.get(tensor.Type(), "UNKNOWN"),
            is_constant=model.Buffers(tensor.Buffer()).DataLength() > 0,
            scale_count=quantization.ScaleLength() if quantization else 0,
        )

    def read_tensors(indices: Any) -> tuple[Tensor, ...]:
        return tuple(read_tensor(index) for index in indices.tolist() if index >= 0)  # -1 is an omitted input.

    def read_operation(index: int) -> Operation:
        operator = graph.Operators(index)
        code = model.OperatorCodes(operator.OpcodeIndex())
        return Operation(
            name=operator_names.get(code.BuiltinCode(), f"BUILTIN_{code.BuiltinCode()}"),
            version=code.Version(),
            inputs=read_tensors(operator.InputsAsNumpy()),
            outputs=read_tensors(operator.OutputsAsNumpy()),
        )

    return [read_operation(index) for index in range(graph.OperatorsLength())]
