"""Low-resolution face templates, which distinguish the few faces in one room. They are never stored or sent."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from edgefer.kernels import Image
from edgefer.kernels.sampler import COARSE, Sampler, create_raw_preprocessing

TEMPLATE_SIZE = 24
CROP_SCALE = 1.1  # In face sizes.
WINDOW_RADII = (10.5, 12.0)  # In template pixels. The window attenuates the background.
LIGHTING_SIGMA = 3.0  # In template pixels. Coarser structure is mostly lighting.
MATCH_SIMILARITY = 0.83  # One face in one pose usually reaches it; 99% of pairs of different faces stay under 0.78.


class AppearanceSampler:
    """Computes templates. It reuses one buffer, so only one thread at a time may use it."""

    def __init__(self) -> None:
        self.sampler = Sampler(create_raw_preprocessing(TEMPLATE_SIZE, TEMPLATE_SIZE), "NHWC", taps=COARSE)
        self.pixels = np.empty((TEMPLATE_SIZE, TEMPLATE_SIZE, 1), np.float32)
        # A Gaussian blur as a matrix, since importing OpenCV would slow the start of `Analyzer`.
        positions = np.arange(TEMPLATE_SIZE, dtype=np.float32)
        offsets = np.subtract.outer(positions, positions)
        weights = np.exp(-0.5 * (offsets / LIGHTING_SIGMA) ** 2)
        self.blur = weights / weights.sum(1, keepdims=True)
        axis = positions - (TEMPLATE_SIZE - 1) / 2
        self.window = np.exp(-(np.hypot(axis / WINDOW_RADII[0], axis[:, None] / WINDOW_RADII[1]) ** 4))

    def sample_template(self, image: Image, landmarks: Sequence[tuple[float, float]], size: float) -> np.ndarray:
        """Return a unit vector for the face of `size` pixels at the five `landmarks`; zero if it has no detail."""
        if not landmarks:
            return np.zeros(TEMPLATE_SIZE**2, np.float32)
        left_eye, right_eye, _, left_mouth, right_mouth = landmarks
        x = 0.3 * (left_eye[0] + right_eye[0]) + 0.2 * (left_mouth[0] + right_mouth[0])
        y = 0.3 * (left_eye[1] + right_eye[1]) + 0.2 * (left_mouth[1] + right_mouth[1])
        angle = math.atan2(right_eye[1] - left_eye[1], right_eye[0] - left_eye[0])
        self.sampler.fill(self.pixels, image, (x, y, CROP_SCALE * size / TEMPLATE_SIZE, angle))
        pixels = self.pixels[..., 0]
        detail = (self.window * (pixels - self.blur @ pixels @ self.blur.T)).ravel()
        return np.asarray(detail / max(math.sqrt(detail @ detail), 1.0))


def get_similarity(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation of two templates, from -1 to 1."""
    return float(first @ second)
