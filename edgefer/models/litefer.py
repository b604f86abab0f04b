"""LiteFer: a MobileViT with global attention (GAM), adaptive token sampling (ATS) and context broadcasting (CB)."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgefer.models.config import ModelConfig
from edgefer.models.layers.attention import TransformerBlock, split_heads
from edgefer.models.layers.convolution import build_silu_block

GAM_REDUCTION = 16
SAMPLED_TOKEN_FRACTION = 0.25  # Export requires a static token count.
# A sampling point within this many mean scores of a boundary in the CDF interpolates between both tokens.
# Otherwise rounding error would select the token, and back ends would disagree.
INTERPOLATION_WIDTH = 0.05
HEAD_COUNT = 4


class Gam(nn.Module):
    """The global attention mechanism: a channel gate at each position, then a spatial gate, without pooling."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden_width = width // GAM_REDUCTION
        self.channels = nn.Sequential(
            nn.Conv2d(width, hidden_width, 1), nn.ReLU(), nn.Conv2d(hidden_width, width, 1), nn.Sigmoid()
        )
        self.positions = nn.Sequential(
            build_silu_block(width, hidden_width, groups=hidden_width), nn.Conv2d(hidden_width, width, 1), nn.Sigmoid()
        )

    def forward(self, features: Tensor) -> Tensor:
        features = features * self.channels(features)
        gated: Tensor = features * self.positions(features)
        return gated


class Eca(nn.Module):
    """Efficient channel attention, which replaces `Gam` in the "gam" ablation."""

    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Conv2d(1, 1, (3, 1), padding=(1, 0), bias=False)

    def forward(self, features: Tensor) -> Tensor:
        gate: Tensor = self.mix(features.mean((2, 3))[:, None, :, None]).transpose(1, 2).sigmoid()
        return features * gate


class Mgam(nn.Module):
    """A MobileNetV2 inverted residual with `Gam` before its projection."""

    def __init__(self, input_width: int, output_width: int, stride: int, config: ModelConfig) -> None:
        super().__init__()
        hidden_width = 2 * input_width
        self.is_residual = stride == 1 and input_width == output_width
        self.branch = nn.Sequential(
            build_silu_block(input_width, hidden_width, kernel_size=1),
            build_silu_block(hidden_width, hidden_width, stride=stride, groups=hidden_width),
            Gam(hidden_width) if config.is_enabled("gam") else Eca(),
            nn.Conv2d(hidden_width, output_width, 1, bias=False),
            nn.BatchNorm2d(output_width),
        )

    def forward(self, features: Tensor) -> Tensor:
        branch: Tensor = self.branch(features)
        return features + branch if self.is_residual else branch


def sample_tokens(queries: Tensor, keys: Tensor, values: Tensor, sample_count: int) -> Tensor:
    """Return a (batch, sample_count, token_count) selection matrix, by inverse transform sampling of token scores.

    There is no class token, so the mean query scores the tokens.
    """
    mean_query = queries.mean(1, keepdim=True)
    query, keys, values = (split_heads(tensor, HEAD_COUNT) for tensor in (mean_query, keys, values))
    attention = (query * query.shape[3] ** -0.5 @ keys.transpose(2, 3)).softmax(3)
    scores = attention * values.square().sum(3).sqrt()[:, :, None]
    probabilities = (scores / (HEAD_COUNT * scores.sum(3, keepdim=True))).sum(1).float()
    # The CDF is in units of tokens, and stored as its offset from a uniform CDF: small sums have less rounding error.
    token_count = int(keys.shape[2])
    uniform_cdf = torch.arange(1, token_count + 1, device=scores.device)
    cdf_offset = (probabilities * token_count - 1).cumsum(2)
    cdf_offset = cdf_offset - cdf_offset[..., -1:] * (uniform_cdf / token_count)  # Cancels the accumulated error.
    points = (torch.arange(sample_count, device=scores.device)[:, None] + 0.5) * (token_count / sample_count)
    distances = cdf_offset + (uniform_cdf - points)
    cumulative_weights: Tensor = (distances / INTERPOLATION_WIDTH + 0.5).clamp(0, 1).to(values.dtype)
    return cumulative_weights - functional.pad(cumulative_weights[..., :-1], (1, 0))


class LiteLayer(TransformerBlock):
    """A transformer block with adaptive token sampling and context broadcasting."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__(width, HEAD_COUNT, mlp_ratio=2, activation=nn.SiLU)
        self.has_token_sampling = config.is_enabled("ats")
        self.has_context_broadcasting = config.is_enabled("cb")

    def forward(self, tokens: Tensor) -> Tensor:
        queries, keys, values = self.project_qkv(tokens)
        sampled_tokens = tokens
        if self.has_token_sampling:
            sample_count = int(SAMPLED_TOKEN_FRACTION * int(tokens.shape[1]))
            selection = sample_tokens(queries, keys, values, sample_count).detach()
            sampled_tokens = selection @ tokens
            queries = selection @ queries
        attended = self.merge(self.attend(queries, keys, values))
        mlp_output = self.mlp(sampled_tokens + attended)
        if self.has_context_broadcasting:
            mlp_output = (mlp_output + mlp_output.mean(1, keepdim=True)) / 2
        residual: Tensor = attended + mlp_output
        if self.has_token_sampling:  # Scatter to the source tokens, averaging over duplicate samples.
            residual = (selection / selection.sum(1, keepdim=True).clamp_min(1)).transpose(1, 2) @ residual
        return tokens + residual


class LiteVit(nn.Module):
    """A MobileViT block: each pixel position within a patch forms one sequence across the patches."""

    def __init__(self, channel_count: int, width: int, layer_count: int, patch_size: int, config: ModelConfig) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.local = nn.Sequential(
            build_silu_block(channel_count, channel_count), nn.Conv2d(channel_count, width, 1, bias=False)
        )
        self.layers = nn.Sequential(*(LiteLayer(width, config) for _ in range(layer_count)), nn.LayerNorm(width))
        self.project = build_silu_block(width, channel_count, kernel_size=1)
        self.fuse = build_silu_block(2 * channel_count, channel_count)

    def forward(self, features: Tensor) -> Tensor:
        local = self.local(features)
        width = int(local.shape[1])
        size = int(local.shape[2])
        grid_size = size // self.patch_size
        patch_count = grid_size**2
        # Unfold and fold one axis at a time, since TFLite and an Edge TPU support fewer than six dimensions.
        rows = local.permute(0, 2, 3, 1).reshape(-1, grid_size, self.patch_size, size * width).transpose(1, 2)
        tokens = rows.reshape(-1, patch_count, self.patch_size, width).transpose(1, 2).reshape(-1, patch_count, width)
        rows = self.layers(tokens).reshape(-1, self.patch_size, patch_count, width).transpose(1, 2)
        folded = rows.reshape(-1, self.patch_size, grid_size, size * width).transpose(1, 2)
        projected = self.project(folded.reshape(-1, size, size, width).permute(0, 3, 1, 2))
        fused: Tensor = self.fuse(torch.cat([features, projected], 1))
        return fused


class LiteFer(nn.Module):
    """Maps RGB crops to one logit per output, at MobileViT-XXS's widths."""

    cam_layer = "features"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.features = nn.Sequential(
            build_silu_block(3, 16, stride=2),
            Mgam(16, 16, stride=1, config=config),
            Mgam(16, 24, stride=2, config=config),
            Mgam(24, 24, stride=1, config=config),
            Mgam(24, 24, stride=1, config=config),
            Mgam(24, 48, stride=2, config=config),
            LiteVit(48, width=64, layer_count=2, patch_size=2, config=config),
            Mgam(48, 64, stride=2, config=config),
            LiteVit(64, width=80, layer_count=4, patch_size=2, config=config),
            Mgam(64, 80, stride=2, config=config),
            LiteVit(80, width=96, layer_count=3, patch_size=1, config=config),
            build_silu_block(80, 320, kernel_size=1),
        )
        self.head = nn.Linear(320, config.output_count)

    def forward(self, faces: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(faces).mean((2, 3)))
        return logits
