"""Training a face finder on mosaics of rotated and rescaled photos."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgefer.kernels.decoder import CELL_SIZE
from edgefer.metadata.manifest import ModelSpec
from edgefer.training import augmentation
from edgefer.training.scenes.affine import build_affine
from edgefer.training.scenes.cells import compute_cell_centres, compute_geometry_loss, encode_faces, unfold_cells
from edgefer.training.scenes.photo_bank import PhotoBank, concatenate_faces
from edgefer.training.scenes.random_draws import draw_flags, draw_log_uniform, draw_signs, draw_uniform
from edgefer.training.scenes.renderer import SceneMix, SceneRenderer
from edgefer.training.scenes.sprites import SpriteBank
from edgefer.training.trainer import Predict

CANVAS_SIZE = 192
MIN_FACE_SIZE = 8
LARGE_FACE_SIZES = (44, 200)  # In a patch that fills the canvas.
SMALL_FACE_SIZES = (9, 64)  # In a patch that is a quarter of it.
LARGE_PATCH_FRACTION = 0.4
BACKGROUND_FRACTION = 0.2
BACKGROUND_ZOOMS = (0.6, 2.2)
UPRIGHT_PROBABILITY = 0.35
SCENE_MIX = SceneMix(occluder_probability=0.18, crop_probability=0.12)
CLOSE_UP_WEIGHT = 0.3
MAX_ENLARGEMENT = 3.0
GEOMETRY_LOSS_WEIGHT = 4.0
VALIDATION_BATCH_SIZES = (16, 512)


class PatchSampler:
    """Draws `count` square patches of `size` pixels, whose anchor faces span `face_sizes`, with their targets."""

    def __init__(self, bank: PhotoBank, sprites: SpriteBank, size: int, face_sizes: tuple[int, int], count: int):
        self.bank = bank
        self.size = size
        self.face_sizes = face_sizes
        self.renderer = SceneRenderer(bank, sprites, size, count, SCENE_MIX)
        self.face_sampler = bank.create_face_sampler(face_sizes[0] / MAX_ENLARGEMENT * 1.6, CLOSE_UP_WEIGHT)
        self.cell_centres = compute_cell_centres(size // CELL_SIZE, size // CELL_SIZE, bank.device).flatten(0, 1)
        self.background_count = int(count * BACKGROUND_FRACTION) if len(bank.empty_photos) else 0
        self.is_face = torch.arange(count, device=bank.device) < count - self.background_count

    def sample(self) -> tuple[Tensor, Tensor]:
        """Return (n, size, size, 1) images and (n, rows, columns, 17) targets."""
        bank, is_face = self.bank, self.is_face
        anchor_rows = self.face_sampler.draw(len(is_face))
        anchors = bank.labelled[anchor_rows]
        low, high = self.face_sizes
        if self.background_count:
            picks = torch.randint(len(bank.empty_photos), (self.background_count,), device=bank.device)
            regions = bank.draw_regions(bank.empty_photos[picks], low, high, spread=0.5)
            anchors = concatenate_faces([anchors[: -self.background_count], regions])
        size = low * ((anchors.size * MAX_ENLARGEMENT).clamp(low, high) / low) ** draw_uniform(is_face, 0, 1)
        size = torch.where(is_face, size, anchors.size * draw_log_uniform(is_face, *BACKGROUND_ZOOMS))
        step = anchors.size / size
        max_shift = (self.size / 2 - size / 4).abs() * step * 0.85
        centre = anchors.centre + torch.empty_like(anchors.centre).uniform_(-1, 1) * max_shift[:, None]
        upright = draw_flags(is_face, UPRIGHT_PROBABILITY)
        angle = torch.where(upright, 0.15 * torch.randn_like(step), draw_uniform(is_face, -math.pi, math.pi))
        transforms = build_affine(centre, step * draw_signs(is_face), step, angle)
        scenes = self.renderer.render(anchors, transforms, is_face)

        rows = bank.label_rows[anchors.photo]
        intact = torch.where(rows == anchor_rows[:, None], ~scenes.all_hidden[:, None], ~scenes.anchor_only[:, None])
        targets = self.build_targets(rows, transforms, intact)
        return scenes.images.permute(0, 2, 3, 1), targets.unflatten(1, (self.size // CELL_SIZE, -1))

    def build_targets(self, rows: Tensor, transforms: Tensor, intact: Tensor) -> Tensor:
        """Return for each cell: the heat, whether its score counts, its geometry's weight, and the geometry.

        `rows` (n, faces) index the bank's labels, with -1 for padding. Faces that are not `intact` are ignored.
        """
        face_transforms = transforms[:, None].expand(-1, rows.shape[1], -1, -1).flatten(0, 1)
        encoded = encode_faces(self.bank.labelled[rows.flatten()], face_transforms)
        centres, sizes, shapes = (values.unflatten(0, rows.shape) for values in encoded)
        outside = centres.abs().amax(2) - self.size / 2
        visible = (rows >= 0) & (outside < 0.3 * sizes)
        positive = visible & intact & self.bank.is_face[rows] & (outside < -0.1 * sizes) & (sizes >= MIN_FACE_SIZE)

        offsets_x, offsets_y = (centres[:, :, axis, None] - self.cell_centres[:, axis] for axis in (0, 1))
        squared = offsets_x.square_().add_(offsets_y.square_())  # (n, faces, cells)
        ignore_radius = (0.5 * sizes).clamp_min(CELL_SIZE) * (visible & ~positive)
        ignored = (squared < ignore_radius.square()[..., None]).any(1)
        variance = 2 * (0.1 * sizes).clamp_min(3.5).square()
        heats = ((squared.amin(2, keepdim=True) - squared) / variance[..., None]).exp_() * positive[..., None]
        heat, owners = heats.max(1)
        central_heat = heat * (heat > 0.2)
        totals = torch.zeros_like(sizes).scatter_add_(1, owners, central_heat)
        weights = central_heat / totals.gather(1, owners).clamp_min(1e-6)

        table = torch.cat([centres, sizes[..., None], shapes], 2)
        owned = table.gather(1, owners[..., None].expand(-1, -1, table.shape[2]))
        offsets = (owned[..., :2] - self.cell_centres) / owned[..., 2:3]
        counts = (~ignored | (central_heat > 0)).float()
        return torch.cat([torch.stack([heat, counts, weights], 2), offsets, owned[..., 3:]], 2)


def tile_quarters(patches: Tensor) -> Tensor:
    """Join each four of the (n, rows, columns, channels) `patches` into one of twice the size."""
    _, rows, columns, channels = patches.shape
    return (
        patches.reshape(-1, 2, 2, rows, columns, channels).transpose(2, 3).reshape(-1, 2 * rows, 2 * columns, channels)
    )


class MosaicSampler:
    """Draws batches of `batch_size` canvases, each of one large patch or four small ones."""

    def __init__(self, bank: PhotoBank, sprites: SpriteBank, batch_size: int) -> None:
        large_count = max(1, round(batch_size * LARGE_PATCH_FRACTION))
        self.large = PatchSampler(bank, sprites, CANVAS_SIZE, LARGE_FACE_SIZES, large_count)
        self.small = PatchSampler(bank, sprites, CANVAS_SIZE // 2, SMALL_FACE_SIZES, 4 * (batch_size - large_count))

    def sample(self) -> tuple[Tensor, Tensor]:
        """Return the network input and (n, rows, columns, 17) targets."""
        pairs = zip(self.large.sample(), self.small.sample())
        canvases, targets = (torch.cat([large, tile_quarters(small)]) for large, small in pairs)
        return augmentation.jitter_contrast(augmentation.stretch_contrast(canvases.permute(0, 3, 1, 2)), 0.4), targets


class FinderTask:
    """Trains a network that proposes faces at any roll."""

    def __init__(
        self,
        spec: ModelSpec,
        fingerprint: str,
        training: PhotoBank,
        validation: PhotoBank,
        sprites: SpriteBank,
        batch_size: int,
    ) -> None:
        self.spec = spec
        self.fingerprint = fingerprint
        self.mosaics = MosaicSampler(training, sprites, batch_size)
        low, high = VALIDATION_BATCH_SIZES
        self.validation = MosaicSampler(validation, sprites, min(max(8 * batch_size, low), high)).sample()

    def initialize_model(self, model: nn.Module) -> None:
        """A finder is trained from random weights."""

    def begin_step(self, predict: Predict, step: int) -> None:
        """The focal loss selects hard negatives, so nothing is mined."""

    def sample_batch(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return mosaics and their cell targets."""
        canvases, targets = self.mosaics.sample()
        return canvases, (targets,)

    def compute_loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        """Return the score loss plus the weighted geometry loss."""
        cells = unfold_cells(outputs)
        heat, counts, weights = targets[0][..., :3].unbind(-1)
        # Quality focal loss: the cells that are most wrong, hard negatives among them, carry the gradient.
        focal = functional.binary_cross_entropy_with_logits(cells[..., 0], heat, reduction="none")
        focal = focal * (cells[..., 0].sigmoid() - heat).square() * counts
        geometry = compute_geometry_loss(cells, targets[0][..., 3:], weights)
        return focal.sum() / weights.sum().clamp_min(1) + GEOMETRY_LOSS_WEIGHT * geometry

    def validate(self, predict: Predict) -> dict[str, float]:
        """Return the loss, and the recall of face centres, on fixed validation mosaics."""
        canvases, targets = self.validation
        outputs = predict(canvases)
        scores = unfold_cells(outputs)[..., 0].sigmoid()
        return {
            "held_out_loss": self.compute_loss(outputs, targets).item(),
            "centres_over_0.25": (scores[targets[..., 0] == 1] > 0.25).float().mean().item(),
        }

    def finalize_model(self, model: nn.Module, predict: Predict) -> None:
        """The finder's scores only rank proposals, so they need no calibration."""
