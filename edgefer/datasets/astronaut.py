"""A sample face that needs no download: NASA's public-domain portrait of Eileen Collins, from scikit-image."""

from __future__ import annotations

import math
from pathlib import Path

import av
import numpy as np

from edgefer.kernels import Image
from edgefer.kernels.sampler import render_region
from edgefer.utils.extras import require_extra

# The face's center and size, in the portrait's pixels.
FACE_X = 224
FACE_Y = 118
FACE_SIZE = 102
VIDEO_FPS = 30


def load_portrait_bgr() -> np.ndarray:
    """Return the portrait as a 512x512 BGR array."""
    with require_extra("demo", "The sample face"):
        from skimage.data import astronaut
    return np.ascontiguousarray(astronaut()[..., ::-1])


def write_video(path: Path, seconds: float = 6.0, size: tuple[int, int] = (640, 480)) -> None:
    """Write an H.264 video of `size` (width, height) to `path`, which pans, zooms and rolls over the portrait."""
    portrait = Image.from_array(load_portrait_bgr())
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream("libx264", rate=VIDEO_FPS, options={"preset": "ultrafast"})
        stream.codec_context.width, stream.codec_context.height = size
        for frame_index in range(round(seconds * VIDEO_FPS)):
            time_s = frame_index / VIDEO_FPS
            oscillation = math.sin(time_s * 1.5)
            center_x = FACE_X + 25 + 30 * oscillation
            step = (290 + 40 * math.cos(time_s)) / size[1]
            angle = 0.25 * oscillation
            pixels = render_region(portrait, (center_x, FACE_Y + 50, step, angle), *size)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="bgr24")))
        container.mux(stream.encode(None))
