"""Building TensorRT plans. Features are detected at run time, since TensorRT 8.5 to 11 each add and remove some."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgefer.engines.tensorrt.library import get_trt_logger, import_tensorrt
from edgefer.engines.tensorrt.plan_cache import get_cache_directory
from edgefer.errors import ExportError
from edgefer.metadata.manifest import Precision
from edgefer.utils.files import write_atomically

WORKSPACE_BYTES = 1 << 30  # A Jetson's GPU uses system memory.
NORMALIZATION_LAYER_TYPES = ("REDUCE", "ELEMENTWISE", "UNARY", "NORMALIZATION", "SCALE")


def build_plan(model: bytes, precision: Precision, batch_sizes: tuple[int, ...], dla_core: int | None) -> bytes:
    """Return a standard plan, which trtexec and DeepStream also read, for an ONNX `model` already in `precision`.

    A model with a dynamic batch gets one profile for each of `batch_sizes`. `dla_core` is None for the GPU.
    Raises `NoAcceleratorError` without TensorRT, and `ExportError` if parsing or building fails.
    """
    trt = import_tensorrt()
    trt_logger = get_trt_logger(trt)
    try:
        builder = trt.Builder(trt_logger)
    except (TypeError, RuntimeError):
        raise ExportError(
            f"TensorRT cannot start: {trt_logger.pop_errors()}. Build on the board that will run the plan."
        ) from None

    is_weakly_typed = needs_weak_typing(trt, dla_core)
    network = builder.create_network(get_network_flags(trt, is_weakly_typed))
    parser = trt.OnnxParser(network, trt_logger)  # It owns the weights, so it must outlive the build.
    if not parser.parse(model):
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise ExportError(f"TensorRT {trt.__version__} cannot parse the model: {errors}. Export it at opset 16.")

    config = create_builder_config(trt, builder)
    if is_weakly_typed:
        set_precision_flags(trt, network, config, precision)
    if dla_core is not None:
        configure_dla(trt, builder, config, dla_core)
    add_batch_profiles(trt, builder, network, config, batch_sizes)

    cache_path = get_timing_cache_path(trt.__version__)
    timing_cache = load_timing_cache(config, cache_path)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise ExportError(f"TensorRT cannot build the plan: {trt_logger.pop_errors()}. Free memory, or try fp32.")
    save_timing_cache(timing_cache, cache_path)
    return bytes(plan)


def needs_weak_typing(trt: Any, dla_core: int | None) -> bool:
    """Return whether builder flags must set the precision. While those exist, a DLA rejects strong typing."""
    has_precision_flags = hasattr(trt.BuilderFlag, "FP16")
    has_strong_typing = hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
    return has_precision_flags and (dla_core is not None or not has_strong_typing)


def get_network_flags(trt: Any, is_weakly_typed: bool) -> int:
    """Return the bit mask for `create_network`. It is 0 in versions where the required mode is the only one."""
    flag = getattr(trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH" if is_weakly_typed else "STRONGLY_TYPED", None)
    return 0 if flag is None else 1 << int(flag)


def create_builder_config(trt: Any, builder: Any) -> Any:
    """Return a builder configuration with the settings that every precision uses."""
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, WORKSPACE_BYTES)
    if trt.__version__.startswith("8."):
        disable_external_tactics(trt, config)
    if hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)  # It is on by default, and rounds fp32 mantissas to 10 bits.
    return config


def disable_external_tactics(trt: Any, config: Any) -> None:
    """Prevent TensorRT 8 from loading cuDNN and cuBLAS. Later versions use only their own kernels."""
    sources = config.get_tactic_sources()
    for name in ("CUBLAS", "CUBLAS_LT", "CUDNN"):
        sources &= ~(1 << int(getattr(trt.TacticSource, name)))
    config.set_tactic_sources(sources)


def set_precision_flags(trt: Any, network: Any, config: Any, precision: Precision) -> None:
    """Enable `precision` for a weakly typed `network`."""
    if precision == "int8":
        config.set_flag(trt.BuilderFlag.INT8)
    elif precision == "fp16":
        config.set_flag(trt.BuilderFlag.FP16)
        pin_normalization_to_fp32(trt, network, config)


def pin_normalization_to_fp32(trt: Any, network: Any, config: Any) -> None:
    """Constrain the layers that the graph computes in fp32, which the FP16 flag would otherwise let TensorRT lower."""
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        if layer.type.name in NORMALIZATION_LAYER_TYPES and layer.get_output(0).dtype == trt.DataType.FLOAT:
            layer.precision = trt.DataType.FLOAT
            layer.set_output_type(0, trt.DataType.FLOAT)


def configure_dla(trt: Any, builder: Any, config: Any, dla_core: int) -> None:
    """Make `dla_core` the default device. Raise `ExportError` if there is no such core."""
    if not 0 <= dla_core < builder.num_DLA_cores:
        raise ExportError(
            f"--dla is {dla_core}, but this GPU and TensorRT have {builder.num_DLA_cores} DLA cores. Change or omit it."
        )
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = dla_core
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK)  # For the casts, and the layers that a DLA does not support.


def add_batch_profiles(trt: Any, builder: Any, network: Any, config: Any, batch_sizes: tuple[int, ...]) -> None:
    """Add one fixed-shape profile for each of `batch_sizes`, unless the batch size of `network` is already fixed."""
    network_input = network.get_input(0)
    batch_dimension, *sample_shape = network_input.shape
    if batch_dimension >= 0:
        return
    for batch_size in batch_sizes:
        profile = builder.create_optimization_profile()
        shape = (batch_size, *sample_shape)
        profile.set_shape(network_input.name, shape, shape, shape)
        if config.add_optimization_profile(profile) < 0:
            raise ExportError(
                f"TensorRT rejected a batch size of {batch_size}: {get_trt_logger(trt).pop_errors()}. "
                "Export the model with a fixed batch size of 1."
            )


def get_timing_cache_path(trt_version: str) -> Path:
    """Return the file that stores the layer timings of TensorRT `trt_version`."""
    return get_cache_directory() / f"tensorrt-{re.sub(r'[^0-9.]', '', trt_version)}.timing"


def load_timing_cache(config: Any, path: Path) -> Any:
    """Attach the timing cache at `path` to `config` and return it. It is empty if the file is missing or unusable."""
    cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    if cache is None or not config.set_timing_cache(cache, False):  # It is corrupt, or from another GPU.
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    return cache


def save_timing_cache(cache: Any, path: Path) -> None:
    """Write `cache` to `path`. Errors are ignored, so that a read-only directory does not discard a finished build."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(bytes(cache.serialize()))
