"""Drawing results on a copy of the frame."""

from __future__ import annotations

import cmath
import math
from typing import Tuple

import cv2
import numpy as np

from edgefer.kernels import Image
from edgefer.metadata.labels import UNCERTAIN
from edgefer.pipeline.sinks.formatting import format_label, format_pain_expression
from edgefer.vision.face import Face

Colour = Tuple[int, int, int]

LABELLED_BGR = (255, 205, 80)
UNCERTAIN_BGR = (190, 190, 190)
PAIN_BGR = (60, 150, 255)
EMPTY_BAR_BGR = (245, 245, 245)
TEXT_BGR = (20, 20, 20)
HIGH_PAIN_EXPRESSION = 0.5
MIN_DETAILED_WIDTH = 40  # In line widths.
BAR_SPACING_PX = 2
NOSE_INDEX = 2
FONT = cv2.FONT_HERSHEY_SIMPLEX


def convert_to_bgr(image: Image) -> np.ndarray:
    """Return an upright BGR copy of `image`."""
    first_plane = image.planes[0]
    if len(image.planes) == 3:
        chroma_planes = [cv2.resize(plane, first_plane.shape[::-1]) for plane in image.planes[1:]]
        bgr = cv2.transform(cv2.merge([first_plane, *chroma_planes]), image.encoding.mix["bgr"])
    elif first_plane.ndim == 3:
        bgr = first_plane.copy()
    else:
        bgr = cv2.cvtColor(first_plane, cv2.COLOR_GRAY2BGR)
    for _ in range(image.rotation_steps):
        bgr = cv2.rotate(bgr, cv2.ROTATE_90_CLOCKWISE)
    return bgr


class Canvas:
    """A BGR copy of `image`, with a font scale and a line width in proportion to its size."""

    def __init__(self, image: Image) -> None:
        self.pixels = convert_to_bgr(image)
        self._font_scale = max(0.4, max(image.width, image.height) / 1400)
        self._line_width = max(1, round(1.5 * self._font_scale))

    def draw_face(self, face: Face) -> None:
        """Draw the box and label of `face`, and its other results unless they would cover a small face."""
        colour = UNCERTAIN_BGR if face.label == UNCERTAIN else LABELLED_BGR
        left, top, width, height = map(round, face.box)
        cv2.rectangle(self.pixels, (left, top), (left + width, top + height), colour, self._line_width + 1)
        self._draw_caption(format_label(face), left, top, colour, is_above=True)
        is_large = width > MIN_DETAILED_WIDTH * self._line_width
        is_pain_high = (face.pain_expression or 0) >= HIGH_PAIN_EXPRESSION
        if (is_large or is_pain_high) and (text := format_pain_expression(face)):
            self._draw_caption(text, left, top + height, PAIN_BGR if is_pain_high else colour, is_above=False)
        if is_large:
            self._draw_landmarks(face, colour)
        if is_large and face.readable:
            self._draw_action_units(face, colour)

    def _fill_rectangle(self, left: int, top: int, width: int, height: int, colour: Colour) -> None:
        cv2.rectangle(self.pixels, (left, top), (left + width, top + height), colour, cv2.FILLED)

    def _draw_caption(self, text: str, left: int, edge_y: int, colour: Colour, is_above: bool) -> None:
        """Draw `text` on a filled rectangle above or below `edge_y`, moved inside the image if necessary."""
        (text_width, text_height), margin = cv2.getTextSize(text, FONT, self._font_scale, self._line_width)
        width = text_width + 2 * margin
        height = text_height + 2 * margin
        top = edge_y - height if is_above else edge_y
        top = max(min(top, self.pixels.shape[0] - height), 0)
        left = max(min(left, self.pixels.shape[1] - width), 0)
        self._fill_rectangle(left, top, width, height, colour)
        origin = (left + margin, top + height - margin)
        cv2.putText(self.pixels, text, origin, FONT, self._font_scale, TEXT_BGR, self._line_width, cv2.LINE_AA)

    def _draw_landmarks(self, face: Face, colour: Colour) -> None:
        """Draw the five landmarks, and a line from the nose in the direction of the head pose."""
        points = [(round(x), round(y)) for x, y in face.landmarks]
        for point in points:
            cv2.circle(self.pixels, point, self._line_width, colour, cv2.FILLED, cv2.LINE_AA)
        if face.head_pose:
            yaw, pitch, roll = map(math.radians, face.head_pose)
            _, _, box_width, _ = face.box
            # Image points are complex numbers here, so that multiplication applies the roll.
            direction = complex(math.sin(yaw), -math.sin(pitch) * math.cos(yaw)) * cmath.exp(1j * roll)
            end = complex(*points[NOSE_INDEX]) + direction * box_width / 2
            end_point = (round(end.real), round(end.imag))
            cv2.line(self.pixels, points[NOSE_INDEX], end_point, colour, self._line_width, cv2.LINE_AA)

    def _draw_action_units(self, face: Face, colour: Colour) -> None:
        """Draw one labelled bar per action unit, beside the box."""
        box_left, bar_top, box_width, _ = map(round, face.box)
        font_scale = 0.6 * self._font_scale
        (text_width, text_height), margin = cv2.getTextSize("AU00", FONT, font_scale, 1)
        bar_width = text_width + 2 * margin
        bar_height = text_height + 2 * margin
        bar_left = box_left + box_width + margin
        if bar_left + bar_width > self.pixels.shape[1]:
            bar_left = box_left - margin - bar_width
        for name, score in face.action_units.items():
            self._fill_rectangle(bar_left, bar_top, bar_width, bar_height, EMPTY_BAR_BGR)
            self._fill_rectangle(bar_left, bar_top, round(score * bar_width), bar_height, colour)
            origin = (bar_left + margin, bar_top + bar_height - margin)
            cv2.putText(self.pixels, name, origin, FONT, font_scale, TEXT_BGR, 1, cv2.LINE_AA)
            bar_top += bar_height + BAR_SPACING_PX


def annotate_image(image: Image, faces: list[Face]) -> np.ndarray:
    """Return a BGR copy of `image` with `faces` drawn on it."""
    canvas = Canvas(image)
    for face in faces:
        canvas.draw_face(face)
    return canvas.pixels


def letterbox_image(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return `pixels` scaled to fit `width` by `height`, centred and padded with black."""
    row_count, column_count = pixels.shape[:2]
    if (column_count, row_count) == (width, height):
        return pixels
    needs_only_padding = 0 <= width - column_count <= 1 and 0 <= height - row_count <= 1
    if not needs_only_padding:
        scale = min(width / column_count, height / row_count)
        column_count = max(1, int(column_count * scale))
        row_count = max(1, int(row_count * scale))
        pixels = cv2.resize(pixels, (column_count, row_count), interpolation=cv2.INTER_AREA)
    top = (height - row_count) // 2
    bottom = height - row_count - top
    left = (width - column_count) // 2
    right = width - column_count - left
    return cv2.copyMakeBorder(pixels, top, bottom, left, right, cv2.BORDER_CONSTANT)
