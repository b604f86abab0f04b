"""Convolution blocks."""

from __future__ import annotations

from torch import Tensor, nn


def build_conv_block(
    input_width: int, output_width: int, kernel_size: int = 3, stride: int = 1, padding: int = 1, groups: int = 1
) -> nn.Sequential:
    """Return a convolution from `input_width` to `output_width` channels, with batch norm and ReLU."""
    return nn.Sequential(
        nn.Conv2d(input_width, output_width, kernel_size, stride, padding, groups=groups, bias=False),
        nn.BatchNorm2d(output_width),
        nn.ReLU(inplace=True),
    )


def build_silu_block(
    input_width: int, output_width: int, kernel_size: int = 3, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    """Return a same-padded convolution from `input_width` to `output_width` channels, with batch norm and SiLU."""
    return nn.Sequential(
        nn.Conv2d(input_width, output_width, kernel_size, stride, kernel_size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(output_width),
        nn.SiLU(inplace=True),
    )


class Residual(nn.Module):
    """A ResNet basic block with `width` channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        norm = nn.BatchNorm2d(width)
        nn.init.constant_(norm.weight, 0.2)  # Initialization near the identity allows a high learning rate.
        self.branch = nn.Sequential(
            build_conv_block(width, width), nn.Conv2d(width, width, 3, padding=1, bias=False), norm
        )

    def forward(self, features: Tensor) -> Tensor:
        summed: Tensor = features + self.branch(features)
        return summed.relu_()


def build_residual_stage(input_width: int, output_width: int, block_count: int) -> nn.Sequential:
    """Return a stride-2 convolution block, followed by `block_count` residual blocks."""
    downsampling = build_conv_block(input_width, output_width, stride=2)
    return nn.Sequential(downsampling, *(Residual(output_width) for _ in range(block_count)))
