"""Cameras that OpenCV reads: V4L2 devices, and GStreamer pipelines such as a Jetson's CSI port."""

from __future__ import annotations

import os
import re
import time
from abc import abstractmethod
from pathlib import Path
from typing import Iterator

import numpy as np

from edgefer.capture.base import STALL_TIMEOUT_S, Frame, Source
from edgefer.capture.lag import LagEstimator
from edgefer.errors import SourceError
from edgefer.kernels import Image

# OpenCV reads these once, on import. Its log lines would only duplicate the SourceError messages.
os.environ.setdefault("OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT", str(int(STALL_TIMEOUT_S)))
os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")

import cv2

CAMERA_FPS = 30
MAX_CONSECUTIVE_CORRUPT_FRAMES = 60
NATIVE_PIXEL_FORMATS = ("MJPG", "YUYV", "NV12")  # Read without OpenCV's conversion to BGR.
ARGUS_SOCKET = Path("/tmp/argus_socket")


class OpenCvCamera(Source):
    """A camera behind `cv2.VideoCapture`. Corrupt frames are skipped, and a backlog is dropped by reopening it."""

    live = True
    remedy: str  # What to do if the camera delivers no frame.

    @abstractmethod
    def open_capture(self) -> cv2.VideoCapture:
        """Open and configure the device. Raise `SourceError` if a prerequisite is missing."""

    @abstractmethod
    def decode_buffer(self, buffer: np.ndarray) -> Image | None:
        """Return the image in `buffer`, or None if it is corrupt."""

    def read_frames(self) -> Iterator[Frame]:
        capture = self.open_capture()
        frame_count = 0
        consecutive_corrupt_count = 0
        first_frame_at = 0.0
        estimator = LagEstimator()
        try:
            while consecutive_corrupt_count < MAX_CONSECUTIVE_CORRUPT_FRAMES and capture.grab():
                started_at = time.perf_counter()
                first_frame_at = first_frame_at or started_at
                lag_s = estimator.update(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, started_at)
                is_retrieved, buffer = capture.retrieve()
                image = self.decode_buffer(buffer) if is_retrieved else None
                if image is None:
                    consecutive_corrupt_count += 1
                else:
                    consecutive_corrupt_count = 0
                    time_s = started_at - first_frame_at
                    yield Frame.from_decoded_image(
                        image, started_at=started_at, number=frame_count, time_s=time_s, lag_s=lag_s
                    )
                frame_count += 1
                if estimator.get_overdue_s(started_at) is not None:  # Reopening empties every queue of a pipeline.
                    capture.release()
                    capture = self.open_capture()
                    estimator = LagEstimator()
                    self.backlog_drop_count += 1
        finally:
            capture.release()
        if frame_count > consecutive_corrupt_count:
            raise SourceError(
                f"The camera {self.name} stopped sending frames. Earlier results are kept. Check its cable."
            )
        raise SourceError(f"The camera {self.name} delivered no valid frame. {self.remedy}")


def get_pixel_format(capture: cv2.VideoCapture) -> str:
    """Return the FourCC code that `capture` has negotiated."""
    fourcc = int(capture.get(cv2.CAP_PROP_FOURCC)) & 0xFFFFFFFF
    return fourcc.to_bytes(4, "little").decode("latin-1")


class V4l2Camera(OpenCvCamera):
    """The V4L2 `device`, at the supported size that its driver selects for `size`."""

    def __init__(self, device: Path, size: tuple[int, int], colour: bool) -> None:
        self.name = str(device)
        self.remedy = f"If it is busy, close the program that `fuser {device}` lists; otherwise try another device."
        self._requested_size = size
        self._negotiated_size = size
        self._pixel_format = "BGR"
        self._jpeg_flags = cv2.IMREAD_COLOR if colour else cv2.IMREAD_GRAYSCALE

    def open_capture(self) -> cv2.VideoCapture:
        if not os.path.exists(self.name):
            raise SourceError(f"There is no camera {self.name}. Connect it; `edgefer doctor` lists the cameras found.")
        if not os.access(self.name, os.R_OK | os.W_OK):
            raise SourceError(f"No permission for {self.name}. Run `sudo usermod -aG video $USER`, and log in again.")
        capture = cv2.VideoCapture(self.name, cv2.CAP_V4L2)
        width, height = self._requested_size
        # USB 2 has the bandwidth for 720p at 30 FPS only as MJPEG. A camera without MJPEG keeps its format.
        capture.set(cv2.CAP_PROP_FOURCC, int.from_bytes(b"MJPG", "little"))
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, width)
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, height)
        capture.set(cv2.CAP_PROP_FPS, CAMERA_FPS)
        self._negotiated_size = int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
        pixel_format = get_pixel_format(capture)
        is_native = pixel_format in NATIVE_PIXEL_FORMATS and capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)
        self._pixel_format = pixel_format if is_native else "BGR"
        return capture

    def decode_buffer(self, buffer: np.ndarray) -> Image | None:
        width, height = self._negotiated_size
        if self._pixel_format == "MJPG":
            pixels = cv2.imdecode(buffer, self._jpeg_flags)
            return None if pixels is None else Image.from_array(pixels)
        if self._pixel_format == "YUYV":
            return Image.from_yuyv(buffer.reshape(height, width, 2)) if buffer.size == 2 * width * height else None
        if self._pixel_format == "NV12":
            return Image.from_nv12(buffer.reshape(-1, width)) if 2 * buffer.size == 3 * width * height else None
        return Image.from_array(buffer)


def has_gstreamer() -> bool:
    """Return whether OpenCV was built with GStreamer."""
    return re.search(r"GStreamer:\s+YES", cv2.getBuildInformation()) is not None


class GStreamerCamera(OpenCvCamera):
    """A GStreamer pipeline. `elements` is its upstream part, which must be able to output NV12."""

    remedy = "Test the pipeline with gst-launch-1.0."

    def __init__(self, name: str, elements: str) -> None:
        self.name = name
        self.pipeline = f"{elements} ! video/x-raw,format=NV12 ! appsink max-buffers=1 drop=true sync=false"

    def open_capture(self) -> cv2.VideoCapture:
        if not has_gstreamer():
            raise SourceError(
                f"The camera {self.name} requires an OpenCV with GStreamer. Run `pip uninstall opencv-python "
                "opencv-python-headless`, so that the system's OpenCV is used; the installers in deploy/ keep it."
            )
        return cv2.VideoCapture(self.pipeline, cv2.CAP_GSTREAMER)

    def decode_buffer(self, buffer: np.ndarray) -> Image:
        return Image.from_nv12(buffer)


class JetsonCamera(GStreamerCamera):
    """A Jetson's CSI camera `sensor_id` at `size`, through NVIDIA's Argus daemon."""

    remedy = "Check the ribbon cable, then run `sudo systemctl restart nvargus-daemon`."

    def __init__(self, sensor_id: int, size: tuple[int, int]) -> None:
        width, height = size
        caps = f"video/x-raw(memory:NVMM),width={width},height={height},framerate={CAMERA_FPS}/1"
        elements = f"nvarguscamerasrc sensor-id={sensor_id} ! {caps} ! nvvidconv"
        super().__init__(name=f"csi://{sensor_id}", elements=elements)

    def open_capture(self) -> cv2.VideoCapture:
        if not ARGUS_SOCKET.exists():
            raise SourceError(
                f"The camera {self.name} requires {ARGUS_SOCKET}. Run `sudo systemctl restart nvargus-daemon`; "
                "in a container, mount that socket."
            )
        return super().open_capture()
