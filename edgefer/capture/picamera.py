"""A Raspberry Pi's CSI camera, through Picamera2."""

from __future__ import annotations

import concurrent.futures
import itertools
import time
from typing import Any, Iterator

import numpy as np

from edgefer.capture.base import STALL_TIMEOUT_S, Frame, Source
from edgefer.errors import SourceError
from edgefer.kernels import Image

# Picamera2's video configuration selects BT.709 if both dimensions reach these, and BT.601 otherwise.
MIN_BT709_WIDTH = 1280
MIN_BT709_HEIGHT = 720


def wrap_yuv420(buffer: np.ndarray, width: int, height: int, bt709: bool) -> Image:
    """Return an image that borrows Picamera2's `buffer`, whose rows are padded and each hold two chroma rows."""
    u, v = buffer[height:].reshape(2, height // 2, -1)[..., : width // 2]
    return Image.from_yuv(buffer[:height, :width], u, v, bt709=bt709)


class PiCamera(Source):
    """The CSI camera `sensor_id`, at the supported size that libcamera selects for `size`."""

    live = True

    def __init__(self, sensor_id: int, size: tuple[int, int]) -> None:
        self.name = f"csi://{sensor_id}"
        self._sensor_id = sensor_id
        self._requested_size = size

    def read_frames(self) -> Iterator[Frame]:
        camera = self._open_camera()
        try:
            camera.configure(camera.create_video_configuration(main={"format": "YUV420", "size": self._requested_size}))
            width, height = camera.camera_configuration()["main"]["size"]
            bt709 = width >= MIN_BT709_WIDTH and height >= MIN_BT709_HEIGHT
            camera.start()
            first_frame_at = 0.0
            for frame_number in itertools.count():
                buffer = camera.capture_array("main", wait=STALL_TIMEOUT_S)
                started_at = time.perf_counter()
                first_frame_at = first_frame_at or started_at
                image = wrap_yuv420(buffer, width, height, bt709)
                time_s = started_at - first_frame_at
                yield Frame.from_decoded_image(image, started_at=started_at, number=frame_number, time_s=time_s)
        except (TimeoutError, concurrent.futures.TimeoutError):
            camera.cancel_all_and_flush()
            raise SourceError(f"The camera {self.name} stopped sending frames. Check its ribbon cable.") from None
        except RuntimeError as error:
            raise SourceError(f"The camera {self.name} failed: {error}. Try another --camera-size.") from None
        finally:
            camera.close()

    def _open_camera(self) -> Any:
        try:
            from picamera2 import Picamera2
        except (ImportError, ValueError) as error:  # ValueError means that it was built for another NumPy version.
            raise SourceError(
                f"The camera {self.name} requires a Jetson, or a Raspberry Pi with Picamera2 ({error}). "
                "On a Pi, run deploy/install-pi.sh, which keeps the system's Picamera2 and NumPy."
            ) from None
        try:
            return Picamera2(self._sensor_id)
        except (IndexError, RuntimeError) as error:
            raise SourceError(
                f"Cannot open the camera {self.name}: {error}. Close other programs, and try `rpicam-hello`."
            ) from None
