"""Running a check in a subprocess, so that a crash or hang of a back end becomes a finding."""

from __future__ import annotations

import pickle
import resource
import signal
import subprocess
import sys
from typing import Callable

from edgefer.doctor.finding import Finding, Status
from edgefer.utils.concurrency import build_module_command, open_result_pipe

CHECK_TIMEOUT_S = 600  # The TensorRT check builds a plan, which can take minutes on a board.
MAX_ERROR_CHARACTERS = 300


def run_isolated(
    subject: str, check: Callable[[], list[Finding]], remedy: str, crash_status: Status = "fault"
) -> list[Finding]:
    """Return the findings of `check`, which must be picklable.

    If it crashes or exceeds `CHECK_TIMEOUT_S`, return one finding on `subject`, with `crash_status` and `remedy`.
    """
    try:
        process = subprocess.run(
            build_module_command(__name__), input=pickle.dumps(check), capture_output=True, timeout=CHECK_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return [Finding(subject=subject, status=crash_status, detail=f"Timed out after {CHECK_TIMEOUT_S} s. {remedy}")]
    if not process.returncode and process.stdout:
        findings: list[Finding] = pickle.loads(process.stdout)
        return findings
    return [Finding(subject=subject, status=crash_status, detail=f"Crashed ({format_crash(process)}). {remedy}")]


def format_crash(process: subprocess.CompletedProcess[bytes]) -> str:
    """Return the signal or exit status of `process`, and the last line of its stderr."""
    cause = signal.strsignal(-process.returncode) if process.returncode < 0 else f"exit status {process.returncode}"
    last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return ": ".join(filter(None, (cause, last_line[:MAX_ERROR_CHARACTERS])))


def run_pickled_check() -> None:
    """Read a check from stdin, run it, and write its findings to stdout."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open_result_pipe() as pipe:
        check = pickle.load(sys.stdin.buffer)
        pickle.dump(check(), pipe)


if __name__ == "__main__":
    run_pickled_check()
