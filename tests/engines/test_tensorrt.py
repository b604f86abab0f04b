"""Building and running plans, on the fake TensorRT and on NVIDIA's real builder."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from edgefer import Analyzer
from edgefer.doctor.engines import check_engine, check_tensorrt
from edgefer.engines.onnxruntime import import_onnxruntime
from edgefer.engines.tensorrt.builder import get_timing_cache_path
from edgefer.errors import EngineError
from edgefer.metadata.artifacts import BUNDLED_MODELS
from edgefer.metadata.manifest import load_manifest
from support.fakes import gpu
from support.helpers import read_json_lines


def get_builder_flags(trt):
    return {flag.name for flag in trt._builds[-1][1]._flags}


@pytest.mark.parametrize("version", gpu.VERSIONS)
def test_exported_plan_matches_onnx_and_releases_resources(edgefer, monkeypatch, video_path, version):
    _, cuda = gpu.install(monkeypatch, version)
    edgefer.assert_success("export", "nano", "--output", "engines/ward.plan")
    manifest = load_manifest(Path("engines/ward.plan"))
    assert (manifest.precision, manifest.verification.status) == ("fp16", "verified")
    assert manifest.built_with["tensorrt"] == version

    edgefer.assert_success(
        "run", "--input", video_path, "--engine", "ward.plan", "--output", "plan.jsonl", "--report", "r.json"
    )
    edgefer.assert_success("run", "--input", video_path, "--engine", "nano.onnx", "--output", "onnx.jsonl")
    for plan_record, onnx_record in zip(read_json_lines("plan.jsonl"), read_json_lines("onnx.jsonl")):
        assert plan_record["faces"][0]["probabilities"] == pytest.approx(
            onnx_record["faces"][0]["probabilities"], abs=0.01
        )
    assert json.loads(Path("r.json").read_text())["models"][0]["backend"] == "tensorrt"
    assert cuda._launch_count >= 30
    assert cuda._count_resources() == 0


@pytest.mark.parametrize(
    ("version", "precision", "flags", "network_flags"),
    [
        ("8.5.2.2", "fp32", set(), 1),
        ("8.5.2.2", "fp16", {"FP16", "OBEY_PRECISION_CONSTRAINTS"}, 1),
        ("8.6.1", "int8", {"INT8"}, 1),
        ("10.3.0", "fp16", set(), 2),
        ("11.4.0.106", "int8", set(), 1),
    ],
)
def test_precision_flags_depend_on_the_version(edgefer, monkeypatch, version, precision, flags, network_flags):
    trt, _ = gpu.install(monkeypatch, version)
    edgefer.assert_success("export", "facefollower", "--output", "f.plan", "--precision", precision)
    assert get_builder_flags(trt) == flags
    assert trt._builds[-1][0]._flags == network_flags


def test_cudnn_and_cublas_tactics_are_disabled_on_tensorrt_8(edgefer, monkeypatch):
    trt, _ = gpu.install(monkeypatch, "8.5.2.2")
    edgefer.assert_success("export", "facefollower", "--output", "f.plan")
    sources = trt._builds[-1][1].get_tactic_sources()
    enabled = {source.name for source in trt.TacticSource if sources >> source & 1}
    assert enabled == {"EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS"}


def test_plans_are_calibrated_verified_and_diagnosed_without_onnxruntime(edgefer, monkeypatch, face_directory):
    trt, _ = gpu.install(monkeypatch)
    onnxruntime = import_onnxruntime()
    monkeypatch.setattr(gpu, "open_session", lambda model, *_: onnxruntime.InferenceSession(model))
    monkeypatch.setattr(
        "edgefer.engines.onnxruntime.import_onnxruntime", lambda: pytest.fail("ONNX Runtime was loaded")
    )
    edgefer.assert_success(
        "export", "nano", "--output", "n.plan", "--precision", "int8", "--calibration", face_directory
    )
    assert load_manifest(Path("n.plan")).verification.status == "verified"
    assert [finding.status for finding in check_tensorrt(True) + check_engine(Path("n.plan"))] == ["ok", "ok"]

    compute = trt.ICudaEngine._compute
    monkeypatch.setattr(trt.ICudaEngine, "_compute", lambda engine, images: 1.1 * compute(engine, images))
    assert "differs from its source" in edgefer("export", "nano", "--output", "wrong.plan").stderr
    assert not Path("wrong.plan").exists()


def test_finder_runs_as_a_plan(edgefer, monkeypatch, portrait, analyzer):
    gpu.install(monkeypatch)
    edgefer.assert_success("export", "facefinder", "--output", "finder.plan")
    with Analyzer(finder="finder.plan") as gpu_analyzer:
        assert gpu_analyzer.analyze(portrait)[0].box == pytest.approx(analyzer.analyze(portrait)[0].box, abs=4)


def test_incompatible_plan_error_includes_a_working_rebuild_command(edgefer, monkeypatch, video_path):
    gpu.install(monkeypatch, "8.5.2.2")
    edgefer.assert_success("export", "nano", "--output", "my ward.plan", "--precision", "int8")
    _, cuda = gpu.install(monkeypatch, "10.3.0")
    line = edgefer.assert_error("run", "--input", video_path, "--engine", "my ward.plan")
    assert "Version tag does not match" in line
    assert cuda._count_resources() == 0
    edgefer.assert_success(*shlex.split(line.partition("on this machine: edgefer ")[2]))
    assert load_manifest(Path("my ward.plan")).precision == "int8"
    edgefer.assert_success("run", "--input", video_path, "--engine", "my ward.plan")


def test_a_dla_plan_runs_on_its_core_without_a_graph(edgefer, monkeypatch, video_path):
    trt, cuda = gpu.install(monkeypatch, "10.3.0")
    edgefer.assert_success("export", "nano", "--output", "dla.plan", "--dla", "1")
    assert get_builder_flags(trt) >= {"FP16", "GPU_FALLBACK"}
    edgefer.assert_success("run", "--input", video_path, "--engine", "dla.plan")
    assert cuda._launch_count == 0
    result = edgefer("export", "nano", "--output", "other.plan", "--dla", "2")
    assert result.returncode == 1
    assert "2 DLA cores" in result.stderr.splitlines()[-1]


def test_timing_cache_is_reused_unless_incompatible(edgefer, monkeypatch):
    trt, _ = gpu.install(monkeypatch)
    for expected in (b"", b"timed"):
        edgefer.assert_success("export", "facefollower", "--output", "f.plan", "--overwrite")
        assert trt._builds[-1][1]._cache._content == expected
    get_timing_cache_path(trt.__version__).write_bytes(b"another GPU's")
    edgefer.assert_success("export", "facefollower", "--output", "f.plan", "--overwrite")
    assert trt._builds[-1][1]._cache._content == b""


def test_launch_failures_raise_errors(edgefer, monkeypatch, portrait):
    trt, cuda = gpu.install(monkeypatch)
    edgefer.assert_success("export", "nano", "--output", "nano.plan")
    with Analyzer("nano.plan") as analyzer:
        monkeypatch.setattr(cuda, "cudaGraphLaunch", lambda *_: (cuda.cudaError_t.cudaErrorLaunchFailure,))
        with pytest.raises(EngineError, match="cudaErrorLaunchFailure"):
            analyzer.analyze(portrait)
    monkeypatch.setattr(trt.IExecutionContext, "execute_async_v3", lambda *_: False)
    with pytest.raises(EngineError, match="could not run"):
        Analyzer("nano.plan")
    assert cuda._count_resources() == 0


def test_missing_tensorrt_error_includes_remedy(edgefer, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert "install-jetson.sh" in edgefer.assert_error("export", "nano", "--output", "nano.plan")
    assert not list(Path().iterdir())


@pytest.mark.workstation
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("model", BUNDLED_MODELS)
def test_real_builder_accepts_every_bundled_model(edgefer, real_builder, model, precision):
    result = edgefer.assert_success("export", model, "--output", "real.plan", "--precision", precision)
    assert Path("real.plan").read_bytes()[1:4] == b"trt"  # TensorRT's magic number, with no custom header.
    assert load_manifest(Path("real.plan")).verification.status == "unverified"
    assert "Unverified" in result.stdout
