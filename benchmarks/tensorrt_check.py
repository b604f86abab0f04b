"""Builds every bundled model at every precision on a real GPU, exercises each plan, then times trivit-paper.

benchmarks/tensorrt.sh sets up the environment for it. Each step is a subprocess with its own log.
"""

from __future__ import annotations

import argparse
import fnmatch
import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Callable, Sequence, get_args

from common import CHECKOUT

from edgefer.datasets import astronaut
from edgefer.metadata.artifacts import BUNDLED_MODELS, WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import Precision, load_manifest

EDGEFER = [sys.executable, "-m", "edgefer"]
GPU_BENCHMARK = str(CHECKOUT / "benchmarks" / "gpu.py")
MODEL_FLAGS = {"classify": "--engine", "find": "--finder", "follow": "--follower"}
TIMING_TIMEOUT_S = 60


@dataclass
class StepRunner:
    """Runs steps under `output_directory` until `deadline`, a monotonic time, and counts the failures."""

    output_directory: Path
    deadline: float
    failed_steps: list[str] = field(default_factory=list)

    def get_log_path(self, job: str, step: str) -> Path:
        return self.output_directory / "logs" / f"{job}.{step}.log"

    def run_step(self, job: str, step: str, argv: Sequence[object], **environment: str) -> bool:
        """Run `argv` in the directory of `job`, with its own cache. Print the status, and return whether it is ok."""
        directory = self.output_directory / job
        directory.mkdir(exist_ok=True)
        environment = {**os.environ, "XDG_CACHE_HOME": str(directory / "cache"), **environment}
        log_path = self.get_log_path(job, step)
        started_at = time.monotonic()
        with log_path.open("wb") as log:
            command = [str(argument) for argument in argv]
            process = subprocess.Popen(
                command, cwd=directory, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            try:
                status = "FAILED" if process.wait(max(self.deadline - started_at, 0)) else "ok"
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                status = "TIMEOUT"
        line = f"{status:8}{job} {step} {time.monotonic() - started_at:.0f} s"
        if status != "ok":
            self.failed_steps.append(f"{job} {step}")
        if status != "ok" or step == "export":
            line += ": " + log_path.read_text(errors="replace").strip().rpartition("\n")[2][:300]
        print(line + "\n", end="", flush=True)
        return status == "ok"


def check_plan(runner: StepRunner, source_path: Path, precision: str) -> None:
    """Export one plan from an fp32 ONNX file, then use it as the documentation does."""
    name = source_path.stem
    job = f"{name}-{precision}"
    run_step = partial(runner.run_step, job)
    plan_path = runner.output_directory / job / "model.plan"
    export = [*EDGEFER, "export", source_path, "--precision", precision, "--output", plan_path, "--overwrite"]
    if not run_step("export", export):
        return
    task = load_manifest(source_path).model.task
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu", "-k", "not onnxruntime"]
    paths = {"EDGEFER_TEST_PLAN": str(plan_path), "EDGEFER_TEST_ONNX": str(source_path)}
    run_step("contract", [*pytest, CHECKOUT / "tests" / "engines" / "test_engine_contract.py"], **paths)
    run = [*EDGEFER, "run", "--input", runner.output_directory / "face.mp4", "--overwrite", MODEL_FLAGS[task]]
    run_step("run", [*run, plan_path, "--output", "faces.jsonl", "--report", "report.json"])
    if task == "classify":
        run_step("bench", [*EDGEFER, "bench", "--engine", plan_path, "--mode", "flat-out", "--repeats", 1])
    if task == "classify" and precision == "fp16" and source_path.parent == WEIGHTS_DIRECTORY:
        run_step("doctor", [*EDGEFER, "doctor", plan_path])
        if run_step("first-use", [*run, f"{name}.plan"]):
            run_step("cached-use", [*run, f"{name}.plan"])


def run_paper_step(runner: StepRunner, python: str, step: str) -> bool:
    return runner.run_step("trivit-paper", step, [python, GPU_BENCHMARK, "--step", step, "--directory", "."])


def build_paper_plans(runner: StepRunner, torch_python: str) -> None:
    if run_paper_step(runner, torch_python, "export"):
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(run_paper_step, runner, sys.executable), ("build-fp16", "build-fp32")))


def time_paper_plans(runner: StepRunner, torch_python: str) -> None:
    runner.deadline = time.monotonic() + TIMING_TIMEOUT_S
    run_paper_step(runner, sys.executable, "time-plans")
    run_paper_step(runner, torch_python, "time-eager")
    run_paper_step(runner, sys.executable, "report")
    for step in ("time-eager", "report"):
        print(runner.get_log_path("trivit-paper", step).read_text()[-1000:], end="")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter with PyTorch for CUDA")
    parser.add_argument("--output", type=Path, default=CHECKOUT / "build" / "tensorrt-check", help="for plans and logs")
    parser.add_argument("--timeout", type=float, default=1800, metavar="S", help="for everything before the timing")
    parser.add_argument(
        "--only", nargs="+", default=["*"], metavar="JOB", help="such as 'nano-*', trivit-paper, timing"
    )
    bundled_paths = [WEIGHTS_DIRECTORY / f"{name}.onnx" for name in BUNDLED_MODELS]
    parser.add_argument(
        "--models", nargs="+", type=Path, default=bundled_paths, metavar="ONNX", help="default: bundled"
    )
    args = parser.parse_args()

    runner = StepRunner(args.output.absolute(), time.monotonic() + args.timeout)
    (runner.output_directory / "logs").mkdir(parents=True, exist_ok=True)
    astronaut.write_video(runner.output_directory / "face.mp4", seconds=1)
    jobs: dict[str, Callable[[], None]] = {"trivit-paper": partial(build_paper_plans, runner, args.torch_python)}
    for path, precision in itertools.product(args.models, get_args(Precision)):
        jobs[f"{path.stem}-{precision}"] = partial(check_plan, runner, path.absolute(), precision)
    selected = [job for job in (*jobs, "timing") if any(fnmatch.fnmatch(job, pattern) for pattern in args.only)]
    if not selected:
        parser.error(f"--only matches none of {', '.join(jobs)}, timing")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for future in [pool.submit(jobs[job]) for job in selected if job in jobs]:
            future.result()
    if "timing" in selected:
        time_paper_plans(runner, args.torch_python)
    print(f"{len(runner.failed_steps)} steps failed. The logs are in {runner.output_directory / 'logs'}.")
    return int(bool(runner.failed_steps))


if __name__ == "__main__":
    sys.exit(main())
