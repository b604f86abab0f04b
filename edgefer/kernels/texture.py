"""Model inputs with additional planes: texture maps, and a streaming model's state."""

from __future__ import annotations

import numpy as np

from edgefer.kernels import _native
from edgefer.kernels.image import Image
from edgefer.kernels.sampler import FINE, Sampler, SamplingRegion, Taps
from edgefer.metadata.manifest import Layout, Preprocessing

LUMA_WEIGHTS = {"grey": (1.0,), "rgb": (0.299, 0.587, 0.114), "bgr": (0.114, 0.587, 0.299)}  # Weights by channel.


def compute_lbp_maps(grey: np.ndarray, circular: bool = False) -> np.ndarray:
    """Return the local binary patterns of uint8 `grey` images, shaped (count, height, width).

    Bits run clockwise from the top-left neighbour, highest first. `circular` interpolates the diagonal neighbours.
    """
    codes = np.empty(grey.shape, np.uint8)
    _native.compute_lbp(grey, codes, circular)
    return codes


def compute_hog_maps(grey: np.ndarray) -> np.ndarray:
    """Return, for each pixel of `grey`, the bin of its orientation in its 8x8 cell's normalized 9-bin histogram."""
    weights = np.empty(grey.shape, np.float32)
    _native.compute_hog(grey, weights)
    return weights


def append_planes(images: np.ndarray, spec: Preprocessing) -> np.ndarray:
    """Return normalized NCHW `images` followed by the planes of `spec`: texture from -1 to 1, then zeroed state."""
    planes = np.zeros(spec.get_shape("NCHW", len(images)), np.float32)
    planes[:, : spec.channels] = images
    if spec.texture:
        terms = zip(images.swapaxes(0, 1), LUMA_WEIGHTS[spec.colour], spec.mean, spec.std)
        luma = np.sum([plane * (255 * weight * std) + 255 * weight * mean for plane, weight, mean, std in terms], 0)
        grey = np.ascontiguousarray((luma + 0.5).clip(0, 255), np.uint8)
        planes[:, spec.channels] = compute_lbp_maps(grey, spec.texture == "circular") * np.float32(2 / 255) - 1
        planes[:, spec.channels + 1] = compute_hog_maps(grey) * 2 - 1
    return planes


class ExtendedSampler:
    """A `Sampler` for inputs that have texture or state planes after the colour channels."""

    def __init__(self, spec: Preprocessing, layout: Layout, scale: float, zero_point: int, taps: Taps) -> None:
        self._spec = spec
        self._layout = layout
        self._scale = scale
        self._zero_point = zero_point
        self._sampler = Sampler(spec, taps=taps)
        self._pixels = np.empty((1, spec.channels, spec.height, spec.width), np.float32)

    def fill(self, tensor: np.ndarray, image: Image, region: SamplingRegion, state: np.ndarray | None = None) -> None:
        """Write `region` of `image` to `tensor`. The flat `state` fills the last planes; None means zeros."""
        self._sampler.fill(self._pixels[0], image, region)
        (planes,) = append_planes(self._pixels, self._spec)
        if state is not None:
            planes.reshape(-1)[-len(state) :] = state
        if tensor.dtype != np.float32:
            limits = np.iinfo(tensor.dtype)
            planes = np.rint(planes / self._scale + self._zero_point).clip(limits.min, limits.max)
        tensor[:] = planes if self._layout == "NCHW" else planes.transpose(1, 2, 0)


def open_sampler(
    spec: Preprocessing, layout: Layout, scale: float = 1.0, zero_point: int = 0, taps: Taps = FINE
) -> Sampler | ExtendedSampler:
    """Return the sampler that writes every plane of `spec`. The parameters are those of `Sampler`."""
    sampler_type = Sampler if spec.planes == spec.channels else ExtendedSampler
    return sampler_type(spec, layout, scale, zero_point, taps)
