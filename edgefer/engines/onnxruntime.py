"""ONNX files through ONNX Runtime, on the CPU or with its CUDA or TensorRT provider."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from edgefer.engines.base import GPU_BATCHES, MAX_BATCH, Device, EngineOptions, TensorSpec
from edgefer.errors import EngineError, NoAcceleratorError
from edgefer.utils.extras import require_extra
from edgefer.utils.stdio import filter_native_stderr, suppress_thread_stdout

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
# The TensorRT provider passes unsupported nodes to the CUDA provider.
PROVIDER_CHAINS = {"cpu": [CPU], "cuda": [CUDA], "tensorrt": [TENSORRT, CUDA]}
REQUIRED_LIBRARIES = {CUDA: "CUDA and cuDNN", TENSORRT: "TensorRT, CUDA and cuDNN"}
LOG_SEVERITY_FATAL = 4
ORT_LOG_LINE = rb"\[[VIWEF]:onnxruntime|^onnxruntime "


def import_onnxruntime() -> Any:
    """Return the `onnxruntime` module, with its telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read at import. Recent wheels send telemetry by default.
    with require_extra("onnx", "An ONNX model"), filter_native_stderr(ORT_LOG_LINE):
        import onnxruntime
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def list_providers() -> list[str]:
    """Return the values of `EngineOptions.provider` that this build of ONNX Runtime includes."""
    available = import_onnxruntime().get_available_providers()
    return [name for name, chain in PROVIDER_CHAINS.items() if chain[0] in available]


def create_session(model: bytes | str, session_options: Any, providers: dict[str, dict[str, str]]) -> Any:
    """Return a session that never changes provider. `providers` maps each provider's name to its options."""
    session_options.log_severity_level = LOG_SEVERITY_FATAL
    # A failing provider prints on stdout, which may be carrying results.
    with suppress_thread_stdout(), filter_native_stderr(ORT_LOG_LINE):
        session = import_onnxruntime().InferenceSession(
            model, session_options, list(providers), list(providers.values()), enable_fallback=False
        )
    session.disable_fallback()
    return session


def probe_provider(provider: str) -> dict[str, str]:
    """Start `provider` on a sample model, and return the options to use. Raise `NoAcceleratorError` if it fails.

    The test is necessary because onnxruntime-gpu lists providers whose libraries are not installed.
    """
    if provider == CPU:
        return {}
    runtime = import_onnxruntime()
    if provider not in runtime.get_available_providers():
        raise NoAcceleratorError(
            f"this ONNX Runtime has no {provider}. Install the onnxruntime-gpu wheel built for this machine"
        )
    sample_model = import_module("onnxruntime.datasets").get_example("sigmoid.onnx")
    try:
        session = create_session(sample_model, runtime.SessionOptions(), {provider: {}})
        supported_options = session.get_provider_options()[provider]
    except Exception:  # ONNX Runtime's errors have no narrower base class.
        raise NoAcceleratorError(
            f"{provider} did not start. It needs a GPU, and {REQUIRED_LIBRARIES[provider]} in the versions that "
            f"ONNX Runtime {runtime.__version__} was built for. Install them"
        ) from None
    return {"use_tf32": "0"} if "use_tf32" in supported_options else {}  # TF32 rounds the mantissa to 10 bits.


def choose_providers(model_name: str, options: EngineOptions) -> dict[str, dict[str, str]]:
    """Return the options of each provider to use, in order of priority.

    Raises `NoAcceleratorError` if a required one does not start, unless `options.allow_cpu_fallback` is set.
    """
    providers = {}
    for provider in PROVIDER_CHAINS[options.provider]:
        try:
            providers[provider] = probe_provider(provider)
        except NoAcceleratorError as error:
            if not options.allow_cpu_fallback:
                raise NoAcceleratorError(f"Cannot run {model_name}: {error}, or pass --allow-cpu-fallback.") from None
    return providers or {CPU: {}}


def open_session(
    model: bytes, model_name: str, options: EngineOptions, fixed_sizes: dict[str, int] | None = None
) -> Any:
    """Return a session for `model`, with its named dimensions set to `fixed_sizes`. Raise `EngineError` on failure."""
    providers = choose_providers(model_name, options)
    session_options = import_onnxruntime().SessionOptions()
    session_options.intra_op_num_threads = options.threads
    # Spinning between frames wastes power.
    session_options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Without VNNI, int8 sums would saturate.
    session_options.add_session_config_entry("session.x64quantprecision", "1")
    if options.provider != "cpu" and not options.allow_cpu_fallback:
        session_options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for dimension, size in (fixed_sizes or {}).items():
        session_options.add_free_dimension_override_by_name(dimension, size)
    try:
        return create_session(model, session_options, providers)
    except Exception as error:
        if "fallback to CPU EP has been explicitly disabled" in str(error):
            raise EngineError(
                f"Cannot run {model_name} on {options.provider} alone: some of its layers need the CPU. "
                "Export it with --precision fp16 or fp32, or pass --allow-cpu-fallback."
            ) from None
        remedy = "Export it again." if options.provider == "cpu" else "Run `edgefer doctor`."
        raise EngineError(f"ONNX Runtime cannot load {model_name} on {options.provider}: {error}. {remedy}") from None


def get_validated_input(session: Any, path: Path) -> Any:
    """Return the only input of `session`. Raise `EngineError` if its tensors have an unsupported type or shape."""
    inputs = session.get_inputs()
    if [tensor.type for tensor in inputs + session.get_outputs()] != ["tensor(float)"] * 2:
        raise EngineError(f"{path} must have one float input and one float output. Export it again.")
    batch_size, *sample_shape = inputs[0].shape
    has_fixed_sample_shape = all(isinstance(size, int) for size in sample_shape)
    if not has_fixed_sample_shape or (isinstance(batch_size, int) and batch_size != 1):
        raise EngineError(
            f"{path} must have a fixed image size, and a batch size that is 1 or dynamic, got {inputs[0].shape}. "
            "Export it again."
        )
    return inputs[0]


class OrtEngine:
    """An `Engine` for the ONNX file at `path`. Raises `EngineError` if the model or its provider does not load.

    On a GPU, each batch size has its own session, which is warmed up before the first frame. A new size would otherwise
    stall a frame for up to seconds, and a dynamic size leaves shape arithmetic on the CPU.
    """

    def __init__(self, path: Path, options: EngineOptions) -> None:
        self.path = path
        model = path.read_bytes()
        cpu_session = open_session(model, str(path), EngineOptions(threads=options.threads))
        model_input = get_validated_input(cpu_session, path)
        batch_dimension, *sample_shape = model_input.shape
        # The TensorRT provider builds an engine for each batch size, which takes minutes on a board.
        self.max_batch = 1 if batch_dimension == 1 or options.provider == "tensorrt" else MAX_BATCH
        self._input_name = model_input.name
        self._buffer = np.zeros((self.max_batch, *sample_shape), np.float32)
        self._sessions: dict[int, Any] = {}  # By batch size, in ascending order.
        if options.provider == "cpu":
            self._sessions = dict.fromkeys(range(1, self.max_batch + 1), cpu_session)
        else:
            self._open_gpu_sessions(model, batch_dimension, options)
        provider = self._sessions[1].get_providers()[0]
        self.backend = "onnxruntime-" + provider.replace("ExecutionProvider", "").lower()
        self.device: Device = "cpu" if provider == CPU else "gpu"
        self.input = TensorSpec(shape=tuple(sample_shape), dtype=self._buffer.dtype)
        self.output = TensorSpec(shape=self.infer(1).shape[1:], dtype=self._buffer.dtype)

    def _open_gpu_sessions(self, model: bytes, batch_dimension: int | str | None, options: EngineOptions) -> None:
        for batch_size in GPU_BATCHES:
            if batch_size <= self.max_batch:
                fixed_sizes = {batch_dimension: batch_size} if isinstance(batch_dimension, str) else None
                self._sessions[batch_size] = open_session(model, str(self.path), options, fixed_sizes)
        with filter_native_stderr(ORT_LOG_LINE):  # Each cuDNN algorithm that it rejects is logged as an error.
            for batch_size in self._sessions:
                self.infer(batch_size)

    def get_input_buffer(self) -> np.ndarray:
        return self._buffer

    def infer(self, count: int) -> np.ndarray:
        try:
            size = next(size for size in self._sessions if size >= count)
            outputs: np.ndarray = self._sessions[size].run(None, {self._input_name: self._buffer[:size]})[0]
        except Exception as error:
            raise EngineError(f"Inference failed for {self.path}: {error}. Run `edgefer doctor`.") from None
        return outputs[:count]

    def close(self) -> None:
        self._sessions = {}
