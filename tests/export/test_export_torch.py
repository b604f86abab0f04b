"""Export from each kind of PyTorch model specifier."""

import math
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from edgefer import Analyzer
from edgefer.engines.base import EngineOptions
from edgefer.export.loaders.onnx import get_opset
from edgefer.export.targets.edgetpu_compatibility import check_operations
from edgefer.export.targets.tflite_graph import read_operations
from edgefer.metadata.artifacts import BUNDLED_MODELS, WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import load_manifest
from support.fakes import gpu
from support.helpers import add_default_flags

pytestmark = pytest.mark.workstation

torch = pytest.importorskip("torch")
external_models = pytest.importorskip("support.external_models")

FACTORIES = "support.external_models"
DESCRIPTION_FLAGS = shlex.split("--labels calm,tense,asleep --size 32 --colour rgb --mean 0.5 --std 0.25")
UNIFORM_BGR = (40, 120, 200)


@pytest.fixture(autouse=True)
def hide_edge_tpu_compiler(monkeypatch):
    """An Edge TPU export then stops after writing its int8 file, whatever the machine has installed."""
    monkeypatch.setattr("edgefer.export.targets.edgetpu.COMPILER", "missing/edgetpu_compiler")


def assert_matches_pytorch(path, model, size=(32, 32), tolerance=1e-3):
    """Assert that the artifact at `path` matches `model` on a uniform image, for which resampling is exact."""
    image = (torch.tensor(UNIFORM_BGR[::-1]) / 255 - 0.5).div(0.25).view(1, 3, 1, 1).expand(1, 3, *size[::-1])
    with Analyzer(path) as analyzer, torch.no_grad():
        probabilities = analyzer.classify(np.full((50, 50, 3), UNIFORM_BGR, np.uint8))
        assert list(probabilities.values()) == pytest.approx(model(image).softmax(1)[0].tolist(), abs=tolerance)


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_bundled_files_match_their_checkpoint(name):
    from edgefer.export.calibration import load_built_in_samples
    from edgefer.export.loaders.torch import TorchSource
    from edgefer.export.parity import compare_outputs, compute_reference_outputs
    from edgefer.models.checkpoint import load_checkpoint
    from edgefer.vision.network import Network

    source = TorchSource(*load_checkpoint(WEIGHTS_DIRECTORY / f"{name}.pt"))
    samples = load_built_in_samples(source.spec)
    for suffix in ("tflite", "onnx"):
        network = Network.load(WEIGHTS_DIRECTORY / f"{name}.{suffix}", source.spec.task, EngineOptions())
        assert network.spec == source.spec
        assert compare_outputs(network, compute_reference_outputs(source, samples), samples).status == "verified"


def test_bundled_checkpoint_is_converted_for_new_calibration_or_precision(edgefer, face_directory):
    edgefer.assert_success("export", "facefinder", "--calibration", face_directory, "--output", "finder.tflite")
    assert not check_operations(Path("finder.tflite").read_bytes()).unsupported_reasons
    edgefer.assert_success("export", "nano", "--precision", "fp16", "--output", "half.tflite")
    assert Path("half.tflite").stat().st_size < 0.6 * (WEIGHTS_DIRECTORY / "nano.onnx").stat().st_size


@pytest.mark.parametrize(
    ("channel_count", "kernel_size", "stride", "padding", "is_foldable"),
    [(1, 4, 4, 0, True), (1, 4, 2, 1, True), (1, 4, 2, 0, True), (1, 9, 3, 3, True), (1, 3, 2, 0, False),
     (2, 4, 2, 1, False)],
)  # fmt: skip
def test_stem_folding_is_bit_exact(channel_count, kernel_size, stride, padding, is_foldable):
    import litert_torch

    from edgefer.engines.registry import open_engine
    from edgefer.export.targets.tflite import finalize_model, quantize_to_int8

    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(channel_count, 6, kernel_size, stride, padding, groups=channel_count)
    stem = litert_torch.to_channel_last_io(torch.nn.Sequential(convolution, torch.nn.ReLU()), [0], [0]).eval()
    images = torch.rand(4, 12, 24, channel_count) - 0.3
    path = Path("stem.tflite")
    litert_torch.convert(stem, (images[:1],)).export(str(path))
    quantized = quantize_to_int8(path, [images.numpy()])
    finalized = finalize_model(quantized)
    outputs = []
    for content in (quantized, finalized):
        path.write_bytes(content)
        engine = open_engine(path, EngineOptions())
        engine.get_input_buffer()[:] = np.random.default_rng(0).integers(-128, 128, engine.input.shape)
        outputs.append(engine.infer(1))
    operations = read_operations(finalized)
    assert ("SPACE_TO_DEPTH" in [operation.name for operation in operations]) == is_foldable
    assert math.prod(operations[-1].inputs[1].shape) == 6 * kernel_size**2  # No filter is padded with zeros.
    assert len(np.unique(outputs[0])) > 20
    np.testing.assert_array_equal(*outputs)


def test_factory_exports_with_wrapped_state_dict(edgefer):
    model = external_models.build_rgb_cnn()
    model[-1].bias.data += torch.tensor([0.0, 2.0, 0.0])
    torch.save({"state_dict": {f"module.{key}": value for key, value in model.state_dict().items()}}, "trained.pth")
    options = add_default_flags(
        ["--weights", "trained.pth", "--output", "out.onnx", "--size", "40x24"], DESCRIPTION_FLAGS
    )
    edgefer.assert_success("export", f"{FACTORIES}:build_rgb_cnn", *options)
    assert_matches_pytorch("out.onnx", model, size=(40, 24))


@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_timm_model_exports_with_state_dict(edgefer, name):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3, **({"img_size": 32} if "vit" in name else {})).eval()
    torch.save(model.state_dict(), "trained.pth")
    edgefer.assert_success(
        "export", f"timm:{name}", "--weights", "trained.pth", "--output", "out.onnx", *DESCRIPTION_FLAGS
    )
    assert_matches_pytorch("out.onnx", model)


@pytest.mark.parametrize("output", ["out.onnx", "out.tflite"])
def test_torch_export_program_supplies_input_size(edgefer, output):
    model = external_models.build_rgb_cnn()
    torch.export.save(torch.export.export(model, (torch.zeros(1, 3, 32, 32),)), "program.pt2")
    flags_without_size = DESCRIPTION_FLAGS[:2] + DESCRIPTION_FLAGS[4:]
    edgefer.assert_success("export", "program.pt2", "--output", output, "--precision", "fp32", *flags_without_size)
    assert_matches_pytorch(output, model)


def test_softmax_model_requires_scores_flag(edgefer, portrait):
    flags = add_default_flags(["--output", "out.onnx", "--colour", "grey"], DESCRIPTION_FLAGS)
    argv = ["export", f"{FACTORIES}:build_grey_softmax_cnn", *flags]
    assert "--scores probabilities" in edgefer.assert_error(*argv)
    edgefer.assert_success(*argv, "--scores", "probabilities")
    with Analyzer("out.onnx") as analyzer, torch.no_grad():
        expected = external_models.build_grey_softmax_cnn()(torch.full((1, 1, 32, 32), 2.0))[0].tolist()
        assert list(analyzer.classify(np.full((9, 9), 255, np.uint8)).values()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_attention_exports_at_opset_16_and_builds_with_tensorrt(edgefer, real_builder, face_directory, precision):
    options = ["--precision", precision, "--calibration", face_directory, *DESCRIPTION_FLAGS]
    edgefer.assert_success("export", f"{FACTORIES}:build_attention_model", "--output", "out.onnx", *options)
    graph = onnx.load("out.onnx")
    assert get_opset(graph) == 16
    assert not {"LayerNormalization", "Gelu"} & {node.op_type for node in graph.graph.node}
    edgefer.assert_success("export", f"{FACTORIES}:build_attention_model", "--output", "out.plan", *options)


def test_fp16_export_keeps_normalization_in_fp32(edgefer, monkeypatch):
    edgefer.assert_success(
        "export",
        f"{FACTORIES}:build_overflowing_norm_model",
        "--output",
        "out.onnx",
        "--precision",
        "fp16",
        *DESCRIPTION_FLAGS,
    )
    graph = onnx.shape_inference.infer_shapes(onnx.load("out.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    operator_types = {(node.op_type, types.get(node.output[0])) for node in graph.node}
    norm_operators = ("ReduceMean", "Sub", "Pow", "Sqrt", "Div")
    assert {dtype for operator, dtype in operator_types if operator in norm_operators} == {onnx.TensorProto.FLOAT}
    assert ("Conv", onnx.TensorProto.FLOAT16) in operator_types

    trt, _ = gpu.install(monkeypatch, "8.5.2.2")
    edgefer.assert_success(
        "export", f"{FACTORIES}:build_overflowing_norm_model", "--output", "out.plan", *DESCRIPTION_FLAGS
    )
    fp32_layers = [
        layer.type.name
        for layer in trt._builds[-1][0]._layers
        if getattr(layer, "precision", None) == trt.DataType.FLOAT
    ]
    assert set(fp32_layers) == {"REDUCE", "ELEMENTWISE", "UNARY"}


def test_edge_tpu_rewrite_removes_unsupported_operations_from_cnn(edgefer, face_directory):
    options = ["--calibration", face_directory, *DESCRIPTION_FLAGS]
    edgefer.assert_success("export", f"{FACTORIES}:build_rgb_cnn", "--output", "cpu.tflite", *options)
    reasons = check_operations(Path("cpu.tflite").read_bytes()).unsupported_reasons
    assert {"HARD_SWISH is not listed", "GELU is not listed"} <= set(reasons)

    result = edgefer("export", f"{FACTORIES}:build_rgb_cnn", "--output", "tpu_edgetpu.tflite", *options)
    assert "are listed for the Edge TPU" in result.stdout
    assert "FULLY_CONNECTED" not in {operation.name for operation in read_operations(Path("tpu.tflite").read_bytes())}
    assert load_manifest(Path("tpu.tflite")).layout == "NHWC"


def test_compatibility_report_lists_unsupported_attention_operations(edgefer, face_directory):
    options = ["--output", "a_edgetpu.tflite", "--calibration", face_directory, *DESCRIPTION_FLAGS]
    result = edgefer("export", f"{FACTORIES}:build_attention_model", *options)
    assert result.returncode == 1
    assert "Only the first" in result.stdout
    assert "BATCH_MATMUL is not listed" in result.stdout


class FileCreatingPickle:
    """Unpickling it creates a file in the working directory."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pickled.pt", "holds more than weights"),
        (f"{FACTORIES}:build_rgb_cnn --weights pickled.pt", "holds more than weights"),
        ("other.pt", "not an edgefer checkpoint"),
        (f"{FACTORIES}:build_rgb_cnn --weights other.pt", "does not match the model"),
        (f"{FACTORIES}:missing_factory", "AttributeError"),
        (f"{FACTORIES}:build_rgb_cnn --colour grey", "Check --size and --colour"),
        (f"{FACTORIES}:build_unconvertible_model", "Cannot convert"),
        ("timm:resnet18", "random weights"),
        ("broken.pt2", "torch.export"),
    ],
)
def test_invalid_model_is_rejected_without_running_pickled_code(edgefer, arguments, message):
    torch.save({"weights": FileCreatingPickle()}, "pickled.pt")
    torch.save({"conv.weight": torch.zeros(1)}, "other.pt")
    Path("broken.pt2").write_bytes(b"no archive")
    assert message in edgefer.assert_error(
        "export", "--output", "out.onnx", *add_default_flags(arguments.split(), DESCRIPTION_FLAGS)
    )
    assert len(list(Path().iterdir())) == 3


def test_padded_max_pool_quantizes_and_is_edge_tpu_compatible(edgefer, face_directory):
    argv = "export", f"{FACTORIES}:build_max_pool_cnn", *DESCRIPTION_FLAGS, "--calibration", face_directory, "--output"
    edgefer.assert_success(*argv, "cpu.tflite")
    assert "edgetpu_compiler is not installed" in edgefer(*argv, "tpu_edgetpu.tflite").stderr
    assert not check_operations(Path("tpu.tflite").read_bytes()).unsupported_reasons
    for path in ("cpu.tflite", "tpu.tflite"):
        assert_matches_pytorch(path, external_models.build_max_pool_cnn(), tolerance=0.02)
