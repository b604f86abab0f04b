"""The files, terminal output and window of `edgefer run`."""

import csv
import json
import os
import pty
import resource
import signal
import subprocess
from pathlib import Path

import av
import av.bitstream
import cv2
import numpy as np
import pytest

from edgefer.datasets import astronaut
from edgefer.utils import system_info
from support.helpers import EDGEFER, copy_with_action_units, read_json_lines
from support.servers import wait_until


@pytest.fixture(scope="module")
def long_video_path(video_path, tmp_path_factory):
    """A video of several minutes, so that a test can interrupt a run."""
    path = tmp_path_factory.mktemp("long") / "long.h264"
    with av.open(str(video_path)) as source:
        annex_b_filter = av.bitstream.BitStreamFilterContext("h264_mp4toannexb", source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        raw = b"".join(bytes(part) for packet in packets for part in annex_b_filter.filter(packet))
    path.write_bytes(raw * 400)
    return path


def read_video_frames(path):
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="bgr24") for frame in file.decode(video=0)]


def wait_for_rows(min_size_bytes):
    path = Path("out.jsonl")
    wait_until(lambda: path.exists() and path.stat().st_size > min_size_bytes)


def test_report_has_counts_timings_and_power(edgefer, video_path, monkeypatch, tmp_path):
    monkeypatch.setattr(system_info, "ROOT", tmp_path)
    result = edgefer.assert_success("run", "--input", video_path, "--report", "report.json")
    report = json.loads(Path("report.json").read_text())
    assert (report["frames"], report["dropped_frames"], report["ended"]) == (30, 0, "complete")
    assert report["labels"] == {"happy": 30}
    assert report["fps"] > 0
    assert 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["p95"] <= report["latency_ms"]["p99"]
    assert list(report["stage_ms"]) == ["capture", "locate", "classify", "output"]
    assert report["power_w"] is None
    assert "unknown: no power sensor" in result.stdout
    assert [path.name for path in Path().iterdir()] == ["report.json"]


def test_csv_values_match_json_lines(edgefer, video_path):
    edgefer.assert_success("run", "--input", video_path, "--output", "out.CSV")
    edgefer.assert_success("run", "--input", video_path, "--output", "out.jsonl")
    csv_rows = list(csv.DictReader(Path("out.CSV").read_text().splitlines()))
    assert len(csv_rows) == 30
    for csv_row, row in zip(csv_rows, read_json_lines("out.jsonl")):
        (face,) = row["faces"]
        assert [float(csv_row[key]) for key in "xywh"] == face["box"]
        assert float(csv_row["p_sad"]) == face["probabilities"]["sad"]
        assert float(csv_row["nose_y"]) == face["landmarks"][2][1]
        assert (int(csv_row["frame"]), csv_row["label"]) == (row["frame"], face["label"])


def test_tables_contain_action_units_pain_expression_and_head_pose(edgefer, video_path):
    engine = copy_with_action_units("nano.tflite", "models/units.tflite")
    for output in ("out.csv", "out.jsonl"):
        edgefer.assert_success(
            "run", "--input", video_path, "--engine", engine, "--output", output, "--duration", "0.2"
        )
    csv_row = list(csv.DictReader(Path("out.csv").read_text().splitlines()))[-1]
    (face,) = read_json_lines("out.jsonl")[-1]["faces"]
    assert {name: float(csv_row[name]) for name in ("AU04", "AU07", "AU10", "AU26")} == face["action_units"]
    assert [float(csv_row[axis]) for axis in ("yaw", "pitch", "roll")] == face["head_pose"]
    assert (float(csv_row["pain_expression"]), int(csv_row["yawning"])) == (face["pain_expression"], face["yawning"])


def test_file_names_are_escaped_in_csv_and_on_the_terminal(edgefer):
    Path("images").mkdir()
    cv2.imwrite('images/=SUM(1,"2")\x1b[2J.png', np.zeros((40, 40), np.uint8))
    edgefer.assert_success("run", "--input", "images", "--output", "out.csv")
    (csv_row,) = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert (csv_row["file"], csv_row["label"]) == ('\'=SUM(1,"2")\x1b[2J.png', "")
    output = edgefer.assert_success("run", "--input", "images").stdout
    assert "no face" in output
    assert "\x1b" not in output


def test_report_moves_to_stderr_when_results_use_stdout(edgefer, video_path):
    result = edgefer.assert_success("run", "--input", video_path, "--output", "-", "--duration", "0.5")
    assert [json.loads(row)["frame"] for row in result.stdout.splitlines()] == list(range(15))
    assert "FPS" in result.stderr


def test_annotated_video_has_the_input_frames_with_boxes(edgefer, video_path):
    edgefer.assert_success("run", "--input", video_path, "--annotate", "annotated.mp4", "--output", "out.jsonl")
    annotated = read_video_frames("annotated.mp4")
    baseline = read_video_frames(video_path)
    assert len(annotated) == 30
    x, y, _, height = map(round, read_json_lines("out.jsonl")[9]["faces"][0]["box"])
    difference = np.abs(annotated[9].astype(int) - baseline[9]).max(2)
    assert difference[y : y + height, x].mean() > 30
    assert np.median(difference) < 6


def test_images_are_annotated_as_an_image_or_as_slides(edgefer, portrait):
    Path("images").mkdir()
    cv2.imwrite("images/a.png", portrait[:301, :401])
    cv2.imwrite("images/b.png", portrait)
    edgefer.assert_success("run", "--input", "images/a.png", "--annotate", "annotated.png")
    assert 0 < (cv2.imread("annotated.png") != portrait[:301, :401]).mean() < 0.1
    edgefer.assert_success("run", "--input", "images", "--annotate", "slides.mp4")
    assert len(read_video_frames("slides.mp4")) == 2
    assert ".mp4" in edgefer.assert_error("run", "--input", "images", "--annotate", "all.png")


OUTPUT_FLAGS = [("--output", "out.jsonl"), ("--output", "out.csv"), ("--annotate", "out.mp4"), ("--report", "out.json")]


@pytest.mark.parametrize(("flag", "name"), OUTPUT_FLAGS)
def test_existing_output_is_replaced_only_with_overwrite_and_a_valid_input(edgefer, video_path, flag, name):
    Path(name).write_text("previous content")
    assert "--overwrite" in edgefer.assert_error("run", "--input", video_path, flag, name)
    Path("corrupt.mp4").write_text("corrupt")
    edgefer.assert_error("run", "--input", "corrupt.mp4", flag, name, "--overwrite")
    assert Path(name).read_text() == "previous content"
    edgefer.assert_success("run", "--input", video_path, flag, name, "--overwrite")
    assert b"previous content" not in Path(name).read_bytes()


@pytest.mark.parametrize(("flag", "name"), OUTPUT_FLAGS)
def test_unwritable_output_is_rejected(edgefer, video_path, flag, name):
    assert f"missing/{name}" in edgefer.assert_error("run", "--input", video_path, flag, f"missing/{name}")
    Path(name).mkdir()
    assert name in edgefer.assert_error("run", "--input", video_path, flag, name, "--overwrite")


def test_output_that_links_to_the_input_is_rejected(edgefer, video_path):
    Path("link.mp4").symlink_to(video_path)
    assert "already an input" in edgefer.assert_error(
        "run", "--input", video_path, "--annotate", "link.mp4", "--overwrite"
    )


def test_write_failure_leaves_complete_rows(video_path):
    result = subprocess.run(
        [*EDGEFER, "run", "--input", video_path, "--output", "out.jsonl"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)),
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr.startswith("edgefer: Cannot write out.jsonl")
    assert 2 < len(read_json_lines("out.jsonl")) < 10


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_complete_files(long_video_path, signal_number):
    outputs = ["--output", "out.jsonl", "--annotate", "out.mp4", "--report", "report.json"]
    with subprocess.Popen([*EDGEFER, "run", "--input", long_video_path, *outputs], stderr=subprocess.PIPE) as process:
        wait_for_rows(min_size_bytes=2000)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + signal_number
    report = json.loads(Path("report.json").read_text())
    assert report["ended"] == "stopped"
    assert len(read_json_lines("out.jsonl")) == len(read_video_frames("out.mp4")) == report["frames"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signal_terminates_worker_processes(portrait, signal_number):
    Path("images").mkdir()
    cv2.imwrite("images/0.jpg", portrait)
    for index in range(1, 2000):
        Path(f"images/{index}.jpg").symlink_to("0.jpg")
    command = [*EDGEFER, "run", "--input", "images", "--output", "out.jsonl"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        wait_for_rows(min_size_bytes=5000)
        os.killpg(process.pid, signal_number)
        _, stderr = process.communicate(timeout=30)  # Workers keep this pipe open until they exit.
    assert b"rror" not in stderr
    frame_numbers = [row["frame"] for row in read_json_lines("out.jsonl")]
    assert frame_numbers == list(range(len(frame_numbers)))
    assert len(frame_numbers) < 2000


def test_closed_pipe_leaves_complete_files(long_video_path):
    outputs = ["--output", "-", "--annotate", "out.mp4", "--report", "r.json"]
    command = [*EDGEFER, "run", "--input", long_video_path, *outputs]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["frame"] == 0
        process.stdout.close()
        assert b"rror" not in process.stderr.read()
    assert process.returncode == 128 + signal.SIGPIPE
    assert 0 <= len(read_video_frames("out.mp4")) - json.loads(Path("r.json").read_text())["frames"] <= 1


def test_terminal_gets_a_status_line_with_a_progress_bar(tmp_path):
    astronaut.write_video(tmp_path / "video.mp4", seconds=1, size=(320, 240))
    master_fd, terminal_fd = pty.openpty()
    script = "from edgefer.pipeline.sinks import terminal; terminal.TERMINAL_INTERVAL_S = 0; import edgefer.__main__"
    command = [EDGEFER[0], "-c", script, "run", "--input", "video.mp4"]
    subprocess.run(["stty", "cols", "120", "rows", "24"], stdin=terminal_fd, check=True)
    subprocess.run(command, stderr=terminal_fd, check=True)
    output = os.read(master_fd, 4096).decode(errors="replace")
    assert all(part in output for part in ("\r", "%|", "FPS", " ms", "#1 happy"))


def test_window_shows_annotated_frames_and_closes_on_q(find_program, long_video_path):
    pytest.importorskip("tkinter")
    with subprocess.Popen(
        [find_program("Xvfb"), "-displayfd", "1", "-nolisten", "tcp"], stdout=subprocess.PIPE
    ) as server:
        try:
            environment = {**os.environ, "DISPLAY": f":{int(server.stdout.readline())}"}
            command = [*EDGEFER, "run", "--input", long_video_path, "--show", "--output", "out.jsonl"]
            process = subprocess.Popen(command, env=environment)
            wait_for_rows(min_size_bytes=2000)
            screenshot_command = (
                f"{find_program('ffmpeg')} -v error -f x11grab -video_size 640x480 -i $DISPLAY -frames:v 1 screen.png"
            )
            keypress_command = (
                f"{find_program('xdotool')} mousemove 200 200 search --name edgefer windowfocus --sync keydown q"
            )
            subprocess.run(f"{screenshot_command} && {keypress_command}", shell=True, env=environment, check=True)
            assert process.wait(60) == 0
        finally:
            server.terminate()
    assert (cv2.imread("screen.png") == (255, 205, 80)).all(2).sum() > 500


def test_window_without_a_display_is_rejected(edgefer, video_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    assert "--annotate" in edgefer.assert_error("run", "--input", video_path, "--show")


def test_demo_runs_without_a_camera_and_writes_no_files(edgefer, monkeypatch):
    monkeypatch.setattr("edgefer.cli.commands.demo.CAMERA_PATH", Path("missing"))
    assert "happy 180" in edgefer.assert_success("demo").stdout
    assert not list(Path().iterdir())
