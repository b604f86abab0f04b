"""Sampling a region of an image into a model's input tensor, in one C call."""

from __future__ import annotations

from functools import partial
from typing import Callable, Dict, NamedTuple

import numpy as np

from edgefer.kernels import _native
from edgefer.kernels.geometry import Detection, SamplingRegion, create_framer
from edgefer.kernels.image import Encoding, Image
from edgefer.metadata.manifest import STRETCH_MIN_RANGE, Layout, Preprocessing

__all__ = [
    "COARSE",
    "COARSE_SINGLE_ROW",
    "FINE",
    "Sampler",
    "SamplingRegion",
    "Taps",
    "create_raw_preprocessing",
    "get_face_region",
    "render_region",
]


class Taps(NamedTuple):
    """The maximum number of image pixels averaged into one tensor pixel. It bounds a crop's cost at any face size."""

    per_axis: int
    single_row: bool = False  # For an unrotated region, use 4x1 taps instead of 2x2.


FINE = Taps(per_axis=3)
COARSE = Taps(per_axis=2)
COARSE_SINGLE_ROW = Taps(per_axis=2, single_row=True)


class SamplerOptions(NamedTuple):
    """The options of the sampling kernel; kernels.h describes each."""

    max_taps: int
    single_row: bool
    stretch_min_range: int
    centre_stretch: bool
    interleaved: bool


def get_face_region(spec: Preprocessing, x: float, y: float, size: float, angle: float) -> SamplingRegion:
    """Return the region that `spec` requires for a face of `size` pixels at (`x`, `y`), rolled by `angle` radians."""
    face = Detection(score=1.0, x=x, y=y, width=size, height=size, angle=angle, size=size, landmarks=())
    return create_framer(spec)(face)


class CoefficientCache(Dict[Encoding, memoryview]):
    """The kernel's colour and quantization coefficients for each encoding, computed on first use.

    The values are memoryviews, whose buffers are faster to acquire than an array's.
    """

    def __init__(self, spec: Preprocessing, scale: float, zero_point: int) -> None:
        self.colour = spec.colour
        quantization_steps = np.array(spec.std) * scale
        gains = 1 / (255 * quantization_steps)
        biases = zero_point - np.array(spec.mean) / quantization_steps
        self.gains_and_biases = np.concatenate([gains, biases])

    def __missing__(self, encoding: Encoding) -> memoryview:
        self[encoding] = np.append(encoding.mix[self.colour], self.gains_and_biases).astype(np.float32).data
        return self[encoding]


class Sampler:
    """Preprocesses as `spec` requires, for a tensor with `layout` and the quantization `scale` and `zero_point`.

    `fill(tensor, image, region)` writes one sample, without its batch axis. Outside the image, edge pixels repeat.
    It raises `ValueError` for an invalid buffer or region. One thread at a time may call it.
    """

    def __init__(
        self,
        spec: Preprocessing,
        layout: Layout = "NCHW",
        scale: float = 1.0,
        zero_point: int = 0,
        taps: Taps = FINE,
    ) -> None:
        options = SamplerOptions(
            max_taps=taps.per_axis,
            single_row=taps.single_row,
            stretch_min_range=STRETCH_MIN_RANGE if spec.stretch else 0,
            centre_stretch=spec.centre_stretch,
            interleaved=layout == "NHWC",
        )
        scratch = np.empty(3 * spec.width * spec.height, np.int32).data
        self.fill: Callable[[np.ndarray, Image, SamplingRegion], None] = partial(
            _native.sample_image, options, CoefficientCache(spec, scale, zero_point), scratch
        )


def create_raw_preprocessing(width: int, height: int, colour: bool = False) -> Preprocessing:
    """Return the preprocessing that leaves levels at 0-255, in BGR if `colour` and otherwise in grey."""
    channel_count = 3 if colour else 1
    return Preprocessing(
        width=width,
        height=height,
        colour="bgr" if colour else "grey",
        stretch=False,
        mean=(0.0,) * channel_count,
        std=(1 / 255,) * channel_count,
        framing=None,
    )


def render_region(
    image: Image, region: SamplingRegion, width: int, height: int, colour: bool = True, taps: Taps = FINE
) -> np.ndarray:
    """Return `region` of `image` as a uint8 array of `width` by `height` pixels: BGR if `colour`, otherwise grey."""
    spec = create_raw_preprocessing(width, height, colour)
    pixels = np.empty((height, width, spec.channels), np.uint8)
    Sampler(spec, "NHWC", taps=taps).fill(pixels, image, region)
    return pixels if colour else pixels[..., 0]
