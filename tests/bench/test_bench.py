import json
from pathlib import Path

import pytest

from edgefer.bench import worker
from edgefer.bench.config import CaseConfig, SourceConfig, SuiteConfig
from edgefer.bench.results import Case
from edgefer.bench.suite import discover_engines, expand_cases
from edgefer.utils import system_info
from support.helpers import copy_model, write_tree

SHORT_RUN_FLAGS = ("--duration", "0.1", "--repeats", "2")


def test_results_are_written_as_table_json_and_html_and_can_be_compared(edgefer):
    outputs = ("--output", "bench.json", "--output", "bench.html")
    result = edgefer.assert_success("bench", "--engine", "nano", "--faces", "0", "4", *SHORT_RUN_FLAGS, *outputs)
    runs = json.loads(Path("bench.json").read_text())["runs"]
    assert [(run["case"]["rate"], run["faces_per_frame"]) for run in runs] == [(None, 0), (30, 0), (None, 4), (30, 4)]
    for run in runs:
        assert len(run["windows"]) == 2
        assert len(run["models"][0]["sha256"]) == 64
    assert "4 faces; unthrottled" in result.stdout
    assert "not measured here" in Path("bench.html").read_text()
    assert "(+0%)" in edgefer.assert_success("bench", "--compare", "bench.json", "bench.json").stdout
    assert "not a benchmark result" in edgefer.assert_error("bench", "--compare", "bench.json", "bench.html")


def test_sustained_video_run_skips_and_reports_a_corrupt_engine(edgefer, video_path):
    copy_model("nano.tflite", "corrupt.tflite", b"corrupt")
    flags = ("--input", video_path, "--mode", "flat-out", "--sustain", "0.3")
    result = edgefer("bench", "--engine", "nano", "corrupt.tflite", *flags)
    assert result.returncode == 1
    assert "FPS in the first window" in result.stdout
    assert "Skipped corrupt.tflite on cpu: Cannot load" in result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input missing.mp4", "missing.mp4"),
        ("--faces 65", "--faces must be from 0 to 64, got 65"),
        ("--size 641x480", "got 641x480"),
        ("--faces 2 --input video.mp4", "--faces applies only"),
        ("--size 640x480 --input video.mp4", "--size applies only"),
    ],
)
def test_invalid_arguments_are_a_one_line_error(edgefer, flags, message):
    assert message in edgefer.assert_error("bench", *flags.split())


def test_discovery_finds_bundled_and_built_classifiers_only():
    copy_model("nano.tflite", "engines/custom.tflite")
    copy_model("facefinder.tflite", "engines/finder.tflite")
    expected_names = {"nano", "trivit", "nano.onnx", "trivit.onnx", "engines/custom.tflite"}
    assert {engine.name for engine in discover_engines()} == expected_names


def test_camera_case_has_the_native_rate_and_no_password(tmp_path):
    config = SuiteConfig(engines=["nano"], camera="rtsp://nurse:s3cret@127.0.0.1/bed")
    assert [case.title for case, _ in expand_cases(config, tmp_path)] == ["nano; rtsp://127.0.0.1/bed; native rate"]


def test_case_reports_power_energy_and_temperature_from_sysfs(tmp_path, video_path, monkeypatch):
    monkeypatch.setattr(system_info, "ROOT", tmp_path)
    monkeypatch.setattr(worker, "IDLE_MEASUREMENT_S", 0.01)
    write_tree(tmp_path / "sys/class/hwmon/hwmon4", {"name": "ina226", "power1_input": 5_100_000})
    millidegrees_by_zone = {"CPU-therm": 61_500, "PMIC-Die": 100_000, "CV0-therm": -256_000}
    for index, (zone_type, millidegrees) in enumerate(millidegrees_by_zone.items()):
        files = {"type": zone_type, "temp": millidegrees}
        write_tree(tmp_path / f"sys/devices/virtual/thermal/thermal_zone{index}", files)
    config = CaseConfig(
        case=Case(engine="nano", provider="cpu", scene="video", threads=1, rate=30),
        source=SourceConfig(kind="video", address=str(video_path), description="video"),
        launched_at=0,
        window_s=0.1,
        window_count=1,
        power_sensor="ina226",
    )
    run = worker.measure_case(config)
    assert run.idle_w == 5.1
    assert run.power_w == 5.1
    assert run.temperature_c == 61.5
    assert run.throttled is None
    assert run.millijoules_per_frame == pytest.approx(5100 / run.fps, rel=0.01)
    assert "ina226" in run.power_note
