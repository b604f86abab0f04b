"""Augmented views of faces and of other regions: borders, occluders, backlight and camera defects."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from edgefer.metadata.manifest import Preprocessing
from edgefer.training import augmentation
from edgefer.training.scenes.affine import build_affine, compose, invert, transform_grid
from edgefer.training.scenes.photo_bank import SHARP_FACE_SIZE, Faces, PhotoBank
from edgefer.training.scenes.random_draws import draw_flags, draw_log_uniform, draw_uniform
from edgefer.training.scenes.sprites import SpriteBank, broadcast, merge_labels

BACKGROUND_PIXELS = 12_000_000  # In each renderer's pool of face-free crops.
BACKLIGHT_PROBABILITY = 0.13
BACKLIT_SKIN_LUMA = (4 / 255, 50 / 255)
# Close-ups end just outside the face. Other regions are cropped as tightly, so that a border is no sign of a face.
FACE_CROP_PROBABILITY = 0.05
EDGE_FILL_PROBABILITY = 0.35
PLAIN_FILL_PROBABILITY = 0.3  # Of the rest, which is otherwise filled with a photo.
CENTRE_STRETCH_MIN_MARGIN = 16 / 255


@dataclass(frozen=True)
class SceneMix:
    """How often a renderer applies its optional steps."""

    occluder_probability: float
    crop_probability: float  # That a region without a face is cropped as tightly as a close-up.


@dataclass(frozen=True)
class Scenes:
    """A batch of images, each around one anchor region."""

    images: Tensor  # (n, 1, size, size), from 0 to 1.
    hidden: Tensor  # (n, 2): the anchor's expression_hidden and eyes_hidden labels.
    all_hidden: Tensor  # Whether the anchor is too covered to count as a face.
    anchor_only: Tensor  # Whether the augmentation may have erased the photo's other faces.


def stretch_input(images: Tensor, spec: Preprocessing) -> Tensor:
    """Normalize `images` as the crop kernel does for `spec`."""
    if not spec.centre_stretch:
        return augmentation.stretch_contrast(images)
    rows, columns = images.shape[2] // 3, images.shape[3] // 3
    centre = images[:, :, rows:-rows, columns:-columns]
    low, high = centre.amin((1, 2, 3), keepdim=True), centre.amax((1, 2, 3), keepdim=True)
    margin = (high - low).clamp_min(CENTRE_STRETCH_MIN_MARGIN)
    return augmentation.stretch_contrast(images.clamp(low - margin, high + margin))


def reduce_resolution(images: Tensor) -> Tensor:
    """Blur some of `images` as much as a face of under half the size would be."""
    coarse = images
    for _ in range(2):
        coarse = functional.avg_pool2d(coarse, 3, stride=1, padding=1, count_include_pad=False)
    return images.lerp(coarse, broadcast(draw_flags(images, 0.1) * draw_uniform(images, 0.5, 1)))


class SceneRenderer:
    """Renders `size` x `size` views of the photos in `bank`."""

    def __init__(self, bank: PhotoBank, sprites: SpriteBank, size: int, batch_size: int, mix: SceneMix) -> None:
        self.bank = bank
        self.sprites = sprites
        self.size = size
        self.mix = mix
        count = min(BACKGROUND_PIXELS // size**2, 16 * batch_size)
        if len(bank.empty_photos):
            photo = bank.empty_photos[torch.randint(len(bank.empty_photos), (count,), device=bank.device)]
            regions = bank.draw_regions(photo, 0.25 * size, min(2 * size, 200), spread=0.5)
            step = regions.size / size
            self.backgrounds = bank.crop(photo, build_affine(regions.centre, step, step, regions.angle), size)
        else:
            self.backgrounds = torch.rand(count, 1, 1, 1, device=bank.device).expand(-1, -1, size, size)

    def render(self, anchors: Faces, transforms: Tensor, is_face: Tensor) -> Scenes:
        """Render the photos of `anchors` through `transforms`. `is_face` marks the anchors that are real faces."""
        backgrounds = self.backgrounds[
            torch.randint(len(self.backgrounds), (len(transforms),), device=transforms.device)
        ]
        cropped = draw_flags(transforms, torch.where(is_face, FACE_CROP_PROBABILITY, self.mix.crop_probability))
        images = self.crop_with_border(anchors, transforms, cropped, backgrounds)
        backlit = draw_flags(transforms, torch.where(is_face, BACKLIGHT_PROBABILITY, BACKLIGHT_PROBABILITY / 2))
        # Several defects together would make the face unrecognizable.
        is_degraded = backlit | (is_face & ((anchors.size < SHARP_FACE_SIZE) | (anchors.hidden == 1).any(1)))
        occluder_probability = self.mix.occluder_probability * torch.where(is_degraded, 0.35, 1.0)
        images, occlusion = self.sprites.paste(
            images, transforms, anchors, is_face, occluder_probability, backgrounds.flip(0)
        )
        images = augmentation.jitter_light(augmentation.jitter_sharpness(reduce_resolution(images)))
        images = self.apply_exposure(images, anchors, transforms, backlit)
        hidden = merge_labels(anchors.hidden, torch.stack([occlusion.expression_hidden, occlusion.eyes_hidden], 1))
        all_hidden = occlusion.all_hidden | ((anchors.hidden[:, 0] == 1) & (occlusion.eyes_hidden == 1))
        return Scenes(images, hidden, all_hidden, anchor_only=cropped | backlit)

    def crop_with_border(self, anchors: Faces, transforms: Tensor, cropped: Tensor, backgrounds: Tensor) -> Tensor:
        """Crop the photos. Outside a photo or a `cropped` anchor's square, repeat the edge or use a background."""
        extents = self.bank.extents[anchors.photo].float()
        radius = torch.where(cropped, anchors.size * draw_uniform(transforms, 0.5, 0.8), 1e6)[:, None]
        low = torch.minimum((anchors.centre - radius).floor().clamp_min(0), extents - 1)[:, :, None, None]
        high = torch.maximum(torch.minimum((anchors.centre + radius).ceil(), extents)[:, :, None, None], low + 1)
        positions = transform_grid(transforms, self.size)
        images = self.bank.sample(anchors.photo, positions, transforms, low, high)

        outside = ((positions - (low + high) / 2).abs_() - (high - low) / 2).amax(1, keepdim=True)
        feather = transforms[:, :, 1].norm(dim=1) + anchors.size * draw_uniform(transforms, -0.15, 0.2).clamp_min(0)
        opacity = (outside * broadcast(~draw_flags(transforms, EDGE_FILL_PROBABILITY) / feather)).clamp_(0, 1)
        plain = backgrounds.lerp(
            broadcast(draw_uniform(transforms, -0.3, 1.1).clamp(0, 1)),
            broadcast(draw_flags(transforms, PLAIN_FILL_PROBABILITY).float()),
        )
        return images.lerp_(plain, opacity)

    def apply_exposure(self, images: Tensor, anchors: Faces, transforms: Tensor, backlit: Tensor) -> Tensor:
        """Darken the head and shoulders of `backlit` anchors against bright surroundings, dim others, and quantize."""
        scale_x = anchors.size * draw_uniform(transforms, 0.45, 0.8)
        scale_y = anchors.size * draw_uniform(transforms, 0.6, 0.95)
        up = torch.stack([anchors.angle.sin(), -anchors.angle.cos()], 1)
        centre = anchors.centre + up * ((scale_y - 0.55 * anchors.size) * draw_uniform(transforms, 0, 1))[:, None]
        centre = centre + 0.04 * anchors.size[:, None] * torch.randn_like(centre)
        head = transform_grid(
            compose(invert(build_affine(centre, scale_x, scale_y, anchors.angle)), transforms), self.size
        )
        x, y = head[:, :1], head[:, 1:]
        neck_width = broadcast(draw_uniform(transforms, 0.4, 1.0))
        neck_start = broadcast(torch.where(draw_flags(transforms, 0.7), 0.3, 1e3))  # Some heads have no dark body.
        shoulders = (y - broadcast(draw_uniform(transforms, 1.0, 1.5))).clamp_(0, 0.3)
        body = torch.maximum(x.abs() - torch.add(neck_width, shoulders, alpha=5), neck_start - y)
        distance = torch.minimum(torch.hypot(x, y) - 1, body)
        sharpness = torch.minimum(draw_log_uniform(transforms, 5, 80), scale_x / transforms[:, :, 1].norm(dim=1))
        surroundings = (distance * broadcast(sharpness)).add_(0.5).clamp_(0, 1)

        backlit_gain = (draw_log_uniform(transforms, *BACKLIT_SKIN_LUMA) / anchors.skin_luma.clamp_min(0.02)).clamp_max(
            1
        )
        dim_gain = torch.where(draw_flags(transforms, 0.15), draw_log_uniform(transforms, 0.15, 1), 1.0)
        gain = torch.where(backlit, backlit_gain, dim_gain)
        glare = backlit * draw_uniform(transforms, -0.08, 0.06).clamp_min(0)
        window = images.lerp(
            broadcast(draw_uniform(transforms, 0.75, 1.3).clamp_max(1)),
            broadcast(draw_uniform(transforms, 0, 1.6).clamp_max(1)),
        )
        exposed = torch.addcmul(broadcast(glare), images, broadcast(gain)).lerp_(
            window, surroundings * broadcast(backlit)
        )
        noise = broadcast(draw_uniform(transforms, -2, 1.5).clamp_min(0))
        return (255 * exposed).addcmul_(torch.randn_like(exposed), noise).round_().clamp_(0, 255).div_(255)
