"""TensorRT plans of the bundled models, built on first use."""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Callable

from edgefer import __version__
from edgefer.engines.discovery import ENGINES_DIRECTORY, locate_model
from edgefer.engines.registry import get_backend
from edgefer.engines.tensorrt.library import import_tensorrt
from edgefer.errors import EngineError
from edgefer.metadata.artifacts import BUNDLED_MODELS, WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import get_manifest_path, load_manifest
from edgefer.utils import system_info
from edgefer.utils.concurrency import build_module_command

PLAN_SUFFIXES = get_backend("plan").suffixes
POLL_INTERVAL_S = 0.1
PROGRESS_INTERVAL_S = 10
BUILD_TIMEOUT_S = 3600

logger = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    """Return the directory for plans and TensorRT's timing caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "edgefer"


def resolve_model(model: str | os.PathLike[str], on_progress: Callable[[str], None] = logger.warning) -> Path:
    """Like `locate_model`, but return the cached plan for a bundled name with a plan suffix that matches no file.

    If that must be built, `on_progress` receives a status line at the start and then every `PROGRESS_INTERVAL_S`.
    """
    path = Path(model)
    is_bundled_plan = len(path.parts) == 1 and path.suffix in PLAN_SUFFIXES and path.stem in BUNDLED_MODELS
    if not is_bundled_plan or path.is_file() or (ENGINES_DIRECTORY / path).is_file():
        return locate_model(model)
    plan_path = get_cached_plan_path(path.stem)
    if not is_plan_complete(plan_path):
        build_cached_plan(plan_path, on_progress)
    return plan_path


def get_cached_plan_path(name: str) -> Path:
    """Return the cache path for the bundled model `name`. It depends on the model, the GPU and each version."""
    from edgefer.engines.tensorrt.cuda import Cuda  # Deferred, since only plans need it.

    tensorrt_version = import_tensorrt().__version__
    with ExitStack() as resources:
        device = Cuda(resources).describe_device()
    manifest = get_manifest_path(WEIGHTS_DIRECTORY / f"{name}.onnx").read_text()  # It includes the model's hash.
    key = "\n".join([manifest, device, tensorrt_version, system_info.get_l4t_version(), __version__])
    return get_cache_directory() / "plans" / hashlib.sha256(key.encode()).hexdigest()[:16] / f"{name}.plan"


def is_plan_complete(plan_path: Path) -> bool:
    """Return whether the plan exists and has the hash that its manifest specifies."""
    try:
        load_manifest(plan_path)
    except EngineError:
        return False
    return True


def build_cached_plan(plan_path: Path, on_progress: Callable[[str], None]) -> None:
    """Build the plan under a lock, so that concurrent processes build it only once. Raise `EngineError` on failure."""
    started_at = time.monotonic()
    reported_s = 0.0

    def wait_until(predicate: Callable[[], bool]) -> None:
        nonlocal reported_s
        while not predicate():
            time.sleep(POLL_INTERVAL_S)
            elapsed_s = time.monotonic() - started_at
            if elapsed_s > BUILD_TIMEOUT_S:
                raise EngineError(f"Building {plan_path.name} exceeded {BUILD_TIMEOUT_S} s. Run `edgefer doctor`.")
            if elapsed_s - reported_s >= PROGRESS_INTERVAL_S:
                reported_s = elapsed_s
                on_progress(f"Building {plan_path.name}: {elapsed_s:.0f} s elapsed.")

    with ExitStack() as stack:
        try:
            plan_path.parent.mkdir(parents=True, exist_ok=True)
            lock_file = stack.enter_context(plan_path.with_name("lock").open("ab"))
        except OSError as error:
            raise EngineError(
                f"Cannot cache {plan_path.name} in {plan_path.parent}: {error.strerror}. "
                "Set XDG_CACHE_HOME to a writable directory."
            ) from None
        on_progress(f"Building {plan_path.name} for this GPU, once. On a Jetson, this can take minutes.")
        wait_until(lambda: try_acquire_lock(lock_file))
        if is_plan_complete(plan_path):
            return
        # A subprocess returns the builder's memory to the system, can be interrupted, and isolates a crash.
        command = [
            *build_module_command("edgefer"),
            "export",
            plan_path.stem,
            "--output",
            str(plan_path),
            "--overwrite",
        ]
        stderr_file = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr_file))
        stack.callback(process.kill)
        wait_until(lambda: process.poll() is not None)
        if process.returncode:
            stderr_file.seek(0)
            raise EngineError(
                f"Cannot build {plan_path.name}: {format_build_failure(process.returncode, stderr_file.read())}"
            )
    on_progress(f"Built {plan_path} in {time.monotonic() - started_at:.0f} s.")


def try_acquire_lock(file: IO[bytes]) -> bool:
    """Take an exclusive lock on `file` without blocking. Return whether that succeeded."""
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def format_build_failure(return_code: int, stderr: str) -> str:
    """Return the cause and remedy for a failed `edgefer export`."""
    if return_code < 0 or not stderr.strip():
        return f"the builder exited with status {return_code}. Free memory, and run `edgefer doctor`."
    return stderr.splitlines()[-1].replace("edgefer: ", "", 1)
