"""Loading and validating manifests."""

import json

import pytest
from msgspec.structs import asdict

from edgefer.errors import EngineError
from edgefer.metadata.artifacts import WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import ModelSpec, get_manifest_path, load_manifest
from support.helpers import copy_model

SPEC = load_manifest(WEIGHTS_DIRECTORY / "nano.tflite").model


def edit_manifest(path, change):
    manifest = json.loads(get_manifest_path(path).read_text())
    change(manifest)
    get_manifest_path(path).write_text(json.dumps(manifest))


CORRUPTIONS = {
    "no manifest": (lambda path: get_manifest_path(path).unlink(), "needs its manifest"),
    "empty manifest": (lambda path: get_manifest_path(path).write_text(""), "not a valid manifest"),
    "binary manifest": (lambda path: get_manifest_path(path).write_bytes(b"\xff\xfe\x00"), "not a valid manifest"),
    "deeply nested manifest": (
        lambda path: get_manifest_path(path).write_text('{"a":' * 100_000),
        "not a valid manifest",
    ),
    "empty model": (lambda path: path.write_bytes(b""), "corrupt or modified"),
    "truncated model": (lambda path: path.write_bytes(path.read_bytes()[:5000]), "corrupt or modified"),
    "newer format": (lambda path: edit_manifest(path, lambda m: m.update(format_version=99)), "Upgrade"),
    "missing field": (lambda path: edit_manifest(path, lambda m: m["model"]["input"].pop("mean")), "`mean`"),
    "misspelt field": (lambda path: edit_manifest(path, lambda m: m.update(layuot="NHWC")), "layuot"),
    "wrong labels": (lambda path: edit_manifest(path, lambda m: m["model"]["labels"].pop()), "labels call for"),
    "wrong size": (lambda path: edit_manifest(path, lambda m: m["model"]["input"].update(width=64)), "call for"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("suffix", ["tflite", "onnx"])
def test_corrupt_model_or_manifest_error_names_the_file(edgefer, video_path, suffix, corruption):
    path = copy_model(f"nano.{suffix}", f"ward.{suffix}")
    corrupt_file, expected = CORRUPTIONS[corruption]
    corrupt_file(path)
    line = edgefer.assert_error("run", "--input", video_path, "--engine", path)
    assert path.name in line
    assert expected in line


@pytest.mark.parametrize("named_outputs", [("AU04", "AU04"), ("",), ("sad",), ("eyes_closed",)])
def test_ambiguous_output_names_are_rejected(named_outputs):
    with pytest.raises(ValueError, match="named_outputs"):
        ModelSpec(**{**asdict(SPEC), "named_outputs": named_outputs})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"width": 0}, "got 0x48"),
        ({"height": 2049}, "got 48x2049"),
        ({"std": [0.0]}, "std above 0"),
        ({"colour": "rgb"}, "3 of mean"),
        ({"memory": 17}, "got 17"),
        ({"texture": "square", "width": 1}, "got 1x48"),
        ({"centre_stretch": True, "stretch": False}, "centre_stretch"),
        ({"framing": None}, "needs a framing"),
        ({"framing": {"scale": 11, "shift": 0}}, "got 11"),
    ],
)
def test_invalid_preprocessing_is_rejected(changes, expected):
    path = copy_model("nano.tflite", "ward.tflite")
    edit_manifest(path, lambda manifest: manifest["model"]["input"].update({"width": 48, "height": 48, **changes}))
    with pytest.raises(EngineError, match=expected):
        load_manifest(path)
