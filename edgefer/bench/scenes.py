"""The built-in scene: a grid of copies of an oscillating portrait."""

from __future__ import annotations

import itertools
import math
import time
from pathlib import Path
from typing import Iterator

import numpy as np

from edgefer.capture.base import Frame, Source
from edgefer.kernels import Image
from edgefer.kernels.sampler import render_region
from edgefer.metadata.manifest import MAX_INPUT_SIZE

SCENE_FRAME_COUNT = 8  # One period of the oscillation.
SCENE_FPS = 30
# In the portrait's pixels.
REGION_SIZE_PX = 240
REGION_OFFSET_PX = 20  # From the face's centre, on both axes.
FACELESS_REGION_Y = 390  # The spacesuit.
OSCILLATION_PX = 3
OSCILLATION_RADIANS = 0.03


def render_cell(portrait: Image, width: int, height: int, has_face: bool, displacement: float) -> np.ndarray:
    """Return one BGR cell of the grid. `displacement` is the position in the oscillation, from -1 to 1."""
    import cv2

    from edgefer.datasets import astronaut

    downscale = math.ceil(max(width, height) / MAX_INPUT_SIZE)  # The sampler limits its output size.
    x = astronaut.FACE_X + REGION_OFFSET_PX + OSCILLATION_PX * displacement
    y = astronaut.FACE_Y + REGION_OFFSET_PX if has_face else FACELESS_REGION_Y
    scale = REGION_SIZE_PX / min(width, height) * downscale
    angle = OSCILLATION_RADIANS * displacement
    pixels = render_region(portrait, (x, y, scale, angle), width // downscale, height // downscale)
    return cv2.resize(pixels, (width, height))


def write_scene(path: Path, size: tuple[int, int], face_count: int) -> None:
    """Write the scene with `face_count` faces to the .npy file `path`, as NV12 frames of `size`, like a camera's."""
    import cv2

    from edgefer.datasets import astronaut

    portrait = Image.from_array(astronaut.load_portrait_bgr())
    width, height = size
    column_count = max(1, math.ceil(math.sqrt(face_count)))
    cell_width = width // column_count
    cell_height = height // column_count
    frames = np.lib.format.open_memmap(path, "w+", np.uint8, (SCENE_FRAME_COUNT, height * 3 // 2, width))
    for frame_index, nv12 in enumerate(frames):
        displacement = math.sin(2 * math.pi * frame_index / SCENE_FRAME_COUNT)
        bgr = np.zeros((height, width, 3), np.uint8)
        for cell_index in range(column_count**2):
            top = cell_index // column_count * cell_height
            left = cell_index % column_count * cell_width
            cell = render_cell(portrait, cell_width, cell_height, cell_index < face_count, displacement)
            bgr[top : top + cell_height, left : left + cell_width] = cell
        i420 = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
        nv12[:height] = i420[:height]
        nv12[height:] = i420[height:].reshape(2, -1).T.reshape(-1, width)


class SceneSource(Source):
    """Repeats indefinitely the frames that `write_scene` wrote to `path`."""

    name = "the built-in scene"

    def __init__(self, path: Path) -> None:
        self._images = [Image.from_nv12(frame) for frame in np.load(path)]

    def read_frames(self) -> Iterator[Frame]:
        for number, image in enumerate(itertools.cycle(self._images)):
            yield Frame(
                number=number,
                time_s=number / SCENE_FPS,
                image=image,
                file=None,
                captured_at=time.perf_counter(),
                capture_s=0.0,
            )
