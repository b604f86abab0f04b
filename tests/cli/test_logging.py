"""-v, -q and journald priorities."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import cv2
import pytest

from edgefer import __version__
from edgefer.cli.main import COMMANDS
from edgefer.errors import SourceError
from edgefer.utils.logs import configure_logging

LEVEL_NAMES = ["debug", "info", "warning", "error", "critical"]
logger = logging.getLogger("edgefer.test")


def log_each_level(args):
    for name in LEVEL_NAMES:
        getattr(logger, name)(name)
    return 0


def get_logged_levels(result):
    return [name for name in LEVEL_NAMES if f"edgefer: {name}" in result.stderr.splitlines()]


@pytest.fixture(autouse=True)
def _restore_logging(monkeypatch):
    monkeypatch.delenv("JOURNAL_STREAM", raising=False)
    yield
    monkeypatch.undo()
    configure_logging()


@pytest.mark.parametrize(
    ("argv", "expected_levels"),
    [
        ("service check", LEVEL_NAMES[1:]),
        ("-v service check", LEVEL_NAMES),
        ("service --verbose check", LEVEL_NAMES),
        ("service check -v", LEVEL_NAMES),
        ("--quiet service check", LEVEL_NAMES[2:]),
        ("-v service check -q", LEVEL_NAMES[2:]),
    ],
)
def test_last_level_flag_applies_at_any_position(edgefer, monkeypatch, argv, expected_levels):
    monkeypatch.setattr(COMMANDS["service"], "main", log_each_level)
    assert get_logged_levels(edgefer.assert_success(*argv.split())) == expected_levels


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_level_flags(edgefer, command):
    help_text = edgefer.assert_success(command, "--help").stdout
    assert "--verbose" in help_text
    assert "--quiet" in help_text


@pytest.mark.parametrize("flag", ["--v", "--ve", "--ver", "--vers", "--version"])
def test_version_abbreviations_are_unambiguous(edgefer, flag):
    assert edgefer.assert_success(flag).stdout == f"edgefer {__version__}\n"


def test_help_imports_no_numerical_library():
    script = "import sys, edgefer.cli.main; edgefer.cli.main.main([]); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "msgspec", "edgefer.pipeline"} & set(module_names)


def test_conflicting_flags_are_a_usage_error_even_when_quiet(edgefer):
    result = edgefer("run", "-q", "--camera", "0", "--loop")
    assert result.returncode == 2
    assert result.stderr == "edgefer: --loop requires --input. See `edgefer run --help`.\n"


def test_quiet_run_prints_results_but_no_status_or_report(edgefer, video_path, portrait, monkeypatch):
    monkeypatch.setattr("edgefer.pipeline.sinks.terminal.LOG_INTERVAL_S", 0)
    cv2.imwrite("face.png", portrait)
    argv = ["run", "--input", video_path, "--input", "face.png", "--duration", "0.1"]
    assert "FPS" in edgefer.assert_success(*argv).stderr
    result = edgefer.assert_success(*argv, "-q", "--report", "report.json")
    (line,) = result.stdout.splitlines()
    assert "face.png: #1 happy" in line
    assert result.stderr == ""
    assert Path("report.json").exists()


def test_quiet_service_logs_alerts(edgefer, video_path):
    Path("c.toml").write_text('[alerts]\ndistress_labels = ["happy"]\ndistress_s = 0.1')
    result = edgefer.assert_success("run", "-q", "--config", "c.toml", "--input", video_path)
    assert "main: raised: " in result.stderr


def test_verbose_service_logs_no_expression(edgefer, video_path):
    result = edgefer.assert_success("run", "-v", "--input", video_path, "--bed", "1", "--duration", "0.2")
    assert "Loaded model" in result.stderr
    assert "main: complete after 6 frames" in result.stderr
    assert "happy" in result.stdout
    assert "happy" not in result.stderr


def test_verbose_traceback_omits_arguments_and_exception_messages(edgefer, monkeypatch):
    def fail_to_connect(args):
        try:
            raise ConnectionError(args.camera[0])
        except ConnectionError:
            raise SourceError("Cannot connect.") from None

    monkeypatch.setattr(COMMANDS["run"], "main", fail_to_connect)
    argv = ["run", "--camera", "rtsp://user:s3cret@camera.invalid/stream"]
    assert edgefer.assert_error(*argv) == "edgefer: Cannot connect."
    result = edgefer(*argv, "-v")
    assert result.returncode == 1
    assert "Traceback of SourceError" in result.stderr
    assert "Caused by ConnectionError" in result.stderr
    assert "in fail_to_connect" in result.stderr
    assert "s3cret" not in result.stderr


@pytest.mark.parametrize(
    ("inode_offset", "expected_prefixes"), [(0, ["<7>", "<6>", "<4>", "<3>", "<2>"]), (1, [""] * 5)]
)
def test_priorities_are_added_only_if_journal_stream_is_stderr(edgefer, monkeypatch, inode_offset, expected_prefixes):
    status = os.fstat(sys.stderr.fileno())
    monkeypatch.setenv("JOURNAL_STREAM", f"{status.st_dev}:{status.st_ino + inode_offset}")
    monkeypatch.setattr(COMMANDS["service"], "main", log_each_level)
    _version_line, *lines = edgefer.assert_success("service", "check", "-v").stderr.splitlines()
    assert lines == [f"{prefix}edgefer: {name}" for prefix, name in zip(expected_prefixes, LEVEL_NAMES)]


def test_message_cannot_start_a_line_with_its_own_priority(capfd):
    configure_logging()
    logger.warning("first\n<0>second\x1b[2J")
    assert capfd.readouterr().err == "edgefer: first <0>second\\x1b[2J\n"
