"""Detecting a blind camera: one that delivers frames which are dark, covered or frozen."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple, Sequence

import cv2
import numpy as np

from edgefer.kernels import Image
from edgefer.kernels.sampler import COARSE, render_region
from edgefer.service.alerts.freeze import FreezeDetector
from edgefer.vision.face import Face
from edgefer.vision.lighting import measure_brightness

SAMPLE_INTERVALS_S = (0.4, 0.55, 0.45, 0.5, 0.35)  # Uneven, so that no periodic flicker looks constant.
THUMBNAIL_SIZE = 256
MIN_BLIND_S = 1.0
OVERLAY_ROW_FRACTION = 0.3  # This fraction of the rows, those with most detail, may hold on-screen text.
# In grey levels.
DARK_LEVEL = 16
MIN_DETAIL = 1.2
NOISE_GAIN = 0.35  # How much of a thumbnail's noise the measure of detail passes, with a margin.


class Blindness(NamedTuple):
    """Why a camera is blind, and from which frame time."""

    cause: str  # "dark", "covered" or "frozen"
    since_s: float


def render_thumbnail(image: Image) -> np.ndarray:
    """Return `image` in grey, with a longer side of `THUMBNAIL_SIZE` pixels."""
    step = max(image.width, image.height) / THUMBNAIL_SIZE
    width = max(int(image.width / step), 4)
    height = max(int(image.height / step), 4)
    return render_region(image, (image.width / 2, image.height / 2, step, 0), width, height, False, COARSE)


def classify_blank_image(image: Image) -> str | None:
    """Return "dark" or "covered" if `image` shows nothing but noise and on-screen text, and otherwise None."""
    thumbnail = render_thumbnail(image).astype(np.float32)
    smooth = cv2.blur(thumbnail, (4, 4))
    detail = np.square(smooth - cv2.blur(smooth, (21, 21))).mean(1)
    scene_rows = np.argsort(detail)[: round(len(detail) * (1 - OVERLAY_ROW_FRACTION))]
    if np.percentile(smooth[scene_rows], 95) < DARK_LEVEL:
        return "dark"
    # For white noise, the median difference of two pixels is about its standard deviation.
    noise = float(np.median(np.abs(thumbnail[::4, 2:] - thumbnail[::4, :-2])))
    return "covered" if math.sqrt(detail[scene_rows].mean()) < max(MIN_DETAIL, NOISE_GAIN * noise) else None


class CameraHealth:
    """Evaluates the best frame of each half second, so that the unlit frames of a strobed camera do not count."""

    def __init__(self) -> None:
        self.freeze_detector = FreezeDetector()
        self.intervals_s = itertools.cycle(SAMPLE_INTERVALS_S)
        self.next_sample_s = -math.inf
        self.window_start_s: float | None = None
        self.best_image: Image | None = None
        self.best_faces: Sequence[Face] = ()
        self.best_brightness = -math.inf
        self.blank_since_s: float | None = None
        self.blindness: Blindness | None = None

    @property
    def is_seeing(self) -> bool:
        """Whether the camera is known not to be blind. It is False until there is enough evidence."""
        return self.blindness is None and self.freeze_detector.is_conclusive

    def update(self, image: Image, faces: Sequence[Face], time_s: float) -> None:
        """Process the next frame, and update `blindness`."""
        if self.window_start_s is None:
            self.window_start_s = time_s
        brightness = math.inf if faces else measure_brightness(image)
        if self.best_image is None or brightness >= self.best_brightness:
            self.best_image = image
            self.best_faces = faces
            self.best_brightness = brightness
        if time_s >= self.next_sample_s or (faces and self.blank_since_s is not None):
            self.evaluate_image(self.best_image, self.best_faces, self.window_start_s, time_s)
            self.next_sample_s = time_s + next(self.intervals_s)
            self.best_image = self.window_start_s = None

    def evaluate_image(self, image: Image, faces: Sequence[Face], window_start_s: float, time_s: float) -> None:
        """Set `blindness` from the best frame since `window_start_s`."""
        frozen_since_s = self.freeze_detector.update(image, faces, time_s)
        cause = None if faces else classify_blank_image(image)
        if cause is None:
            self.blank_since_s = None
        elif self.blank_since_s is None:
            self.blank_since_s = window_start_s
        if cause and self.blank_since_s is not None and time_s - self.blank_since_s >= MIN_BLIND_S:
            self.blindness = Blindness(cause, self.blank_since_s)
        else:
            self.blindness = None if frozen_since_s is None else Blindness("frozen", frozen_since_s)
