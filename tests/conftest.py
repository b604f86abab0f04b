"""Fixtures for the whole suite."""

import importlib.util
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from edgefer import Analyzer
from edgefer.cli.main import main
from edgefer.datasets import astronaut
from edgefer.utils.logs import PACKAGE_LOGGER
from support.helpers import render_scene
from support.servers import Broker, Camera

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Debian installs servers outside a normal user's PATH.
SERVER_DIRECTORIES = ("/usr/sbin", *Path("/usr/lib/postgresql").glob("*/bin"))
os.environ["PATH"] += "".join(f":{directory}" for directory in SERVER_DIRECTORIES)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Give each test its own working, cache and state directories, so that tests can run in parallel."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture(autouse=True)
def restore_logging():
    """Undo the command line's logging configuration, so that no test depends on which ones ran before it."""
    handlers = list(PACKAGE_LOGGER.handlers)
    level = PACKAGE_LOGGER.level
    propagate = PACKAGE_LOGGER.propagate
    yield
    PACKAGE_LOGGER.handlers = handlers
    PACKAGE_LOGGER.setLevel(level)
    PACKAGE_LOGGER.propagate = propagate


@pytest.fixture(scope="session")
def portrait():
    """A read-only BGR image of one smiling face."""
    pixels = astronaut.load_portrait_bgr()
    pixels.flags.writeable = False
    return pixels


@pytest.fixture(scope="session")
def video_path(tmp_path_factory):
    """A video of 30 frames with one moving face."""
    path = tmp_path_factory.mktemp("video") / "face.mp4"
    astronaut.write_video(path, seconds=1)
    return path


@pytest.fixture
def analyzer():
    with Analyzer() as default_analyzer:
        yield default_analyzer


class Command:
    """Runs the command line in this process."""

    def __init__(self, capfd):
        self.capfd = capfd

    def __call__(self, *argv):
        self.capfd.readouterr()
        try:
            status = main([str(argument) for argument in argv])
        except SystemExit as error:
            status = error.code
        captured = self.capfd.readouterr()
        return subprocess.CompletedProcess(argv, status, stdout=captured.out, stderr=captured.err)

    def assert_success(self, *argv):
        """Assert that the command exits with status 0, and return its result."""
        result = self(*argv)
        assert result.returncode == 0, result.stderr
        return result

    def assert_error(self, *argv):
        """Assert that the command fails with exactly one line on stderr, and return that line."""
        result = self(*argv)
        assert result.returncode != 0
        (line,) = result.stderr.splitlines()
        assert line.startswith("edgefer: ")
        return line


@pytest.fixture
def edgefer(capfd):
    return Command(capfd)


def skip_or_fail(reason):
    """Skip the test, or fail it if EDGEFER_TEST_ALL is set: CI installs every tool."""
    if os.environ.get("EDGEFER_TEST_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def find_program():
    """A function that returns the path of a required program."""

    def find_path(name):
        return shutil.which(name) or skip_or_fail(f"{name} is not installed")

    return find_path


@pytest.fixture
def stack():
    """An `ExitStack` that closes after the test."""
    with ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def broker(stack, find_program):
    find_program("mosquitto")
    return Broker(stack)


@pytest.fixture
def camera(stack, find_program, video_path):
    find_program("mediamtx")
    find_program("ffmpeg")
    return Camera(stack, video_path)


@pytest.fixture(scope="session")
def get_prepared_directory():
    """A function that returns the directory in an environment variable that .ci/run sets."""

    def get_directory(variable):
        return Path(os.environ.get(variable) or skip_or_fail(f"{variable} is not set; .ci/run shows how to prepare it"))

    return get_directory


@pytest.fixture(scope="session")
def shared():
    """The directory of real data and peer implementations."""
    if not os.environ.get("EDGEFER_SHARED"):
        pytest.skip("EDGEFER_SHARED is not set to the directory of data and peers")
    return Path(os.environ["EDGEFER_SHARED"])


@pytest.fixture(scope="session")
def data(shared, tmp_path_factory):
    """The directory of the unpacked real data sets."""
    directory = tmp_path_factory.mktemp("data")
    subprocess.run([sys.executable, shared / "data" / "unpack.py", directory], check=True)
    return directory


@pytest.fixture
def real_builder(monkeypatch):
    """TensorRT-RTX, which parses and builds without a GPU. Its plans are never run."""
    if not importlib.util.find_spec("tensorrt_rtx_bindings"):
        skip_or_fail("TensorRT-RTX is not installed")
    monkeypatch.setitem(sys.modules, "tensorrt", importlib.import_module("tensorrt_rtx_bindings"))
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", None)
    monkeypatch.setitem(sys.modules, "cuda.cudart", None)


@pytest.fixture(scope="session")
def face_directory(portrait, tmp_path_factory):
    """A directory of 24 face images, for calibration."""
    directory = tmp_path_factory.mktemp("faces")
    rng = np.random.default_rng(0)
    for index in range(24):
        gamma = rng.uniform(0.6, 1.6)
        face_size = rng.uniform(60, 120)
        adjusted = (255 * (portrait / 255) ** gamma).astype(np.uint8)
        scene = render_scene(adjusted, (160, 120, face_size, 15 * index), size=(320, 240))
        cv2.imwrite(str(directory / f"{index}.png"), scene)
    return directory
