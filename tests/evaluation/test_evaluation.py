"""Evaluation: the metrics, the library call and `edgefer eval`."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefer import Analyzer
from edgefer.evaluation.metrics import compute_calibration, compute_metrics
from edgefer.evaluation.runner import EvaluationConfig, evaluate_model
from support.helpers import copy_with_action_units, render_scene


@pytest.fixture
def labelled_directory(portrait):
    """Ten images of a smiling face. The one under sad/ is mislabelled."""
    for index in range(10):
        directory = Path("faces", "Happiness" if index else "sad")
        directory.mkdir(parents=True, exist_ok=True)
        scene = render_scene(portrait, (300, 180, 90 + 5 * index, 36 * index))
        cv2.imwrite(str(directory / f"<b>{index}.png"), scene)
    return "faces"


@pytest.mark.workstation
@given(st.integers(0, 999), st.integers(3, 6))
def test_metrics_match_scikit_learn(seed, class_count):
    from sklearn import metrics

    rng = np.random.default_rng(seed)
    ground_truth = np.arange(40) % class_count
    weights = rng.integers(1, 4, (40, class_count))
    probabilities = weights / weights.sum(1, keepdims=True)
    predicted = probabilities.argmax(1)
    report = compute_metrics(probabilities, ground_truth, list("abcdef"[:class_count]))
    expected = metrics.precision_recall_fscore_support(ground_truth, predicted, average=None, zero_division=np.nan)[:3]
    expected += (metrics.roc_auc_score(ground_truth, probabilities, multi_class="ovr", average=None),)
    actual = [[row[key] for row in report["classes"].values()] for key in ("precision", "recall", "f1", "auc")]
    np.testing.assert_allclose(np.array(actual, float), expected)
    assert report["confusion"] == metrics.confusion_matrix(ground_truth, predicted).tolist()


def test_calibration_error_is_mean_difference_of_confidence_and_accuracy():
    assert compute_calibration(np.array([0.9, 0.9, 0.5, 0.5]), np.array([1, 0, 1, 0]))["ece"] == pytest.approx(0.2)


def test_evaluate_model_runs_without_command_line(labelled_directory, portrait):
    cv2.imwrite("faces/sad/no_face.png", portrait[300:])
    evaluation = evaluate_model(EvaluationConfig(model="nano", data=Path(labelled_directory), with_robustness=False))
    assert (evaluation.report["accuracy"], evaluation.report["robustness"]) == (0.9, {})
    (note,) = evaluation.report["notes"]
    assert "no_face.png" in note
    assert evaluation.render_html(with_images=True).count("<img") == 10


def test_report_scores_engine_and_lists_mislabelled_face_first(edgefer, labelled_directory):
    edgefer.assert_success("eval", "nano", "--data", labelled_directory, "--output", "e.json", "--output", "e.html")
    report = json.loads(Path("e.json").read_text())
    page = Path("e.html").read_text()
    assert (report["accuracy"], report["mean_recall"]) == (0.9, 0.5)
    assert report["classes"]["fear"] == {"faces": 0, "precision": None, "recall": None, "f1": None, "auc": None}
    assert list(report["robustness"]) == ["dark", "bright", "occluded", "turned", "blurred"]
    assert report["doubtful"][0]["name"] == "faces/sad/<b>0.png"
    assert "&lt;b&gt;0.png" in page
    assert "<img" not in page
    assert "already exists" in edgefer.assert_error("eval", "nano", "--data", labelled_directory, "--output", "e.json")


@pytest.mark.workstation
def test_checkpoint_page_has_embedding_and_requested_images(edgefer, labelled_directory):
    edgefer.assert_success("eval", "trivit.pt", "--data", labelled_directory, "--output", "e.html", "--pictures")
    assert "t-SNE" in Path("e.html").read_text()
    assert Path("e.html").read_text().count("<img") == 10


def test_named_outputs_are_averaged_by_class_and_not_scored_as_labels(edgefer, labelled_directory):
    engine = copy_with_action_units("nano.tflite", "models/units.tflite")
    result = edgefer.assert_success(
        "eval", engine, "--data", labelled_directory, "--output", "e.json", "--output", "e.html"
    )
    report = json.loads(Path("e.json").read_text())
    with Analyzer(engine) as analyzer:
        (face,) = analyzer.analyze(cv2.imread("faces/sad/<b>0.png"))
        assert tuple(report["classes"]) == analyzer.labels
    means = {name: by_class["sad"] for name, by_class in report["named_outputs"].items()}
    assert means == pytest.approx(face.action_units, abs=0.1)
    assert "AU26" in result.stdout
    assert "AU26" in Path("e.html").read_text()


def test_error_names_label_that_model_lacks(edgefer, labelled_directory):
    Path("faces/sad").rename("faces/sleepy")
    assert "'sleepy' is not one of" in edgefer.assert_error(
        "eval", "nano", "--data", labelled_directory, "--output", "e.json"
    )
    assert not Path("e.json").exists()
