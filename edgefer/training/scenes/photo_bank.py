"""Labelled photos held on the training device, so that crops are sampled without the host."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from edgefer.datasets.wider_face import FACE_SCORE, Photo
from edgefer.errors import InputError
from edgefer.training.scenes.affine import build_affine, transform_grid, transform_points
from edgefer.training.scenes.random_draws import WeightedSampler

MAX_FACES_PER_PHOTO = 48  # The largest ones. The rest of a crowd is too small to matter.
CLOSE_UP_RATIO = 1.6  # A photo whose shorter side is under this many face sizes shows little context.
RARE_FRACTION = 0.1  # Of a set's faces.
RARE_OCCLUSION_WEIGHT = 3.0
SHARP_FACE_SIZE = 32  # Pixels.
PROFILE_EYE_SPAN = 0.27  # In face sizes.
# The mean landmarks of an upright face, in face sizes from its centre.
MEAN_LANDMARKS = ((-0.2, -0.13), (0.2, -0.13), (0.0, 0.11), (-0.17, 0.28), (0.17, 0.28))


@dataclass(frozen=True)
class Faces:
    """Parallel tensors that describe faces, or regions that might hold one. Coordinates are in photo pixels."""

    photo: Tensor  # The index in the bank.
    centre: Tensor  # (n, 2)
    size: Tensor  # The square root of the box's area.
    angle: Tensor
    aspect: Tensor  # The square root of width over height.
    landmarks: Tensor  # (n, 5, 2)
    skin_luma: Tensor
    hidden: Tensor  # (n, 2): the attributes expression_hidden and eyes_hidden.

    def __len__(self) -> int:
        return len(self.photo)

    def __getitem__(self, index: Tensor | slice) -> Faces:
        return Faces(*(getattr(self, field.name)[index] for field in fields(self)))


def concatenate_faces(parts: Sequence[Faces]) -> Faces:
    """Join `parts` along their first axis."""
    return Faces(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(Faces)))


def compute_roll(landmarks: Tensor) -> Tensor:
    """Return the clockwise roll of (n, 5, 2) `landmarks`, as the decoding kernel defines it."""
    eye0, eye1, _, mouth0, mouth1 = landmarks.unbind(1)
    down, right = mouth0 + mouth1 - eye0 - eye1, eye1 + mouth1 - eye0 - mouth0
    return torch.atan2(right[:, 1] - down[:, 0], right[:, 0] + down[:, 1])


class PhotoBank:
    """The photos of several data sets in one flat uint8 tensor, with tables of their labels."""

    def __init__(self, photo_sets: Sequence[Sequence[Photo]], device: torch.device) -> None:
        photos = [photo for photo_set in photo_sets for photo in photo_set]
        if not any(((photo.labels[:, -1] >= FACE_SCORE) & (photo.attributes[:, 2] == 0)).any() for photo in photos):
            raise InputError("label.txt leaves the training or validation split without a face. Add more photos.")
        self.device = device
        self.pixels = torch.from_numpy(np.concatenate([photo.pixels.ravel() for photo in photos])).to(device)
        self.extents = torch.tensor([photo.pixels.shape[::-1] for photo in photos], device=device)  # Width, height.
        areas = self.extents.prod(1)
        self.offsets = areas.cumsum(0) - areas
        self.mean_landmarks = torch.tensor(MEAN_LANDMARKS, device=device)

        counts = torch.tensor([len(photo.labels) for photo in photos], device=device)
        labels = torch.from_numpy(np.concatenate([photo.labels for photo in photos])).to(device)
        attributes = torch.from_numpy(np.concatenate([photo.attributes for photo in photos])).to(device)
        self.labelled = self.build_faces(torch.repeat_interleave(counts), labels, attributes[:, :2])
        self.is_face = (labels[:, -1] >= FACE_SCORE) & (attributes[:, 2] == 0)
        self.is_not_human = attributes[:, 2] == 1
        self.label_rows = self.index_labels(len(photos))
        self.empty_photos = torch.nonzero(self.label_rows[:, 0] < 0)[:, 0]
        set_sizes = torch.tensor([len(photo_set) for photo_set in photo_sets], device=device)
        self.set_indices = torch.repeat_interleave(set_sizes)

    def build_faces(self, photo: Tensor, labels: Tensor, hidden: Tensor) -> Faces:
        """Convert rows of label.txt, which belong to the photos at `photo`, to `Faces`."""
        width, height = labels[:, 2], labels[:, 3]
        centre = labels[:, :2] + labels[:, 2:4] / 2
        size = (width * height).sqrt()
        landmarks = labels[:, 4:19].reshape(-1, 5, 3)[..., :2].contiguous()
        skin_luma = self.measure_luma(photo, landmarks.mean(1), size)
        return Faces(
            photo, centre, size, compute_roll(landmarks), (width / height).sqrt(), landmarks, skin_luma, hidden
        )

    def build_regions(self, photo: Tensor, centre: Tensor, size: Tensor, angle: Tensor) -> Faces:
        """Describe unlabelled regions as mean faces, so that they can be augmented as faces are."""
        mean_landmarks = self.mean_landmarks.expand(len(photo), -1, -1)
        landmarks = transform_points(build_affine(centre, size, size, angle), mean_landmarks)
        skin_luma = self.measure_luma(photo, centre, size)
        return Faces(photo, centre, size, angle, torch.ones_like(size), landmarks, skin_luma, torch.zeros_like(centre))

    def measure_luma(self, photo: Tensor, centre: Tensor, size: Tensor) -> Tensor:
        """Return the mean luma of the central half of each region."""
        step = size / 8
        return self.crop(photo, build_affine(centre, step, step, torch.zeros_like(size)), 4).mean((1, 2, 3))

    def index_labels(self, photo_count: int) -> Tensor:
        """Return each photo's rows in `labelled`, without those that are not human, padded with -1."""
        rows = torch.nonzero(~self.is_not_human)[:, 0]
        rows = rows[self.labelled.size[rows].argsort(descending=True, stable=True)]
        photo, order = self.labelled.photo[rows].sort(stable=True)
        ranks = torch.arange(len(rows), device=self.device) - torch.searchsorted(photo, photo)
        table = torch.full((photo_count, min(MAX_FACES_PER_PHOTO, int(ranks.max()) + 1)), -1, device=self.device)
        kept = ranks < MAX_FACES_PER_PHOTO
        table[photo[kept], ranks[kept]] = rows[order][kept]
        return table

    def create_face_sampler(self, min_size: float, close_up_weight: float) -> WeightedSampler:
        """Draw from `labelled`: small sets, profiles and rare occlusions more often, and blurred faces less."""
        faces = self.labelled
        large = self.is_face & (faces.size >= min_size)
        eligible = large if large.any() else self.is_face
        sets = self.set_indices[faces.photo]
        weights = eligible / torch.bincount(sets, eligible.float()).clamp_min(1).sqrt()[sets]
        is_close_up = self.extents[faces.photo].amin(1) < CLOSE_UP_RATIO * faces.size
        is_profile = (faces.landmarks[:, 0] - faces.landmarks[:, 1]).norm(dim=1) < PROFILE_EYE_SPAN * faces.size
        weights = weights * torch.where(is_close_up, close_up_weight, 1.0) * (1 + is_profile)
        weights = weights * (faces.size / SHARP_FACE_SIZE).clamp_max(1)
        is_covered = (faces.hidden == 1).any(1)
        is_rare = torch.bincount(sets, weights * is_covered) < RARE_FRACTION * torch.bincount(sets, weights)
        return WeightedSampler(weights * torch.where(is_covered & is_rare[sets], RARE_OCCLUSION_WEIGHT, 1.0))

    def draw_regions(self, photo: Tensor, min_size: float, max_size: float, spread: float = 1.0) -> Faces:
        """Return a region of random size and roll in each of `photo`, centred within its central `spread`."""
        x, y, scale, turn = torch.rand(4, len(photo), device=self.device)
        centre = (0.5 + spread * (torch.stack([x, y], 1) - 0.5)) * self.extents[photo]
        size = min_size * (math.log(max_size / min_size) * scale).exp()
        return self.build_regions(photo, centre, size, (2 * turn - 1) * math.pi)

    def is_background(self, regions: Faces) -> Tensor:
        """Return whether each of `regions` is far, in position or scale, from every labelled face."""
        rows = self.label_rows[regions.photo]
        sizes, size = self.labelled.size[rows], regions.size[:, None]
        near = (self.labelled.centre[rows] - regions.centre[:, None]).norm(dim=2) < 0.75 * torch.maximum(sizes, size)
        matches: Tensor = near & (rows >= 0) & (sizes > size / 2.6) & (sizes < size * 2.6)
        return ~matches.any(1)

    def crop(self, photo: Tensor, transforms: Tensor, size: int) -> Tensor:
        """Return (n, 1, size, size) images from 0 to 1. `transforms` map their pixels, from the centre, to `photo`."""
        limits = self.extents[photo][:, :, None, None].float()
        return self.sample(photo, transform_grid(transforms, size), transforms, torch.zeros_like(limits), limits)

    def sample(self, photo: Tensor, positions: Tensor, transforms: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Interpolate `photo` at (n, 2, height, width) `positions`. Past `low` and `high`, the edge pixels repeat.

        As in the runtime's kernel, a view with a step of 2 or more averages 2x2 pixels that are half a step apart.
        """
        step = transforms[:, :, 1].norm(dim=1).view(-1, 1, 1, 1)
        spacing = (step / 2).round().clamp_min(1)
        first = (positions - spacing / 2).floor_()
        fractions = torch.where(step < 2, positions - 0.5 - first, 0.5)
        last = high - 1
        near, far = first.clamp(low, last).int(), (first + spacing).clamp_(low, last).int()
        offset, width = self.offsets[photo].view(-1, 1, 1), self.extents[photo, 0].view(-1, 1, 1)
        rows = []
        for corner in (near, far):
            starts = torch.addcmul(offset, corner[:, 1], width)
            left, right = (self.pixels.take(starts + column[:, 0]).float() for column in (near, far))
            rows.append(left.lerp_(right, fractions[:, 0]))
        return rows[0].lerp_(rows[1], fractions[:, 1]).div_(255)[:, None]
