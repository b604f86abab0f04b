"""Predicting which operations of a TFLite file an Edge TPU supports, without its compiler.

The prediction follows Coral's published list of operations. Only the compiler's log is authoritative.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from edgefer.export.targets.tflite_graph import WEIGHTED_OPERATORS, Operation, read_operations

# Each listed operator, under the newest version that TensorFlow 2.5 accepts. Compiler 16 is of the same year.
OPERATORS_BY_MAX_VERSION = {
    1: "EXPAND_DIMS PRELU RELU_N1_TO_1 RESHAPE",
    2: "L2_NORMALIZATION QUANTIZE RSQRT SPACE_TO_DEPTH SQUARED_DIFFERENCE SQUEEZE SUM",
    3: "ADD AVERAGE_POOL_2D CONCATENATION LOGISTIC MAX_POOL_2D MEAN PACK PAD REDUCE_MAX REDUCE_MIN RELU RELU6 SOFTMAX "
    "TANH TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM",
    4: "MAXIMUM MINIMUM MUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SPLIT",
    5: "CONV_2D SLICE STRIDED_SLICE SUB TRANSPOSE",
    6: "DEPTHWISE_CONV_2D",
    9: "FULLY_CONNECTED",
}
MAX_VERSIONS = {name: version for version, names in OPERATORS_BY_MAX_VERSION.items() for name in names.split()}
MAX_SOFTMAX_ELEMENTS = 16_000


def get_unsupported_reason(operation: Operation) -> str | None:
    """Return why an Edge TPU cannot run `operation`, as a phrase that follows its name, or None if it can."""
    name = operation.name
    inputs = operation.inputs
    if name not in MAX_VERSIONS:
        return "is not listed"
    if operation.version > MAX_VERSIONS[name]:
        return f"has version {operation.version}, which is newer than the compiler"
    activations = [tensor for tensor in inputs + operation.outputs if not tensor.is_constant]
    if any(tensor.dtype not in ("INT8", "UINT8") for tensor in activations):
        return "is not 8-bit"
    if any(size > 1 for tensor in activations for size in tensor.shape[:-3]):
        return "has more than three dimensions above 1"
    if name in WEIGHTED_OPERATORS and not all(tensor.is_constant for tensor in inputs[1:]):
        return "has weights that are not constant"
    output_shape = operation.outputs[0].shape
    if name in ("FULLY_CONNECTED", "SOFTMAX") and any(size > 1 for size in output_shape[:-1]):
        return "operates on more than one vector"
    if name == "SOFTMAX" and output_shape[-1] > MAX_SOFTMAX_ELEMENTS:
        return f"has more than {MAX_SOFTMAX_ELEMENTS:,} elements"
    if name == "FULLY_CONNECTED" and inputs[1].scale_count > 1:
        return "has per-channel weights"
    if name == "CONCATENATION" and any(tensor.is_constant for tensor in inputs):
        return "has a constant input, such as a class token"
    return None


@dataclass(frozen=True)
class CompatibilityReport:
    """The predicted mapping of a model's operations to an Edge TPU."""

    operation_count: int
    mapped_count: int  # The compiler makes one partition, which ends at the first unsupported operation.
    unsupported_reasons: Counter[str]  # The number of operations for each "OPERATOR reason".

    def format_summary(self) -> str:
        """Return the report as one sentence."""
        if not self.unsupported_reasons:
            return f"All {self.operation_count} operations are listed for the Edge TPU."
        reasons = "; ".join(f"{reason} ({count}x)" for reason, count in self.unsupported_reasons.items())
        return (
            f"Only the first {self.mapped_count} of {self.operation_count} operations would run on the Edge TPU: "
            f"{reasons}."
        )


def check_operations(content: bytes) -> CompatibilityReport:
    """Return the compatibility report for the TFLite file in `content`."""
    operations = read_operations(content)
    reasons_by_index = {
        index: f"{operation.name} {reason}"
        for index, operation in enumerate(operations)
        if (reason := get_unsupported_reason(operation))
    }
    return CompatibilityReport(
        operation_count=len(operations),
        mapped_count=min(reasons_by_index, default=len(operations)),
        unsupported_reasons=Counter(reasons_by_index.values()),
    )
