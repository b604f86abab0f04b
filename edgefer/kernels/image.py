"""An image in its source pixel format. Only the regions that a model samples are ever converted."""

from __future__ import annotations

from typing import Tuple

import numpy as np

from edgefer.errors import InputError
from edgefer.kernels._native import MAX_FRAME_SIZE, MAX_PIXEL_STRIDE

MIN_FRAME_SIZE = 4
UINT8 = np.dtype(np.uint8)
Planes = Tuple[np.ndarray, ...]


class Encoding:
    """The conversion from an image's planes to each colour format.

    `luma` is one row and `rgb` is three. A row has three plane weights and an offset, and gives levels from 0 to 255.
    """

    def __init__(self, luma: list[float], rgb: list[list[float]] | np.ndarray) -> None:
        self.mix = {"grey": np.array([luma]), "rgb": np.array(rgb), "bgr": np.array(rgb)[::-1]}


def create_yuv_encoding(bt709: bool, full_range: bool) -> Encoding:
    """Return the BT.709 or BT.601 encoding, for full-range or limited-range levels."""
    red_weight = 0.2126 if bt709 else 0.299
    blue_weight = 0.0722 if bt709 else 0.114
    green_weight = 1 - red_weight - blue_weight
    black_level = 0 if full_range else 16
    luma_gain = 1.0 if full_range else 255 / 219
    chroma_gain = 1.0 if full_range else 255 / 224
    red_per_v = 2 * (1 - red_weight)
    blue_per_u = 2 * (1 - blue_weight)
    green_per_u = -blue_per_u * blue_weight / green_weight
    green_per_v = -red_per_v * red_weight / green_weight
    weights = np.array([[1, 0, red_per_v], [1, green_per_u, green_per_v], [1, blue_per_u, 0]])
    weights *= [luma_gain, chroma_gain, chroma_gain]
    offsets = -weights @ [black_level, 128, 128]
    return Encoding(luma=[luma_gain, 0, 0, -black_level * luma_gain], rgb=np.column_stack([weights, offsets]))


GREY = Encoding(luma=[1, 0, 0, 0], rgb=[[1, 0, 0, 0]] * 3)
BGR = Encoding(luma=[1, 0, 0, 0], rgb=[[0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 0, 0]])
YUV_ENCODINGS = {
    (bt709, full_range): create_yuv_encoding(bt709, full_range)
    for bt709 in (False, True)
    for full_range in (False, True)
}


class Image:
    """An image that references its `planes` without copying them. Create one with a `from_` method.

    `rotation_steps` is the number of 90-degree clockwise rotations that make it upright; `width` and `height` are
    those of the upright image. Raises `InputError` unless both are from `MIN_FRAME_SIZE` to `MAX_FRAME_SIZE`.
    """

    __slots__ = ("encoding", "height", "planes", "rotation_steps", "width")

    def __init__(self, planes: Planes, encoding: Encoding, rotation_steps: int = 0) -> None:
        height, width = planes[0].shape[:2]
        if not (MIN_FRAME_SIZE <= width <= MAX_FRAME_SIZE and MIN_FRAME_SIZE <= height <= MAX_FRAME_SIZE):
            raise InputError(
                f"An image's width and height must be from {MIN_FRAME_SIZE} to {MAX_FRAME_SIZE}, "
                f"got {width}x{height}. Resize it."
            )
        self.planes = planes
        self.encoding = encoding
        self.rotation_steps = rotation_steps % 4
        self.width, self.height = (height, width) if rotation_steps % 2 else (width, height)

    @classmethod
    def from_array(cls, pixels: np.ndarray) -> Image:
        """Wrap grey, BGR or BGRA `pixels` of type uint8 or uint16. Raise `InputError` for any other array."""
        if not isinstance(pixels, np.ndarray):
            raise InputError(f"An image must be a NumPy array, got {type(pixels).__name__}. Check that it was read.")
        if pixels.dtype != UINT8:
            if pixels.dtype != np.uint16:
                raise InputError(f"An image must be uint8 or uint16, got {pixels.dtype}. Convert it to uint8, 0-255.")
            # Infra-red cameras use only 10 or 12 of the 16 bits.
            excess_bits = max(int(pixels.max(initial=0)).bit_length() - 8, 0)
            pixels = (pixels >> excess_bits).astype(np.uint8)
        shape = pixels.shape
        if len(shape) == 3 and shape[2] == 3 and pixels.strides == (3 * shape[1], 3, 1):  # OpenCV's layout.
            return cls((pixels,), BGR)
        if len(shape) == 3 and shape[2] in (1, 4):
            pixels = pixels[..., 0] if shape[2] == 1 else pixels[..., :3]
        elif len(shape) != 2 and shape[2:] != (3,):
            raise InputError(
                f"An image must be shaped (height, width) for grey or (height, width, 3) for BGR, got {shape}."
            )
        strides = pixels.strides
        if not (0 < strides[1] <= MAX_PIXEL_STRIDE and strides[0] >= shape[1] and strides[2:] in ((), (1,))):
            pixels = np.ascontiguousarray(pixels)
        return cls((pixels,), BGR if pixels.ndim == 3 else GREY)

    @classmethod
    def from_yuv(
        cls,
        y: np.ndarray,
        u: np.ndarray,
        v: np.ndarray,
        *,
        bt709: bool = False,
        full_range: bool = False,
        rotation_steps: int = 0,
    ) -> Image:
        """Wrap uint8 planes; `u` and `v` may be subsampled by 2 on either axis. The default is limited-range BT.601."""
        return cls((y, u, v), YUV_ENCODINGS[bt709, full_range], rotation_steps)

    @classmethod
    def from_yuyv(cls, packed: np.ndarray) -> Image:
        """Wrap a USB camera's YUYV buffer, of shape (height, width, 2)."""
        return cls.from_yuv(packed[:, :, 0], packed[:, 0::2, 1], packed[:, 1::2, 1])

    @classmethod
    def from_nv12(cls, stacked: np.ndarray) -> Image:
        """Wrap an NV12 buffer, of shape (height * 3 / 2, width): luma rows, then rows of interleaved U and V."""
        height = len(stacked) * 2 // 3
        return cls.from_yuv(stacked[:height], stacked[height:, 0::2], stacked[height:, 1::2])

    def get_colour_planes(self) -> Planes:
        """Return the planes as two-dimensional views. A packed BGR plane becomes three."""
        first = self.planes[0]
        return (first[..., 0], first[..., 1], first[..., 2]) if first.ndim == 3 else self.planes
