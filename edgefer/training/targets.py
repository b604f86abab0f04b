"""A classifier's training targets. The loss is linear in them, so they may be blended and weighted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefer.datasets.blendshapes import ACTION_UNITS
from edgefer.datasets.faces import FaceSet
from edgefer.metadata.manifest import EYES_CLOSED, ModelSpec

# Eye closure from OPEN_EYE_CLOSURE to CLOSED_EYE_CLOSURE maps linearly to a target from 0 to 1.
OPEN_EYE_CLOSURE = 0.3
CLOSED_EYE_CLOSURE = 0.6
MIN_SIGMOID_TARGET = 0.002  # It bounds the sigmoid logits, which share one int8 scale with the labels' logits.


class TargetColumns(NamedTuple):
    """Views of the column groups of a (n, columns) tensor of targets."""

    soft_labels: Tensor  # One column per label.
    values: Tensor  # One column per sigmoid output, already multiplied by its weight.
    weights: Tensor  # 0 where the value is unknown.


def split_targets(targets: Tensor, spec: ModelSpec) -> TargetColumns:
    """Split `targets` for a model of `spec` into its column groups, without copying."""
    sigmoid_count = len(spec.sigmoid_outputs)
    soft_labels, values, weights = targets.split([len(spec.labels), sigmoid_count, sigmoid_count], 1)
    return TargetColumns(soft_labels=soft_labels, values=values, weights=weights)


def get_sigmoid_targets(faces: FaceSet) -> dict[str, np.ndarray]:
    """Return the targets of each sigmoid output that `faces` labels at least once, with NaN where unknown."""
    eyes_closed = (faces.eye_closure - OPEN_EYE_CLOSURE) / (CLOSED_EYE_CLOSURE - OPEN_EYE_CLOSURE)
    sigmoid_targets = {EYES_CLOSED: eyes_closed, **dict(zip(ACTION_UNITS, faces.action_units.T))}
    return {
        name: values.clip(MIN_SIGMOID_TARGET, 1 - MIN_SIGMOID_TARGET)
        for name, values in sigmoid_targets.items()
        if not np.isnan(values).all()
    }


def build_targets(soft_labels: np.ndarray, sigmoid_targets: dict[str, np.ndarray], spec: ModelSpec) -> Tensor:
    """Return the targets of a model of `spec`, in the layout of `TargetColumns`."""
    values = np.full((len(soft_labels), len(spec.sigmoid_outputs)), np.nan)
    for index, name in enumerate(spec.sigmoid_outputs):
        values[:, index] = sigmoid_targets.get(name, np.nan)
    return torch.from_numpy(np.c_[soft_labels, np.nan_to_num(values), ~np.isnan(values)]).float()


@dataclass(frozen=True)
class Examples:
    """Faces as tensors: uint8 (n, channels, height, width) `images`, and a row of `targets` for each."""

    images: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Tensor | slice) -> Examples:
        return Examples(images=self.images[rows], targets=self.targets[rows])

    def to(self, device: torch.device) -> Examples:
        """Return these examples on `device`."""
        return Examples(images=self.images.to(device), targets=self.targets.to(device))
