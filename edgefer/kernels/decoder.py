"""Decoding a network's output into detections or scores."""

from __future__ import annotations

from functools import partial
from typing import Callable

import numpy as np

from edgefer.kernels import _native
from edgefer.kernels.geometry import Detection, SamplingRegion
from edgefer.metadata.manifest import ModelSpec

CELL_SIZE = 8  # Tensor pixels.
BASE_SIZE = 32  # The size, in tensor pixels, of a face whose log size is 0.


def create_score_decoder(
    spec: ModelSpec, scale: float, zero_point: int
) -> Callable[[np.ndarray, list[float], float], list[float]]:
    """Return `decode(output, previous, weight)` for a classifier with these quantization parameters.

    It applies a softmax to the labels and a sigmoid to each other score, then moves each score by `weight` towards
    its value in `previous`, unless that is empty. It returns an empty list if `output` is not finite.
    """
    return partial(_native.decode_scores, (scale, zero_point, len(spec.labels), spec.outputs, spec.scores == "logits"))


class Decoder:
    """Decodes the output of a detector with the quantization parameters `scale` and `zero_point`.

    `decode_faces(grid, region, min_score)` returns one sample's local maxima, in image pixels, that reach `min_score`.
    """

    def __init__(self, scale: float = 1.0, zero_point: int = 0) -> None:
        self.decode_faces: Callable[[np.ndarray, SamplingRegion, float], list[Detection]] = partial(
            _native.decode_faces, Detection, (scale, zero_point, CELL_SIZE, BASE_SIZE)
        )
