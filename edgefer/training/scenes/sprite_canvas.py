"""A small grey RGBA-style canvas on which occluders and drawings are painted, in units of face size."""

from __future__ import annotations

import cv2
import numpy as np
from numpy.typing import ArrayLike

SPRITE_PX = 128
SPRITE_RADIUS = 1.25  # Face sizes from the sprite's centre to its edge.
PX_PER_UNIT = SPRITE_PX / (2 * SPRITE_RADIUS)
SUBPIXEL_BITS = 4
X = ((np.arange(SPRITE_PX, dtype=np.float32) + 0.5) / PX_PER_UNIT - SPRITE_RADIUS)[None, :]
Y = X.T


def blur(plane: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian blur of `sigma` face sizes."""
    return cv2.GaussianBlur(plane, (0, 0), sigma * PX_PER_UNIT)


def generate_noise(rng: np.random.Generator, columns: int, rows: int) -> np.ndarray:
    """Return smooth unit noise with `columns` x `rows` independent values."""
    values = rng.standard_normal((rows, columns), np.float32)
    return cv2.resize(values, (SPRITE_PX, SPRITE_PX), interpolation=cv2.INTER_CUBIC)


def rasterize(points: ArrayLike, thickness: float = 0.0) -> np.ndarray:
    """Return the coverage of the polygon through `points`, or of the open polyline if `thickness` is given."""
    coverage = np.zeros((SPRITE_PX, SPRITE_PX), np.uint8)
    pixels = (np.asarray(points) + SPRITE_RADIUS) * PX_PER_UNIT - 0.5
    vertices = [np.round(pixels * 2**SUBPIXEL_BITS).astype(np.int32)]
    if thickness:
        cv2.polylines(
            coverage, vertices, False, 255, max(1, round(thickness * PX_PER_UNIT)), cv2.LINE_AA, SUBPIXEL_BITS
        )
    else:
        cv2.fillPoly(coverage, vertices, 255, cv2.LINE_AA, SUBPIXEL_BITS)
    return coverage.astype(np.float32) / 255


def trace_ellipse(x: float, y: float, radius_x: float, radius_y: float, exponent: float = 2.0) -> np.ndarray:
    """Return the closed outline of a superellipse. A larger `exponent` is more rectangular."""
    angles = np.linspace(0, 2 * np.pi, 41)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    outline: np.ndarray = np.sign(circle) * np.abs(circle) ** (2 / exponent) * (radius_x, radius_y) + (x, y)
    return outline


def trace_arc(x: float, y: float, half_width: float, sag: float) -> np.ndarray:
    """Return a parabola whose ends are at height `y`, and whose middle is `sag` lower."""
    positions = np.linspace(-1, 1, 13)
    return np.column_stack([x + half_width * positions, y + sag * (1 - positions**2)])


class Canvas:
    """Premultiplied `luma` and `alpha` planes, both from 0 to 1."""

    def __init__(self) -> None:
        self.luma = np.zeros((SPRITE_PX, SPRITE_PX), np.float32)
        self.alpha = np.zeros_like(self.luma)

    def paint(self, coverage: np.ndarray, luma: np.ndarray | float) -> None:
        """Composite `luma` over the canvas with opacity `coverage`."""
        self.luma += coverage * (np.clip(luma, 0, 1) - self.luma)
        self.alpha += coverage * (1 - self.alpha)

    def paint_with_shadow(self, coverage: np.ndarray, luma: np.ndarray | float, rng: np.random.Generator) -> None:
        """Paint over a soft shadow of random offset and strength."""
        shift = np.array([[1, 0, rng.uniform(-2, 2)], [0, 1, rng.uniform(-1, 3)]])
        shifted = cv2.warpAffine(coverage, shift, coverage.shape, borderMode=cv2.BORDER_REPLICATE)
        self.paint(blur(shifted, rng.uniform(0.015, 0.05)) * max(0.0, rng.uniform(-0.15, 0.55)), 0.0)
        self.paint(coverage, luma)
