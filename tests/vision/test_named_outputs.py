"""Named outputs through export, parity checks and probes, on each engine."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from edgefer import Analyzer
from edgefer.engines.base import EngineOptions
from edgefer.errors import ExportError
from edgefer.export.calibration import load_built_in_samples
from edgefer.export.parity import compare_outputs
from edgefer.metadata.manifest import load_manifest
from edgefer.vision.network import Network
from edgefer.vision.self_test import measure_probe_error
from support.fakes import gpu
from support.helpers import copy_with_action_units

# With eight labels and closed eyes, the last one lies beyond the 16 values that a probe always includes.
NAMED_OUTPUTS = ("AU01", "AU02", "AU04", "AU05", "AU07", "AU10", "AU12", "AU26")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The bundled nano, with a head that is extended by seeded random outputs."""
    torch = pytest.importorskip("torch")
    from edgefer.metadata.artifacts import WEIGHTS_DIRECTORY
    from edgefer.models.checkpoint import load_checkpoint, save_checkpoint
    from edgefer.models.config import ModelConfig

    model, spec = load_checkpoint(WEIGHTS_DIRECTORY / "nano.pt")
    spec = replace(spec, named_outputs=NAMED_OUTPUTS)
    torch.manual_seed(0)
    head = torch.nn.Conv2d(model.head.in_channels, spec.outputs, 1)
    head.weight.data[:9] = model.head.weight.data[:9]
    head.bias.data[:9] = model.head.bias.data[:9]
    model.head = head
    path = tmp_path_factory.mktemp("checkpoint") / "units.pt"
    save_checkpoint(path, "nano", ModelConfig(spec), model)
    return path


@pytest.mark.workstation
@pytest.mark.parametrize(("name", "precision"), [("a.onnx", "int8"), ("a.tflite", "int8"), ("a.plan", "fp32")])
def test_each_export_gives_the_same_action_units(
    edgefer, monkeypatch, checkpoint, face_directory, portrait, name, precision
):
    if name.endswith(".plan"):
        gpu.install(monkeypatch, "10.3.0")
    edgefer.assert_success("export", checkpoint, "--output", "reference.onnx")
    edgefer.assert_success(
        "export", checkpoint, "--output", name, "--precision", precision, "--calibration", face_directory
    )
    with Analyzer("reference.onnx") as reference, Analyzer(name) as analyzer:
        (expected,) = reference.analyze(portrait)
        (face,) = analyzer.analyze(portrait)
        assert len(analyzer.networks[0].manifest.probe) == 17
        assert measure_probe_error(analyzer.networks[0]) < 1e-3
    assert tuple(face.action_units) == NAMED_OUTPUTS
    assert face.action_units == pytest.approx(expected.action_units, abs=0.05)
    assert face.pain_expression == pytest.approx(expected.pain_expression, abs=0.05)
    assert 0 <= load_manifest(Path(name)).verification.named_output_error < 0.03


@pytest.fixture
def network():
    path = copy_with_action_units("nano.tflite", "models/units.tflite")
    with closing(Network.load(path, "classify", EngineOptions())) as opened:
        yield opened


def test_parity_names_the_output_that_differs(network):
    samples = load_built_in_samples(network.spec)
    expected = network.dequantize(np.stack(network.run(samples.checks)))
    assert compare_outputs(network, expected, samples).named_output_error == 0
    column = network.spec.output_indices["AU07"]
    expected[:, column] = np.where(expected[:, column] < 0, 3, -3)
    with pytest.raises(ExportError, match="source: its output AU07 is off by"):
        compare_outputs(network, expected, samples)


def test_large_named_logits_do_not_hide_an_error_in_the_labels(network):
    samples = load_built_in_samples(network.spec)
    expected = network.dequantize(np.stack(network.run(samples.checks)))
    primary = expected[:, :-4]
    primary += 0.3 * (primary - primary.mean(1, keepdims=True))  # A relative error of 0.3 / 1.3.
    expected[:, -4:] = -1000
    with pytest.raises(ExportError, match=r"its outputs are off by 23\.08%"):
        compare_outputs(network, expected, samples)
