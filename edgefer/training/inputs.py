"""The runtime's preprocessing as batched tensor operations, from stored face crops to a classifier's input."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgefer.kernels import Image
from edgefer.kernels.sampler import render_region
from edgefer.kernels.texture import LUMA_WEIGHTS
from edgefer.metadata.manifest import ModelSpec, Preprocessing
from edgefer.training import augmentation
from edgefer.training.texture import compute_hog, compute_lbp
from edgefer.training.trainer import Predict
from edgefer.vision.classifier import get_fer_crop_region

SCORING_BATCH_SIZE = 256


def stack_crops(crops: np.ndarray, spec: Preprocessing) -> Tensor:
    """Stack grey or BGR `crops` as uint8 NCHW grey or RGB. If their shapes differ, resize them to `spec`."""

    def resize_crop(crop: np.ndarray) -> np.ndarray:
        image = Image.from_array(crop)
        return render_region(image, get_fer_crop_region(spec, image), spec.width, spec.height, spec.colour != "grey")

    is_uniform = len({crop.shape for crop in crops}) == 1
    stacked = torch.from_numpy(np.stack([crop if is_uniform else resize_crop(crop) for crop in crops]))
    return stacked[:, None] if stacked.ndim == 3 else stacked.permute(0, 3, 1, 2).flip(1)


def compute_luma(images: Tensor) -> Tensor:
    """Return grey or RGB `images` with one channel."""
    if images.shape[1] == 1:
        return images
    return torch.stack([plane * weight for plane, weight in zip(images.split(1, 1), LUMA_WEIGHTS["rgb"])]).sum(0)


def resize_images(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize `images` to `size` (height, width)."""
    if images.shape[2:] == size:
        return images
    return functional.interpolate(images, size, mode="bilinear", antialias=size[0] < images.shape[2])


def convert_images(images: Tensor, spec: Preprocessing) -> Tensor:
    """Convert `images` from 0 to 1 to the size and contrast of `spec`, from -1 to 1. Grey ones keep one channel."""
    images = resize_images(compute_luma(images) if spec.colour == "grey" else images, (spec.height, spec.width))
    return augmentation.stretch_contrast(images) if spec.stretch else 2 * images - 1


def build_input(signed: Tensor, spec: Preprocessing) -> Tensor:
    """Return the normalized channels, texture maps and zeroed memory for `signed`, a result of `convert_images`."""
    channels = signed.expand(-1, spec.channels, -1, -1).unbind(1)
    planes = [(channel + (1 - 2 * mean)) / (2 * std) for channel, mean, std in zip(channels, spec.mean, spec.std)]
    if spec.texture:
        luma = (127.5 * compute_luma(signed) + 128).floor().clamp(0, 255)
        planes.append(compute_lbp(luma, spec.texture == "circular")[:, 0] * (2 / 255) - 1)
        planes.append(compute_hog(luma)[:, 0] * 2 - 1)
    planes += [torch.zeros_like(planes[0])] * spec.memory
    return torch.stack(planes, 3).permute(0, 3, 1, 2)


def score_images(predict: Predict, images: Tensor, spec: Preprocessing) -> Tensor:
    """Return the outputs of `predict` for `images` from 0 to 1."""
    return predict(build_input(convert_images(images, spec), spec))


def score_crops(predict: Predict, crops: np.ndarray, spec: ModelSpec, device: torch.device) -> Tensor:
    """Return the logits for `crops` on the CPU, without the model's memory outputs."""
    batches = np.split(crops, range(SCORING_BATCH_SIZE, len(crops), SCORING_BATCH_SIZE))
    images = (stack_crops(batch, spec.input).to(device) / 255 for batch in batches)
    return torch.cat([score_images(predict, batch, spec.input)[:, : spec.outputs].cpu() for batch in images])
