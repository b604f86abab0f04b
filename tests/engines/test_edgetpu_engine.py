"""The Edge TPU engine and its probe, with the fake delegate library."""

import subprocess
from pathlib import Path

import pytest

from edgefer.engines import edgetpu
from edgefer.errors import EngineError, NoAcceleratorError
from edgefer.metadata.artifacts import WEIGHTS_DIRECTORY
from support.fakes import coral
from support.helpers import copy_model


def test_uncompiled_model_is_rejected(edgefer, video_path, monkeypatch, find_program):
    coral.install_library(monkeypatch, Path.cwd(), find_program("gcc"))
    engine = copy_model("nano.tflite", "nano_edgetpu.tflite")
    assert "not compiled for the Edge TPU" in edgefer.assert_error("run", "--input", video_path, "--engine", engine)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("unplugged", "No Edge TPU answered"), ("mismatched", "different versions"), ("usb error", "powered hub")],
)
def test_delegate_failure_is_an_error_and_not_a_crash(edgefer, video_path, monkeypatch, find_program, fault, message):
    coral.install_library(monkeypatch, Path.cwd(), find_program("gcc"), fault)
    engine = coral.copy_compiled_model("nano")
    assert message in edgefer.assert_error("run", "--input", video_path, "--engine", engine)


@pytest.mark.parametrize(
    ("return_code", "stdout", "error_type", "expected"),
    [
        (edgetpu.EXIT_NO_ACCELERATOR, "no device", NoAcceleratorError, "no device"),
        (1, "invalid model", EngineError, "invalid model"),
        (1, "", EngineError, "probe failed: traceback"),
        (-1, "", EngineError, "crashed with SIGHUP"),
    ],
)
def test_probe_exit_status_selects_the_error(monkeypatch, return_code, stdout, error_type, expected):
    process = subprocess.CompletedProcess([], return_code, stdout, "traceback")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: process)
    with pytest.raises(EngineError, match=expected) as raised:
        edgetpu.probe_device(None)
    assert raised.type is error_type


def test_probe_times_out(monkeypatch):
    monkeypatch.setattr(edgetpu, "PROBE_TIMEOUT_S", 0)
    with pytest.raises(EngineError, match="timed out"):
        edgetpu.probe_device(None)


# LiteRT's Delegate.__del__ fails if its library did not load.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_probe_program_distinguishes_a_missing_library_from_an_invalid_model(monkeypatch, find_program, capsys):
    monkeypatch.setattr(edgetpu, "DELEGATE_LIBRARY", "missing.so")
    assert edgetpu.run_probe([]) == edgetpu.EXIT_NO_ACCELERATOR
    assert "missing.so is not installed" in capsys.readouterr().out
    coral.install_library(monkeypatch, Path.cwd(), find_program("gcc"))
    assert edgetpu.run_probe([WEIGHTS_DIRECTORY / "nano.tflite"]) == 0
    assert edgetpu.run_probe([WEIGHTS_DIRECTORY / "nano.onnx"]) == 1


def test_probe_relays_the_error_of_its_subprocess(monkeypatch, find_program):
    coral.install_library(monkeypatch, Path.cwd(), find_program("gcc"), "unplugged")
    with pytest.raises(NoAcceleratorError, match=r"^No Edge TPU answered"):
        edgetpu.probe_device(None)
