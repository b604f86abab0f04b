"""Fake camera drivers. They negotiate a mode like the real ones, and deliver one image in the real buffer layout."""

import time
from typing import NamedTuple

import cv2
import numpy as np

BT601_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # Red, green and blue.
BT709_LUMA_WEIGHTS = (0.2126, 0.7152, 0.0722)


class CameraMode(NamedTuple):
    """One pixel format and size that a V4L2 camera lists, with its frame rates. The first rate is the default."""

    pixel_format: str
    size: tuple
    rates: tuple = (30,)


def get_size(bgr):
    return bgr.shape[1], bgr.shape[0]


def encode_frame(bgr, pixel_format):
    """Return `bgr` as the buffer of a V4L2 camera in MJPG, YUYV or NV12."""
    if pixel_format == "MJPG":
        return cv2.imencode(".jpg", bgr)[1].reshape(1, -1)
    width, height = get_size(bgr)
    i420 = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
    luma = i420[:height]
    interleaved_chroma = np.stack(i420[height:].reshape(2, height // 2, -1), -1).reshape(-1, width)
    if pixel_format == "YUYV":
        return np.dstack([luma, interleaved_chroma.repeat(2, 0)])
    return np.vstack([luma, interleaved_chroma]).reshape(1, -1)


def create_v4l2_driver(bgr, *modes, frame_count=5, corrupt_indices=()):
    """Return a `cv2.VideoCapture` class for a camera that shows `bgr`, and is unplugged after `frame_count` frames.

    Each of `modes` is a `CameraMode`, or a pixel format at the size of `bgr`. The camera opens in the first. As in
    V4L2, an unsupported format is rejected, a size or rate is adjusted to the nearest supported one, and a change of
    format or size resets the rate. As in OpenCV, a size applies once both its width and its height are set.
    """
    modes = [CameraMode(mode, get_size(bgr)) if isinstance(mode, str) else mode for mode in modes]

    class VideoCapture:
        last_opened = None

        def __init__(self, name, api):
            assert api == cv2.CAP_V4L2
            VideoCapture.last_opened = self
            self.mode = modes[0]
            self.fps = self.mode.rates[0]
            self.pending_size = {}
            self.converts_to_bgr = True
            self.frame_index = -1
            self.grabbed_at = 0.0
            self.is_released = False

        def select_mode(self, pixel_format, size):
            candidates = [mode for mode in modes if mode.pixel_format == pixel_format]
            if not candidates:
                return False
            self.mode = min(candidates, key=lambda mode: np.abs(np.subtract(mode.size, size)).sum())
            self.fps = self.mode.rates[0]
            return True

        def set(self, key, value):
            if key == cv2.CAP_PROP_FOURCC:
                return self.select_mode(int(value).to_bytes(4, "little").decode(), self.mode.size)
            if key in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT):
                self.pending_size[key] = value
                if len(self.pending_size) == 2:
                    width = self.pending_size.pop(cv2.CAP_PROP_FRAME_WIDTH)
                    height = self.pending_size.pop(cv2.CAP_PROP_FRAME_HEIGHT)
                    self.select_mode(self.mode.pixel_format, (width, height))
                return True
            if key == cv2.CAP_PROP_FPS:
                self.fps = min(self.mode.rates, key=lambda rate: abs(rate - value))
                return True
            if key == cv2.CAP_PROP_CONVERT_RGB:
                self.converts_to_bgr = bool(value)
                return True
            return False

        def get(self, key):
            properties = {
                cv2.CAP_PROP_POS_MSEC: 1000 * self.grabbed_at,
                cv2.CAP_PROP_FOURCC: cv2.VideoWriter_fourcc(*self.mode.pixel_format),
                cv2.CAP_PROP_FRAME_WIDTH: self.mode.size[0],
                cv2.CAP_PROP_FRAME_HEIGHT: self.mode.size[1],
                cv2.CAP_PROP_FPS: self.fps,
            }
            return float(properties[key])

        def grab(self):
            self.frame_index += 1
            self.grabbed_at = time.monotonic()
            return self.frame_index < frame_count

        def retrieve(self):
            if self.frame_index in corrupt_indices:
                return True, np.zeros((1, 100), np.uint8)
            pixels = cv2.resize(bgr, self.mode.size)
            return True, pixels if self.converts_to_bgr else encode_frame(pixels, self.mode.pixel_format)

        def release(self):
            self.is_released = True

    return VideoCapture


def encode_padded_yuv420(bgr, luma_weights, padding):
    """Return `bgr` in limited-range YUV420, as Picamera2 lays it out with `padding` bytes after each luma row."""
    red_weight, _, blue_weight = luma_weights
    rgb = bgr[..., ::-1].astype(np.float32) / 255
    luma = rgb @ np.float32(luma_weights)
    blue_difference = (rgb[..., 2] - luma) / (2 * (1 - blue_weight))
    red_difference = (rgb[..., 0] - luma) / (2 * (1 - red_weight))
    chroma = np.vstack([blue_difference[::2, ::2], red_difference[::2, ::2]])
    luma_rows = np.pad(16 + 219 * luma, ((0, 0), (0, padding)))
    chroma_rows = np.pad(128 + 224 * chroma, ((0, 0), (0, padding // 2))).reshape(-1, luma_rows.shape[1])
    return np.vstack([luma_rows, chroma_rows]).round().astype(np.uint8)


def create_picamera2_driver(bgr, frame_count=3, padding=64):
    """Return a `Picamera2` class for one camera that shows `bgr`, and times out after `frame_count` frames."""

    class Picamera2:
        calls = []  # noqa: RUF012

        def __init__(self, camera_num=0):
            if camera_num:
                raise RuntimeError("Camera __init__ sequence did not complete.")
            self.remaining_frame_count = frame_count

        def create_video_configuration(self, main):
            assert main["format"] == "YUV420"
            width, height = main.get("size", (1280, 720))
            colour_space = "Smpte170m" if width < 1280 or height < 720 else "Rec709"
            return {"main": {"size": (width, height)}, "colour_space": colour_space}

        def configure(self, camera_config):
            self.config = camera_config

        def camera_configuration(self):
            return self.config

        def start(self):
            self.calls.append("start")

        def capture_array(self, name, wait):
            if not self.remaining_frame_count:
                raise TimeoutError
            self.remaining_frame_count -= 1
            luma_weights = BT709_LUMA_WEIGHTS if self.config["colour_space"] == "Rec709" else BT601_LUMA_WEIGHTS
            return encode_padded_yuv420(cv2.resize(bgr, self.config[name]["size"]), luma_weights, padding)

        def cancel_all_and_flush(self):
            self.calls.append("flush")

        def close(self):
            self.calls.append("close")

    return Picamera2
