"""Lag estimation from a stream's timestamps, its reporting, and the dropping of backlogs."""

import json
import random
import socket
import socketserver
import subprocess
import threading
import time
from collections import deque
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import cv2
import numpy as np
import pytest

from edgefer.capture.base import Frame
from edgefer.capture.factory import open_camera_source
from edgefer.capture.lag import LagEstimator, LagLimit
from edgefer.capture.rtsp import join_timelines
from support.fakes.cameras import create_v4l2_driver
from support.helpers import read_json_lines


def estimate_lags(samples):
    """Return each (timestamp_s, arrival_s) sample's lag, and the first arrival at which the backlog is due."""
    estimator = LagEstimator()
    lags_s = []
    due_at_s = None
    for timestamp_s, arrival_s in samples:
        lags_s.append(estimator.update(timestamp_s, arrival_s))
        if due_at_s is None and estimator.get_overdue_s(arrival_s) is not None:
            due_at_s = arrival_s
    return lags_s, due_at_s


@pytest.mark.parametrize("fps", [0.2, 5, 60])
def test_half_speed_stream_is_measured_and_becomes_due(fps):
    lags_s, due_at_s = estimate_lags((index / fps, 2 * index / fps) for index in range(round(30 * fps) + 1))
    assert lags_s[-1] == pytest.approx(30, rel=0.01)
    assert 4 < due_at_s <= 5.1 + 6 / fps


@pytest.mark.parametrize("seed", range(20))
def test_drift_jitter_and_timestamp_jumps_give_no_false_lag(seed):
    rng = random.Random(seed)
    drift = rng.uniform(-0.0015, 0.0015)
    samples = []
    offset_s = rng.uniform(0, 1e5)
    for index in range(6000):
        if rng.random() < 0.002:
            offset_s += rng.choice([-(2**32) / 90_000, -3600, -0.3, 0.3, 3600])
        timestamp_s = None if rng.random() < 0.01 else offset_s + index / 10 * (1 + drift)
        samples.append((timestamp_s, index / 10 + rng.uniform(0, 0.05)))
    lags_s, due_at_s = estimate_lags(samples)
    assert max(lags_s) < 0.25
    assert due_at_s is None


def test_constant_timestamps_give_no_lag():
    assert estimate_lags((0.0, index / 30) for index in range(300)) == ([0.0] * 300, None)


def test_stream_that_recovers_after_a_stall_keeps_its_connection():
    lags_s, due_at_s = estimate_lags(
        (index / 30, max(index / 30, 4.0) if index > 30 else index / 30) for index in range(300)
    )
    assert max(lags_s) == pytest.approx(3, abs=0.1)
    assert lags_s[-1] == pytest.approx(0)
    assert due_at_s is None


def test_slow_camera_that_is_one_frame_behind_keeps_its_connection():
    lags_s, due_at_s = estimate_lags((5 * index, 5 * index + 5 * (index > 2)) for index in range(10))
    assert lags_s[-1] == pytest.approx(5, abs=0.1)
    assert due_at_s is None


def test_small_constant_backlog_becomes_due():
    _, due_at_s = estimate_lags((index / 30, index / 30 + (index > 30)) for index in range(600))
    assert due_at_s == pytest.approx(12, abs=0.1)


def test_backlog_that_grows_within_the_drift_allowance_becomes_due():
    _, due_at_s = estimate_lags((second, second * 1.001) for second in range(4000))
    assert due_at_s == pytest.approx(3004, abs=3)


class DelayedChunk(NamedTuple):
    due_at: float
    content: bytes


class HalfSpeedProxy(socketserver.ThreadingTCPServer):
    """Forwards what the server sends T seconds into a connection after 2T seconds."""

    daemon_threads = True

    def __init__(self, stack, server_port, max_sessions):
        super().__init__(("127.0.0.1", 0), None)
        self.server_port = server_port
        self.sessions = threading.Semaphore(max_sessions)
        threading.Thread(target=self.serve_forever, daemon=True).start()
        stack.callback(self.server_close)
        stack.callback(self.shutdown)

    def finish_request(self, client, _):
        if not self.sessions.acquire(timeout=0.5):
            return
        backlog = deque()
        opened_at = time.monotonic()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server_port)) as server:
            while True:
                with suppress(BlockingIOError):
                    if not (request := client.recv(65536, socket.MSG_DONTWAIT)):
                        break
                    server.sendall(request)
                with suppress(BlockingIOError):
                    due_at = 2 * time.monotonic() - opened_at
                    backlog.append(DelayedChunk(due_at=due_at, content=server.recv(1 << 20, socket.MSG_DONTWAIT)))
                while backlog and backlog[0].due_at <= time.monotonic():
                    client.sendall(backlog.popleft().content)
                time.sleep(0.005)
        self.sessions.release()


def run_through_proxy(edgefer, proxy, duration_s):
    url = f"rtsp://127.0.0.1:{proxy.server_address[1]}/bed"
    outputs = ["--output", "o.jsonl", "--report", "r.json"]
    result = edgefer.assert_success("run", "--camera", url, "--duration", duration_s, *outputs)
    assert "behind the stream's timestamps" in result.stdout
    return json.loads(Path("r.json").read_text())


def test_rtsp_at_half_speed_is_reported_and_dropped(edgefer, stack, camera):
    report = run_through_proxy(edgefer, HalfSpeedProxy(stack, camera.server.port, max_sessions=2), duration_s=6)
    assert report["lag_s"]["max"] > 2
    assert report["latency_ms"]["max"] >= 1000 * report["lag_s"]["max"] - 1
    assert report["dropped_backlogs"] >= 1
    assert report["dropped_frames"] >= 10
    for key in ("frame", "time_s"):
        values = [row[key] for row in read_json_lines("o.jsonl")]
        assert values == sorted(set(values))


def test_backlog_is_dropped_from_a_camera_that_allows_one_session(edgefer, stack, camera, monkeypatch):
    monkeypatch.setattr("edgefer.capture.lag.LAG_LIMITS", [LagLimit(lag_s=0.6, duration_s=0.1)])
    report = run_through_proxy(edgefer, HalfSpeedProxy(stack, camera.server.port, max_sessions=1), duration_s=2.5)
    assert report["dropped_backlogs"] >= 1


def test_rtsp_applies_the_sample_aspect_ratio(edgefer, camera, video_path):
    options = ["-vf", "scale=320:480,setsar=2", "-g", "10", "-bf", "0"]
    subprocess.run(["ffmpeg", "-v", "error", "-i", video_path, *options, "wide.mp4"], check=True)
    camera.publisher.kill()
    camera.publish("wide.mp4")
    edgefer.assert_success("run", "--camera", camera.url, "--duration", 0.5, "--output", "o.jsonl")
    assert [face["label"] for face in read_json_lines("o.jsonl")[-1]["faces"]] == ["happy"]


def test_lagging_opencv_camera_is_reopened(monkeypatch, portrait):
    clock = iter(np.arange(1, 1000, 0.05))

    class HalfSpeedCapture(create_v4l2_driver(portrait[:64, :64], "YUYV", frame_count=1000)):
        def get(self, key):
            return 25.0 * self.frame_index if key == cv2.CAP_PROP_POS_MSEC else super().get(key)

    monkeypatch.setattr(cv2, "VideoCapture", HalfSpeedCapture)
    monkeypatch.setattr("edgefer.capture.opencv.time", SimpleNamespace(perf_counter=lambda: next(clock)))
    source = open_camera_source("/dev/null", (64, 64), colour=False)
    with closing(source.read_frames()) as frames:
        lags_s = [next(frames).lag_s for _ in range(250)]
    assert 2 < max(lags_s) < 2.6
    assert source.backlog_drop_count == 2


def test_frame_numbers_after_a_reconnection_count_the_dropped_backlog():
    numbers_and_times_s = [(0, 50.0), (1, 50.1), (2, 50.2), (0, 51.2), (1, 51.3)]
    frames = [
        Frame(number=number, time_s=time_s, image=None, file=None, captured_at=0.0, capture_s=0.0)
        for number, time_s in numbers_and_times_s
    ]
    joined = list(join_timelines(frames))
    assert [frame.number for frame in joined] == [0, 1, 2, 12, 13]
    assert [frame.time_s for frame in joined] == pytest.approx([0, 0.1, 0.2, 1.2, 1.3])
