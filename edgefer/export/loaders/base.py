"""The interface of a source model, and the description of an external one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

import numpy as np

from edgefer.errors import ExportError, InputError
from edgefer.metadata.manifest import FER_FRAMING, Framing, Layout, ModelSpec, Preprocessing, Ranges
from edgefer.metadata.recipe import ModelDescription

if TYPE_CHECKING:
    import onnx

XAVIER_OPSET = 16  # TensorRT 8.5 cannot parse the LayerNormalization of opset 17.


class ModelSource(ABC):
    """A loaded model that can be run and converted."""

    spec: ModelSpec
    layout: Layout = "NCHW"
    ranges: Ranges | None = None  # Activation ranges from an earlier calibration.

    @abstractmethod
    def run(self, batch: np.ndarray) -> np.ndarray:
        """Return the outputs for `batch`, which an artifact must reproduce."""

    @abstractmethod
    def to_onnx(self) -> onnx.ModelProto:
        """Return the model as an fp32 ONNX graph."""

    def write_tflite(self, path: Path, for_edge_tpu: bool) -> None:
        """Write an fp32 NHWC TFLite file to `path`. `for_edge_tpu` replaces layers that an Edge TPU lacks."""
        raise ExportError(
            "TFLite export requires a PyTorch model, got an ONNX file. Export the model that it was converted from."
        )


def build_model_spec(
    name: str, description: ModelDescription, default_size: tuple[int, int] | None = None
) -> ModelSpec:
    """Return the spec of the external model `name`. Raise `InputError` if `description` is incomplete or invalid.

    No preprocessing has a default, because wrong preprocessing gives plausible but wrong results.
    """
    size = description.size or default_size
    if not (description.labels and size and description.colour and description.mean and description.std):
        required = {
            "--labels": description.labels,
            "--size": size,
            "--colour": description.colour,
            "--mean": description.mean,
            "--std": description.std,
        }
        missing_flags = ", ".join(flag for flag, value in required.items() if not value)
        raise InputError(
            f"{name} has no preprocessing metadata. Specify {missing_flags} as in its training; see docs/export.md."
        )
    if not all(0 <= value <= 1 for value in (*description.mean, *description.std)):
        raise InputError(
            f"--mean and --std must be from 0 to 1, got {list(description.mean)} and {list(description.std)}. "
            "Divide values for pixels from 0 to 255 by 255."
        )

    def broadcast_to_channels(values: Sequence[float]) -> tuple[float, ...]:
        return tuple(values) * (3 if len(values) == 1 and description.colour != "grey" else 1)

    width, height = size
    try:
        preprocessing = Preprocessing(
            width=width,
            height=height,
            colour=description.colour,
            stretch=False,
            mean=broadcast_to_channels(description.mean),
            std=broadcast_to_channels(description.std),
            framing=FER_FRAMING if description.crop_scale is None else Framing(scale=description.crop_scale, shift=0.0),
        )
        return ModelSpec(
            name=name,
            task="classify",
            input=preprocessing,
            labels=description.labels,
            scores=description.scores or "logits",
            eyes_closed=False,
        )
    except ValueError as error:
        raise InputError(f"The description of {name} is invalid: {error}.") from None


def check_no_description(name: str, description: ModelDescription) -> None:
    """Raise `InputError` if `description` sets any field for `name`, a model that has its own metadata."""
    if description != ModelDescription():
        raise InputError(f"{name} has its own metadata. Omit --labels, --size and the other preprocessing flags.")
