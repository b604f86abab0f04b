"""TriViT-Lite: fused local, texture and global streams, followed by attention across frames."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgefer.errors import InputError
from edgefer.metadata.manifest import MEMORY_GAIN
from edgefer.models.config import ModelConfig
from edgefer.models.layers.attention import LayerFactory, TokenBatchNorm, TransformerBlock, flatten_to_tokens
from edgefer.models.layers.convolution import build_conv_block

STREAMS = ("mobilenet", "vit", "texture")
TEXTURE_PLANE_COUNT = 2  # LBP and HOG.


class Variant(NamedTuple):
    """The hyperparameters of one size of TriViT."""

    mobilenet: str  # A timm model's name.
    stage_count: int  # Of the MobileNet, after its stem.
    stem_stride: int
    texture_mobilenet: str
    texture_stage_count: int
    token_size_px: int
    width: int
    head_count: int  # The first head attends to the previous frame.
    has_lookahead: bool  # Whether the second head attends to the next frame.
    global_layer_count: int
    encoder_layer_count: int
    mlp_ratio: int
    stem_width: int
    norm: LayerFactory
    activation: LayerFactory


EDGE = Variant(
    mobilenet="mobilenetv4_conv_small.e2400_r224_in1k",
    stage_count=3,
    stem_stride=1,
    texture_mobilenet="mobilenetv4_conv_small_050",
    texture_stage_count=2,
    token_size_px=8,
    width=96,
    head_count=4,
    has_lookahead=False,
    global_layer_count=1,
    encoder_layer_count=2,
    mlp_ratio=2,
    stem_width=16,
    norm=TokenBatchNorm,
    activation=nn.ReLU,
)
PAPER = Variant(
    mobilenet="mobilenetv1_100.ra4_e3600_r224_in1k",
    stage_count=5,
    stem_stride=2,
    texture_mobilenet="mobilenetv1_100",
    texture_stage_count=4,
    token_size_px=32,
    width=512,
    head_count=8,
    has_lookahead=True,
    global_layer_count=4,
    encoder_layer_count=4,
    mlp_ratio=4,
    stem_width=64,
    norm=nn.LayerNorm,
    activation=nn.GELU,
)

# Maps a layer's index, and one head's concatenated keys and values for this frame, to those for an adjacent frame.
NeighborLookup = Callable[[int, Tensor], Tensor]


def build_mobilenet_stream(mobilenet: Any, stage_count: int, input_size: int, variant: Variant) -> nn.Sequential:
    """Return the first `stage_count` stages of `mobilenet`, pooled to the token grid and projected to its width."""
    trunk = nn.Sequential(mobilenet.conv_stem, mobilenet.bn1, *mobilenet.blocks[:stage_count])
    sample_input = torch.zeros(1, mobilenet.conv_stem.in_channels, input_size, input_size)
    _, channel_count, map_size, _ = trunk.eval()(sample_input).shape
    grid_size = input_size // variant.token_size_px
    pooling = [nn.AvgPool2d(map_size // grid_size)] if map_size > grid_size else []
    return nn.Sequential(
        trunk.train(), *pooling, nn.Conv2d(channel_count, variant.width, 1, bias=False), nn.BatchNorm2d(variant.width)
    )


def build_transformer_blocks(variant: Variant, block_count: int) -> list[TransformerBlock]:
    """Return `block_count` transformer blocks with the dimensions of `variant`."""
    return [
        TransformerBlock(variant.width, variant.head_count, variant.mlp_ratio, variant.norm, variant.activation)
        for _ in range(block_count)
    ]


class GlobalStream(nn.Module):
    """A vision transformer with a convolutional stem. It returns a map with one position per token."""

    def __init__(self, channel_count: int, token_count: int, variant: Variant) -> None:
        super().__init__()
        width = variant.width
        patch_size = variant.token_size_px // 4  # The first two layers have a total stride of 4.
        self.stem = nn.Sequential(
            build_conv_block(channel_count, variant.stem_width, kernel_size=7, stride=2, padding=3),
            nn.MaxPool2d(2),
            nn.Conv2d(variant.stem_width, width, patch_size, stride=patch_size),
        )
        self.positions = nn.Parameter(0.02 * torch.randn(1, token_count, width))
        self.layers = nn.Sequential(*build_transformer_blocks(variant, variant.global_layer_count))
        self.project = nn.Sequential(nn.Conv2d(width, width, 1, bias=False), nn.BatchNorm2d(width))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.stem(images)
        tokens = self.layers(flatten_to_tokens(patches) + self.positions)
        features: Tensor = self.project(tokens.transpose(1, 2).reshape_as(patches))
        return features


class TriViT(nn.Module):
    """Maps a frame with its memory planes to logits and the next memory, or whole sequences to logits.

    The constructor raises `InputError` if `config` disables all of `STREAMS`.
    """

    cam_layer = "features"

    def __init__(self, variant: Variant, config: ModelConfig) -> None:
        super().__init__()
        if not any(config.is_enabled(stream) for stream in STREAMS):
            raise InputError(f"without disables every stream of TriViT. Keep one of {', '.join(STREAMS)}.")
        self.variant = variant
        self.input = config.spec.input
        self.has_cross_attention = config.is_enabled("cross-attention")
        width = variant.width
        token_count = (self.input.width // variant.token_size_px) ** 2

        self.local = self.texture = self.context = self.gate = None
        if config.is_enabled("mobilenet"):
            mobilenet = timm.create_model(variant.mobilenet, config.pretrained, in_chans=self.input.channels)
            mobilenet.conv_stem.stride = (variant.stem_stride,) * 2  # type: ignore[assignment]
            self.local = build_mobilenet_stream(mobilenet, variant.stage_count, self.input.width, variant)
        if config.is_enabled("texture"):
            mobilenet = timm.create_model(variant.texture_mobilenet, in_chans=TEXTURE_PLANE_COUNT)
            self.texture = build_mobilenet_stream(mobilenet, variant.texture_stage_count, self.input.width, variant)
            nn.init.constant_(self.texture[-1].weight, 0.1)  # type: ignore[arg-type]
        if config.is_enabled("vit"):
            self.context = GlobalStream(self.input.channels, token_count, variant)
        if self.local and self.context:
            self.gate = nn.Sequential(nn.Conv2d(2 * width, width, 1), nn.Sigmoid())
            # The gate initially favors the local stream, which may be pretrained.
            nn.init.constant_(self.gate[0].bias, 2)  # type: ignore[arg-type]

        self.features = nn.Conv2d(width, width, 1)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, token_count + 1, width))
        self.encoder = nn.ModuleList(build_transformer_blocks(variant, variant.encoder_layer_count))
        self.norm = variant.norm(width)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(width, config.output_count)

    def fuse_streams(self, frames: Tensor) -> Tensor:
        """Return the encoder's input tokens for `frames`, with the class token first."""
        channel_count = self.input.channels
        images = frames[:, :channel_count]
        textures = frames[:, channel_count : channel_count + TEXTURE_PLANE_COUNT]
        if self.training:  # Slicing loses the channels-last layout, without which a CPU trains far slower.
            images = images.clone(memory_format=torch.channels_last)
            textures = textures.clone(memory_format=torch.channels_last)
        feature_maps = [stream(images) for stream in (self.local, self.context) if stream]
        if self.gate:
            local, context = feature_maps
            feature_maps = [context + self.gate(torch.cat(feature_maps, 1)) * (local - context)]
        if self.texture:
            feature_maps.append(self.texture(textures))
        tokens = flatten_to_tokens(self.features(sum(feature_maps[1:], feature_maps[0])))
        # Adding the mean token means that the class token need not learn to pool.
        return torch.cat([self.class_token + tokens.mean(1, keepdim=True), tokens], 1) + self.positions

    def encode_tokens(
        self, tokens: Tensor, get_previous: NeighborLookup, get_next: NeighborLookup | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the logits, and each layer's memory for the next frame: its first head's keys and values."""
        head_width = self.variant.width // self.variant.head_count
        first_head = slice(None, head_width)
        second_head = slice(head_width, 2 * head_width)
        layer_memories = []
        for layer_index, layer in enumerate(self.encoder):
            assert isinstance(layer, TransformerBlock)
            queries, keys, values = layer.project_qkv(tokens)
            # tanh bounds the memory, which shares one int8 tensor with the pixels.
            memory = torch.cat([keys[..., first_head], values[..., first_head]], 2).tanh()
            layer_memories.append(memory)
            temporal_heads = [get_previous(layer_index, memory) if self.has_cross_attention else memory]
            if get_next and self.has_cross_attention:
                current = torch.cat([keys[..., second_head], values[..., second_head]], 2)
                temporal_heads.append(get_next(layer_index, current))
            temporal_width = len(temporal_heads) * head_width
            keys = torch.cat([*(head[..., :head_width] for head in temporal_heads), keys[..., temporal_width:]], 2)
            values = torch.cat([*(head[..., head_width:] for head in temporal_heads), values[..., temporal_width:]], 2)
            tokens = layer.update_tokens(tokens, queries, keys, values)
        class_features = self.norm(tokens[:, :1])[:, 0]
        return self.head(self.dropout(class_features)), layer_memories

    def score_sequences(self, sequences: Tensor) -> Tensor:
        """Return logits for (sequences, frames, planes, height, width). An end frame is its own missing neighbor."""
        sequence_count, frame_count = sequences.shape[:2]
        batch_shape = (sequence_count, frame_count)

        def create_lookup(offset: int) -> NeighborLookup:
            indices = (torch.arange(frame_count, device=sequences.device) + offset).clamp(0, frame_count - 1)
            return lambda _, current: current.unflatten(0, batch_shape).index_select(1, indices).flatten(0, 1)

        tokens = self.fuse_streams(sequences.flatten(0, 1))
        get_next = create_lookup(1) if self.variant.has_lookahead else None
        logits, _ = self.encode_tokens(tokens, create_lookup(-1), get_next)
        return logits.unflatten(0, batch_shape)  # type: ignore[no-any-return]

    def forward(self, frames: Tensor) -> Tensor:
        if frames.ndim == 5:
            return self.score_sequences(frames)
        memory = frames[:, -self.input.memory :].flatten(1)
        has_memory = memory[:, -1:, None]  # 0 for a single image or a new track, otherwise 1.

        def get_previous(layer_index: int, current: Tensor) -> Tensor:
            token_count, width = current.shape[1:]
            layer_size = token_count * width
            stored = memory[:, layer_index * layer_size : (layer_index + 1) * layer_size]
            return stored.reshape(-1, token_count, width) + current * (1 - has_memory)

        logits, layer_memories = self.encode_tokens(self.fuse_streams(frames), get_previous, None)
        next_memory = torch.cat(layer_memories, 1).flatten(1)
        # Pad with ones: the last element is the next frame's `has_memory`.
        padded_memory = functional.pad(next_memory - 1, (0, self.input.memory_size - next_memory.shape[1])) + 1
        return torch.cat([logits, padded_memory * MEMORY_GAIN], 1)


def build_edge_trivit(config: ModelConfig) -> nn.Module:
    """Return TriViT-Lite at edge size."""
    return TriViT(EDGE, config)


def build_paper_trivit(config: ModelConfig) -> nn.Module:
    """Return TriViT-Lite at the paper's size."""
    return TriViT(PAPER, config)
