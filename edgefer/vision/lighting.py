"""Estimating a frame's brightness from a sparse sample, which is fast enough for every frame."""

from __future__ import annotations

from edgefer.kernels import Image

GRID_SIZE = 12
MIN_BRIGHTNESS_RATIO = 1.25
MIN_LEVEL_INCREASE = 4.0


def measure_brightness(image: Image) -> float:
    """Return the mean stored level of a sparse grid of pixels."""
    plane = image.planes[0]
    grid = plane[:: plane.shape[0] // GRID_SIZE + 1, :: plane.shape[1] // GRID_SIZE + 1].tobytes()
    return sum(grid) / len(grid)


def is_brighter(level: float, reference_level: float) -> bool:
    """Return whether `level` exceeds `reference_level` by enough to indicate that a light was switched on."""
    return level > MIN_BRIGHTNESS_RATIO * reference_level + MIN_LEVEL_INCREASE
