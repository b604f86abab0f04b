"""Training the networks that examine one face crop: whether it is a face, exactly where, and what is hidden."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgefer.datasets.wider_face import UNKNOWN
from edgefer.kernels import CELL_VALUES
from edgefer.metadata.manifest import ModelSpec
from edgefer.metadata.recipe import Schedule
from edgefer.training import augmentation
from edgefer.training.scenes.affine import build_affine
from edgefer.training.scenes.cells import compute_geometry_loss, encode_faces
from edgefer.training.scenes.negatives import NegativePool
from edgefer.training.scenes.photo_bank import Faces, PhotoBank, concatenate_faces
from edgefer.training.scenes.random_draws import draw_signs, draw_uniform
from edgefer.training.scenes.renderer import SceneMix, SceneRenderer, stretch_input
from edgefer.training.scenes.sprites import SpriteBank
from edgefer.training.trainer import Predict

MIN_FACE_SIZE = 12
FACE_FRACTION = 0.6
INVERTED_FRACTION = 0.025  # A face the wrong way up is a negative: its expression would be misread.
CLOSE_UP_WEIGHT = 0.7
# The largest error of a crop's position: in face sizes, in log scale and in radians.
MAX_SHIFT = 0.36
MAX_LOG_SCALE = 0.42
MAX_ROTATION = 0.9
MINING_START_FRACTION = 0.15  # Of the steps.
MINING_INTERVAL = 400  # Steps.
MINING_BATCHES = 48
HARD_FRACTION = 0.4
MAX_SEARCH_COUNT = 50_000
SAMPLES_PER_SEARCH = 200
VALIDATION_BATCHES = 8
MIN_NEGATIVE_WEIGHT = 0.2
LABEL_SMOOTHING = 0.001  # It bounds the logits, which share one int8 scale with the geometry.


@dataclass(frozen=True)
class Objective:
    """What distinguishes a follower's training from a checker's."""

    max_jitter: float  # Of a face's crop, as a fraction of MAX_SHIFT, MAX_LOG_SCALE and MAX_ROTATION.
    scene_mix: SceneMix
    geometry_weight: float
    occlusion_weight: float


FOLLOWER = Objective(
    max_jitter=1.15,
    scene_mix=SceneMix(occluder_probability=0.3, crop_probability=0.4),
    geometry_weight=10.0,
    occlusion_weight=0.3,
)
CHECKER = Objective(
    max_jitter=0.8,
    scene_mix=SceneMix(occluder_probability=0.55, crop_probability=0.4),
    geometry_weight=3.0,
    occlusion_weight=1.0,
)


class CropSampler:
    """Draws batches of crops for `spec`: faces first, then inverted faces, then other negatives."""

    def __init__(
        self, spec: ModelSpec, objective: Objective, negatives: NegativePool, sprites: SpriteBank, batch_size: int
    ) -> None:
        self.input = spec.input
        self.objective = objective
        self.negatives = negatives
        self.bank = negatives.bank
        self.renderer = SceneRenderer(self.bank, sprites, spec.input.width, batch_size, objective.scene_mix)
        self.face_sampler = self.bank.create_face_sampler(MIN_FACE_SIZE, CLOSE_UP_WEIGHT)
        self.face_count = round(batch_size * FACE_FRACTION)
        self.labelled_count = self.face_count + int(batch_size * INVERTED_FRACTION)
        indices = torch.arange(batch_size, device=self.bank.device)
        self.is_face = indices < self.face_count
        self.is_inverted = ~self.is_face & (indices < self.labelled_count)

    def build_transforms(self, regions: Faces, error: Tensor, rotation: Tensor | float = 0.0) -> Tensor:
        """Return the crop transforms of `regions`, with random errors of up to `error`, from 0 to 1."""
        assert self.input.framing is not None
        noise = torch.empty(len(regions), 4, device=error.device).uniform_(-1, 1) * error[:, None]
        centre = regions.centre + MAX_SHIFT * regions.size[:, None] * noise[:, :2]
        step = regions.size * (MAX_LOG_SCALE * noise[:, 2]).exp() * (self.input.framing.scale / self.input.width)
        return build_affine(
            centre, step * draw_signs(step), step, regions.angle + MAX_ROTATION * noise[:, 3] + rotation
        )

    def sample(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the network input, with each crop's face label, the faces' geometry and their occlusion labels."""
        is_face, face_count = self.is_face, self.face_count
        faces = self.bank.labelled[self.face_sampler.draw(self.labelled_count)]
        regions = concatenate_faces([faces, self.negatives.draw(len(is_face) - self.labelled_count)])
        # Most crops start from an accurate position, so small errors are the common case.
        face_error = draw_uniform(is_face, 0.05, self.objective.max_jitter).clamp_max(1)
        error = torch.where(is_face, face_error, draw_uniform(is_face, 0.1, 0.55))
        transforms = self.build_transforms(regions, error, self.is_inverted * draw_uniform(is_face, 2, 2 * math.pi - 2))
        scenes = self.renderer.render(regions, transforms, is_face)
        centre, size, shape = encode_faces(regions[:face_count], transforms[:face_count])
        geometry = torch.cat([centre / size[:, None], shape], 1)
        labels = torch.where(is_face & scenes.all_hidden, UNKNOWN, is_face.float())
        inputs = augmentation.jitter_contrast(stretch_input(scenes.images, self.input), 0.55)
        return inputs, (labels, geometry, scenes.hidden[:face_count])

    def mine_negatives(self, predict: Predict) -> None:
        """Score a sample of the negatives, and draw the hardest more often until the next call."""
        indices = self.negatives.prior_sampler.draw(MINING_BATCHES * len(self.is_face))
        scores = []
        for part in indices.chunk(4):
            regions = self.negatives.regions[part]
            transforms = self.build_transforms(regions, torch.full_like(regions.size, 0.2))
            crops = stretch_input(self.bank.crop(regions.photo, transforms, self.input.width), self.input)
            scores.append(predict(crops)[:, 0, 0, 0].float().sigmoid())
        self.negatives.prioritize(indices, torch.cat(scores), HARD_FRACTION)


def compute_label_loss(logits: Tensor, labels: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Return the mean binary cross-entropy, in which UNKNOWN `labels` count as no loss."""
    smoothed = labels.clamp(LABEL_SMOOTHING, 1 - LABEL_SMOOTHING)
    return functional.binary_cross_entropy_with_logits(logits, smoothed, weight=(labels != UNKNOWN) * weights)


def compute_occlusion_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Some photos have unlabelled hands or sunglasses, so a label of 0 counts less the more the network disagrees."""
    negative_weights = (2 * (1 - logits.detach().sigmoid())).clamp(MIN_NEGATIVE_WEIGHT, 1)
    return logits.shape[1] * compute_label_loss(logits, labels, torch.where(labels == 0, negative_weights, 1.0))


class FollowerTask:
    """Trains a follower or a checker, with the false proposals of `finder` among its negatives.

    Training starts from `initial_weights`, a subset of another network's state dict.
    """

    def __init__(
        self,
        spec: ModelSpec,
        fingerprint: str,
        training: PhotoBank,
        validation: PhotoBank,
        sprites: SpriteBank,
        schedule: Schedule,
        objective: Objective,
        finder: nn.Module,
        initial_weights: dict[str, Tensor],
    ) -> None:
        self.spec = spec
        self.fingerprint = fingerprint
        self.objective = objective
        self.first_mining_step = int(schedule.steps * MINING_START_FRACTION)
        self.mined_round = -1
        self.initial_weights = initial_weights
        search_count = min(MAX_SEARCH_COUNT, 16 + schedule.steps * schedule.batch_size // SAMPLES_PER_SEARCH)
        self.crops = CropSampler(
            spec, objective, NegativePool(training, finder, search_count), sprites, schedule.batch_size
        )
        held_out = NegativePool(validation, finder, 16 + search_count // 16)
        self.validation = CropSampler(
            spec, objective, held_out, sprites, VALIDATION_BATCHES * schedule.batch_size
        ).sample()

    def initialize_model(self, model: nn.Module) -> None:
        """Copy `initial_weights` into `model`. Of two layers of unequal width, the first filters are copied."""
        state = model.state_dict()
        for name, source in self.initial_weights.items():
            if source.ndim:
                filter_count = min(len(source), len(state[name]))
                state[name][:filter_count] = source[:filter_count]

    def begin_step(self, predict: Predict, step: int) -> None:
        """Mine hard negatives once in each MINING_INTERVAL steps."""
        if step >= self.first_mining_step and step // MINING_INTERVAL != self.mined_round:
            self.mined_round = step // MINING_INTERVAL
            self.crops.mine_negatives(predict)

    def sample_batch(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the crops and targets of `CropSampler.sample`."""
        return self.crops.sample()

    def compute_loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        """Return the weighted sum of the score, geometry and occlusion losses."""
        labels, geometry, hidden = targets
        cells = outputs.flatten(1)
        faces = cells[: len(geometry)]
        geometry_loss = compute_geometry_loss(faces, geometry, (labels[: len(geometry)] == 1).float())
        loss = compute_label_loss(cells[:, 0], labels) + self.objective.geometry_weight * geometry_loss
        if self.spec.named_outputs:
            loss = loss + self.objective.occlusion_weight * compute_occlusion_loss(faces[:, CELL_VALUES:], hidden)
        return loss

    def validate(self, predict: Predict) -> dict[str, float]:
        """Return the loss, geometry error and acceptance rates on fixed validation crops."""
        crops, (labels, geometry, hidden) = self.validation
        outputs = predict(crops)
        cells = outputs.flatten(1)
        faces = cells[: len(geometry)]
        scores = {
            "held_out_loss": self.compute_loss(outputs, labels, geometry, hidden),
            "geometry_error": compute_geometry_loss(faces, geometry, (labels[: len(geometry)] == 1).float()),
            "faces_accepted": compute_positive_rate(cells[:, 0], labels == 1),
            "others_accepted": compute_positive_rate(cells[:, 0], labels == 0),
        }
        for index, name in enumerate(self.spec.named_outputs):
            scores[f"{name}_recall"] = compute_positive_rate(faces[:, CELL_VALUES + index], hidden[:, index] == 1)
            scores[f"{name}_false_rate"] = compute_positive_rate(faces[:, CELL_VALUES + index], hidden[:, index] == 0)
        return {name: score.item() for name, score in scores.items()}

    def finalize_model(self, model: nn.Module, predict: Predict) -> None:
        """The runtime's thresholds are chosen on the scores as they are."""


def compute_positive_rate(logits: Tensor, selected: Tensor) -> Tensor:
    """Return the fraction of the `selected` rows whose logit is positive."""
    return ((logits > 0) & selected).sum() / selected.sum().clamp_min(1)
