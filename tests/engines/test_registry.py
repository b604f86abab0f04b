"""Selecting a file and a back end from a model's name."""

from dataclasses import replace
from pathlib import Path

import pytest

from edgefer import Analyzer
from edgefer.engines import registry
from edgefer.engines.base import EngineOptions
from edgefer.engines.discovery import list_built_engines, locate_model
from edgefer.engines.registry import find_backend, get_backend, open_engine
from edgefer.errors import EngineError
from edgefer.metadata.artifacts import WEIGHTS_DIRECTORY
from support.helpers import copy_model


@pytest.mark.parametrize("content", [b"", b"not a model" * 50])
@pytest.mark.parametrize("suffix", ["tflite", "onnx"])
def test_invalid_model_content_error_names_the_file(edgefer, video_path, suffix, content):
    path = copy_model(f"nano.{suffix}", f"ward.{suffix}", content)
    assert path.name in edgefer.assert_error("run", "--input", video_path, "--engine", path)


@pytest.mark.parametrize(
    ("engine", "message"),
    [("ward.plan", "edgefer export"), ("facefinder", "is a face finder"), ("nano.pt", "Convert it first")],
)
def test_unusable_engine_argument_error_includes_remedy(edgefer, video_path, engine, message):
    assert message in edgefer.assert_error("run", "--input", video_path, "--engine", engine)


def test_names_are_resolved_in_the_engines_directory():
    built = copy_model("nano.onnx", "engines/ward.onnx")
    assert locate_model("ward") == locate_model("ward.onnx") == built
    assert locate_model("nano") == WEIGHTS_DIRECTORY / "nano.tflite"
    copy_model("nano.tflite", "engines/ward.tflite")
    with pytest.raises(EngineError, match="Specify one of these files"):
        locate_model("ward")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a.tflite", "tflite"),
        ("a_edgetpu.tflite", "edgetpu"),
        ("A.ONNX", "onnx"),
        ("a.plan", "plan"),
        ("a.engine", "plan"),
    ],
)
def test_longest_matching_suffix_selects_the_backend(name, expected):
    assert find_backend(Path(name)) is get_backend(expected)


def test_unknown_suffix_error_lists_the_supported_ones():
    with pytest.raises(EngineError, match=r"not an engine file \(\.tflite, \.onnx, "):
        open_engine(Path("a.onnx.json"), EngineOptions())


def test_one_entry_registers_a_backend(monkeypatch, portrait):
    backend = replace(get_backend("tflite"), target="custom", suffixes=(".custom",))
    monkeypatch.setattr(registry, "BACKENDS", (*registry.BACKENDS, backend))
    path = copy_model("nano.tflite", "engines/ward.custom")
    assert list_built_engines() == [path]
    with Analyzer("ward") as analyzer:
        assert [face.label for face in analyzer.analyze(portrait)] == ["happy"]


def test_architecture_without_weights_error_names_the_train_command():
    with pytest.raises(EngineError, match="edgefer train"):
        locate_model("resnet18")
