"""Replacing layers that an Edge TPU does not support with equivalents that it does."""

from __future__ import annotations

import copy
from typing import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


class PointwiseLinear(nn.Module):
    """`linear` as a 1x1 convolution, which unlike FULLY_CONNECTED supports many vectors and per-channel weights."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias

    def forward(self, tokens: Tensor) -> Tensor:
        image = tokens.reshape(1, 1, -1, tokens.shape[-1]).permute(0, 3, 1, 2)
        projected = functional.conv2d(image, self.weight[..., None, None], self.bias)
        return projected.permute(0, 2, 3, 1).reshape(*tokens.shape[:-1], -1)


class Activation(nn.Module):
    """An elementwise `function` as a module."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, values: Tensor) -> Tensor:
        return self.function(values)


class EdgePaddedMaxPool(nn.Module):
    """`pool` with replicate padding, which gives the same maxima. An Edge TPU cannot pad with -inf."""

    def __init__(self, pool: nn.MaxPool2d) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(pool.kernel_size, pool.stride)

    def forward(self, features: Tensor) -> Tensor:
        for axis in (2, 3):
            features = torch.cat([features.narrow(axis, 0, 1), features, features.narrow(axis, -1, 1)], axis)
        pooled: Tensor = self.pool(features)
        return pooled


def create_replacement(layer: nn.Module) -> nn.Module | None:
    """Return a supported equivalent of `layer`, or None to keep it."""
    class_name = type(layer).__name__  # The name also matches timm's own versions of these layers.
    if type(layer) is nn.Linear:
        return PointwiseLinear(layer)
    if isinstance(layer, nn.MaxPool2d) and (layer.stride, layer.padding, layer.dilation) == (2, 1, 1):
        return None if layer.ceil_mode else EdgePaddedMaxPool(layer)
    if class_name in ("GELU", "GELUTanh"):  # The approximation's error is about 0.02, or one int8 step.
        return Activation(lambda x: x * torch.sigmoid(1.702 * x))
    if class_name in ("Hardswish", "HardSwish"):  # In this form, the converter does not fuse it into HARD_SWISH.
        return Activation(lambda x: x * (functional.hardtanh(x * (1 / 3)) * 0.5 + 0.5))
    if isinstance(layer, nn.LeakyReLU):
        slope = layer.negative_slope
        return Activation(lambda x: x * slope + functional.relu(x) * (1 - slope))
    return None


def rewrite_for_edge_tpu(model: nn.Module) -> nn.Module:
    """Return a copy of `model` with its unsupported layers replaced."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            setattr(parent, name, create_replacement(layer) or layer)
    return model
