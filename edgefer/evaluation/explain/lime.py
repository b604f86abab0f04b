"""LIME: the patches of a face that increase a score. It uses only the outputs, so it works on any engine."""

from __future__ import annotations

import cv2
import numpy as np

from edgefer.evaluation.evaluator import build_crop
from edgefer.vision.classifier import Classifier

GRID_SIZE = 8
TRIAL_COUNT = 600
KEEP_PROBABILITY = 0.75  # With more patches blurred, a trial would no longer resemble a face.
KERNEL_WIDTH = 0.25


def compute_lime_map(pixels: np.ndarray, classifier: Classifier, output_index: int) -> np.ndarray:
    """Return each patch's positive weight in a linear fit of the output's logit, over trials that blur random patches.

    `pixels` is a face crop at the classifier's input size.
    """
    keep_masks = np.random.default_rng(0).random((TRIAL_COUNT, GRID_SIZE, GRID_SIZE)) < KEEP_PROBABILITY
    blurred = cv2.GaussianBlur(pixels, (0, 0), len(pixels) / 6)
    patch_rows, patch_columns = (np.arange(size) * GRID_SIZE // size for size in pixels.shape[:2])
    scores = []
    for keep_mask in keep_masks:
        is_kept = keep_mask[np.ix_(patch_rows, patch_columns)]
        perturbed = blurred.copy()
        perturbed[is_kept] = pixels[is_kept]
        scores.append(classifier.score_crops([build_crop(perturbed, classifier, is_fer_framed=False)])[0][output_index])
    probabilities = np.clip(scores, 1e-6, 1 - 1e-6)
    logits = np.log(probabilities / (1 - probabilities))

    features = keep_masks.reshape(TRIAL_COUNT, -1)
    blurred_fractions = 1 - features.mean(1)
    trial_weights = np.exp(-((blurred_fractions / KERNEL_WIDTH) ** 2) / 4)
    design_matrix = np.column_stack([features, np.ones(TRIAL_COUNT)]) * trial_weights[:, None]
    coefficients: np.ndarray = np.linalg.lstsq(design_matrix, logits * trial_weights, rcond=None)[0]
    return coefficients[:-1].clip(0).reshape(GRID_SIZE, GRID_SIZE)  # The last coefficient is the intercept.
