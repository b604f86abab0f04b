"""Coding faces as the cells that the face networks return, and that the decoding kernel reads."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from edgefer.kernels import CELL_VALUES, GEOMETRY_GAIN
from edgefer.kernels.decoder import BASE_SIZE, CELL_SIZE
from edgefer.training.scenes.affine import invert, transform_points
from edgefer.training.scenes.photo_bank import Faces


def compute_cell_centres(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return (rows, columns, 2) cell centres, in pixels from the centre of the network's input."""
    y, x = (CELL_SIZE * (torch.arange(count, device=device) + 0.5 - count / 2) for count in (rows, columns))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), 2)


def unfold_cells(outputs: Tensor) -> Tensor:
    """Rearrange a finder's blocks of 2x2 cells into (n, rows, columns, CELL_VALUES)."""
    count, rows, columns, _ = outputs.shape
    blocks = outputs.reshape(count, rows, columns, 2, 2, CELL_VALUES)
    return blocks.transpose(2, 3).reshape(count, 2 * rows, 2 * columns, CELL_VALUES)


def encode_faces(faces: Faces, transforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the centres (n, 2), sizes (n,) and shapes (n, 12) of `faces`, in the pixels of their `transforms`.

    A shape is the part of a cell that does not depend on the cell's position: log width and height, then landmarks.
    """
    points = transform_points(invert(transforms), torch.cat([faces.centre[:, None], faces.landmarks], 1))
    determinant = transforms[:, 0, 0] * transforms[:, 1, 1] - transforms[:, 0, 1] * transforms[:, 1, 0]
    size = faces.size / determinant.abs().sqrt()
    landmarks = (points[:, 1:] - points[:, :1]) / size[:, None, None]
    swapped = torch.cat([landmarks[:, :2].flip(1), landmarks[:, 2:3], landmarks[:, 3:].flip(1)], 1)
    landmarks = torch.where(determinant[:, None, None] < 0, swapped, landmarks)  # A mirror swaps left and right.
    sides = torch.stack([size * faces.aspect, size / faces.aspect], 1)
    return points[:, 0], size, torch.cat([(sides / BASE_SIZE).log(), landmarks.flatten(1)], 1)


def decode_cells(cells: Tensor, positions: Tensor, transforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the centres, sizes and landmarks in photo pixels of (n, CELL_VALUES) `cells` at `positions`."""
    geometry = cells[:, 1:CELL_VALUES] / GEOMETRY_GAIN
    size = BASE_SIZE * geometry[:, 2:4].mean(1).exp()
    centre = positions + geometry[:, :2] * size[:, None]
    landmarks = centre[:, None] + geometry[:, 4:].reshape(-1, 5, 2) * size[:, None, None]
    points = transform_points(transforms, torch.cat([centre[:, None], landmarks], 1))
    return points[:, 0], size * transforms[:, :, 1].norm(dim=1), points[:, 1:]


def compute_geometry_loss(cells: Tensor, geometry: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean error of the box and of the landmarks, in face sizes."""
    predicted = cells[..., 1:CELL_VALUES] / GEOMETRY_GAIN
    errors = functional.smooth_l1_loss(predicted, geometry, reduction="none", beta=0.02)
    return ((errors[..., :4].mean(-1) + errors[..., 4:].mean(-1)) * weights).sum() / weights.sum().clamp_min(1)
