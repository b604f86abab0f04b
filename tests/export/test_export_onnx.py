"""Export without PyTorch: bundled models and existing ONNX files."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from edgefer import Analyzer
from edgefer.engines.base import EngineOptions
from edgefer.engines.onnxruntime import open_session
from edgefer.errors import InputError, OutputError
from edgefer.export.config import ExportConfig, resolve_export_job
from edgefer.export.exporter import export_model
from edgefer.export.loaders.onnx import get_opset
from edgefer.export.targets import onnx as onnx_target
from edgefer.metadata.artifacts import BUNDLED_MODELS, WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import get_manifest_path, load_manifest
from edgefer.metadata.recipe import ModelDescription
from support.fakes import gpu
from support.helpers import add_default_flags, copy_model


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("model", BUNDLED_MODELS)
def test_bundled_models_export_without_calibration_data(edgefer, model, precision):
    edgefer.assert_success("export", model, "--output", "out.onnx", "--precision", precision)
    manifest = load_manifest(Path("out.onnx"))
    graph = onnx.load("out.onnx")
    assert (manifest.precision, manifest.verification.status) == (precision, "verified")
    assert manifest.model == load_manifest(WEIGHTS_DIRECTORY / f"{model}.tflite").model
    onnx.checker.check_model(graph, full_check=True)
    assert get_opset(graph) <= 16

    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.graph.initializer}
    convolutions = [node for node in graph.graph.node if node.op_type == "Conv"]
    if precision == "fp16":
        assert {constants[node.input[1]].dtype.name for node in convolutions} == {"float16"}
    if precision == "int8":
        dequantized = {node.output[0]: node for node in graph.graph.node if node.op_type == "DequantizeLinear"}
        assert all(name in dequantized for node in convolutions for name in node.input[:2])
        assert all(constants[node.input[2]].dtype == np.float32 for node in convolutions)
        zero_points = [constants[node.input[2]] for node in dequantized.values()]
        assert all(zero_point.dtype == np.int8 and not zero_point.any() for zero_point in zero_points)


def test_bundled_int8_export_does_not_require_pytorch():
    script = "import sys, edgefer.cli.main; sys.modules['torch'] = None; sys.exit(edgefer.cli.main.main())"
    for output in ("nano.onnx", "nano.tflite"):
        subprocess.run(
            [sys.executable, "-c", script, "export", "nano", "--precision", "int8", "--output", output], check=True
        )
    torch_argv = ["export", "nano", "--precision", "fp32", "--output", "float.tflite"]
    assert b".[export]" in subprocess.run([sys.executable, "-c", script, *torch_argv], capture_output=True).stderr


def write_channel_mean_model(path, shape, axes, opset=11):
    """Write a model whose three scores are the means of its three input channels."""
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 3])]
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["m"], axes=axes, keepdims=0),
        helper.make_node("MatMul", ["m", "w"], ["y"]),
    ]
    graph = helper.make_graph(nodes, "means", inputs, outputs, [numpy_helper.from_array(np.eye(3, dtype="f"), "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=7), path)


@pytest.mark.parametrize(("shape", "axes"), [([1, 3, 20, 30], [2, 3]), ([1, 20, 30, 3], [1, 2])], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("colour", ["rgb", "bgr"])
def test_runtime_applies_specified_preprocessing(edgefer, shape, axes, colour):
    write_channel_mean_model("means.onnx", shape, axes)
    flags = ["--labels", "a, b, c", "--colour", colour, "--mean", "0.1,0.2,0.3", "--std", "0.5"]
    edgefer.assert_success("export", "means.onnx", "--output", "out.onnx", *flags)
    with Analyzer("out.onnx") as analyzer:
        probabilities = analyzer.classify(np.full((40, 40, 3), (10, 100, 250), np.uint8))
    levels = np.array((250, 100, 10) if colour == "rgb" else (10, 100, 250))
    weights = np.exp((levels / 255 - [0.1, 0.2, 0.3]) / 0.5)
    assert probabilities == pytest.approx(dict(zip("abc", weights / weights.sum())), abs=1e-4)


def test_flags_override_recipe_settings(edgefer, face_directory, portrait):
    Path("mine").mkdir()
    write_channel_mean_model("mine/means.onnx", [1, 3, "h", "w"], [2, 3])
    Path("mine/recipe.toml").write_text(
        'model = "means.onnx"\n[description]\nlabels = ["a", "b", "c"]\nsize = [30, 20]\ncolour = "rgb"\n'
        f'mean = [0]\nstd = [1]\n[export]\nprecision = "fp16"\ncalibration = "{face_directory}"\n'
    )
    edgefer.assert_success("export", "mine/recipe.toml", "--output", "out.onnx", "--precision", "int8")
    assert load_manifest(Path("out.onnx")).precision == "int8"
    with Analyzer("out.onnx") as analyzer:
        (face,) = analyzer.analyze(portrait)
    assert face.eyes_closed is None
    assert max(face.probabilities, key=face.probabilities.get) == "a"  # Red is the brightest channel of skin.


def test_bundled_recipe_is_found_by_name():
    job = resolve_export_job(ExportConfig(model="nano.toml", output=Path("out.onnx")))
    assert Path(job.model) == WEIGHTS_DIRECTORY / "nano.onnx"


def test_export_model_runs_without_command_line_and_records_equivalent_command(edgefer, capfd):
    write_channel_mean_model("my means.onnx", [1, 3, "h", "w"], [2, 3])
    description = ModelDescription(
        labels=("-a", "b c", "d"), size=(30, 20), colour="bgr", mean=(0.1, 0.2, 0.3), std=(0.5,), crop_scale=1.3
    )
    config = ExportConfig(
        model=Path("my means.onnx"), output=Path("out.onnx"), precision="fp16", description=description
    )
    manifest = export_model(config)
    assert not capfd.readouterr().out
    assert (manifest.precision, manifest.verification.status) == ("fp16", "verified")
    assert load_manifest(config.output) == manifest
    with pytest.raises(OutputError, match="already exists"):
        export_model(config)

    get_manifest_path(config.output).unlink()
    edgefer.assert_success(*shlex.split(manifest.rebuild)[1:])
    assert load_manifest(config.output) == manifest


def test_export_model_rejects_unknown_precision():
    with pytest.raises(InputError, match="precision must be one of fp32, fp16, int8, got 'int4'"):
        export_model(ExportConfig(model="nano", output=Path("out.onnx"), precision="int4"))


def test_plan_progress_is_logged_and_not_printed(monkeypatch, caplog, capfd):
    gpu.install(monkeypatch)
    write_channel_mean_model("means.onnx", [1, 3, 20, 30], [2, 3])
    description = ModelDescription(labels=("a", "b", "c"), colour="rgb", mean=(0.5,), std=(0.5,))
    with caplog.at_level("INFO", "edgefer"):
        export_model(ExportConfig(model="means.onnx", output=Path("out.plan"), description=description))
    assert "Building the plan" in caplog.text
    assert not capfd.readouterr().out


@pytest.mark.parametrize("flags", ["--color gray", "--colour GRAY", "--color grey"])
def test_american_spellings_are_accepted_and_stored_as_grey(edgefer, flags):
    write_channel_mean_model("means.onnx", [1, 1, 3, 30], [1, 3])  # Its scores are the means of its three rows.
    description_flags = f"--labels a,b,c --mean 0.5 --std 0.5 {flags}".split()
    edgefer.assert_success("export", "means.onnx", "--output", "out.onnx", *description_flags)
    assert load_manifest(Path("out.onnx")).model.input.colour == "grey"


DESCRIPTION_FLAGS = "--labels a,b,c --colour rgb --mean 0.5 --std 0.5"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("means.onnx --labels a,b,c", "Specify --colour, --mean, --std"),
        ("means.onnx --labels a,b --colour rgb --mean 0.5 --std 0.5", "has 2 labels"),
        ("means.onnx --labels a,a,b --colour rgb --mean 0.5 --std 0.5", "distinct"),
        (f"means.onnx {DESCRIPTION_FLAGS} --size 64", "contradict"),
        ("means.onnx --labels a,b,c --colour rgb --mean 127 --std 0.5", "Divide"),
        (f"means.onnx {DESCRIPTION_FLAGS} --scores probabilities", "--scores logits"),
        (f"means.onnx {DESCRIPTION_FLAGS} --precision int8", "--calibration"),
        (f"means.onnx {DESCRIPTION_FLAGS} --output out.tflite --precision fp32", "requires a PyTorch model"),
        (f"broken.onnx {DESCRIPTION_FLAGS}", "broken.onnx is not a valid ONNX"),
        ("nano --labels a,b", "has its own metadata"),
        ("nano --output out.bin", "--output must end in"),
        ("nano --output out_edgetpu.tflite --precision fp16", "only int8"),
        ("nano --calibration missing_directory", "missing_directory"),
        ("nano --dla 0", "--dla requires a .plan output"),
        ("nano --min-tpu-share 2", "from 0 to 1, got 2"),
        ("missing.toml", "missing.toml"),
        ("trivet", "There is no model"),
        ("typo.toml", "precison"),
    ],
)
def test_invalid_arguments_print_one_error_and_write_nothing(edgefer, arguments, message):
    write_channel_mean_model("means.onnx", [1, 3, 20, 30], [2, 3])
    Path("broken.onnx").write_bytes(b"no model")
    Path("typo.toml").write_text('model = "nano"\n[export]\nprecison = "int8"\n')
    assert message in edgefer.assert_error("export", *add_default_flags(arguments.split(), ["--output", "out.onnx"]))
    assert len(list(Path().iterdir())) == 3


def test_failed_verification_keeps_existing_output(edgefer, monkeypatch):
    existing = copy_model("nano.onnx", "out.onnx")
    assert "--overwrite" in edgefer.assert_error("export", "nano", "--output", existing)
    quantize_to_int8 = onnx_target.quantize_to_int8
    monkeypatch.setattr(
        onnx_target,
        "quantize_to_int8",
        lambda model, ranges: quantize_to_int8(model, dict.fromkeys(ranges, (0, 0.3))),
    )
    assert "differs from its source" in edgefer.assert_error(
        "export", "nano", "--output", existing, "--precision", "int8", "--overwrite"
    )
    assert load_manifest(existing).precision == "fp32"
    assert len(list(Path().iterdir())) == 2


def test_large_int8_products_do_not_saturate():
    """By default, ONNX Runtime adds pairs of products in 16 bits on an x86-64 CPU without VNNI."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 16]> sums (float[1, 4] x) => (float[1, 2] y)'
        " <float[4, 2] w = {1, 1, 1, 1, 1, 1, 1, 1}> {y = MatMul(x, w)}"
    )
    session = open_session(
        onnx_target.quantize_to_int8(model, {"x": (0, 1)}).SerializeToString(), "sums", EngineOptions()
    )
    np.testing.assert_allclose(session.run(None, {"x": np.ones((1, 4), np.float32)})[0], 4, rtol=0.01)
