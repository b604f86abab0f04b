"""Pasting synthetic occluders and drawings over a batch, and measuring what they hide."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Callable, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgefer.datasets.wider_face import UNKNOWN
from edgefer.training.scenes import occluders
from edgefer.training.scenes.affine import build_affine, compose, invert, transform_grid, transform_points
from edgefer.training.scenes.drawings import paint_drawing
from edgefer.training.scenes.hands import SKIN_LUMA, paint_hands
from edgefer.training.scenes.photo_bank import Faces
from edgefer.training.scenes.random_draws import WeightedSampler, draw_flags, draw_log_uniform, draw_signs, draw_uniform
from edgefer.training.scenes.sprite_canvas import SPRITE_RADIUS, Canvas, blur

# Anchors are a fraction of the distance from the eyes to the mouth.
EYES = 0.0
MOUTH = 1.0
HAND_LOG_SCALE = 0.1  # A hand is nearer to the camera than the face is.
OPAQUE_ALPHA = 0.7  # Above that of any shadow or clear lens.
HIDDEN_MOUTH_FRACTION = 0.55
HIDDEN_EYES_FRACTION = 0.8
VISIBLE_FRACTION = 0.15  # Between this and the hidden fractions, the label is unknown.
DRAWING_WEIGHT = 45.0  # Among non-faces, relative to the sum of the placements' weights, which is 100.


class Placement(NamedTuple):
    """How one kind of sprite is put on a face. Distances are in face sizes, and angles in radians."""

    painter: str
    weight: float
    anchor: float
    shift_std: float
    angle_std: float
    scale_std: float
    eyewear: bool = False  # It follows the eyes' spacing, and leaves the expression readable.
    hides: bool = True


# Each occluder also appears where it hides nothing, so that compositing artefacts do not predict the label.
PLACEMENTS = (
    Placement("hands", weight=21, anchor=MOUTH, shift_std=0.07, angle_std=0.2, scale_std=0.12),
    Placement("hands", weight=4, anchor=1.45, shift_std=0.06, angle_std=0.2, scale_std=0.12),
    Placement("hands", weight=8, anchor=EYES, shift_std=0.08, angle_std=0.9, scale_std=0.12),
    Placement("hands", weight=10, anchor=1.6, shift_std=0.55, angle_std=0.5, scale_std=0.12),
    Placement("hands", weight=4, anchor=2.6, shift_std=0.15, angle_std=0.3, scale_std=0.12),
    Placement("mask", weight=9, anchor=MOUTH, shift_std=0.025, angle_std=0.06, scale_std=0.06),
    Placement("mask", weight=3, anchor=2.1, shift_std=0.04, angle_std=0.06, scale_std=0.06),
    Placement("blanket", weight=3, anchor=MOUTH, shift_std=0.05, angle_std=0.15, scale_std=0.1),
    Placement("blanket", weight=3, anchor=2.0, shift_std=0.08, angle_std=0.15, scale_std=0.1),
    Placement("object", weight=3, anchor=MOUTH, shift_std=0.08, angle_std=1.0, scale_std=0.1),
    Placement("object", weight=4, anchor=0.5, shift_std=0.6, angle_std=1.0, scale_std=0.1),
    Placement("eye_cover", weight=2, anchor=EYES, shift_std=0.02, angle_std=0.06, scale_std=0.06),
    Placement("eye_cover", weight=2, anchor=-0.9, shift_std=0.03, angle_std=0.1, scale_std=0.06),
    Placement("cannula", weight=2, anchor=MOUTH, shift_std=0.015, angle_std=0.04, scale_std=0.04, hides=False),
    Placement("sunglasses", weight=12, anchor=EYES, shift_std=0.012, angle_std=0.025, scale_std=0.06, eyewear=True),
    Placement("sunglasses", weight=2, anchor=-0.95, shift_std=0.03, angle_std=0.06, scale_std=0.06, eyewear=True),
    Placement(
        "spectacles", weight=8, anchor=EYES, shift_std=0.012, angle_std=0.025, scale_std=0.06, eyewear=True, hides=False
    ),
    Placement("drawing", weight=0, anchor=0.33, shift_std=0.02, angle_std=0.05, scale_std=0.1),
)
SPRITE_FRACTIONS = {
    "hands": 0.36,
    "mask": 0.11,
    "blanket": 0.05,
    "object": 0.05,
    "eye_cover": 0.03,
    "cannula": 0.01,
    "sunglasses": 0.12,
    "spectacles": 0.07,
    "drawing": 0.2,
}


def paint_sprites(count: int, mask_templates: Sequence[np.ndarray], seed: int) -> dict[str, np.ndarray]:
    """Return about `count` sprites in all, as (n, 2, size, size) premultiplied luma and alpha for each painter."""
    painters: dict[str, Callable[[Canvas, np.random.Generator], None]] = {
        "hands": paint_hands,
        "mask": partial(occluders.paint_mask, templates=mask_templates),
        "blanket": occluders.paint_blanket,
        "object": occluders.paint_object,
        "eye_cover": occluders.paint_eye_cover,
        "cannula": occluders.paint_cannula,
        "sunglasses": partial(occluders.paint_glasses, opaque=True),
        "spectacles": partial(occluders.paint_glasses, opaque=False),
        "drawing": paint_drawing,
    }
    rng = np.random.default_rng(seed)

    def paint_sprite(painter: str) -> np.ndarray:
        canvas = Canvas()
        painters[painter](canvas, rng)
        sigma = 0.006 + 0.018 * rng.random() ** 2  # The photos vary in sharpness too.
        return np.stack([blur(canvas.luma, sigma), blur(canvas.alpha, sigma)])

    return {
        painter: np.stack([paint_sprite(painter) for _ in range(max(1, round(count * fraction)))])
        for painter, fraction in SPRITE_FRACTIONS.items()
    }


@dataclass(frozen=True)
class Occlusion:
    """What a sprite hides on each face: 1, 0 or UNKNOWN."""

    expression_hidden: Tensor
    eyes_hidden: Tensor
    all_hidden: Tensor  # Boolean: neither the eyes nor the mouth are clearly visible.


def label_coverage(fraction: Tensor, hidden_fraction: float) -> Tensor:
    """Convert the covered `fraction` of each face part to 1, 0 or UNKNOWN."""
    return torch.where(fraction >= hidden_fraction, 1.0, torch.where(fraction <= VISIBLE_FRACTION, 0.0, UNKNOWN))


def merge_labels(first: Tensor, second: Tensor) -> Tensor:
    """Return 1 where either label is 1, else UNKNOWN where either is unknown, else 0."""
    return torch.where(torch.maximum(first, second) == 1, 1.0, torch.minimum(first, second))


class SpriteBank:
    """The sprites of `paint_sprites` on `device`."""

    def __init__(self, sprites: dict[str, np.ndarray], device: torch.device) -> None:
        self.planes = torch.from_numpy(np.concatenate(list(sprites.values()))).to(device, torch.float16)
        starts = dict(zip(sprites, np.cumsum([0, *map(len, sprites.values())]).tolist()))
        rows = [
            [starts[placement.painter], len(sprites[placement.painter]), placement.painter == "hands", *placement[2:]]
            for placement in PLACEMENTS
        ]
        self.placements = torch.tensor(rows, dtype=torch.float32, device=device)
        self.face_sampler = WeightedSampler(torch.tensor([placement.weight for placement in PLACEMENTS], device=device))
        other_weights = [placement.weight or DRAWING_WEIGHT for placement in PLACEMENTS]
        self.other_sampler = WeightedSampler(torch.tensor(other_weights, device=device))
        # Points on the mouth and the eyes, as weights of the five landmarks.
        mouth = [
            [0, 0, nose, (1 - nose) * t, (1 - nose) * (1 - t)]
            for t in (0.1, 0.3, 0.5, 0.7, 0.9)
            for nose in (-0.2, 0.2)
        ]
        eyes = [[t, 1 - t, 0, 0, 0] for t in (-0.12, 0, 0.12, 0.88, 1, 1.12)]
        self.mouth_probe_count = len(mouth)
        self.probe_weights = torch.tensor(mouth + eyes, dtype=torch.float32, device=device)

    def paste(
        self, images: Tensor, transforms: Tensor, faces: Faces, is_face: Tensor, probability: Tensor, textures: Tensor
    ) -> tuple[Tensor, Occlusion]:
        """Put a sprite on each of `faces` with `probability`. `transforms` map image pixels to the faces' coordinates.

        Drawings go only where `is_face` is false. `textures` are photo crops that modulate the sprites' luma.
        """
        count = len(images)
        kinds = torch.where(is_face, self.face_sampler.draw(count), self.other_sampler.draw(count))
        start, variants, is_skin, anchor, shift_std, angle_std, scale_std, eyewear, hides = self.placements[kinds].T
        planes = self.planes[(start + (draw_uniform(images, 0, 0.9999) * variants).floor()).long()].float()
        active = draw_flags(images, probability)

        eyes, mouth = faces.landmarks[:, :2].mean(1), faces.landmarks[:, 3:].mean(1)
        eye_line = faces.landmarks[:, 1] - faces.landmarks[:, 0]
        noise = torch.randn(4, count, device=images.device)
        origin = eyes + anchor[:, None] * (mouth - eyes) + (noise[:2] * shift_std * faces.size).T
        origin = origin.lerp(origin + faces.centre - (2 * eyes + mouth) / 3, 0.4 * (1 - eyewear[:, None]))
        scale = faces.size * (noise[2] * scale_std + HAND_LOG_SCALE * is_skin).exp()
        eye_scale = (eye_line.norm(dim=1) / (2 * occluders.EYE_OFFSET * faces.size)).clamp(0.45, 1.25)
        scale_x = scale * (1 + eyewear * (eye_scale - 1)) * draw_signs(images)
        angle = faces.angle + noise[3] * angle_std
        to_sprite = invert(build_affine(origin, scale_x * SPRITE_RADIUS, scale * SPRITE_RADIUS, angle))

        grid = transform_grid(compose(to_sprite, transforms), images.shape[3]).permute(0, 2, 3, 1)
        sampled = functional.grid_sample(planes, grid, padding_mode="border", align_corners=False)
        luma, alpha = sampled.split(1, 1)
        skin_gain = faces.skin_luma / SKIN_LUMA * draw_log_uniform(images, 0.8, 1.45)
        lighting = (2.2 * faces.skin_luma).clamp(0.2, 1).lerp(torch.ones_like(scale), draw_uniform(images, 0, 1))
        gain = lighting.lerp(skin_gain, is_skin * draw_flags(images, 0.9)) * active
        texture_gain = draw_uniform(images, -0.3, 0.7).clamp_min(0)
        modulation = torch.addcmul(broadcast(gain * (1 - texture_gain / 2)), textures, broadcast(gain * texture_gain))
        pasted = torch.addcmul(images, images, alpha * broadcast(active), value=-1).addcmul_(luma, modulation)

        probes = (self.probe_weights[None, :, :, None] * faces.landmarks[:, None]).sum(2)
        probe_grid = transform_points(to_sprite, probes)[:, None]
        opacity = functional.grid_sample(planes[:, 1:], probe_grid, padding_mode="border", align_corners=False)
        covered = (opacity.flatten(1) > OPAQUE_ALPHA) * (hides * active)[:, None]
        mouth_fraction = covered[:, : self.mouth_probe_count].mean(1)
        eyes_fraction = covered[:, self.mouth_probe_count :].mean(1)
        eyes_hidden = label_coverage(eyes_fraction, HIDDEN_EYES_FRACTION)
        mouth_hidden = label_coverage(mouth_fraction, HIDDEN_MOUTH_FRACTION)
        return pasted, Occlusion(
            expression_hidden=merge_labels(mouth_hidden, eyes_hidden * (1 - eyewear)),
            eyes_hidden=eyes_hidden,
            all_hidden=(mouth_fraction > 0.5) & (eyes_fraction > 0.6),
        )


def broadcast(values: Tensor) -> Tensor:
    """Reshape one value an image so that it broadcasts over (n, 1, height, width)."""
    return values.view(-1, 1, 1, 1)
