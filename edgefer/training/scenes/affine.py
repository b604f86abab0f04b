"""Batches of 2D affine maps, shaped (n, 2, 3). They avoid matrix products, whose reduced precision moves pixels."""

from __future__ import annotations

import torch
from torch import Tensor


def build_affine(origin: Tensor, scale_x: Tensor, scale_y: Tensor, angle: Tensor) -> Tensor:
    """Return maps that scale, rotate clockwise by `angle` radians, and translate by `origin` (n, 2)."""
    cosine, sine = angle.cos(), angle.sin()
    entries = [scale_x * cosine, -scale_y * sine, origin[:, 0], scale_x * sine, scale_y * cosine, origin[:, 1]]
    return torch.stack(entries, 1).view(-1, 2, 3)


def transform_points(maps: Tensor, points: Tensor) -> Tensor:
    """Apply each of `maps` to its row of `points`, shaped (n, count, 2)."""
    return (maps[:, None, :, :2] * points[:, :, None, :]).sum(3) + maps[:, None, :, 2]


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    """Return the maps that apply `inner`, then `outer`."""
    product = (outer[:, :, :2, None] * inner[:, None]).sum(2)
    product[:, :, 2] += outer[:, :, 2]
    return product


def invert(maps: Tensor) -> Tensor:
    """Return the inverse of each of `maps`."""
    a, b, x, c, d, y = maps.flatten(1).unbind(1)
    adjugate = torch.stack([d, -b, b * y - d * x, -c, a, c * x - a * y], 1)
    return (adjugate / (a * d - b * c)[:, None]).view(-1, 2, 3)


def transform_grid(maps: Tensor, size: int) -> Tensor:
    """Return (n, 2, size, size) images of the pixel centres of a square whose own centre is the origin."""
    positions = torch.arange(size, device=maps.device) + (0.5 - size / 2)
    columns = maps[:, :, 0, None] * positions + maps[:, :, 2, None]
    return columns[:, :, None, :] + (maps[:, :, 1, None] * positions)[..., None]
