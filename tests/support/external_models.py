"""Factories of external PyTorch models. Each is seeded, so it always returns the same weights."""

import torch
from torch import nn


class AttentionModel(nn.Module):
    """A convolutional stem and a transformer block, with layers that each export target handles specially."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.Hardswish())
        self.block = nn.TransformerEncoderLayer(16, 2, 32, 0.0, nn.GELU(), batch_first=True, norm_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, images):
        tokens = self.stem(images).flatten(2).transpose(1, 2)
        return self.head(self.block(tokens).mean(1))


class OverflowingNormModel(nn.Module):
    """The squares of its LayerNorm's inputs overflow fp16."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 32)
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, 3)
        self.stem.weight.data *= 3000

    def forward(self, images):
        return self.head(self.norm(self.stem(images).flatten(1)))


class UnconvertibleModel(nn.Module):
    """ONNX has no operator for its singular value decomposition."""

    def forward(self, images):
        return torch.linalg.svdvals(images).flatten(1)[:, :3]


def create_seeded_factory(build_model):
    def build_seeded_model():
        torch.manual_seed(0)
        return build_model().eval()

    return build_seeded_model


def build_cnn_layers(channel_count):
    return [
        *(nn.Conv2d(channel_count, 8, 3, 2), nn.BatchNorm2d(8), nn.Hardswish()),
        *(nn.Conv2d(8, 8, 3, 2), nn.LeakyReLU(0.1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3)),
    ]


build_rgb_cnn = create_seeded_factory(lambda: nn.Sequential(*build_cnn_layers(3)))
build_grey_softmax_cnn = create_seeded_factory(lambda: nn.Sequential(*build_cnn_layers(1), nn.Softmax(1)))
build_max_pool_cnn = create_seeded_factory(
    lambda: nn.Sequential(nn.Conv2d(3, 3, 3, 1, 1), nn.MaxPool2d(3, 2, 1), *build_cnn_layers(3))
)
build_attention_model = create_seeded_factory(AttentionModel)
build_overflowing_norm_model = create_seeded_factory(OverflowingNormModel)
build_unconvertible_model = create_seeded_factory(UnconvertibleModel)
