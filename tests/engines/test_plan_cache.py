"""Plans of bundled models, built on first use. The builds run in real subprocesses, on the fake TensorRT."""

import fcntl
import json
import logging
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import pytest

from edgefer.engines.tensorrt import plan_cache
from edgefer.engines.tensorrt.plan_cache import get_cached_plan_path, resolve_model
from edgefer.errors import EngineError
from edgefer.metadata.artifacts import WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import load_manifest
from edgefer.service.config import Models
from edgefer.service.plans import build_missing_plans
from edgefer.utils import system_info
from support.fakes import gpu
from support.helpers import copy_model, write_tree


@pytest.fixture
def install_gpu(monkeypatch, tmp_path):
    return lambda **options: gpu.install_for_subprocesses(monkeypatch, tmp_path / "site", **options)


def test_first_use_builds_the_plan_and_later_uses_load_it(edgefer, install_gpu, video_path, monkeypatch, tmp_path):
    install_gpu(version="8.5.2.2")
    argv = "run", "--input", video_path, "--engine", "trivit.plan", "--report", "-"
    result = edgefer.assert_success(*argv)
    model = json.loads(result.stdout)["models"][0]
    assert model.items() >= {"name": "trivit", "backend": "tensorrt", "precision": "fp16"}.items()
    assert "Building trivit.plan" in result.stderr
    assert load_manifest(get_cached_plan_path("trivit")).verification.status == "verified"

    (tmp_path / "other_directory").mkdir()
    monkeypatch.chdir(tmp_path / "other_directory")
    assert "Building" not in edgefer.assert_success(*argv).stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize("path", ["nano.plan", "engines/nano.plan"])
def test_existing_file_has_priority_over_the_cache(path):
    assert copy_model("nano.onnx", path) == resolve_model("nano.plan")


@pytest.mark.parametrize("name", ["ward.plan", "missing/nano.plan"])
def test_only_bare_bundled_names_are_built(install_gpu, name):
    install_gpu()
    with pytest.raises(EngineError, match="There is no model"):
        resolve_model(name)


def test_cache_key_covers_model_gpu_and_versions(install_gpu, monkeypatch, tmp_path):
    paths = []
    for options in ({}, {"device_name": b"Orin"}, {"version": "8.6.1"}):
        install_gpu(**options)
        paths.append(get_cached_plan_path("nano"))
    assert get_cached_plan_path("nano") == paths[-1]

    monkeypatch.setattr(system_info, "ROOT", tmp_path)
    write_tree(tmp_path, {"etc/nv_tegra_release": "# R35 (release), REVISION: 6.0"})
    paths.append(get_cached_plan_path("nano"))

    copy_model("nano.onnx", "weights/nano.onnx", b"retrained")
    monkeypatch.setattr(plan_cache, "WEIGHTS_DIRECTORY", tmp_path / "weights")
    paths.append(get_cached_plan_path("nano"))
    assert len(set(paths)) == 5


def test_service_rebuilds_a_corrupt_plan_and_extends_its_start_timeout(install_gpu, monkeypatch, stack, caplog):
    install_gpu()
    plan_path = get_cached_plan_path("facefollower")
    plan_path.parent.mkdir(parents=True)
    copy_model("facefollower.onnx", plan_path).write_bytes(b"truncated")
    systemd = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind("notify")
    monkeypatch.setenv("NOTIFY_SOCKET", "notify")
    monkeypatch.setattr(plan_cache, "PROGRESS_INTERVAL_S", 0)
    with caplog.at_level(logging.INFO, "edgefer"):
        build_missing_plans(Models(follower="facefollower.plan"))
    messages = caplog.messages
    assert load_manifest(plan_path).precision == "fp16"
    assert "s elapsed" in messages[1]
    for message in messages[:2]:
        assert systemd.recv(4096, socket.MSG_DONTWAIT).decode() == f"EXTEND_TIMEOUT_USEC=180000000\nSTATUS={message}"


def test_a_second_process_waits_for_the_build_in_progress(install_gpu):
    install_gpu(extra_source="raise SystemExit('built twice')")
    plan_path = get_cached_plan_path("nano")
    plan_path.parent.mkdir(parents=True)
    messages = SimpleQueue()
    with ThreadPoolExecutor(1) as pool, plan_path.with_name("lock").open("wb") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        future = pool.submit(resolve_model, "nano.plan", messages.put)
        messages.get(timeout=30)
        copy_model("nano.onnx", plan_path)
    assert future.result() == plan_path


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os; os.kill(os.getpid(), 9)", "exited with status -9"),
        ("tensorrt.Builder.build_serialized_network = lambda *_: None", "TensorRT cannot build the plan"),
    ],
)
def test_a_failed_build_is_an_error_and_caches_nothing(install_gpu, source, expected):
    install_gpu(extra_source=source)
    with pytest.raises(EngineError, match=expected):
        resolve_model("facefollower.plan")
    assert not get_cached_plan_path("facefollower").exists()


def test_build_is_killed_after_timeout(install_gpu, monkeypatch):
    install_gpu(extra_source="import time; time.sleep(999)")
    monkeypatch.setattr(plan_cache, "BUILD_TIMEOUT_S", 0.2)
    with pytest.raises(EngineError, match="exceeded"):
        resolve_model("nano.plan")


def test_unwritable_cache_error_includes_remedy(install_gpu, tmp_path):
    install_gpu()
    shutil.copy(WEIGHTS_DIRECTORY / "nano.onnx.json", tmp_path / "cache")
    with pytest.raises(EngineError, match="XDG_CACHE_HOME"):
        resolve_model("nano.plan")
