"""`pico` and `femto`: small classifiers of dense convolutions and inverted residuals."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn

from edgefer.models.config import ModelConfig
from edgefer.models.layers.convolution import build_conv_block

INPUT_SIZE = 48


class Stage(NamedTuple):
    """One block per entry of `hidden_widths`, where 0 selects a dense convolution. The first halves the resolution."""

    width: int
    hidden_widths: tuple[int, ...]


class CompactConfig(NamedTuple):
    """The channel counts of a `CompactClassifier`."""

    stem_width: int
    stages: tuple[Stage, ...]
    feature_width: int


# Checkpoints store only the architecture's name, so a released configuration never changes.
PICO = CompactConfig(
    stem_width=16,
    stages=(Stage(32, (0, 96, 96)), Stage(64, (128, 160, 160, 160)), Stage(96, (256, 288, 288))),
    feature_width=256,
)
FEMTO = CompactConfig(
    stem_width=16,
    stages=(Stage(32, (0, 0)), Stage(64, (0, 0, 0)), Stage(96, (0, 0, 0, 0))),
    feature_width=256,
)


class Block(nn.Module):
    """A 3x3 convolution, or an inverted residual of `hidden_width`. It has a skip connection if `stride` is 1."""

    def __init__(self, input_width: int, hidden_width: int, output_width: int, stride: int) -> None:
        super().__init__()
        self.is_residual = stride == 1
        if hidden_width:
            self.branch = nn.Sequential(
                *build_conv_block(input_width, hidden_width, kernel_size=1, padding=0),
                *build_conv_block(hidden_width, hidden_width, stride=stride, groups=hidden_width),
                nn.Conv2d(hidden_width, output_width, 1, bias=False),
                nn.BatchNorm2d(output_width),
            )
        else:
            self.branch = build_conv_block(input_width, output_width, stride=stride)
        if self.is_residual:  # Initialization near the identity allows a high learning rate.
            last_norm = [layer for layer in self.branch if isinstance(layer, nn.BatchNorm2d)][-1]
            nn.init.constant_(last_norm.weight, 0.3)

    def forward(self, features: Tensor) -> Tensor:
        branch: Tensor = self.branch(features)
        return features + branch if self.is_residual else branch


class CompactClassifier(nn.Module):
    """Maps 48x48 luma crops to `output_count` logits."""

    cam_layer = "features.2"

    def __init__(self, config: CompactConfig, output_count: int) -> None:
        super().__init__()
        width = config.stem_width
        stages = [build_conv_block(1, width, kernel_size=4, stride=2)]
        for stage in config.stages:
            blocks = [Block(width, stage.hidden_widths[0], stage.width, stride=2)]
            blocks += [Block(stage.width, hidden, stage.width, stride=1) for hidden in stage.hidden_widths[1:]]
            stages.append(nn.Sequential(*blocks))
            width = stage.width
        feature_width = config.feature_width
        # Faces are aligned, so pooling has a learned weight for each position.
        pooling = nn.Conv2d(feature_width, feature_width, INPUT_SIZE >> len(stages), groups=feature_width, bias=False)
        self.features = nn.Sequential(
            *stages,
            build_conv_block(width, feature_width, kernel_size=1, padding=0),
            pooling,
            nn.BatchNorm2d(feature_width),
        )
        # An Edge TPU supports per-channel quantized weights only in convolutions.
        self.head = nn.Conv2d(feature_width, output_count, 1)

    def forward(self, faces: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(faces))
        return logits.flatten(1)


def build_pico(config: ModelConfig) -> nn.Module:
    """Return `pico`, which uses inverted residuals."""
    return CompactClassifier(PICO, config.output_count)


def build_femto(config: ModelConfig) -> nn.Module:
    """Return `femto`, which uses dense convolutions."""
    return CompactClassifier(FEMTO, config.output_count)
