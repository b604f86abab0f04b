"""Expansion of a `SuiteConfig` into cases, each of which runs in a worker process."""

from __future__ import annotations

import itertools
import os
import platform
import subprocess
import tempfile
import time
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata, util
from pathlib import Path
from typing import Iterator, NamedTuple

import msgspec
from tqdm import tqdm

from edgefer import __version__
from edgefer.bench.config import CaseConfig, SourceConfig, SuiteConfig
from edgefer.bench.results import CAMERA_NATIVE_RATE, FORMAT_VERSION, Case, Results, Run
from edgefer.bench.scenes import write_scene
from edgefer.capture.factory import open_camera_source
from edgefer.engines.discovery import list_built_engines
from edgefer.engines.onnxruntime import list_providers
from edgefer.engines.registry import get_backend
from edgefer.engines.tensorrt.plan_cache import resolve_model
from edgefer.errors import EngineError
from edgefer.metadata.architectures import CLASSIFIERS
from edgefer.metadata.artifacts import BUNDLED_MODELS
from edgefer.metadata.manifest import load_manifest
from edgefer.telemetry.thermal import read_power_mode
from edgefer.utils.concurrency import build_module_command
from edgefer.utils.system_info import get_board_name

LIBRARIES = ("numpy", "av", "ai-edge-litert", "tflite-runtime", "onnxruntime", "onnxruntime-gpu", "tensorrt")


class EngineChoice(NamedTuple):
    """A classifier's name or file, and the ONNX Runtime provider to run it on."""

    name: str
    provider: str = "cpu"


def discover_engines() -> Iterator[EngineChoice]:
    """Yield each bundled classifier on each installed back end, and then each classifier in ./engines."""
    bundled_names = [name for name in BUNDLED_MODELS if name in CLASSIFIERS]
    for name in bundled_names:
        yield EngineChoice(name=name)
    if util.find_spec("onnxruntime"):
        onnx_suffix = get_backend("onnx").suffixes[0]
        for name, provider in itertools.product(bundled_names, list_providers()):
            yield EngineChoice(name=name + onnx_suffix, provider=provider)
    for path in list_built_engines():
        with suppress(EngineError):  # A file with an invalid manifest is included, so that its error is reported.
            if load_manifest(path).model.task != "classify":
                continue
        yield EngineChoice(name=str(path))


def prepare_sources(config: SuiteConfig, scene_directory: Path) -> Iterator[SourceConfig]:
    """Yield the videos and camera of `config`. If it has none, yield built-in scenes, written to `scene_directory`."""
    for path in config.video_paths:
        yield SourceConfig(kind="video", address=str(path), description=str(path))
    if config.camera:
        size = config.sizes[0]
        name = open_camera_source(config.camera, size, colour=False).name
        yield SourceConfig(kind="camera", address=config.camera, description=name, camera_size=size)
    elif not config.video_paths:
        for (width, height), face_count in itertools.product(config.sizes, config.face_counts):
            path = scene_directory / f"{width}x{height}-{face_count}.npy"
            write_scene(path, (width, height), face_count)
            noun = "face" if face_count == 1 else "faces"
            yield SourceConfig(kind="scene", address=str(path), description=f"{width}x{height}, {face_count} {noun}")


def expand_cases(config: SuiteConfig, scene_directory: Path) -> Iterator[tuple[Case, SourceConfig]]:
    """Yield each case of `config` with its source."""
    engines = [EngineChoice(name=name, provider=config.provider) for name in config.engines] or list(discover_engines())
    for source in prepare_sources(config, scene_directory):
        rates = [CAMERA_NATIVE_RATE] if source.kind == "camera" else config.rates
        for engine, thread_count, rate in itertools.product(engines, config.thread_counts, rates):
            case = Case(
                engine=engine.name, provider=engine.provider, scene=source.description, threads=thread_count, rate=rate
            )
            yield case, source


def run_case(config: CaseConfig) -> Run:
    """Measure one case in a worker process. Raise `EngineError` if the worker fails or crashes."""
    worker = subprocess.run(
        build_module_command("edgefer.bench.worker"),
        input=msgspec.json.encode(config),
        capture_output=True,
        env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
    )
    error_lines = worker.stderr.decode(errors="replace").splitlines()
    if worker.returncode == 1 and error_lines:
        raise EngineError(error_lines[-1])
    if worker.returncode:
        raise EngineError(f"{config.case.engine} exited with status {worker.returncode}. Run `edgefer doctor`.")
    return msgspec.json.decode(worker.stdout.splitlines()[-1], type=Run)


def get_versions() -> dict[str, str]:
    """Return the versions of edgefer, Python, Linux and each of `LIBRARIES` that is installed."""
    versions = {"edgefer": __version__, "python": platform.python_version(), "linux": platform.release()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def run_suite(config: SuiteConfig) -> Results:
    """Measure every case of `config`. An engine that fails after the first case is listed in `Results.skipped`.

    Raises:
        EdgeferError: An engine does not exist, a source is invalid, or the first case fails.
    """
    for engine in config.engines:
        resolve_model(engine)
    runs: list[Run] = []
    skipped: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as scene_directory:
        cases = list(expand_cases(config, Path(scene_directory)))
        for case, source in tqdm(cases, "Measuring", disable=None, leave=False):
            engine_key = f"{case.engine} on {case.provider}"
            if engine_key in skipped:
                continue
            case_config = CaseConfig(
                case=case,
                source=source,
                launched_at=time.monotonic(),
                window_s=config.window_s,
                window_count=config.window_count,
                power_sensor=config.power_sensor,
            )
            try:
                runs.append(run_case(case_config))
            except EngineError as error:
                if not runs:
                    raise
                skipped[engine_key] = str(error)
    return Results(
        format_version=FORMAT_VERSION,
        date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        board=get_board_name(),
        power_mode=read_power_mode(),
        versions=get_versions(),
        runs=runs,
        skipped=skipped,
    )
