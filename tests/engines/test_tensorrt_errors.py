"""Failures of TensorRT and CUDA, on the fakes with a one-node model."""

import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

from edgefer.engines.base import EngineOptions
from edgefer.engines.tensorrt.builder import build_plan, get_timing_cache_path
from edgefer.engines.tensorrt.cuda import Cuda, import_cuda_runtime
from edgefer.engines.tensorrt.engine import TensorRtEngine
from edgefer.engines.tensorrt.library import get_trt_logger
from edgefer.errors import EngineError, ExportError, NoAcceleratorError
from support.fakes import gpu
from support.identity_model import create_identity_model

MODEL = create_identity_model(["batch", 3])


@pytest.fixture
def trt(monkeypatch):
    return gpu.install(monkeypatch)[0]


def open_plan(model=MODEL):
    path = Path("identity.plan")
    path.write_bytes(build_plan(model, "fp32", (1, 4), None))
    return closing(TensorRtEngine(path, EngineOptions()))


@pytest.mark.parametrize(("batch_dimension", "max_batch"), [(1, 1), ("batch", 4)])
def test_every_count_up_to_the_largest_profile_runs(trt, batch_dimension, max_batch):
    with open_plan(create_identity_model([batch_dimension, 3])) as engine:
        assert engine.max_batch == max_batch
        assert not engine.get_input_buffer().any()
        for count in range(1, max_batch + 1):
            engine.get_input_buffer()[:count] = count
            np.testing.assert_array_equal(engine.infer(count), np.full((count, 3), count))


def test_plan_with_non_float_tensors_is_rejected(trt, monkeypatch):
    monkeypatch.setattr(trt.ICudaEngine, "get_tensor_dtype", lambda *_: trt.DataType.HALF)
    with pytest.raises(EngineError, match="one float input"):
        open_plan()


@pytest.mark.parametrize(
    ("class_name", "method_name", "result", "expected"),
    [
        ("OnnxParser", "parse", False, "cannot parse the model: No importer"),
        ("IBuilderConfig", "add_optimization_profile", -1, "rejected a batch size of 1"),
        ("Builder", "build_serialized_network", None, "cannot build the plan"),
        ("Builder", "__init__", "invalid", "cannot start"),  # Python raises TypeError, as pybind11 does.
        ("ICudaEngine", "create_execution_context", None, "could not create a context"),
        ("IExecutionContext", "set_input_shape", False, "could not set the input shape"),
        ("IExecutionContext", "set_tensor_address", False, "could not bind the input"),
    ],
)
def test_each_failed_call_raises_an_error(trt, monkeypatch, class_name, method_name, result, expected):
    monkeypatch.setattr(getattr(trt, class_name), method_name, lambda *_: result)
    with pytest.raises((EngineError, ExportError), match=expected):
        open_plan()


def test_dla_core_must_exist(trt):
    build_plan(MODEL, "fp16", (1,), 0)
    for dla_core in (-1, 2):
        with pytest.raises(ExportError, match=f"--dla is {dla_core}"):
            build_plan(MODEL, "fp16", (1,), dla_core)


def test_timing_cache_is_reused_and_optional(trt):
    for expected in (b"", b"timed"):
        build_plan(MODEL, "fp32", (1,), None)
        assert trt._builds[-1][1]._cache._content == expected
    cache_path = get_timing_cache_path(trt.__version__)
    cache_path.unlink()
    cache_path.parent.rmdir()
    cache_path.parent.touch()  # A file in place of the directory makes every write fail.
    assert build_plan(MODEL, "fp32", (1,), None)


def test_logger_reports_the_last_three_errors_or_else_the_last_warning(trt):
    trt_logger = get_trt_logger(trt)
    trt_logger.log(trt.ILogger.Severity.WARNING, "no driver")
    for message in "abcd":
        trt_logger.log(trt.ILogger.Severity.ERROR, message)
    assert trt_logger.pop_errors() == "b; c; d"
    assert trt_logger.pop_errors() == "no driver"


def test_missing_gpu_is_reported_as_no_accelerator(monkeypatch):
    _, cuda = gpu.install(monkeypatch)
    monkeypatch.setattr(cuda, "cudaGetDeviceCount", lambda: (cuda.cudaError_t.cudaSuccess, 0))
    with ExitStack() as resources, pytest.raises(NoAcceleratorError, match="device count is 0"):
        Cuda(resources)


def test_cuda_runtime_is_imported_from_either_location(monkeypatch):
    runtime = gpu.CudaRuntime()
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", None)
    monkeypatch.setitem(sys.modules, "cuda.cudart", runtime)
    assert import_cuda_runtime() is runtime
    monkeypatch.setitem(sys.modules, "cuda.cudart", None)
    with pytest.raises(NoAcceleratorError, match="need cuda-python"):
        import_cuda_runtime()
