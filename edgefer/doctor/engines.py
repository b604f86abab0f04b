"""Checks that run an inference on each back end, and compare it with the output stored in the model's manifest."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack, closing
from functools import partial
from importlib import util
from pathlib import Path
from typing import Callable, Iterator

from edgefer.doctor.finding import Finding, Status
from edgefer.doctor.isolation import run_isolated
from edgefer.doctor.system import has_coral
from edgefer.engines import edgetpu
from edgefer.engines.base import EngineOptions
from edgefer.engines.discovery import list_built_engines
from edgefer.engines.onnxruntime import list_providers
from edgefer.engines.registry import get_backend
from edgefer.engines.tensorrt.builder import build_plan
from edgefer.engines.tensorrt.cuda import Cuda
from edgefer.engines.tensorrt.library import import_tensorrt
from edgefer.errors import EdgeferError, EngineError, NoAcceleratorError
from edgefer.metadata.artifacts import BUNDLED_MODELS, WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import Manifest, load_manifest
from edgefer.utils import system_info
from edgefer.vision.network import Network
from edgefer.vision.self_test import MAX_PROBE_ERROR, measure_probe_error

TEST_MODEL = "facefollower"  # Small, so its TensorRT plan builds quickly.
REINSTALL_REMEDY = "Reinstall it. On a board, run its installer in deploy/."
ENGINE_REMEDY = "Check the finding for its back end, and export it again."
OFFLINE_CORES_REMEDY = (
    "Its older versions abort while a CPU core is offline. Plans and TFLite files do not need it. "
    "For ONNX files, choose a power mode with every core online (nvpmodel)."
)


def build_model_path(directory: Path, name: str, target: str) -> Path:
    """Return the path in `directory` of the model `name` in the format `target`."""
    return directory / (name + get_backend(target).suffixes[0])


def verify_model(path: Path, manifest: Manifest | None = None, provider: str = "cpu") -> str:
    """Run the self-test of the model at `path`, and return a summary. Raise `EngineError` if it fails."""
    with closing(Network.open(path, manifest or load_manifest(path), EngineOptions(provider=provider))) as network:
        backend = network.engine.backend
        error = measure_probe_error(network)
        if not error <= MAX_PROBE_ERROR:  # NaN fails too.
            raise EngineError(
                f"{path.name} failed its self-test on {backend}: the output error is {error:.0%}. "
                "Reinstall that back end, and export the model again."
            )
        return f"{network.spec.name} passed its self-test on {backend} (output error {error:.1%})."


def verify_tensorrt() -> str:
    """Build a plan and run its self-test. Return a summary, or raise `EngineError`."""
    version = import_tensorrt().__version__
    with ExitStack() as resources:
        Cuda(resources)  # Detect a missing GPU before the slow build.
    onnx_path = build_model_path(WEIGHTS_DIRECTORY, TEST_MODEL, "onnx")
    with tempfile.TemporaryDirectory() as directory:
        plan_path = build_model_path(Path(directory), TEST_MODEL, "plan")
        plan_path.write_bytes(build_plan(onnx_path.read_bytes(), "fp32", (1,), None))
        return f"{version}: {verify_model(plan_path, load_manifest(onnx_path))}"


def verify_edge_tpu() -> str:
    """Load the Edge TPU delegate. Return a summary, or raise `EngineError`."""
    edgetpu.probe_device(None)
    return "The delegate loads. To test inference too, pass a compiled model, or put it in engines/."


def run_verification(subject: str, verify: Callable[[], str], requires_accelerator: bool = True) -> Finding:
    """Return the outcome of `verify` as a finding. A missing accelerator is a fault only if `requires_accelerator`."""
    try:
        return Finding(subject=subject, status="ok", detail=verify())
    except EdgeferError as error:
        status: Status = "absent" if isinstance(error, NoAcceleratorError) and not requires_accelerator else "fault"
        return Finding(subject=subject, status=status, detail=str(error))


def check_litert() -> list[Finding]:
    """Test each bundled model on LiteRT."""
    paths = [build_model_path(WEIGHTS_DIRECTORY, name, "tflite") for name in BUNDLED_MODELS]
    return [run_verification("LiteRT", partial(verify_model, path)) for path in paths]


def check_onnxruntime() -> list[Finding]:
    """Test one model on each provider of ONNX Runtime."""
    path = build_model_path(WEIGHTS_DIRECTORY, TEST_MODEL, "onnx")
    return [
        run_verification(
            "ONNX Runtime",
            partial(verify_model, path, provider=provider),
            requires_accelerator=provider != "tensorrt",  # It is listed even if TensorRT is not installed.
        )
        for provider in list_providers()
    ]


def check_tensorrt(is_required: bool) -> list[Finding]:
    """Test TensorRT. If it is missing, that is a fault only if `is_required`."""
    return [run_verification("TensorRT", verify_tensorrt, requires_accelerator=is_required)]


def check_engine(path: Path) -> list[Finding]:
    """Test the engine file at `path`."""
    return [run_verification(str(path), partial(verify_model, path))]


def has_offline_cores() -> bool:
    """Return whether any CPU core is offline, as in a Jetson's low-power modes."""
    online_cores = system_info.read_system_file("sys/devices/system/cpu/online")
    present_cores = system_info.read_system_file("sys/devices/system/cpu/present")
    return online_cores != present_cores


def check_backends() -> Iterator[Finding]:
    """Test each back end. Each loads in a separate subprocess, never in this process."""
    yield from run_isolated("LiteRT", check_litert, REINSTALL_REMEDY)
    if not util.find_spec("onnxruntime"):
        yield Finding(subject="ONNX Runtime", status="absent", detail='For ONNX files, run: pip install ".[onnx]"')
    elif system_info.is_jetson() and has_offline_cores():
        yield from run_isolated("ONNX Runtime", check_onnxruntime, OFFLINE_CORES_REMEDY, crash_status="absent")
    else:
        yield from run_isolated("ONNX Runtime", check_onnxruntime, REINSTALL_REMEDY)
    yield from run_isolated("TensorRT", partial(check_tensorrt, is_required=system_info.is_jetson()), REINSTALL_REMEDY)
    yield run_verification("Edge TPU", verify_edge_tpu, requires_accelerator=has_coral())


def check_engines(paths: list[Path]) -> Iterator[Finding]:
    """Test each of `paths` and each file in ./engines, in separate subprocesses."""
    for path in dict.fromkeys(paths + list_built_engines()):
        yield from run_isolated(str(path), partial(check_engine, path), ENGINE_REMEDY)
