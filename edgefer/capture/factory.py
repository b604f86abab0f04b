"""Selection of the `Source` for a path or camera address. Libraries are imported on demand, to keep start-up short."""

from __future__ import annotations

import re
from pathlib import Path

from edgefer.capture.base import IMAGE_SUFFIXES, STANDARD_INPUT, Source
from edgefer.capture.signatures import HEADER_BYTES, PILLOW_ONLY_FORMATS, detect_format
from edgefer.errors import SourceError
from edgefer.utils.system_info import is_jetson

GSTREAMER_PREFIX = "gst:"


def is_pipe(path: Path) -> bool:
    """Return whether `path` can be read only once."""
    return path == STANDARD_INPUT or (path.exists() and not path.is_file() and not path.is_dir())


def is_image_file(path: Path) -> bool:
    """Return whether to read the file at `path` as an image. A GIF counts as a video, so that its faces are tracked."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return suffix != ".gif"
    with path.open("rb") as file:
        return detect_format(file.read(HEADER_BYTES)) in PILLOW_ONLY_FORMATS


def open_file_source(path: Path, colour: bool) -> Source:
    """Return the source for the video, image, image directory or pipe at `path`.

    If `colour` is false, the source may decode luma only.

    Raises:
        SourceError: `path` does not exist, or is a directory without images.
    """
    if is_pipe(path):
        from edgefer.capture.pipe import PipeSource

        return PipeSource(path, colour)
    if not path.exists():
        name = "at that URL" if re.match(r"\w+:/", str(path)) else path  # A URL may contain a password.
        raise SourceError(f"There is no file or directory {name}. Check the path; for a stream, use --camera.")
    if path.is_dir() or is_image_file(path):
        from edgefer.capture.images import ImageSource

        return ImageSource(path, colour)
    from edgefer.capture.video import VideoSource

    return VideoSource(path)


def open_camera_source(address: str, size: tuple[int, int], colour: bool) -> Source:
    """Return the source for a camera. The device itself is opened by `read_frames`.

    Args:
        address: A device index, /dev/videoN, csi://N, an RTSP URL or gst:PIPELINE.
        size: The width and height to request from a V4L2 or CSI camera.
        colour: If false, the source may decode luma only.

    Raises:
        SourceError: `address` has none of these forms.
    """
    if address.lower().startswith(("rtsp://", "rtsps://")):
        from edgefer.capture.rtsp import RtspSource

        return RtspSource(address)
    csi_match = re.fullmatch(r"csi://([0-9]+)", address)
    if csi_match and not is_jetson():
        from edgefer.capture.picamera import PiCamera

        return PiCamera(int(csi_match[1]), size)
    from edgefer.capture.opencv import GStreamerCamera, JetsonCamera, V4l2Camera

    if csi_match:
        return JetsonCamera(int(csi_match[1]), size)
    if address.startswith(GSTREAMER_PREFIX):
        # The name omits the pipeline, which may contain a password.
        return GStreamerCamera(name=f"{GSTREAMER_PREFIX}...", elements=address[len(GSTREAMER_PREFIX) :])
    if address.isdecimal():
        return V4l2Camera(Path(f"/dev/video{int(address)}"), size, colour)
    if address.startswith("/dev/"):
        return V4l2Camera(Path(address), size, colour)
    raise SourceError(
        "--camera takes an index, /dev/videoN, csi://N, rtsp://HOST/PATH or gst:PIPELINE. For a file, use --input."
    )
