"""A repeated flag has every value applied, or is rejected."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import av
import cv2
import pytest

from support.fakes import cameras
from support.helpers import read_json_lines


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def read_frame_times(path):
    with av.open(path) as video:
        return [frame.time for frame in video.decode(video=0)]


@pytest.fixture
def input_files(video_path, portrait):
    shutil.copy(video_path, "a.mp4")
    shutil.copy(video_path, "b.mp4")
    cv2.imwrite("c.png", portrait)


def test_every_input_reaches_every_output(edgefer, input_files):
    flags = "--input a.mp4 --input c.png --input b.mp4 --output o.jsonl --output o.csv --report r.json --report s.json"
    edgefer.assert_success("run", *flags.split(), "--annotate", "all.mp4")
    actual = read_json_lines("o.jsonl")
    expected_sources = ["a.mp4"] * 30 + ["c.png"] + ["b.mp4"] * 30
    assert [row["source"] for row in actual] == expected_sources
    assert [row["source"] for row in read_csv("o.csv")] == expected_sources
    assert [{**row, "source": "a.mp4"} for row in actual[31:]] == actual[:30]  # The tracker is reset between inputs.
    times_s = read_frame_times("all.mp4")
    assert (len(times_s), times_s[30], times_s[31]) == pytest.approx((61, 1, 2), abs=0.01)
    report = json.loads(Path("r.json").read_text())
    assert Path("s.json").read_text() == Path("r.json").read_text()
    assert (report["frames"], report["ended"], report["labels"]) == (61, "complete", {"happy": 61})
    assert {summary["source"]: summary["frames"] for summary in report["sources"]} == Counter(expected_sources)


def test_single_input_has_no_source_column(edgefer, input_files):
    edgefer.assert_success("run", "--input", "c.png", "--output", "o.jsonl", "--output", "o.csv")
    assert "source" not in read_json_lines("o.jsonl")[0]
    assert list(read_csv("o.csv")[0])[:3] == ["frame", "time_s", "file"]


def test_annotations_pair_with_inputs(edgefer, input_files):
    edgefer.assert_success("run", "--input", "a.mp4", "--input", "c.png", "--annotate", "x.mp4", "--annotate", "y.png")
    assert len(read_frame_times("x.mp4")) == 30
    assert cv2.imread("y.png").shape == cv2.imread("c.png").shape
    assert ".mp4" in edgefer.assert_error("run", "--input", "c.png", "--input", "c.png", "--annotate", "z.png")


def test_corrupt_input_is_skipped_and_fails_the_run(edgefer, input_files):
    Path("bad.mp4").write_text("corrupt")
    result = edgefer("run", "--input", "bad.mp4", "--input", "c.png", "--output", "o.jsonl", "--report", "r.json")
    assert result.returncode == 1
    assert "1 of 2 inputs failed: bad.mp4" in result.stderr
    assert [row["source"] for row in read_json_lines("o.jsonl")] == ["c.png"]
    assert [summary["ended"] for summary in json.loads(Path("r.json").read_text())["sources"]] == ["failed", "complete"]


def test_every_camera_is_read(edgefer, portrait, monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", cameras.create_v4l2_driver(portrait, "MJPG", frame_count=10**9))
    flags = ["--camera", "/dev/null", "--camera", "/dev/zero", "--duration", "0.5"]
    edgefer.assert_success("run", *flags, "--output", "o.csv", "--annotate", "x.mp4", "--annotate", "y.mp4")
    row_counts = Counter(row["source"] for row in read_csv("o.csv"))
    assert row_counts == {"/dev/null": len(read_frame_times("x.mp4")), "/dev/zero": len(read_frame_times("y.mp4"))}
    assert "2 --annotate files" in edgefer.assert_error("run", *flags, "--annotate", "z.mp4")


def test_failure_of_any_camera_ends_the_run(edgefer, portrait, monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", cameras.create_v4l2_driver(portrait, "MJPG", frame_count=10**9))
    result = edgefer("run", "--camera", "987", "--camera", "/dev/null", "--duration", "20")
    assert result.returncode == 1
    assert "/dev/video987" in result.stderr


def test_service_monitors_every_source(edgefer, input_files):
    flags = ["--input", "a.mp4", "--input", "b.mp4", "--bed", "1", "--bed", "2"]
    edgefer.assert_success("run", *flags, "--output", "o.jsonl")
    assert Counter(row["source"] for row in read_json_lines("o.jsonl")) == {"main": 30, "camera-2": 30}
    assert "3 --bed flags for 2 cameras" in edgefer.assert_error("run", *flags, "--bed", "3")


@pytest.mark.parametrize(
    "argv",
    [
        "run --input c.png --engine trivit --engine nano",
        "run --input c.png --duration 1 --dur=2",
        "service check --config a.toml --config b.toml",
        "explain nano --input c.png --input d.png --output e.png",
        "hub --db a.sqlite --remove-user x --remove-user y",
    ],
)
def test_repeated_single_value_flag_is_rejected(edgefer, input_files, argv):
    assert "more than once" in edgefer.assert_error(*argv.split())


def test_single_value_flag_may_repeat_its_value(edgefer, input_files):
    assert "happy" in edgefer.assert_success("run", "--input", "c.png", "--threads", "1", "--threads", "1").stdout


@pytest.mark.parametrize("flags", ["--report a.html", "--report a.csv", "--output o.csv --output o.xlsx"])
def test_unknown_output_format_is_rejected_before_anything_is_written(edgefer, input_files, flags):
    message = edgefer.assert_error("run", "--input", "c.png", *flags.split())
    assert "format" in message
    assert flags.split()[-1] in message
    assert sorted(path.name for path in Path().iterdir()) == ["a.mp4", "b.mp4", "c.png"]
