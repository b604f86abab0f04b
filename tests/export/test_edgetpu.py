"""Export for the Edge TPU: the compatibility report, and compilation with a fake compiler."""

import json
import shlex
from pathlib import Path

import pytest

from edgefer.export import parity
from edgefer.export.targets.edgetpu import MAPPED_STATUS
from edgefer.export.targets.edgetpu_compatibility import check_operations, get_unsupported_reason
from edgefer.export.targets.tflite_graph import Operation, Tensor, read_operations
from edgefer.metadata.artifacts import WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import load_manifest
from support.fakes import coral
from support.helpers import read_json_lines

UNMAPPED_STATUS = "Operation is otherwise supported, but not mapped due to some unspecified limitation"


@pytest.mark.parametrize("name", ["nano", "facefinder", "facefollower"])
def test_bundled_models_are_compatible_and_store_weights_inline(name):
    content = (WEIGHTS_DIRECTORY / f"{name}.tflite").read_bytes()
    report = check_operations(content)
    assert report.mapped_count == report.operation_count > 5
    convolutions = [operation for operation in read_operations(content) if operation.name == "CONV_2D"]
    assert all(operation.inputs[1].is_constant for operation in convolutions)


def make_tensor(*shape, dtype="INT8", is_constant=False, scale_count=1):
    return Tensor(shape=shape, dtype=dtype, is_constant=is_constant, scale_count=scale_count)


@pytest.mark.parametrize(
    ("name", "version", "inputs", "output", "reason"),
    [
        ("GELU", 1, [make_tensor(1, 8)], make_tensor(1, 8), "not listed"),
        ("TRANSPOSE_CONV", 4, [make_tensor(1, 8)], make_tensor(1, 8), "newer"),
        ("ADD", 1, [make_tensor(1, 8, dtype="FLOAT32")], make_tensor(1, 8), "8-bit"),
        ("TRANSPOSE", 1, [make_tensor(2, 3, 4, 5)], make_tensor(3, 2, 4, 5), "three dimensions"),
        (
            "FULLY_CONNECTED",
            1,
            [make_tensor(1, 9, 8), make_tensor(4, 8, is_constant=True)],
            make_tensor(1, 9, 4),
            "one vector",
        ),
        (
            "FULLY_CONNECTED",
            1,
            [make_tensor(1, 8), make_tensor(4, 8, is_constant=True, scale_count=4)],
            make_tensor(1, 4),
            "per-channel",
        ),
        ("CONV_2D", 1, [make_tensor(1, 4, 4, 8), make_tensor(1, 1, 1, 8)], make_tensor(1, 4, 4, 1), "not constant"),
        ("SOFTMAX", 1, [make_tensor(1, 20000)], make_tensor(1, 20000), "16,000"),
        (
            "CONCATENATION",
            1,
            [make_tensor(1, 1, 8, is_constant=True), make_tensor(1, 9, 8)],
            make_tensor(1, 10, 8),
            "class token",
        ),
    ],
)
def test_unsupported_reason_names_each_published_limit(name, version, inputs, output, reason):
    assert reason in get_unsupported_reason(
        Operation(name=name, version=version, inputs=tuple(inputs), outputs=(output,))
    )


def test_missing_compiler_writes_int8_file_and_prints_compile_command(edgefer, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        line = edgefer.assert_error("export", "nano", "--output", "ward_edgetpu.tflite")
    assert sorted(path.name for path in Path().iterdir()) == ["ward.tflite", "ward.tflite.json"]
    coral.install_compiler(monkeypatch, tmp_path / "bin", [("CONV_2D", 23, MAPPED_STATUS)])
    coral.install_library(monkeypatch, tmp_path, "gcc", "unplugged")
    edgefer.assert_success(*shlex.split(line.partition("run: edgefer ")[2]))
    manifest = load_manifest(Path("ward_edgetpu.tflite"))
    assert manifest.verification.status == "unverified"
    assert "23 of 23" in manifest.built_with["edgetpu_compiler"]


def test_exported_classifier_runs_on_edge_tpu_with_detectors_on_cpu(edgefer, monkeypatch, tmp_path, video_path):
    coral.install_compiler(
        monkeypatch, tmp_path / "bin", [("CONV_2D", 22, MAPPED_STATUS), ("RESHAPE", 1, UNMAPPED_STATUS)]
    )
    coral.install_library(monkeypatch, tmp_path, "gcc")
    result = edgefer.assert_success("export", "nano", "--output", "engines/ward_edgetpu.tflite")
    compatibility, compiler_summary, *_ = result.stdout.splitlines()
    assert "are listed for the Edge TPU" in compatibility
    assert "1 RESHAPE" in compiler_summary
    assert load_manifest(Path("engines/ward_edgetpu.tflite")).verification.detail.startswith("ran on edgetpu")
    report = edgefer.assert_success(
        "run", "--input", video_path, "--engine", "ward", "--output", "out.jsonl", "--report", "-"
    )
    classifier_backend, *detector_backends = (model["backend"] for model in json.loads(report.stdout)["models"])
    assert (classifier_backend, set(detector_backends)) == ("edgetpu", {"litert"})
    assert read_json_lines("out.jsonl")[-1]["faces"][0]["label"] == "happy"


@pytest.mark.parametrize(
    ("operations", "status", "message"),
    [
        (
            [
                ("LOGISTIC", 1, UNMAPPED_STATUS),
                ("LOGISTIC", 54, "More than one subgraph"),
                ("LOGISTIC", 3, MAPPED_STATUS),
            ],
            0,
            "3 of 58",
        ),
        ([("TRANSPOSE", 9, UNMAPPED_STATUS)], 0, "9 TRANSPOSE"),
        ([], 0, "failed"),
        ([("CONV_2D", 9, MAPPED_STATUS)], 1, "failed"),
    ],
)
def test_failed_or_mostly_unmapped_compilation_writes_nothing(
    edgefer, monkeypatch, tmp_path, operations, status, message
):
    coral.install_compiler(monkeypatch, tmp_path / "bin", operations, status)
    assert message in edgefer.assert_error("export", "nano", "--output", "ward_edgetpu.tflite")
    assert not list(Path().glob("ward*"))


def test_reports_are_printed_on_stdout_when_verification_rejects_compiled_model(edgefer, monkeypatch, tmp_path):
    coral.install_compiler(monkeypatch, tmp_path / "bin", [("CONV_2D", 23, MAPPED_STATUS)])
    coral.install_library(monkeypatch, tmp_path, "gcc")
    monkeypatch.setitem(parity.MAX_RELATIVE_ERROR, "int8", -1)
    result = edgefer("export", "nano", "--output", "ward_edgetpu.tflite")
    assert result.returncode == 1
    assert "differs from its source" in result.stderr
    compatibility, compiler_summary = result.stdout.splitlines()
    assert "are listed for the Edge TPU" in compatibility
    assert "23 of 23" in compiler_summary
