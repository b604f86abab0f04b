"""The distribution of a heat map over the regions of an aligned face."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

from edgefer.metadata.manifest import FER_FRAMING, Preprocessing

HEAT_MAP_SIZE = 288


class RegionBounds(NamedTuple):
    """A horizontally centred rectangle, in fractions of a crop that is framed like FER2013."""

    half_width: float
    top: float
    bottom: float


# A pixel belongs to the first region that contains it.
REGIONS = {
    "brow": RegionBounds(half_width=0.36, top=0.08, bottom=0.33),
    "eyes": RegionBounds(half_width=0.36, top=0.33, bottom=0.48),
    "nose": RegionBounds(half_width=0.12, top=0.48, bottom=0.68),
    "mouth": RegionBounds(half_width=0.24, top=0.68, bottom=0.88),
    "cheeks": RegionBounds(half_width=0.38, top=0.48, bottom=0.88),
    "elsewhere": RegionBounds(half_width=np.inf, top=-np.inf, bottom=np.inf),
}


def upsample_heat_map(heat_map: np.ndarray) -> np.ndarray:
    """Return `heat_map` as a non-negative square of `HEAT_MAP_SIZE` pixels."""
    size = (HEAT_MAP_SIZE, HEAT_MAP_SIZE)
    return cv2.resize(heat_map.astype(np.float32), size, interpolation=cv2.INTER_CUBIC).clip(0)


def compute_region_fractions(heat_map: np.ndarray, preprocessing: Preprocessing) -> dict[str, float]:
    """Return the fraction of the sum of `heat_map` in each of `REGIONS`, for a crop framed by `preprocessing`."""
    framing = preprocessing.framing
    assert framing
    heat_map = upsample_heat_map(heat_map)
    y, x = ((np.indices(heat_map.shape) + 0.5) / HEAT_MAP_SIZE - 0.5) * framing.scale / FER_FRAMING.scale
    y += 0.5 + (framing.shift - FER_FRAMING.shift) / FER_FRAMING.scale
    x *= preprocessing.width / preprocessing.height
    masks = [(abs(x) < bounds.half_width) & (bounds.top <= y) & (y < bounds.bottom) for bounds in REGIONS.values()]
    totals = np.bincount(np.argmax(masks, 0).ravel(), heat_map.ravel(), len(REGIONS))
    return dict(zip(REGIONS, (totals / max(totals.sum(), 1e-12)).tolist()))
