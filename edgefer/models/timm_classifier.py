"""Classifiers that are a timm backbone with a linear head: ViTFER's two models, and the teachers."""

from __future__ import annotations

from typing import Any

import timm
from torch import nn

from edgefer.models.config import ModelConfig


def create_timm_model(name: str, input_size: tuple[int, int] | None, **options: Any) -> nn.Module:
    """Return `timm.create_model(name, **options)`, for `input_size` (width, height) if the model has a fixed size."""
    if input_size:
        width, height = input_size
        try:
            return timm.create_model(name, img_size=(height, width), **options)
        except TypeError as error:  # Only models with a fixed input size accept the argument.
            if "img_size" not in str(error):
                raise
    return timm.create_model(name, **options)


class TimmClassifier(nn.Sequential):
    """The timm model `name`, whose pooled features have `feature_width` channels. Grad-CAM reads its `cam_layer`."""

    def __init__(self, name: str, config: ModelConfig, feature_width: int, cam_layer: str) -> None:
        super().__init__()
        model_input = config.spec.input
        self.backbone = create_timm_model(
            name,
            (model_input.width, model_input.height),
            pretrained=config.pretrained,
            num_classes=0,
            in_chans=model_input.channels,
            exportable=True,
        )
        self.head = nn.Linear(feature_width, config.output_count)
        self.cam_layer = f"backbone.{cam_layer}"


def build_vitfer(config: ModelConfig) -> nn.Module:
    """Return ViTFER's ViT-B/16."""
    name = "vit_base_patch16_224.augreg2_in21k_ft_in1k"
    return TimmClassifier(name, config, feature_width=768, cam_layer="patch_embed.proj")


def build_resnet18(config: ModelConfig) -> nn.Module:
    """Return ViTFER's ResNet-18 baseline."""
    return TimmClassifier("resnet18.a1_in1k", config, feature_width=512, cam_layer="layer4")


def build_dinov2_base(config: ModelConfig) -> nn.Module:
    """Return the DINOv2 ViT-B/14 teacher."""
    return TimmClassifier("vit_base_patch14_dinov2.lvd142m", config, feature_width=768, cam_layer="patch_embed.proj")


def build_convnext_tiny(config: ModelConfig) -> nn.Module:
    """Return the ConvNeXt-T teacher."""
    return TimmClassifier("convnext_tiny.fb_in22k", config, feature_width=768, cam_layer="stages.3")
