"""Running a pipeline and the service through the library, without the command line."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import pytest

from edgefer.errors import InputError, OutputError
from edgefer.pipeline.config import AnalyzerConfig, OutputConfig, RunConfig
from edgefer.pipeline.runner import run_pipeline
from edgefer.service.control import check_service, update_contexts
from edgefer.service.options import ServiceOptions
from edgefer.service.overrides import resolve_settings
from edgefer.service.runner import run_service
from support.helpers import read_json_lines

SETTINGS = """
state_folder = "state"
[[cameras]]
name = "left"
source = "0"
bed = "1"
[models]
threads = 2
min_face = 40
allow_cpu_fallback = true
"""


@pytest.fixture
def settings_path():
    path = Path("edgefer.toml")
    path.write_text(SETTINGS)
    return path


def test_run_pipeline_returns_the_report_silently_from_any_thread(video_path, portrait, capfd):
    cv2.imwrite("face.png", portrait)
    config = RunConfig(inputs=[video_path, "face.png"], duration_s=0.2, outputs=OutputConfig(reports=["report.json"]))
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run_pipeline, config).result()
    assert result.report == json.loads(Path("report.json").read_text())
    assert result.report["labels"] == {"happy": 7}
    assert result.interrupt_signal is None
    assert capfd.readouterr() == ("", "")


def test_run_service_monitors_a_video_and_protects_its_settings_file(video_path, settings_path):
    options = ServiceOptions(settings_path=settings_path, robot="r", beds=["7"])
    config = RunConfig(inputs=[video_path], duration_s=0.2, outputs=OutputConfig(tables=["out.jsonl"]))
    result = run_service(options, config)
    assert result.report["source"] == "left"
    assert result.report["frames"] == len(read_json_lines("out.jsonl")) == 6
    Path("link.json").symlink_to(settings_path)
    with pytest.raises(OutputError, match="input"):
        run_service(
            options, RunConfig(inputs=[video_path], outputs=OutputConfig(reports=["link.json"], overwrite=True))
        )


def test_check_service_and_update_contexts_read_the_settings_file(settings_path):
    result = check_service(settings_path)
    assert result.camera_names == ["left"]
    assert result.alert_destinations == []
    update_contexts(settings_path, paused=True)
    (context,) = update_contexts(settings_path)
    assert (context.camera, context.bed, context.paused) == ("left", "1", True)


def test_only_specified_values_override_the_settings_file(settings_path):
    config = RunConfig(cameras=["2", "3"], camera_size=(640, 480), analyzer=AnalyzerConfig(threads=1))
    settings = resolve_settings(ServiceOptions(settings_path=settings_path), config)
    assert settings.robot == socket.gethostname()
    assert (settings.models.threads, settings.models.min_face, settings.models.allow_cpu_fallback) == (1, 40, True)
    assert [(camera.name, camera.source, camera.bed, camera.size) for camera in settings.cameras] == [
        ("left", "2", "1", (640, 480)),
        ("camera-2", "3", "", (640, 480)),
    ]


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({}, "no source"),
        ({"inputs": "a.mp4"}, "inputs must be a list"),
        ({"inputs": ["a.mp4"], "cameras": ["0"]}, "mutually exclusive"),
        ({"cameras": ["0"], "loop": True}, "--loop requires --input"),
        ({"inputs": ["a.mp4"], "duration_s": 0}, "duration_s must be positive"),
        ({"inputs": ["a.mp4"], "analyzer": AnalyzerConfig(threads=0)}, "threads"),
        ({"cameras": ["0", "1"], "outputs": OutputConfig(show_window=True)}, "one live source, got 2"),
        ({"inputs": ["a", "b"], "loop": True, "outputs": OutputConfig(show_window=True)}, "one live source, got 2"),
    ],
)
def test_invalid_config_is_rejected(fields, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_pipeline(RunConfig(**fields))


def test_library_does_not_import_the_command_line():
    script = "import sys, edgefer.service.control; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "edgefer.pipeline.runner" in module_names
    assert "edgefer.cli" not in module_names
