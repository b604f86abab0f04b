"""Whether the patient's head moves, apart from the camera's own shake."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import cv2
import numpy as np

from edgefer.kernels import Image
from edgefer.service.alerts.camera_health import THUMBNAIL_SIZE, render_thumbnail
from edgefer.vision.face import Face

SAMPLE_INTERVAL_S = 0.5
MIN_CORNER_COUNT = 8
# In face sizes, between two samples.
MOVEMENT_DISTANCE = 0.06
MAX_SHAKE_DISTANCE = 0.25  # Without a background to measure shake on, a smaller shift may be shake.


class Sample(NamedTuple):
    """A thumbnail, with the patient's landmarks and all face boxes in its pixels."""

    thumbnail: np.ndarray
    landmarks: np.ndarray
    boxes: np.ndarray


def estimate_shake(previous: Sample, thumbnail: np.ndarray) -> np.ndarray | None:
    """Return the 2x3 transform of the background from `previous` to `thumbnail`, or None without texture."""
    background = np.full(thumbnail.shape, 255, np.uint8)
    for box in previous.boxes:
        left, top = (box[:2] - box[2:] * 2 / 3).clip(0).astype(int)
        right, bottom = (box[:2] + box[2:] * 5 / 3).astype(int)
        background[top:bottom, left:right] = 0
    corners = cv2.goodFeaturesToTrack(previous.thumbnail, 80, 0.02, 6, mask=background)
    if corners is None or len(corners) < MIN_CORNER_COUNT:
        return None
    moved, status, _ = cv2.calcOpticalFlowPyrLK(previous.thumbnail, thumbnail, corners, corners.copy())
    if status.sum() < MIN_CORNER_COUNT:
        return None
    shake, inliers = cv2.estimateAffinePartial2D(corners[status == 1], moved[status == 1], ransacReprojThreshold=1)
    # Corners of sensor noise agree on no transform.
    return np.asarray(shake) if shake is not None and inliers.mean() >= 0.5 else None


def get_mean_length(vectors: np.ndarray) -> float:
    """Return the mean length of the rows of `vectors`."""
    return float(np.linalg.norm(vectors, axis=1).mean())


def has_head_moved(previous: Sample, current: Sample, face_size: float) -> bool:
    """Return whether the landmarks moved between two samples, both in the image and against the background."""
    shifts = (current.landmarks - previous.landmarks) / face_size
    if get_mean_length(shifts) <= MOVEMENT_DISTANCE:
        return False
    shake = estimate_shake(previous, current.thumbnail)
    if shake is None:
        has_turned = get_mean_length(shifts - shifts.mean(0)) > MOVEMENT_DISTANCE / 2
        return has_turned or get_mean_length(shifts) > MAX_SHAKE_DISTANCE
    expected = previous.landmarks @ shake[:, :2].T + shake[:, 2]
    return get_mean_length(current.landmarks - expected) > MOVEMENT_DISTANCE * face_size


class MovementDetector:
    """Compares the frames that show the patient, about twice a second."""

    def __init__(self) -> None:
        self.previous: Sample | None = None
        self.sampled_s = -math.inf
        self.has_moved = False

    def update(self, image: Image, patient: Face, faces: Sequence[Face], time_s: float) -> bool:
        """Return whether the head of `patient`, one of `faces`, moved between the last two samples."""
        if abs(time_s - self.sampled_s) >= SAMPLE_INTERVAL_S and patient.landmarks:
            scale = THUMBNAIL_SIZE / max(image.width, image.height)
            boxes = np.multiply([face.box for face in faces], scale)
            previous = self.previous
            landmarks = np.multiply(patient.landmarks, scale)
            current = Sample(thumbnail=render_thumbnail(image), landmarks=landmarks, boxes=boxes)
            self.previous = current
            self.sampled_s = time_s
            self.has_moved = False
            if previous and previous.thumbnail.shape == current.thumbnail.shape:
                self.has_moved = has_head_moved(previous, current, scale * (patient.box[2] + patient.box[3]) / 2)
        return self.has_moved

    def reset(self) -> None:
        """Discard the last sample."""
        self.previous = None
        self.has_moved = False
