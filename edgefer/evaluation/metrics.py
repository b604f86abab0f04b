"""Classification metrics. They use only NumPy, so a board needs no further package."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

CALIBRATION_BIN_COUNT = 15


def divide_or_none(numerator: float | np.integer, denominator: float | np.integer) -> float | None:
    """Return the quotient, or None if `denominator` is 0."""
    return float(numerator / denominator) if denominator else None


def compute_auc(positives: np.ndarray, negatives: np.ndarray) -> float | None:
    """Return the probability that a positive outscores a negative, counting ties as half. None if either is empty."""
    ranked = np.sort(negatives)
    doubled_wins = np.searchsorted(ranked, positives, "left") + np.searchsorted(ranked, positives, "right")
    return divide_or_none(doubled_wins.sum() / 2, len(positives) * len(negatives))


def compute_calibration(confidences: np.ndarray, is_correct: np.ndarray) -> dict[str, Any]:
    """Return the expected calibration error, and the (mean confidence, accuracy) of each non-empty bin."""
    bins = np.minimum((confidences * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    face_counts = np.bincount(bins)
    confidence_sums = np.bincount(bins, confidences)
    correct_counts = np.bincount(bins, is_correct)
    return {
        "ece": float(np.abs(confidence_sums - correct_counts).sum() / len(is_correct)),
        "method": f"Expected calibration error of the top label, in {CALIBRATION_BIN_COUNT} bins of equal width.",
        "curve": [
            (float(confidence_sum / face_count), float(correct_count / face_count))
            for face_count, confidence_sum, correct_count in zip(face_counts, confidence_sums, correct_counts)
            if face_count
        ],
    }


def compute_class_metrics(scores: np.ndarray, is_predicted: np.ndarray, is_member: np.ndarray) -> dict[str, Any]:
    """Return one class's metrics, from each face's score for it, prediction of it and true membership of it."""
    true_positives = (is_predicted & is_member).sum()
    member_count = is_member.sum()
    predicted_count = is_predicted.sum()
    return {
        "faces": int(member_count),
        "precision": divide_or_none(true_positives, predicted_count),
        "recall": divide_or_none(true_positives, member_count),
        "f1": divide_or_none(2 * true_positives, member_count + predicted_count) if member_count else None,
        "auc": compute_auc(scores[is_member], scores[~is_member]),
    }


def compute_metrics(probabilities: np.ndarray, ground_truth: np.ndarray, labels: Sequence[str]) -> dict[str, Any]:
    """Return the metrics of `probabilities` (faces, labels) against class indices. An undefined metric is None."""
    predictions = probabilities.argmax(1)
    is_correct = predictions == ground_truth
    label_count = len(labels)
    confusion = np.bincount(ground_truth * label_count + predictions, minlength=label_count**2)
    classes = {
        label: compute_class_metrics(probabilities[:, index], predictions == index, ground_truth == index)
        for index, label in enumerate(labels)
    }
    return {
        "faces": len(ground_truth),
        "accuracy": divide_or_none(is_correct.sum(), len(ground_truth)),
        "mean_recall": float(np.mean([metrics["recall"] for metrics in classes.values() if metrics["faces"]])),
        "classes": classes,
        "confusion": confusion.reshape(label_count, label_count).tolist(),
        "calibration": compute_calibration(probabilities.max(1), is_correct),
    }
