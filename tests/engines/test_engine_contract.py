"""The tests that every back end must pass. The `gpu` cases run it on real CUDA wherever that exists.

EDGEFER_TEST_PLAN names an exported plan for them, and EDGEFER_TEST_ONNX its source. Otherwise they build nano's.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import lru_cache
from pathlib import Path

import numpy as np
import pytest

from edgefer.engines.base import GPU_BATCHES, EngineOptions
from edgefer.engines.onnxruntime import choose_providers
from edgefer.engines.tensorrt.builder import build_plan
from edgefer.engines.tensorrt.cuda import Cuda
from edgefer.engines.tensorrt.library import import_tensorrt
from edgefer.errors import NoAcceleratorError
from edgefer.export.calibration import load_built_in_samples
from edgefer.export.parity import MAX_RELATIVE_ERROR
from edgefer.metadata.artifacts import WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import load_manifest
from edgefer.vision.network import Network
from support.fakes import coral, gpu, onnx_gpu
from support.helpers import copy_model

BACKEND_VARIANTS = [
    "litert",
    "onnxruntime",
    "onnxruntime-fake",
    "edgetpu-fake",
    *(f"tensorrt-fake-{version}" for version in gpu.VERSIONS),
    *(pytest.param(name, marks=pytest.mark.gpu) for name in ("tensorrt", "onnxruntime-cuda", "onnxruntime-tensorrt")),
]


def open_network(path, provider="cpu"):
    return closing(Network.open(path, load_manifest(path), EngineOptions(provider=provider)))


def call_or_skip(function, *arguments):
    """Return the result of `function`. Skip the test without an accelerator, unless a plan was specified for it."""
    try:
        return function(*arguments)
    except NoAcceleratorError as error:
        if function is Cuda and os.environ.get("EDGEFER_TEST_PLAN"):
            pytest.fail(str(error))
        pytest.skip(str(error))


@pytest.fixture
def cuda():
    with ExitStack() as resources:
        yield call_or_skip(Cuda, resources)


def build_nano_plan():
    return build_plan((WEIGHTS_DIRECTORY / "nano.onnx").read_bytes(), "fp32", GPU_BATCHES, None)


build_real_nano_plan = lru_cache(maxsize=None)(build_nano_plan)


@pytest.fixture
def real_plan_path(cuda):
    call_or_skip(import_tensorrt)
    return Path(os.environ.get("EDGEFER_TEST_PLAN") or copy_model("nano.onnx", "nano.plan", build_real_nano_plan()))


@pytest.fixture(params=BACKEND_VARIANTS)
def network(request, monkeypatch, tmp_path, find_program):
    backend, _, variant = request.param.partition("-")
    path = WEIGHTS_DIRECTORY / "nano.tflite"
    provider = "cpu"
    if backend == "onnxruntime":
        path = WEIGHTS_DIRECTORY / "nano.onnx"
        provider = variant or "cpu"
        if variant == "fake":
            onnx_gpu.install(monkeypatch)
            provider = "cuda"
        call_or_skip(choose_providers, path.name, EngineOptions(provider=provider))
    elif backend == "edgetpu":
        coral.install_library(monkeypatch, tmp_path, find_program("gcc"))
        path = coral.copy_compiled_model("nano")
    elif backend == "tensorrt" and variant:
        gpu.install(monkeypatch, variant.partition("-")[2])
        path = copy_model("nano.onnx", "nano.plan", build_nano_plan())
    elif backend == "tensorrt":
        path = request.getfixturevalue("real_plan_path")
    with open_network(path, provider) as opened:
        assert opened.engine.backend.startswith(backend)
        cpu_or_tpu = {"litert": "cpu", "onnxruntime": "cpu", "edgetpu-fake": "tpu"}
        assert opened.engine.device == cpu_or_tpu.get(request.param, "gpu")
        yield opened


@lru_cache(maxsize=None)
def get_crops(spec):
    return load_built_in_samples(spec).checks[:21]


@pytest.fixture
def crops(network):
    return get_crops(network.spec)


def assert_reference_outputs(network):
    """Batch sizes alternate, since each has its own execution context on a GPU."""
    crops = get_crops(network.spec)
    with open_network(Path(os.environ.get("EDGEFER_TEST_ONNX") or WEIGHTS_DIRECTORY / "nano.onnx")) as reference:
        expected = np.stack(reference.run(crops))
    precision = network.manifest.precision
    scores = slice(network.spec.outputs if network.spec.task == "classify" else None)
    tolerance = MAX_RELATIVE_ERROR[precision] * abs(expected[:, scores]).max()
    for count in (1, 3, 21, 2, 16, 1):
        actual = network.dequantize(np.stack(network.run(crops[-count:])))
        if precision == "int8":  # Single values can have large errors, so each crop's mean error is compared.
            errors = abs(actual - expected[-count:])[:, scores].reshape(count, -1).mean(1)
            np.testing.assert_array_less(errors, tolerance / 2)
        else:
            np.testing.assert_allclose(actual, expected[-count:], 0, tolerance)


def test_buffers_match_tensor_specs(network):
    engine = network.engine
    assert engine.get_input_buffer().shape == (engine.max_batch, *engine.input.shape)
    assert engine.get_input_buffer().dtype == engine.input.dtype
    outputs = engine.infer(1)
    assert (outputs.shape, outputs.dtype) == ((1, *engine.output.shape), engine.output.dtype)


def test_outputs_match_reference_at_every_batch_size(network):
    assert_reference_outputs(network)


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["fake", "real"])
def test_failed_graph_capture_falls_back_to_enqueue(request, monkeypatch, caplog, real):
    if real:
        path = request.getfixturevalue("real_plan_path")
    else:
        gpu.install(monkeypatch)
        path = copy_model("nano.onnx", "nano.plan", build_nano_plan())
    with open_network(path) as network:
        assert network.get_summary()["launch"] == "cuda-graph"
    copy_to_device = Cuda.copy_to_device

    def copy_and_synchronize(cuda, host, device):
        copy_to_device(cuda, host, device)
        cuda.api.cudaStreamSynchronize(cuda.stream)  # This invalidates a capture in progress.

    monkeypatch.setattr(Cuda, "copy_to_device", copy_and_synchronize)
    with open_network(path) as network:
        assert network.get_summary()["launch"] == "enqueue (CUDA graph capture failed)"
        assert_reference_outputs(network)
    assert "cudaErrorStreamCaptureInvalidated" in caplog.text


def test_outputs_are_independent_copies_and_deterministic(network, crops):
    (first,) = network.run(crops[:1])
    expected = first.copy()
    assert not np.array_equal(network.run(crops[1:2])[0], expected)
    np.testing.assert_array_equal(first, expected)
    np.testing.assert_array_equal(network.run(crops[:1])[0], expected)


def test_inference_works_from_another_thread(network, crops):
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(pool.submit(network.run, crops[:2]).result(), network.run(crops[:2]))


def test_close_is_idempotent_and_leaves_outputs_valid(network, crops):
    outputs = network.run(crops[:1])
    expected = np.array(outputs)
    network.close()
    network.close()
    np.testing.assert_array_equal(outputs, expected)


@pytest.mark.gpu
def test_captured_graph_copies_current_values_from_any_thread(cuda):
    source, address = cuda.allocate_buffers((4, 3), np.dtype(np.float32))
    target, _ = cuda.allocate_buffers((4, 3), np.dtype(np.float32))

    def enqueue_copies():
        cuda.copy_to_device(source, address)
        cuda.copy_to_host(address, target)

    launch = cuda.capture_graph(enqueue_copies)

    def launch_and_wait():
        launch()
        cuda.synchronize_stream()

    for value in (1, 2):
        source[...] = value
        with ThreadPoolExecutor(1) as pool:
            pool.submit(launch_and_wait).result()
        assert (target == value).all()


@pytest.mark.gpu
@pytest.mark.parametrize("path", sorted(WEIGHTS_DIRECTORY.glob("*.onnx")), ids=lambda path: path.stem)
def test_onnxruntime_runs_each_bundled_model_on_cuda_alone_in_full_fp32(path):
    call_or_skip(choose_providers, path.name, EngineOptions(provider="cuda"))
    samples = load_built_in_samples(load_manifest(path).model).checks[:5]
    with open_network(path) as cpu_network, open_network(path, "cuda") as gpu_network:
        expected = np.stack(cpu_network.run(samples))
        np.testing.assert_allclose(gpu_network.run(samples), expected, 0, 2e-5 * abs(expected).max())
