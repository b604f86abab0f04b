"""Conversion of PyAV's `VideoFrame` to `Frame`. The decoder's planes are borrowed, with no colour conversion."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import av
import numpy as np

from edgefer.capture.base import Frame
from edgefer.capture.geometry import build_pixel_grid, compute_square_size
from edgefer.kernels import Image

PLANAR_FORMATS = frozenset(("yuv420p", "yuv422p", "yuv444p", "yuvj420p", "yuvj422p", "yuvj444p"))
AVCOL_SPC_BT709 = 1
AVCOL_RANGE_JPEG = 2
# By default, older versions of PyAV reject a file whose metadata is not UTF-8.
METADATA_OPTIONS: dict[str, Any] = {"metadata_errors": "ignore"} if "metadata_errors" in str(av.open.__doc__) else {}


def get_rotation_steps(video_frame: Any, stream: Any) -> int:
    """Return the number of 90-degree clockwise rotations that make `video_frame` upright."""
    if hasattr(video_frame, "rotation"):
        counterclockwise_degrees = video_frame.rotation
    else:  # PyAV before 14.1, which includes every version for Python 3.8.
        counterclockwise_degrees = stream.side_data.get("DISPLAYMATRIX", 0)
    return round(-float(counterclockwise_degrees) / 90)


def wrap_planes(video_frame: Any, rotation_steps: int) -> Image:
    """Return an image that borrows the planes of `video_frame`."""
    y, u, v = (
        np.ndarray((plane.height, plane.width), np.uint8, plane, 0, (plane.line_size, 1))
        for plane in video_frame.planes
    )
    bt709 = video_frame.colorspace == AVCOL_SPC_BT709
    full_range = video_frame.color_range == AVCOL_RANGE_JPEG or video_frame.format.name.startswith("yuvj")
    return Image.from_yuv(y, u, v, bt709=bt709, full_range=full_range, rotation_steps=rotation_steps)


class FrameBuilder:
    """Applies the rotation and sample aspect ratio of `stream` to its frames. Create it before decoding any."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._decoder = stream.codec_context
        self._rotation_steps: int | None = None
        # The container's tag overrides the bitstream's, which may change between frames.
        declared_ratio = stream.sample_aspect_ratio
        self._container_ratio = declared_ratio if declared_ratio != self._decoder.sample_aspect_ratio else None
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._stored_size = (0, 0)
        self._ratio: Fraction | None = None

    def build_frame(
        self, video_frame: Any, *, started_at: float, number: int, time_s: float, lag_s: float = 0.0
    ) -> Frame:
        """Return the frame for `video_frame`, whose decoding began at the time.perf_counter value `started_at`."""
        if self._rotation_steps is None:
            self._rotation_steps = get_rotation_steps(video_frame, self._stream)
        size = video_frame.width, video_frame.height
        # A threaded decoder runs ahead, so its ratio applies to `video_frame` only if its size does.
        if size != self._stored_size or size == (self._decoder.width, self._decoder.height):
            self._stored_size = size
            self._ratio = self._container_ratio or self._decoder.sample_aspect_ratio
        grid = build_pixel_grid(*size, self._ratio)
        if grid or video_frame.format.name not in PLANAR_FORMATS:
            width, height = compute_square_size(grid) if grid else size
            pixel_format = video_frame.format.name if video_frame.format.name in PLANAR_FORMATS else "yuv444p"
            video_frame = self._reformatter.reformat(video_frame, width, height, pixel_format)
            grid = build_pixel_grid(*size, self._ratio, self._rotation_steps)
        image = wrap_planes(video_frame, self._rotation_steps)
        return Frame.from_decoded_image(
            image, started_at=started_at, number=number, time_s=time_s, lag_s=lag_s, stored_grid=grid
        )
