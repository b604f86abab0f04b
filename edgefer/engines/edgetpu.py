"""Compiled TFLite files on a Coral Edge TPU. As a program, this module is the subprocess that probes the device."""

from __future__ import annotations

import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from edgefer.engines.base import Device, EngineOptions
from edgefer.engines.litert import LiteRtEngine, import_interpreter
from edgefer.errors import EngineError, NoAcceleratorError
from edgefer.utils.concurrency import build_module_command

DELEGATE_LIBRARY = "libedgetpu.so.1"
PROBE_TIMEOUT_S = 30  # A USB Coral loads its firmware on first use.
COMPILED_OPERATOR = b"edgetpu-custom-op"
EXIT_NO_ACCELERATOR = 3  # The probe's exit status when the library or the device is missing.
MAX_STDERR_CHARACTERS = 300


def load_delegate() -> Any:
    """Return the Edge TPU delegate. Raise `NoAcceleratorError` if the library or the device is missing."""
    try:
        return import_interpreter().load_delegate(DELEGATE_LIBRARY)
    except OSError:
        raise NoAcceleratorError(f"{DELEGATE_LIBRARY} is not installed. See docs/coral.md to install it.") from None
    except ValueError:
        raise NoAcceleratorError(
            "No Edge TPU answered. Plug it in, stop other programs that use it, and join the plugdev or apex group."
        ) from None


def probe_device(model_path: Path | None) -> None:
    """Load the delegate, and run `model_path` if specified, in a subprocess, since a mismatched library segfaults.

    Raises `NoAcceleratorError` if the library or the device is missing, and `EngineError` for any other failure.
    """
    command = list(build_module_command(__name__))
    if model_path:
        command.append(str(model_path))
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise EngineError(f"The Edge TPU probe timed out after {PROBE_TIMEOUT_S} s. Reconnect the device.") from None
    if process.returncode == -signal.SIGABRT:
        raise EngineError(
            "The Edge TPU driver aborted, which indicates a USB error. Use a short USB 3 cable and a powered hub, "
            "or a 5 A supply on a Pi 5."
        )
    if process.returncode < 0:
        raise EngineError(
            f"The Edge TPU probe crashed with {signal.Signals(-process.returncode).name}: {DELEGATE_LIBRARY} and the "
            "TFLite runtime were built for different versions. See docs/coral.md to install a matching pair."
        )
    if process.returncode:
        error_type = NoAcceleratorError if process.returncode == EXIT_NO_ACCELERATOR else EngineError
        stderr_tail = process.stderr.strip()[-MAX_STDERR_CHARACTERS:]
        raise error_type(process.stdout.strip() or f"The Edge TPU probe failed: {stderr_tail}")


class EdgeTpuEngine(LiteRtEngine):
    """An `Engine` for the compiled file at `path`. Raises `EngineError` if it is not compiled, or the probe fails."""

    backend = "edgetpu"
    device: Device = "tpu"

    def __init__(self, path: Path, options: EngineOptions) -> None:
        if COMPILED_OPERATOR not in path.read_bytes():  # The delegate would silently run every operator on the CPU.
            raise EngineError(
                f"{path} is not compiled for the Edge TPU. Compile it with `edgefer export`, or remove _edgetpu from "
                "its name to run it on the CPU."
            )
        probe_device(path)
        super().__init__(path, options, [load_delegate()])


def run_probe(model_paths: list[str]) -> int:
    """Run each of `model_paths` once with the delegate. Print any error on stdout, and return the exit status."""
    try:
        delegate = load_delegate()
        for path in model_paths:
            LiteRtEngine(Path(path), EngineOptions(), [delegate]).infer(1)
    except EngineError as error:
        print(error)
        return EXIT_NO_ACCELERATOR if isinstance(error, NoAcceleratorError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(run_probe(sys.argv[1:]))
