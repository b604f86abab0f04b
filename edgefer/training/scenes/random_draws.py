"""Random draws on a device, with static shapes, so that a CUDA graph can capture them."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def draw_uniform(like: Tensor, low: float, high: float) -> Tensor:
    """Return one value for each row of `like`."""
    return torch.empty(len(like), device=like.device).uniform_(low, high)


def draw_log_uniform(like: Tensor, low: float, high: float) -> Tensor:
    """Return one value for each row of `like`, uniform in its logarithm."""
    return draw_uniform(like, math.log(low), math.log(high)).exp()


def draw_flags(like: Tensor, probability: float | Tensor) -> Tensor:
    """Return one Boolean for each row of `like`, true with `probability`."""
    return draw_uniform(like, 0, 1) < probability


def draw_signs(like: Tensor) -> Tensor:
    """Return -1 or 1 for each row of `like`."""
    return torch.where(draw_flags(like, 0.5), -1.0, 1.0)


class WeightedSampler:
    """Draws indices with replacement, in proportion to `weights`."""

    def __init__(self, weights: Tensor) -> None:
        self.cumulative = torch.empty(len(weights), dtype=torch.float64, device=weights.device)
        self.set_weights(weights)

    def set_weights(self, weights: Tensor) -> None:
        """Replace the weights in place."""
        totals = weights.double().cumsum(0)
        self.cumulative.copy_(totals / totals[-1])

    def draw(self, count: int) -> Tensor:
        """Return `count` indices."""
        quantiles = torch.rand(count, dtype=torch.float64, device=self.cumulative.device)
        return torch.searchsorted(self.cumulative, quantiles, right=True).clamp_max_(len(self.cumulative) - 1)
