"""IR-50 and MobileFaceNet, up to their 14x14 and 7x7 maps. Layers are named as in the published weight files."""

from __future__ import annotations

from collections import OrderedDict

from torch import Tensor, nn

IR50_STEM_WIDTH = 64
IR50_UNIT_COUNTS = {64: 3, 128: 4, 256: 14}  # By stage width.


class IrUnit(nn.Module):
    """The improved residual unit of ArcFace's IR-50."""

    def __init__(self, input_width: int, output_width: int, stride: int) -> None:
        super().__init__()
        projection = nn.Sequential(
            nn.Conv2d(input_width, output_width, 1, stride, bias=False), nn.BatchNorm2d(output_width)
        )
        self.shortcut_layer = nn.MaxPool2d(1, stride) if input_width == output_width else projection
        self.res_layer = nn.Sequential(
            nn.BatchNorm2d(input_width),
            nn.Conv2d(input_width, output_width, 3, padding=1, bias=False),
            nn.PReLU(output_width),
            nn.Conv2d(output_width, output_width, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(output_width),
        )
        nn.init.constant_(self.res_layer.get_parameter("4.weight"), 0.2)

    def forward(self, features: Tensor) -> Tensor:
        summed: Tensor = self.shortcut_layer(features) + self.res_layer(features)
        return summed


def build_ir50() -> nn.Sequential:
    """Return the stem and first three stages of IR-50."""
    width = IR50_STEM_WIDTH
    stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.PReLU(width))
    units = []
    for stage_width, unit_count in IR50_UNIT_COUNTS.items():
        units.append(IrUnit(width, stage_width, stride=2))
        units += [IrUnit(stage_width, stage_width, stride=1) for _ in range(unit_count - 1)]
        width = stage_width
    return nn.Sequential(OrderedDict(input_layer=stem, body=nn.Sequential(*units)))


def build_prelu_block(
    input_width: int, output_width: int, kernel_size: int, stride: int = 1, groups: int = 1, is_linear: bool = False
) -> nn.Module:
    """Return a same-padded convolution with batch norm, and with PReLU unless `is_linear`."""
    convolution = nn.Conv2d(input_width, output_width, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    activation = {} if is_linear else {"prelu": nn.PReLU(output_width)}
    return nn.Sequential(OrderedDict(conv=convolution, bn=nn.BatchNorm2d(output_width), **activation))


class Bottleneck(nn.Module):
    """MobileFaceNet's inverted residual. It has a skip connection if `stride` is 1."""

    def __init__(self, input_width: int, hidden_width: int, output_width: int, stride: int) -> None:
        super().__init__()
        self.is_residual = stride == 1
        self.conv = build_prelu_block(input_width, hidden_width, kernel_size=1)
        self.conv_dw = build_prelu_block(hidden_width, hidden_width, kernel_size=3, stride=stride, groups=hidden_width)
        self.project = build_prelu_block(hidden_width, output_width, kernel_size=1, is_linear=True)

    def forward(self, features: Tensor) -> Tensor:
        branch: Tensor = self.project(self.conv_dw(self.conv(features)))
        return features + branch if self.is_residual else branch


def build_bottleneck_stage(width: int, block_count: int) -> nn.Module:
    """Return `block_count` residual bottlenecks of `width` channels."""
    blocks = (Bottleneck(width, 2 * width, width, stride=1) for _ in range(block_count))
    return nn.Sequential(OrderedDict(model=nn.Sequential(*blocks)))


class MobileFaceNet(nn.Sequential):
    """Maps 112x112 RGB images to 7x7 maps of 512 channels."""

    def __init__(self) -> None:
        super().__init__()
        self.is_frozen = False
        self.conv1 = build_prelu_block(3, 64, kernel_size=3, stride=2)
        self.conv2_dw = build_prelu_block(64, 64, kernel_size=3, groups=64)
        self.conv_23 = Bottleneck(64, 128, 64, stride=2)
        self.conv_3 = build_bottleneck_stage(64, block_count=4)
        self.conv_34 = Bottleneck(64, 256, 128, stride=2)
        self.conv_4 = build_bottleneck_stage(128, block_count=6)
        self.conv_45 = Bottleneck(128, 512, 128, stride=2)
        self.conv_5 = build_bottleneck_stage(128, block_count=2)
        self.conv_6_sep = build_prelu_block(128, 512, kernel_size=1)

    def freeze(self) -> None:
        """Exclude the weights and the batch norm statistics from training."""
        self.is_frozen = True
        self.requires_grad_(False)

    def train(self, mode: bool = True) -> MobileFaceNet:
        return super().train(mode and not self.is_frozen)
