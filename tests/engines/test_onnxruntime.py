"""The ONNX Runtime engine: providers, CPU fallback and telemetry."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from onnx import TensorProto

from edgefer import Analyzer
from edgefer.engines.base import EngineOptions
from edgefer.engines.onnxruntime import CPU, CUDA, OrtEngine, import_onnxruntime, list_providers, open_session
from edgefer.errors import EngineError, InputError
from support.fakes import onnx_gpu
from support.identity_model import create_identity_model


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_missing_provider_falls_back_to_cpu_only_if_allowed(monkeypatch, provider):
    monkeypatch.setattr(import_onnxruntime(), "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(EngineError, match="allow-cpu-fallback"):
        Analyzer("nano.onnx", provider=provider)
    with Analyzer("nano.onnx", provider=provider, allow_cpu_fallback=True) as analyzer:
        assert analyzer.networks[0].engine.backend == "onnxruntime-cpu"


def test_listed_provider_that_does_not_start_is_an_error(monkeypatch):
    runtime = import_onnxruntime()
    real_session_type = runtime.InferenceSession
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        runtime,
        "InferenceSession",
        lambda model, *_, **__: real_session_type(model, providers=["CPUExecutionProvider"]),
    )
    with pytest.raises(EngineError, match="did not start"):
        Analyzer("nano.onnx", provider="cuda")


def test_tensorrt_provider_falls_back_to_cuda_only_if_allowed(monkeypatch):
    onnx_gpu.install(monkeypatch)
    with pytest.raises(EngineError, match=r"did not start.*TensorRT, CUDA and cuDNN"):
        Analyzer("nano.onnx", provider="tensorrt")
    with Analyzer("nano.onnx", provider="tensorrt", allow_cpu_fallback=True) as analyzer:
        assert analyzer.networks[0].engine.backend == "onnxruntime-cuda"


@pytest.mark.parametrize(("supported_options", "expected"), [(["use_tf32"], {"use_tf32": "0"}), ([], {})])
def test_tf32_is_disabled_if_the_option_is_supported(monkeypatch, supported_options, expected):
    sessions = onnx_gpu.install(monkeypatch, supported_options)
    Analyzer("nano.onnx", provider="cuda").close()
    assert [session.options for session in sessions] == [expected] * 3


def test_every_cuda_batch_size_is_warmed_up_at_open(monkeypatch):
    sessions = onnx_gpu.install(monkeypatch)
    with Analyzer("trivit.onnx", provider="cuda") as analyzer:
        warmed_up_sizes = [set(session.batch_sizes) for session in sessions]
        for count in range(1, 17):
            assert len(analyzer.networks[0].engine.infer(count)) == count
    assert [set(session.batch_sizes) for session in sessions] == warmed_up_sizes == [{1}, {4}, {16}]
    assert [session.get_inputs()[0].shape[0] for session in sessions] == [1, 4, 16]


def test_layers_unsupported_by_cuda_run_on_cpu_only_if_allowed(edgefer, monkeypatch):
    edgefer.assert_success("export", "nano", "--output", "int8.onnx", "--precision", "int8")
    onnx_gpu.install(monkeypatch)
    with pytest.raises(EngineError, match="some of its layers need the CPU"):
        Analyzer("int8.onnx", provider="cuda")
    Analyzer("int8.onnx", provider="cuda", allow_cpu_fallback=True).close()


def test_provider_without_an_onnx_model_is_rejected():
    with pytest.raises(InputError, match="only ONNX"):
        Analyzer(provider="cuda")


def test_telemetry_is_disabled_before_import():
    script = """
import os, sys
class ImportObserver:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.meta_path.insert(0, ImportObserver())
import edgefer
edgefer.Analyzer("nano.onnx")
"""
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == ["1"]


def write_identity_model(shape, element_type=TensorProto.FLOAT):
    path = Path("identity.onnx")
    path.write_bytes(create_identity_model(shape, element_type))
    return path


@pytest.mark.parametrize(
    ("shape", "element_type", "expected"),
    [
        ([2, 3], TensorProto.FLOAT, "batch size that is 1 or dynamic"),
        ([1, "width"], TensorProto.FLOAT, "fixed image size"),
        ([1, 3], TensorProto.UINT8, "one float input"),
    ],
)
def test_unsupported_input_is_rejected(shape, element_type, expected):
    with pytest.raises(EngineError, match=expected):
        OrtEngine(write_identity_model(shape, element_type), EngineOptions())


@pytest.mark.parametrize(("provider", "device"), [("cpu", "cpu"), ("cuda", "gpu")])
@pytest.mark.parametrize(("batch_dimension", "max_batch"), [(1, 1), ("batch", 16)])
def test_engine_reports_its_device_and_maximum_batch(monkeypatch, provider, device, batch_dimension, max_batch):
    onnx_gpu.install(monkeypatch)
    with closing(OrtEngine(write_identity_model([batch_dimension, 3]), EngineOptions(provider=provider))) as engine:
        assert (engine.device, engine.max_batch) == (device, max_batch)
        assert engine.infer(max_batch).shape == (max_batch, 3)


def test_inference_failure_is_an_engine_error():
    engine = OrtEngine(write_identity_model([1, 3]), EngineOptions())
    engine.close()
    with pytest.raises(EngineError, match="Inference failed"):
        engine.infer(1)


@pytest.mark.parametrize(("provider", "expected"), [("cpu", "Export it again"), ("cuda", "edgefer doctor")])
def test_load_error_remedy_depends_on_the_provider(monkeypatch, provider, expected):
    onnx_gpu.install(monkeypatch)
    with pytest.raises(EngineError, match=expected):
        open_session(b"invalid", "model", EngineOptions(provider=provider))


def test_listed_providers_are_those_in_the_build(monkeypatch):
    monkeypatch.setattr(import_onnxruntime(), "get_available_providers", lambda: [CUDA, CPU])
    assert list_providers() == ["cpu", "cuda"]
