"""The limits of the comparison with the source, and its handling of streaming states."""

from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from edgefer.engines.base import EngineOptions
from edgefer.export.calibration import StreamingSample, add_streaming_states, load_built_in_samples
from edgefer.export.loaders.onnx import OnnxSource
from edgefer.export.parity import compare_labels, compute_artifact_outputs, list_label_violations
from edgefer.metadata.artifacts import WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import load_manifest
from edgefer.metadata.recipe import ModelDescription
from edgefer.vision.network import Network


@pytest.mark.parametrize(
    ("margin", "changed_count", "ground_truth", "expected_violations"),
    [
        (3.0, 3, None, []),
        (3.0, 4, None, ["it changes a confident label on 4.0% of faces (limit: 3%)"]),
        (0.1, 50, None, []),
        (0.1, 1, np.zeros(100, int), ["it loses 1.00% of accuracy (limit: 0.5%)"]),
        (0.1, 1, np.ones(100, int), []),
        (0.1, 1, np.full(100, -1), []),
    ],
)
def test_label_limits_apply_to_confident_labels_and_accuracy(margin, changed_count, ground_truth, expected_violations):
    spec = load_manifest(WEIGHTS_DIRECTORY / "nano.onnx").model
    expected = np.full((100, spec.outputs), -20.0)
    expected[:, :2] = margin, 0
    actual = expected.copy()
    actual[:changed_count, :2] = 0, margin
    comparison = compare_labels(actual, expected, spec, ground_truth)
    assert comparison.agreement == pytest.approx(1 - changed_count / 100)
    assert list_label_violations(comparison) == expected_violations


def test_artifact_is_run_with_its_own_streaming_state(monkeypatch):
    path = WEIGHTS_DIRECTORY / "trivit.onnx"
    source = OnnxSource(path, ModelDescription())
    built_in = load_built_in_samples(source.spec)
    samples = add_streaming_states(replace(built_in, checks=built_in.checks[:4]), source)
    assert [isinstance(sample, StreamingSample) for sample in samples.checks] == [True, False, True, False]
    artifact_state = np.zeros(source.spec.input.memory_size, np.float32)
    with closing(Network.load(path, "classify", EngineOptions())) as network:
        monkeypatch.setattr(network, "extract_state", lambda output: artifact_state)
        monkeypatch.setattr(network, "run", Mock(wraps=network.run))
        compute_artifact_outputs(network, samples)
    (crops,) = network.run.call_args.args
    assert [getattr(crop, "state", None) is artifact_state for crop in crops] == [True, False, True, False]
