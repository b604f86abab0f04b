"""The runtime's LBP and HOG maps (kernels/csrc/texture.c) as tensor operations, so that batches stay on the GPU."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

NEIGHBOR_OFFSETS = ((-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1))  # Highest bit first.
# The bilinear weights of a point on the unit circle's diagonal, in millionths.
ADJACENT_WEIGHT = 207105
CORNER_WEIGHT = 500005
HOG_BIN_COUNT = 9
HOG_CELL_SIZE = 8


def compute_lbp(luma: Tensor, circular: bool) -> Tensor:
    """Return local binary patterns from 0 to 255. `luma` is (n, 1, height, width), with integers from 0 to 255."""
    height, width = luma.shape[2:]
    padded = functional.pad(luma, (1, 1, 1, 1), "replicate")
    differences = {
        (row, column): padded[..., 1 + row : 1 + row + height, 1 + column : 1 + column + width] - luma
        for row, column in NEIGHBOR_OFFSETS
    }
    codes = torch.zeros_like(luma)
    for (row, column), difference in differences.items():
        if circular and row and column:
            adjacent_sum = differences[row, 0] + differences[0, column]
            difference = ADJACENT_WEIGHT * adjacent_sum.int() + CORNER_WEIGHT * difference.int()
        codes = torch.add(difference >= 0, codes, alpha=2)
    return codes


def compute_hog(luma: Tensor) -> Tensor:
    """Return, for each pixel of `luma`, its orientation's bin of its cell's normalized gradient histogram."""
    height, width = luma.shape[2:]
    gradient_x = functional.pad(luma[..., 2:] - luma[..., :-2], (1, 1))
    gradient_y = functional.pad(luma[..., 2:, :] - luma[..., :-2, :], (0, 0, 1, 1))
    first_quadrant_bins = (torch.atan2(gradient_y.abs(), gradient_x.abs()) * (HOG_BIN_COUNT / math.pi)).long()
    bins = torch.where(gradient_x * gradient_y < 0, HOG_BIN_COUNT - 1 - first_quadrant_bins, first_quadrant_bins)
    rows, columns = (torch.arange(size, device=luma.device) // HOG_CELL_SIZE for size in (height, width))
    row_count, column_count = (math.ceil(size / HOG_CELL_SIZE) for size in (height, width))
    indices = (bins + HOG_BIN_COUNT * (rows[:, None] * column_count + columns)).flatten(1)
    histograms = luma.new_zeros(len(luma), row_count * column_count, HOG_BIN_COUNT)
    histograms.flatten(1).scatter_add_(1, indices, torch.hypot(gradient_x, gradient_y).flatten(1))
    histograms = histograms * (histograms.square().sum(2, keepdim=True) + 1e-6).rsqrt()
    return histograms.flatten(1).gather(1, indices).view_as(luma)
