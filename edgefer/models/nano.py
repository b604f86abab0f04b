"""`nano`: a residual convolutional expression classifier."""

from __future__ import annotations

from torch import Tensor, nn

from edgefer.models.config import ModelConfig
from edgefer.models.layers.convolution import Residual, build_conv_block, build_residual_stage


class Nano(nn.Module):
    """Maps 48x48 luma crops to one logit per output."""

    cam_layer = "features.3"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.features = nn.Sequential(
            build_conv_block(1, 32, kernel_size=4, stride=2),
            Residual(32),
            build_residual_stage(32, 64, block_count=2),
            build_residual_stage(64, 128, block_count=2),
            nn.AvgPool2d(6),
        )
        self.dropout = nn.Dropout(0.1)
        # An Edge TPU supports per-channel quantized weights only in convolutions.
        self.head = nn.Conv2d(128, config.output_count, 1)

    def forward(self, faces: Tensor) -> Tensor:
        logits: Tensor = self.head(self.dropout(self.features(faces)))
        return logits.flatten(1)
