"""Batched augmentation of (n, channels, height, width) images with values from 0 to 1, on their own device."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from edgefer.metadata.manifest import STRETCH_MIN_RANGE

MIXUP_PROBABILITY = 0.5
ERASING_PROBABILITY = 0.4
MAX_ERASED_FRACTION = 0.42  # Of the width, and of the height.


def draw_uniform(images: Tensor, low: float, high: float) -> Tensor:
    """Return one uniform random value per image, broadcastable to `images`."""
    return torch.empty(len(images), 1, 1, 1, device=images.device).uniform_(low, high)


def draw_flags(images: Tensor, probability: float | Tensor) -> Tensor:
    """Return one boolean per image that is true with `probability`, broadcastable to `images`."""
    return draw_uniform(images, 0, 1) < probability


def build_coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the x and y coordinates from -1 to 1, broadcastable to `images`."""
    y, x = (torch.linspace(-1, 1, size, device=images.device) for size in images.shape[2:])
    return x, y[:, None]


def jitter_pose(images: Tensor, magnitude: float = 1.0, interpolation: str = "bilinear") -> Tensor:
    """Flip, rotate, scale and translate `images`. A `magnitude` of 1 is the largest alignment error of a live crop."""
    strength = magnitude * draw_uniform(images, 0.3, 1)
    angle = draw_uniform(images, -0.35, 0.35) * strength
    scale_y = (draw_uniform(images, -0.24, 0.2) * strength).exp()
    aspect_ratio = (magnitude * draw_uniform(images, -0.08, 0.08)).exp()
    scale_x = scale_y * aspect_ratio * torch.where(draw_flags(images, 0.5), -1, 1)
    shift_x = draw_uniform(images, -0.2, 0.2) * strength
    shift_y = draw_uniform(images, -0.2, 0.2) * strength
    x, y = (axis * (1 - 1 / len(axis)) for axis in build_coordinates(images))  # Pixel centers.
    source_x = scale_x * angle.cos() * x + (shift_x - scale_y * angle.sin() * y)
    source_y = scale_x * angle.sin() * x + (shift_y + scale_y * angle.cos() * y)
    grid = torch.stack([source_x[:, 0], source_y[:, 0]], 3)
    return functional.grid_sample(images, grid, interpolation, padding_mode="border", align_corners=False)


def jitter_sharpness(images: Tensor) -> Tensor:
    """Blur some of `images`, and sharpen most of the others."""
    blurred = functional.avg_pool2d(functional.pad(images, (1, 1, 1, 1), "replicate"), 3, 1)
    blur_weight = torch.where(draw_flags(images, 0.12), draw_uniform(images, 0.3, 1), draw_uniform(images, -1, 0.1))
    return images.lerp(blurred, blur_weight).clamp_(0, 1)


def jitter_light(images: Tensor) -> Tensor:
    """Apply random gamma, an illumination gradient, overexposure and sensor noise to `images`."""
    x, y = build_coordinates(images)
    direction = draw_uniform(images, 0, 2 * math.pi)
    illumination = 1 + draw_uniform(images, 0, 0.3) * (x * direction.cos() + y * direction.sin())
    exposure = torch.where(draw_flags(images, 0.12), draw_uniform(images, 1.1, 2), 0.9)
    gamma = draw_uniform(images, -0.5, 0.5).exp()
    unit_noise = torch.randn(images.shape[1:], device=images.device)
    noise = unit_noise * draw_uniform(images, -0.05, 0.05) * draw_flags(images, 0.2)
    return (images.clamp_min(1e-4).pow(gamma) * illumination * exposure + noise).clamp_(0, 1)


def erase_rectangles(images: Tensor, probability: float | Tensor) -> Tensor:
    """With `probability`, fill a random rectangle of each image with one grey level."""
    mask = draw_flags(images, probability)
    for axis in build_coordinates(images):
        center = draw_uniform(images, -0.9, 0.9)
        half_length = draw_uniform(images, MAX_ERASED_FRACTION / 3, MAX_ERASED_FRACTION)
        mask = mask & ((axis - center).abs() < half_length)
    return torch.where(mask, draw_uniform(images, 0.1, 0.9), images)


def stretch_contrast(images: Tensor) -> Tensor:
    """Map each image's range to -1 to 1, as the sampling kernel does for the manifest's `stretch`."""
    low = images.amin((1, 2, 3), keepdim=True)
    high = images.amax((1, 2, 3), keepdim=True)
    return (2 * images - (low + high)) / (high - low).clamp_min(STRETCH_MIN_RANGE / 255)


def jitter_contrast(stretched: Tensor, min_gain: float) -> Tensor:
    """Scale the contrast of some `stretched` images by `min_gain` to 1, as a light source in the crop would."""
    gain = torch.where(draw_flags(stretched, 0.35), draw_uniform(stretched, math.log(min_gain), 0).exp(), 1)
    return stretched * gain + (1 - gain) * draw_uniform(stretched, -1, 0.6)


def jitter_faces(images: Tensor, severity: float | Tensor) -> Tensor:
    """Apply a classifier's augmentation. `severity` scales the probability of erasing."""
    images = jitter_light(jitter_sharpness(jitter_pose(images)))
    return erase_rectangles(images, ERASING_PROBABILITY * severity)


def apply_mixup(
    images: Tensor, targets: Tensor, severity: float | Tensor, frame_count: int = 1
) -> tuple[Tensor, Tensor]:
    """Blend some faces, and their targets, with the preceding face. A face is `frame_count` consecutive rows."""
    faces = images[::frame_count]
    weight = draw_uniform(faces, 0, 1).square() * 0.5 * draw_flags(faces, MIXUP_PROBABILITY * severity)
    weight = weight.repeat_interleave(frame_count, 0)
    mixed_images = images.lerp(images.roll(frame_count, 0), weight)
    mixed_targets = targets.lerp(targets.roll(frame_count, 0), weight[:, 0, 0])
    return mixed_images, mixed_targets
