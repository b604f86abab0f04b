"""Reducing the precision of an fp32 TFLite file."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterable

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import qtyping, quantizer, recipe

from edgefer.export.targets.tflite_stem import fold_grey_stem


def finalize_model(content: bytes) -> bytes:
    """Return the TFLite file in `content` with its stem folded and its weights stored inline."""
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
    fold_grey_stem(model)
    # The converter appends the weights after the flatbuffer, which the Edge TPU compiler of 2021 cannot read.
    for buffer in model.buffers:
        if buffer.data is not None:
            buffer.data = np.frombuffer(bytes(buffer.data), np.uint8)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def convert_to_fp16(path: Path) -> bytes:
    """Return the model at `path` with fp16 weights."""
    converter = quantizer.Quantizer(bytearray(path.read_bytes()))
    converter.add_weight_only_config(".*", qtyping.TFLOperationName.ALL_SUPPORTED, 16, algorithm_key="float_casting")
    return bytes(converter.quantize().quantized_model)


def replace_infinities(values: np.ndarray) -> np.ndarray:
    """Replace infinities with 0. Max pooling pads with -inf, which must not widen a range."""
    return np.where(np.isinf(values), np.float32(0), values)


def extend_ranges(ranges: dict[str, Any], content: bytes, samples: Iterable[np.ndarray]) -> None:
    """Widen each tensor's entry in `ranges`, in place, to its extremes when the model in `content` runs `samples`."""
    interpreter = Interpreter(model_content=content, num_threads=1, experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    input_index = interpreter.get_input_details()[0]["index"]
    ranges_by_index = {
        tensor["index"]: ranges[tensor["name"]]
        for tensor in interpreter.get_tensor_details()
        if ranges.get(tensor["name"])
    }
    for bounds in ranges_by_index.values():
        bounds["min"] = replace_infinities(bounds["min"])
        bounds["max"] = replace_infinities(bounds["max"])
    for sample in samples:
        interpreter.set_tensor(input_index, sample)
        interpreter.invoke()
        for index, bounds in ranges_by_index.items():
            values = replace_infinities(interpreter.get_tensor(index))
            bounds["min"] = np.minimum(bounds["min"], values.min())
            bounds["max"] = np.maximum(bounds["max"], values.max())


def quantize_to_int8(path: Path, batches: Iterable[np.ndarray]) -> bytes:
    """Return the model at `path` in int8 from input to output, calibrated on the NHWC `batches`."""
    content = path.read_bytes()
    converter = quantizer.Quantizer(bytearray(content))
    converter.load_quantization_recipe(recipe.static_wi8_ai8())
    # Per-channel FULLY_CONNECTED is newer than the Edge TPU compiler and the runtimes of older boards.
    converter.add_static_config(
        ".*", qtyping.TFLOperationName.FULLY_CONNECTED, 8, 8, weight_granularity=qtyping.QuantGranularity.TENSORWISE
    )
    samples = (sample[None] for batch in batches for sample in batch)
    # The quantizer is slow, and its moving averages clip extremes, so it only lists the tensors that need a range.
    ranges: dict[str, Any] = converter.calibrate({"serving_default": [{"args_0": next(samples)}]}, num_threads=1)
    extend_ranges(ranges, content, samples)
    return bytes(converter.quantize(ranges).quantized_model)
