"""RERS-FoG's two models, `pca-cnn` and `yolov8-sa`. The paper does not specify their layer sizes."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from edgefer.models.config import ModelConfig
from edgefer.models.layers.attention import flatten_to_tokens
from edgefer.models.layers.convolution import build_conv_block, build_silu_block

COMPONENT_GRID_SIZE = 16  # The 256 principal components are reshaped to a square map.
SPPF_POOLING_COUNT = 3


class SpatialGate(nn.Module):
    """Spatial attention: one sigmoid weight per position."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Conv2d(width, 1, 1), nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        gated: Tensor = features * self.gate(features)
        return gated


class PcaCnn(nn.Module):
    """A CNN over the principal components of a luma crop. Call `fit_projection` before training."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.projection = nn.Linear(config.spec.input.width * config.spec.input.height, COMPONENT_GRID_SIZE**2)
        self.projection.requires_grad_(False)
        attention = [SpatialGate(64)] if config.is_enabled("attention") else []
        self.features = nn.Sequential(
            build_conv_block(1, 32), build_conv_block(32, 64, stride=2), *attention, build_conv_block(64, 64, stride=2)
        )
        # Pooling would discard the position, which identifies the component.
        self.hidden = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * 16, 128), nn.ReLU())
        self.head = nn.Linear(128, config.output_count)

    @torch.no_grad()
    def fit_projection(self, faces: Tensor) -> None:
        """Fit PCA to `faces`. Standardization and scaling are folded into `projection`, so export includes them."""
        pixels = faces.flatten(1)
        mean = pixels.mean(0)
        std = pixels.std(0).clamp_min(0.01)
        _, singular_values, components = torch.pca_lowrank((pixels - mean) / std, COMPONENT_GRID_SIZE**2)
        component_stds = singular_values / len(pixels) ** 0.5
        largest_std = component_stds[0]
        # Partial whitening: full whitening would amplify the noise in the weakest components.
        scales = (component_stds * largest_std).sqrt().clamp_min(0.1 * largest_std)
        weight = components.T / std / scales[:, None]
        self.projection.weight.copy_(weight)
        self.projection.bias.copy_(-weight @ mean)

    def forward(self, faces: Tensor) -> Tensor:
        components = self.projection(faces.flatten(1)).reshape(-1, 1, COMPONENT_GRID_SIZE, COMPONENT_GRID_SIZE)
        logits: Tensor = self.head(self.hidden(self.features(components)))
        return logits


class C2f(nn.Module):
    """Half of the channels pass through `block_count` residual blocks, whose outputs are all concatenated."""

    def __init__(self, width: int, block_count: int) -> None:
        super().__init__()
        half_width = width // 2
        self.opening = build_silu_block(width, width, kernel_size=1)
        self.closing = build_silu_block(width + block_count * half_width, width, kernel_size=1)
        self.chain = nn.ModuleList(
            nn.Sequential(build_silu_block(half_width, half_width), build_silu_block(half_width, half_width))
            for _ in range(block_count)
        )

    def forward(self, features: Tensor) -> Tensor:
        feature_maps = [self.opening(features)]
        branch = feature_maps[0].chunk(2, 1)[1]
        for block in self.chain:
            branch = branch + block(branch)
            feature_maps.append(branch)
        fused: Tensor = self.closing(torch.cat(feature_maps, 1))
        return fused


class Sppf(nn.Module):
    """Fast spatial pyramid pooling: concatenates a map with its successive max-poolings."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.opening = build_silu_block(width, width // 2, kernel_size=1)
        self.closing = build_silu_block(2 * width, width, kernel_size=1)
        self.widen = nn.MaxPool2d(5, stride=1, padding=2)

    def forward(self, features: Tensor) -> Tensor:
        feature_maps = [self.opening(features)]
        for _ in range(SPPF_POOLING_COUNT):
            feature_maps.append(self.widen(feature_maps[-1]))
        fused: Tensor = self.closing(torch.cat(feature_maps, 1))
        return fused


class SelfAttention(nn.Module):
    """Single-head self-attention over a map's positions, added with the learned gain `gamma`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Conv2d(width, width // 8, 1)
        self.key = nn.Conv2d(width, width // 8, 1)
        self.value = nn.Conv2d(width, width, 1)
        self.weights = nn.Softmax(-1)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, features: Tensor) -> Tensor:
        scores = flatten_to_tokens(self.query(features)) @ self.key(features).flatten(2) * self.key.out_channels**-0.5
        attended: Tensor = (self.weights(scores) @ flatten_to_tokens(self.value(features))).transpose(1, 2)
        return self.gamma * attended.reshape_as(features) + features


class YoloSelfAttention(nn.Module):
    """A backbone at YOLOv8n's widths, with self-attention. Its last stage has stride 1, for the paper's 14x14 map."""

    cam_layer = "features"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.features = nn.Sequential(
            build_silu_block(3, 16, stride=2),
            build_silu_block(16, 32, stride=2),
            C2f(32, block_count=1),
            build_silu_block(32, 64, stride=2),
            C2f(64, block_count=2),
            build_silu_block(64, 128, stride=2),
            C2f(128, block_count=2),
            build_silu_block(128, 256),
            C2f(256, block_count=1),
            Sppf(256),
        )
        if config.is_enabled("attention"):
            self.features.append(SelfAttention(256))
        self.head = nn.Linear(256, config.output_count)

    def forward(self, faces: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(faces).mean((2, 3)))
        return logits
