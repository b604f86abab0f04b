"""TriCAFFNet: image, landmark and texture streams that attend with each other's queries."""

from __future__ import annotations

import torch
from timm.layers.drop import DropPath
from timm.layers.squeeze_excite import SEModule
from torch import Tensor, nn
from torch.nn import functional

from edgefer.models.config import ModelConfig
from edgefer.models.layers.attention import TransformerBlock, flatten_to_tokens
from edgefer.models.layers.face_backbones import MobileFaceNet, build_ir50

WIDTH = 256
HEAD_COUNT = 8
BLOCK_COUNT = 8
TOKEN_SIZE_PX = 32
DROP_PATH_PROBABILITY = 0.01


class TriCrossBlock(nn.ModuleList):
    """One transformer block per stream, the image's first.

    With `has_cross_attention`, the image stream uses the sum of the other streams' queries, and they use its query.
    """

    def __init__(self, stream_count: int, has_cross_attention: bool) -> None:
        super().__init__(
            TransformerBlock(WIDTH, HEAD_COUNT, mlp_ratio=2, drop_path=DropPath(DROP_PATH_PROBABILITY))
            for _ in range(stream_count)
        )
        self.has_cross_attention = has_cross_attention and stream_count > 1

    def forward(self, streams: list[Tensor]) -> list[Tensor]:
        layers = [layer for layer in self if isinstance(layer, TransformerBlock)]
        queries, keys, values = zip(*(layer.project_qkv(tokens) for layer, tokens in zip(layers, streams)))
        if self.has_cross_attention:
            image_query, *other_queries = queries
            summed_query = sum(other_queries[1:], other_queries[0])
            queries = (summed_query, *[image_query] * len(other_queries))
        return [layer.update_tokens(*tensors) for layer, *tensors in zip(layers, streams, queries, keys, values)]


class TriCaffNet(nn.Module):
    """Maps RGB planes, an LBP plane and a HOG plane to one logit per output."""

    cam_layer = "projections.0"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.has_landmarks = config.is_enabled("landmarks")
        self.has_texture = config.is_enabled("texture")
        stream_count = 1 + self.has_landmarks + self.has_texture
        token_count = (config.spec.input.width // TOKEN_SIZE_PX) ** 2
        self.image = build_ir50()
        if stream_count > 1:
            self.landmarks = MobileFaceNet()  # The texture stream shares it.
        self.projections = nn.ModuleList([nn.Conv2d(256, WIDTH, 3, stride=2, padding=1)])
        self.projections.extend(nn.Conv2d(512, WIDTH, 1) for _ in range(stream_count - 1))
        self.positions = nn.Parameter(0.02 * torch.randn(1, token_count, WIDTH))
        self.blocks = nn.Sequential(
            *(TriCrossBlock(stream_count, config.is_enabled("cross-attention")) for _ in range(BLOCK_COUNT))
        )
        self.norm = nn.LayerNorm(stream_count * WIDTH)
        self.excite = SEModule(stream_count * WIDTH)
        self.head = nn.Linear(stream_count * WIDTH, config.output_count)

    def forward(self, planes: Tensor) -> Tensor:
        planes = functional.avg_pool2d(planes, 2)  # Both backbones expect 112x112.
        feature_maps = [self.image(planes[:, :3])]
        if self.has_landmarks:
            feature_maps.append(self.landmarks(planes[:, :3]))
        if self.has_texture:
            texture = (planes[:, 3:4] + planes[:, 4:]) / 2
            feature_maps.append(self.landmarks(torch.cat([texture] * 3, 1)))
        streams = [
            flatten_to_tokens(projection(feature_map)) + self.positions
            for projection, feature_map in zip(self.projections, feature_maps)
        ]
        tokens = self.norm(torch.cat(self.blocks(streams), 2))
        logits: Tensor = self.head(self.excite(tokens.transpose(1, 2)[..., None]).mean((2, 3)))
        return logits
