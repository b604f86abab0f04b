"""The face networks. All return cells of CELL_VALUES values, as the decoding kernel reads them."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgefer.kernels import CELL_VALUES
from edgefer.models.config import ModelConfig
from edgefer.models.layers.convolution import Residual, build_conv_block, build_residual_stage


class FaceFinder(nn.Module):
    """Proposes faces at any roll in a scene. It works at stride 16, and each position answers for 2x2 cells."""

    def __init__(self, near: nn.Module, near_width: int, far_width: int, merge_width: int) -> None:
        super().__init__()
        self.near = near
        self.far = nn.Sequential(
            build_residual_stage(near_width, far_width, 1),
            build_conv_block(far_width, near_width, kernel_size=1, padding=0),
        )
        self.merge = build_conv_block(near_width, merge_width)
        self.head = nn.Conv2d(merge_width, 4 * CELL_VALUES, 1)
        assert self.head.bias is not None
        with torch.no_grad():
            self.head.bias[::CELL_VALUES] = -4  # Few cells hold a face.

    def forward(self, scenes: Tensor) -> Tensor:
        near = self.near(scenes)
        cells: Tensor = self.head(self.merge(near + functional.interpolate(self.far(near), scale_factor=2)))
        return cells.permute(0, 2, 3, 1)


class FaceFollower(nn.Module):
    """Says whether a roughly upright crop holds a face, and exactly where. `extra_count` logits follow its cell."""

    def __init__(self, features: nn.Module, width: int, extra_count: int = 0) -> None:
        super().__init__()
        self.features = features
        self.head = nn.Conv2d(width, CELL_VALUES + extra_count, 1)

    def forward(self, crops: Tensor) -> Tensor:
        cell: Tensor = self.head(self.features(crops))
        return cell.permute(0, 2, 3, 1)


def build_finder(config: ModelConfig) -> nn.Module:
    """Build `facefinder`: 85 MMAC at 320x192."""
    near = nn.Sequential(
        build_conv_block(1, 32, kernel_size=4, stride=4, padding=0),
        build_conv_block(32, 48, stride=2),
        build_conv_block(48, 48),
        build_residual_stage(48, 64, 1),
    )
    return FaceFinder(near, near_width=64, far_width=96, merge_width=80)


def build_lite_finder(config: ModelConfig) -> nn.Module:
    """Build `facefinder-lite`: 23 MMAC at 320x192."""
    near = nn.Sequential(
        build_conv_block(1, 16, kernel_size=4, stride=4, padding=0),
        build_conv_block(16, 32, stride=2),
        build_conv_block(32, 40, stride=2),
        build_conv_block(40, 40),
    )
    return FaceFinder(near, near_width=40, far_width=64, merge_width=56)


def build_follower(config: ModelConfig) -> nn.Module:
    """Build `facefollower`, or `facechecker` with its occlusion outputs: 6 MMAC at 48x48."""
    features = nn.Sequential(
        build_conv_block(1, 16, kernel_size=4, stride=2),
        build_conv_block(16, 32, stride=2),
        build_conv_block(32, 32),
        build_conv_block(32, 64, stride=2),
        Residual(64),
        build_conv_block(64, 96, stride=2),
        build_conv_block(96, 128, padding=0),
    )
    return FaceFollower(features, 128, len(config.spec.named_outputs))


def build_lite_follower(config: ModelConfig) -> nn.Module:
    """Build `facefollower-lite`: 1.7 MMAC at 32x32."""
    features = nn.Sequential(
        build_conv_block(1, 16, kernel_size=4, stride=2),
        build_conv_block(16, 32, stride=2),
        build_conv_block(32, 32),
        build_conv_block(32, 48, stride=2),
        build_conv_block(48, 48),
        build_conv_block(48, 96, stride=2),
        build_conv_block(96, 128, kernel_size=2, padding=0),
    )
    return FaceFollower(features, 128, len(config.spec.named_outputs))
