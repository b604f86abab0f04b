"""Non-square pixels. Faces are analysed on a rescaled copy, and reported in the stored image's coordinates."""

from __future__ import annotations

from fractions import Fraction

from edgefer.capture.base import PixelGrid

MAX_SAMPLE_ASPECT_RATIO = 8  # A tag above this, or below its inverse, is corrupt.
NEGLIGIBLE_DISTORTION = 0.02  # Too small to justify rescaling every frame.


def build_pixel_grid(width: int, height: int, ratio: Fraction | None, rotation_steps: int = 0) -> PixelGrid | None:
    """Return the upright grid of a stored image, or None if its sample aspect `ratio` is 1, missing or corrupt."""
    if not ratio or ratio == 1 or not 1 / MAX_SAMPLE_ASPECT_RATIO <= ratio <= MAX_SAMPLE_ASPECT_RATIO:
        return None
    if rotation_steps % 2:
        return PixelGrid(width=height, height=width, sample_aspect_ratio=1 / ratio)
    return PixelGrid(width=width, height=height, sample_aspect_ratio=ratio)


def compute_square_size(grid: PixelGrid) -> tuple[int, int]:
    """Return the width and height of `grid` with square pixels. One axis is upscaled, so that no detail is lost."""
    ratio = grid.sample_aspect_ratio
    if abs(ratio - 1) < NEGLIGIBLE_DISTORTION:
        return grid.width, grid.height
    if ratio > 1:
        return round(grid.width * ratio), grid.height
    return grid.width, round(grid.height / ratio)
