"""Scoring a classifier on labelled faces, unmodified and under perturbations."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from edgefer.datasets.faces import FaceSet
from edgefer.evaluation.metrics import compute_metrics
from edgefer.kernels import Image
from edgefer.metadata.manifest import ModelSpec
from edgefer.vision.classifier import Classifier, get_fer_crop_region
from edgefer.vision.network import Crop

FORMAT_VERSION = 1
LOWEST_CONFIDENCE_COUNT = 25
BATCH_SIZE = 64


class Perturbation(NamedTuple):
    """A change to each face crop: `transform` is applied to its pixels, and then it is rotated."""

    description: str
    transform: Callable[[np.ndarray], np.ndarray] = lambda pixels: pixels
    rotation_degrees: float = 0


def occlude_lower_third(pixels: np.ndarray) -> np.ndarray:
    """Return a copy of `pixels` with its lower third set to the mean value."""
    occluded = pixels.copy()
    occluded[len(pixels) * 2 // 3 :] = pixels.mean()
    return occluded


NO_PERTURBATION = Perturbation("none")
PERTURBATIONS = {
    "dark": Perturbation("brightness divided by 5", lambda pixels: pixels // 5),
    "bright": Perturbation("brightness times 1.6, clipped", lambda pixels: cv2.convertScaleAbs(pixels, alpha=1.6)),
    "occluded": Perturbation("lower third covered", occlude_lower_third),
    "turned": Perturbation("rotated by 20°", rotation_degrees=20),
    "blurred": Perturbation(
        "Gaussian, sigma 1/32 of the height", lambda pixels: cv2.GaussianBlur(pixels, (0, 0), len(pixels) / 32)
    ),
}


def build_crop(pixels: np.ndarray, classifier: Classifier, is_fer_framed: bool, rotation_degrees: float = 0) -> Crop:
    """Return the classifier's input for `pixels`: a FER2013 crop if `is_fer_framed`, or else one at the input size."""
    image = Image.from_array(pixels)
    angle = math.radians(rotation_degrees)
    if not is_fer_framed:
        return image, (image.width / 2, image.height / 2, 1.0, angle)
    x, y, step, _ = get_fer_crop_region(classifier.spec.input, image)
    return image, (x, y, step, angle)


def compute_scores(faces: FaceSet, classifier: Classifier, perturbation: Perturbation = NO_PERTURBATION) -> np.ndarray:
    """Return one row per face: the labels' probabilities, then the sigmoid outputs."""
    scores = []
    for start in tqdm(range(0, len(faces), BATCH_SIZE), perturbation.description, disable=None, leave=False):
        crops = [
            build_crop(perturbation.transform(pixels), classifier, faces.is_fer_framed, perturbation.rotation_degrees)
            for pixels in faces.images[start : start + BATCH_SIZE]
        ]
        scores += classifier.score_crops(crops)
    return np.array(scores)


def average_named_outputs(scores: np.ndarray, ground_truth: np.ndarray, spec: ModelSpec) -> dict[str, dict[str, float]]:
    """Return the mean of each named output over the faces of each true class."""
    means = {}
    for name in spec.named_outputs:
        values = scores[:, spec.output_indices[name]]
        means[name] = {
            spec.labels[index]: float(values[ground_truth == index].mean()) for index in np.unique(ground_truth)
        }
    return means


def measure_robustness(faces: FaceSet, classifier: Classifier) -> dict[str, dict[str, Any]]:
    """Return the accuracy under each of `PERTURBATIONS`."""
    results = {}
    for name, perturbation in PERTURBATIONS.items():
        predictions = compute_scores(faces, classifier, perturbation)[:, : len(classifier.labels)].argmax(1)
        accuracy = float(np.mean(predictions == faces.ground_truth))
        results[name] = {"change": perturbation.description, "accuracy": accuracy}
    return results


def list_lowest_confidence(faces: FaceSet, probabilities: np.ndarray, labels: tuple[str, ...]) -> list[dict[str, Any]]:
    """Return the faces whose true label has the lowest probability. They are the likeliest labelling errors."""
    confidences = probabilities[np.arange(len(faces)), faces.ground_truth]
    return [
        {
            "index": int(index),
            "name": str(faces.names[index]),
            "label": labels[faces.ground_truth[index]],
            "probability": float(confidences[index]),
            "predicted": labels[probabilities[index].argmax()],
        }
        for index in confidences.argsort(kind="stable")[:LOWEST_CONFIDENCE_COUNT]
    ]


def build_report(faces: FaceSet, classifier: Classifier, with_robustness: bool) -> dict[str, Any]:
    """Return the JSON report of `classifier` on `faces`, each of which must have a true class."""
    labels = classifier.labels
    scores = compute_scores(faces, classifier)
    probabilities = scores[:, : len(labels)]
    return {
        "format_version": FORMAT_VERSION,
        "model": classifier.network.get_summary(),
        "layout": faces.layout,
        **compute_metrics(probabilities, faces.ground_truth, labels),
        "named_outputs": average_named_outputs(scores, faces.ground_truth, classifier.spec),
        "robustness": measure_robustness(faces, classifier) if with_robustness else {},
        "doubtful": list_lowest_confidence(faces, probabilities, labels),
    }
