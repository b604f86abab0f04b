"""Detections, and the geometry that the kernels compute from them."""

from __future__ import annotations

from functools import partial
from typing import Callable, Iterable, NamedTuple, Tuple

from edgefer.kernels import _native
from edgefer.metadata.manifest import Preprocessing

# (x, y, step, angle): the centre in image pixels, image pixels per tensor pixel, and clockwise rotation in radians.
# It is a plain tuple because several are created per face and frame, and a named tuple is slower to create.
SamplingRegion = Tuple[float, float, float, float]


class HeadPose(NamedTuple):
    """The head's orientation in degrees, as the camera sees it. All three are 0 for an upright, frontal face."""

    yaw: float  # Positive when the face turns towards the right of the upright face crop.
    pitch: float  # Positive when the chin is raised.
    roll: float  # Positive clockwise in the image, from -180 to 180.


class Detection(NamedTuple):
    """A face centred at (`x`, `y`). `width` and `height` follow its axes, rotated clockwise by `angle` radians."""

    score: float
    x: float
    y: float
    width: float
    height: float
    angle: float
    size: float  # The square root of its area.
    landmarks: tuple[tuple[float, float], ...]
    named_scores: tuple[float, ...] = ()  # From 0 to 1, one per name in the follower's `named_outputs`.


class FaceGeometry(NamedTuple):
    """The measurements that `measure_face` derives from a detection."""

    visible_fraction: float  # Of the box's area, inside the image.
    eye_span: float  # The distance between the eyes, in face sizes. Infinity without landmarks.
    box: tuple[float, float, float, float]  # x, y, width and height, clipped to the image.
    head_pose: HeadPose | None  # None without landmarks.


# These are `partial` objects, not functions, because a Python frame per face costs more than the kernel itself.
measure_face: Callable[[Detection, float, float], FaceGeometry] = partial(_native.measure_face, FaceGeometry, HeadPose)
# (face, image_width, image_height, min_size): whether the centre is inside the image, and the size is from `min_size`
# to twice the image's shorter side.
is_in_bounds: Callable[[Detection, float, float, float], bool] = _native.is_in_bounds


def create_framer(spec: Preprocessing, min_angle: float = 0.0) -> Callable[[Detection], SamplingRegion]:
    """Return a function from a face to the region that `spec` requires. It ignores a roll below `min_angle` radians."""
    assert spec.framing is not None
    return partial(_native.frame_face, (spec.framing.scale, spec.framing.shift, spec.height, min_angle))


def create_overlap_test(max_distance: float) -> Callable[[Detection, Iterable[Detection]], bool]:
    """Return `overlaps_any(face, others)`: whether two centres are within `max_distance` times the larger width."""
    return partial(_native.overlaps_any, max_distance)
