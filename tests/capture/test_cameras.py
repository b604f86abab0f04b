"""V4L2, Raspberry Pi and Jetson cameras on fake drivers, and RTSP streams from a local server."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from edgefer.capture import opencv
from edgefer.capture.factory import open_camera_source
from edgefer.errors import SourceError
from edgefer.pipeline.sinks.drawing import convert_to_bgr
from edgefer.utils import system_info
from support.fakes.cameras import CameraMode, create_picamera2_driver, create_v4l2_driver
from support.helpers import EDGEFER, read_json_lines, write_tree

DEVICE_PATH = "/dev/null"  # Any device node that the user can open.
# A USB 2 webcam, which opens in a small uncompressed mode and at its lowest rate.
WEBCAM_MODES = (
    CameraMode(pixel_format="YUYV", size=(320, 240), rates=(15, 30)),
    CameraMode(pixel_format="YUYV", size=(1280, 720), rates=(5, 10)),
    CameraMode(pixel_format="MJPG", size=(320, 240), rates=(15, 30, 60)),
    CameraMode(pixel_format="MJPG", size=(1280, 720), rates=(15, 30, 60)),
)


def read_until_disconnected(source):
    frames = []
    with pytest.raises(SourceError, match="stopped sending"):
        frames.extend(source.read_frames())
    return frames


def compute_mean_error(image, expected_bgr):
    return np.abs(convert_to_bgr(image).astype(int) - expected_bgr).mean()


@pytest.fixture
def install_v4l2_driver(monkeypatch):
    def install_driver(*args, **kwargs):
        driver = create_v4l2_driver(*args, **kwargs)
        monkeypatch.setattr(cv2, "VideoCapture", driver)
        return driver

    return install_driver


@pytest.fixture
def install_pi_driver(monkeypatch, tmp_path):
    def install_driver(*args, **kwargs):
        driver = create_picamera2_driver(*args, **kwargs)
        monkeypatch.setitem(sys.modules, "picamera2", SimpleNamespace(Picamera2=driver))
        return driver

    monkeypatch.setattr(system_info, "ROOT", tmp_path)
    return install_driver


@pytest.fixture
def jetson_root(monkeypatch, tmp_path):
    write_tree(tmp_path, {"etc/nv_tegra_release": "# R35 (release), REVISION: 4.1, GCID: 1"})
    monkeypatch.setattr(system_info, "ROOT", tmp_path)
    monkeypatch.setattr(opencv, "ARGUS_SOCKET", tmp_path / "argus_socket")


@pytest.mark.parametrize("pixel_format", ["MJPG", "YUYV", "NV12", "UYVY"])
def test_v4l2_camera_decodes_each_pixel_format(install_v4l2_driver, portrait, pixel_format):
    expected_bgr = portrait[:360]
    driver = install_v4l2_driver(expected_bgr, pixel_format)
    frames = read_until_disconnected(open_camera_source(DEVICE_PATH, (1280, 720), colour=True))
    assert len(frames) == 5
    assert compute_mean_error(frames[0].image, expected_bgr) < 4
    assert driver.last_opened.converts_to_bgr == (pixel_format == "UYVY")
    assert driver.last_opened.is_released


@pytest.mark.parametrize(
    ("modes", "requested_size", "expected_format", "expected_fps"),
    [
        (WEBCAM_MODES, (1280, 720), "MJPG", 30),
        (WEBCAM_MODES, (1200, 700), "MJPG", 30),
        (WEBCAM_MODES[:2], (1200, 700), "YUYV", 10),
    ],
    ids=["exact size", "nearest size", "without MJPEG"],
)
def test_v4l2_camera_negotiates_format_size_and_rate(
    install_v4l2_driver, portrait, modes, requested_size, expected_format, expected_fps
):
    driver = install_v4l2_driver(portrait, *modes, frame_count=1)
    (frame,) = read_until_disconnected(open_camera_source(DEVICE_PATH, requested_size, colour=False))
    assert (frame.image.width, frame.image.height) == (1280, 720)
    assert driver.last_opened.mode.pixel_format == expected_format
    assert driver.last_opened.fps == expected_fps


@pytest.mark.parametrize("pixel_format", ["MJPG", "YUYV"])
def test_corrupt_v4l2_frames_are_skipped(install_v4l2_driver, portrait, pixel_format):
    install_v4l2_driver(portrait, pixel_format, corrupt_indices={0, 3})
    frames = read_until_disconnected(open_camera_source(DEVICE_PATH, (640, 480), colour=False))
    assert [frame.number for frame in frames] == [1, 2, 4]


def test_results_are_kept_when_the_camera_disconnects(edgefer, install_v4l2_driver, portrait):
    install_v4l2_driver(portrait, "MJPG")
    assert "stopped sending" in edgefer.assert_error("run", "--camera", DEVICE_PATH, "--output", "out.jsonl")
    assert read_json_lines("out.jsonl")[-1]["faces"][0]["label"] == "happy"


@pytest.mark.parametrize(("address", "message"), [("987", "no camera /dev/video987"), ("front", "--camera takes")])
def test_missing_or_invalid_camera_is_a_one_line_error(edgefer, address, message):
    assert message in edgefer.assert_error("run", "--camera", address)


def test_device_without_frames_is_a_one_line_error():
    result = subprocess.run([*EDGEFER, "run", "--camera", DEVICE_PATH], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "busy" in line


def test_pi_camera_removes_row_padding_and_closes_after_a_timeout(install_pi_driver, portrait):
    driver = install_pi_driver(portrait[:360])
    frames = read_until_disconnected(open_camera_source("csi://0", (512, 360), colour=False))
    assert compute_mean_error(frames[2].image, portrait[:360]) < 4
    assert driver.calls == ["start", "flush", "close"]


def test_missing_pi_camera_error_has_a_remedy(install_pi_driver, portrait):
    install_pi_driver(portrait)
    with pytest.raises(SourceError, match="rpicam-hello"):
        next(open_camera_source("csi://1", (512, 360), colour=False).read_frames())


@pytest.mark.parametrize("size", [(1280, 720), (1280, 718), (1278, 720)], ids=["BT.709", "short", "narrow"])
def test_pi_camera_decodes_with_the_colour_space_of_its_size(install_pi_driver, size):
    green = np.full((1, 1, 3), (40, 200, 40), np.uint8)  # The wrong matrix gives a mean error of about 10.
    install_pi_driver(green, frame_count=1)
    (frame,) = read_until_disconnected(open_camera_source("csi://0", size, colour=True))
    assert (frame.image.width, frame.image.height) == size
    assert compute_mean_error(frame.image, green) < 1.5


@pytest.mark.usefixtures("jetson_root")
def test_jetson_camera_error_names_the_missing_prerequisite(edgefer, monkeypatch):
    assert "argus_socket" in edgefer.assert_error("run", "--camera", "csi://0")
    opencv.ARGUS_SOCKET.touch()
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "GStreamer:   NO")
    assert "pip uninstall opencv-python" in edgefer.assert_error("run", "--camera", "csi://0")


@pytest.mark.usefixtures("jetson_root")
def test_jetson_pipeline_requests_the_sensor_size_and_rate():
    pipeline = open_camera_source("csi://1", (640, 480), colour=False).pipeline
    assert "sensor-id=1 " in pipeline
    assert "width=640,height=480,framerate=30/1 " in pipeline


def test_rtsp_stream_is_analyzed_without_revealing_its_password(edgefer, camera):
    url = camera.url.replace("//", "//nurse:s3cret@")
    outputs = ["--output", "out.jsonl", "--report", "report.json"]
    result = edgefer.assert_success("run", "--camera", url, "--duration", "1", *outputs)
    assert {face["label"] for row in read_json_lines("out.jsonl") for face in row["faces"]} == {"happy"}
    assert json.loads(Path("report.json").read_text())["source"] == camera.url
    error_line = edgefer.assert_error("run", "--camera", url + "/missing")
    assert "s3cret" not in result.stdout + result.stderr + error_line


@pytest.mark.parametrize("failure", ["killed", "stalled"])
def test_rtsp_failure_ends_the_run_and_keeps_its_results(camera, failure):
    output_path = Path("out.jsonl")
    command = [*EDGEFER, "run", "--camera", camera.url, "--output", output_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not (output_path.exists() and output_path.stat().st_size > 9000):
            time.sleep(0.05)
        if failure == "killed":
            camera.publisher.process.kill()
        else:
            camera.server.process.send_signal(signal.SIGSTOP)
        _, stderr = process.communicate(timeout=60)
    assert camera.url.encode() in stderr.splitlines()[-1]
    assert process.returncode == 1
    assert read_json_lines(output_path)
