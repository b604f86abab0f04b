"""The regions of an image that the finder samples. Its input has one size, so a large image is tiled."""

from __future__ import annotations

import math
from functools import lru_cache

from edgefer.kernels import SamplingRegion

# In the finder's input pixels:
MIN_RELIABLE_FACE_PX = 14  # The smallest size that it finds reliably. It finds many faces down to 9.
TILE_OVERLAP_PX = 48  # A face up to this size is complete in at least one tile. A coarser level has the larger ones.
MAX_LEVEL_RATIO = 3  # Between the steps of consecutive levels.
MIN_STEP = 0.5  # Image pixels per input pixel. Further enlargement adds no detail.


def compute_tile_centres(length: float, tile_length: float, overlap: float) -> list[float]:
    """Return the evenly spaced centres of the fewest tiles that cover `length` with at least `overlap`."""
    tile_count = math.ceil((length - overlap) / (tile_length - overlap) - 1e-6)
    if tile_count <= 1:
        return [length / 2]
    return [tile_length / 2 + index * (length - tile_length) / (tile_count - 1) for index in range(tile_count)]


@lru_cache(maxsize=32)
def get_search_regions(
    image_size: tuple[int, int], tile_size: tuple[int, int], min_face_px: float
) -> tuple[SamplingRegion, ...]:
    """Return one region for the whole image, then finer levels of tiles until `min_face_px` is resolved."""
    width, height = image_size
    tile_width, tile_height = tile_size
    if height > width:  # The finder accepts any roll, so a tall image is rotated to fill its input.
        angle = math.pi / 2
        coarsest_step = max(width / tile_height, height / tile_width, MIN_STEP)
    else:
        angle = 0.0
        coarsest_step = max(width / tile_width, height / tile_height, MIN_STEP)
    regions = [(width / 2, height / 2, coarsest_step, angle)]
    finest_step = max(min_face_px / MIN_RELIABLE_FACE_PX, MIN_STEP)
    level_count = math.ceil(math.log(max(coarsest_step / finest_step, 1), MAX_LEVEL_RATIO))
    for level in range(1, level_count + 1):
        step = coarsest_step * (finest_step / coarsest_step) ** (level / level_count)
        regions += [
            (x, y, step, 0.0)
            for y in compute_tile_centres(height, tile_height * step, TILE_OVERLAP_PX * step)
            for x in compute_tile_centres(width, tile_width * step, TILE_OVERLAP_PX * step)
        ]
    return tuple(regions)
