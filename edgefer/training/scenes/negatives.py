"""The regions that a follower must reject: a finder's false proposals, animals, parts of faces and random ones."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgefer.training import augmentation
from edgefer.training.scenes.affine import build_affine
from edgefer.training.scenes.cells import compute_cell_centres, decode_cells, unfold_cells
from edgefer.training.scenes.photo_bank import Faces, PhotoBank, compute_roll, concatenate_faces
from edgefer.training.scenes.random_draws import WeightedSampler, draw_flags, draw_log_uniform, draw_signs, draw_uniform

PROPOSAL_SCORE = 0.1
MIN_PROPOSAL_SIZE = 9
SEARCH_SIZE = 256  # Pixels. The finder is convolutional, so it takes any multiple of 32.
SEARCH_BATCH_SIZES = {"cpu": 8, "cuda": 256}
MIN_SEARCHED_PHOTO_SIZE = 128  # A smaller photo is a close-up with no background.
EMPTY_PHOTO_WEIGHT = 4.0
# The probability of each source, before mining.
PROPOSAL_FRACTION = 0.6
NOT_HUMAN_FRACTION = 0.06
FACE_PART_FRACTION = 0.17
RANDOM_FRACTION = 0.17


def draw_scene_photos(bank: PhotoBank, count: int) -> Tensor:
    """Return the indices of `count` photos with background, preferring those without people."""
    weights = (bank.extents.amin(1) >= MIN_SEARCHED_PHOTO_SIZE) + 1e-6
    weights[bank.empty_photos] *= EMPTY_PHOTO_WEIGHT
    return WeightedSampler(weights).draw(count)


@torch.no_grad()
def propose_regions(bank: PhotoBank, finder: nn.Module, search_count: int) -> Faces:
    """Return the proposals of `finder` in `search_count` random transforms."""
    parts = []
    for photo in draw_scene_photos(bank, search_count).split(SEARCH_BATCH_SIZES[bank.device.type]):
        extents = bank.extents[photo]
        centre = extents * torch.empty(len(photo), 2, device=bank.device).uniform_(0.35, 0.65)
        step = extents.amax(1) / SEARCH_SIZE * draw_log_uniform(photo, 0.4, 1.4)
        angle = torch.where(draw_flags(photo, 0.5), 0.0, draw_uniform(photo, -torch.pi, torch.pi))
        transforms = build_affine(centre, step * draw_signs(photo), step, angle)
        cells = unfold_cells(finder(augmentation.stretch_contrast(bank.crop(photo, transforms, SEARCH_SIZE))))
        scores = cells[..., 0].sigmoid()
        peaks = (scores >= PROPOSAL_SCORE) & (scores == functional.max_pool2d(scores, 3, 1, 1))
        index, row, column = torch.nonzero(peaks).unbind(1)
        positions = compute_cell_centres(scores.shape[1], scores.shape[2], bank.device)[row, column]
        centre, size, landmarks = decode_cells(cells[index, row, column], positions, transforms[index])
        mirrored = torch.linalg.cross(transforms[index, 0], transforms[index, 1])[:, 2] < 0
        landmarks = torch.where(mirrored[:, None, None], landmarks[:, [1, 0, 2, 4, 3]], landmarks)
        regions = bank.build_regions(photo[index], centre, size, compute_roll(landmarks))
        parts.append(regions[(size >= MIN_PROPOSAL_SIZE) & ((centre >= 0) & (centre < extents[index])).all(1)])
    return concatenate_faces(parts)


def draw_face_parts(bank: PhotoBank, count: int) -> Faces:
    """Return regions beside a face or on part of one, which is what a track sees when its face moves away."""
    faces = bank.labelled[bank.create_face_sampler(2 * MIN_PROPOSAL_SIZE, close_up_weight=0.2).draw(count)]
    centre = faces.centre + 0.9 * faces.size[:, None] * torch.randn_like(faces.centre)
    size = faces.size * draw_log_uniform(centre, 0.2, 1.6)
    return bank.build_regions(faces.photo, centre, size, torch.randn_like(size))


class NegativePool:
    """Regions of `bank` that hold no face, drawn more often the more the network confuses them with one."""

    def __init__(self, bank: PhotoBank, finder: nn.Module, search_count: int) -> None:
        self.bank = bank
        random_regions = bank.draw_regions(draw_scene_photos(bank, 4 * search_count), 13, 150)
        sources = [
            (propose_regions(bank, finder, search_count), PROPOSAL_FRACTION),
            (bank.labelled[bank.is_not_human], NOT_HUMAN_FRACTION),
            (draw_face_parts(bank, 4 * search_count), FACE_PART_FRACTION),
            (random_regions, RANDOM_FRACTION),
        ]
        parts = [regions[bank.is_background(regions)] for regions, _ in sources]
        self.regions = concatenate_faces(parts)
        self.prior = torch.cat(
            [torch.full_like(part.size, fraction / max(len(part), 1)) for part, (_, fraction) in zip(parts, sources)]
        )
        self.prior /= self.prior.sum()
        self.prior_sampler = WeightedSampler(self.prior)
        self.sampler = WeightedSampler(self.prior)

    def draw(self, count: int) -> Faces:
        """Return `count` regions, by the current priorities."""
        return self.regions[self.sampler.draw(count)]

    def prioritize(self, indices: Tensor, scores: Tensor, hard_fraction: float) -> None:
        """Give `hard_fraction` of the draws to the regions at `indices`, by their face `scores`."""
        # In a photo of people, a near-certain "negative" is usually a face that the labels missed.
        has_people = self.bank.label_rows[self.regions.photo[indices], 0] >= 0
        hardness = scores * torch.where(has_people, 1 - scores, 1 - 0.75 * scores) + 0.002
        hard = torch.zeros_like(self.prior).index_put_((indices,), hardness / hardness.sum(), accumulate=True)
        self.sampler.set_weights(self.prior.lerp(hard, hard_fraction))
