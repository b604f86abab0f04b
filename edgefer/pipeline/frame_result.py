"""The result of analysing one frame."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from edgefer.capture.base import Frame
from edgefer.vision.face import Face


class FrameResult(NamedTuple):
    """A frame, its faces, and the duration of each analysis stage."""

    frame: Frame
    faces: list[Face]
    locate_s: float
    classify_s: float


def scale_face(face: Face, x_scale: float, y_scale: float) -> Face:
    """Return a copy of `face` with its box and landmarks scaled."""
    left, top, width, height = face.box
    return dataclasses.replace(
        face,
        box=(left * x_scale, top * y_scale, width * x_scale, height * y_scale),
        landmarks=tuple((x * x_scale, y * y_scale) for x, y in face.landmarks),
    )


def scale_to_stored_pixels(frame: Frame, faces: list[Face]) -> list[Face]:
    """Convert `faces` from the square pixels of `frame.image` to those of `frame.stored_grid`, if it has one."""
    grid = frame.stored_grid
    if grid is None:
        return faces
    x_scale = grid.width / frame.image.width
    y_scale = grid.height / frame.image.height
    return [scale_face(face, x_scale, y_scale) for face in faces]
