"""Explanation: the methods, the library call and `edgefer explain`."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from edgefer.errors import InputError
from edgefer.evaluation.explain.explainer import ExplanationConfig, explain_image
from edgefer.evaluation.explain.lime import compute_lime_map
from edgefer.evaluation.explain.regions import compute_region_fractions
from edgefer.metadata.architectures import LUMA
from support.helpers import copy_with_action_units


@pytest.fixture
def face_path(portrait):
    cv2.imwrite("face.png", portrait)
    return Path("face.png")


@pytest.mark.workstation
def test_grad_cam_of_sigmoid_output_ignores_label_logits():
    import torch

    from edgefer.evaluation.explain.saliency import compute_grad_cam

    model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1, bias=False), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    model[0].weight.data = torch.eye(3).view(3, 3, 1, 1)
    model.cam_layer = "0"
    inputs = torch.tensor([[-1.0, 0, 0], [0, 0, 0], [0, 0, 1]]).view(1, 3, 1, 3)  # Two labels, then the sigmoid output.
    assert (compute_grad_cam(model, inputs, output_index=2, label_count=2) > 0).tolist() == [[False, False, True]]


def test_lime_finds_only_patch_that_affects_score():
    class SinglePatchClassifier:
        def score_crops(self, crops):
            ((image, _),) = crops
            return [[0.1 + image.planes[0][36:42, 18:24].std() / 200]]

    pixels = np.random.default_rng(0).integers(0, 256, (48, 48), np.uint8)
    heat_map = compute_lime_map(pixels, SinglePatchClassifier(), output_index=0)
    assert heat_map[6, 3] > 0.9 * heat_map.sum()
    assert compute_region_fractions(heat_map, LUMA)["mouth"] > 0.7


def test_explain_image_runs_without_command_line(face_path):
    explanation = explain_image(ExplanationConfig(model="nano", image=face_path))
    assert (explanation.label, list(explanation.heat_maps)) == ("happy", ["lime"])
    assert explanation.score > 0.5
    assert sum(explanation.heat_maps["lime"].region_fractions.values()) == pytest.approx(1)
    with pytest.raises(InputError, match="got 'shap'"):
        explain_image(ExplanationConfig(model="nano", image=face_path, methods=["shap"]))


def test_label_flag_selects_named_output(edgefer, face_path):
    engine = copy_with_action_units("nano.tflite", "models/units.tflite")
    result = edgefer.assert_success("explain", engine, "--input", face_path, "--output", "x.png", "--label", "AU04")
    assert result.stdout.split()[0] == "AU04"


@pytest.mark.parametrize(
    ("model", "methods"),
    [
        ("nano", ["LIME"]),
        pytest.param("nano.pt", ["Grad-CAM", "LIME"], marks=pytest.mark.workstation),
        pytest.param("trivit.pt", ["Grad-CAM", "Attention", "LIME"], marks=pytest.mark.workstation),
    ],
)
def test_smile_is_attributed_to_lower_face_more_than_upper_face(edgefer, face_path, model, methods):
    result = edgefer.assert_success("explain", model, "--input", face_path, "--output", "x.png")
    header, *rows = (line.split() for line in result.stdout.splitlines())
    assert (header[0], header[2:]) == ("happy", methods)
    lime_percentages = {row[0]: int(row[-1].rstrip("%")) for row in rows}
    assert lime_percentages["mouth"] + lime_percentages["cheeks"] > lime_percentages["brow"] + lime_percentages["eyes"]
    assert cv2.imread("x.png").shape[1] > 288 * (1 + len(methods))


def test_unsupported_method_unknown_label_and_missing_face_are_rejected(edgefer, face_path, portrait):
    cv2.imwrite("suit.png", portrait[300:])
    argv = "explain", "nano", "--output", "x.png", "--input"
    assert "checkpoint" in edgefer.assert_error(*argv, face_path, "--method", "gradcam")
    assert "Choose from neutral" in edgefer.assert_error(*argv, face_path, "--label", "bored")
    assert "No face" in edgefer.assert_error(*argv, "suit.png")
    assert not Path("x.png").exists()
