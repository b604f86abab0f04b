"""`run_pipeline`: connecting the sources, analyzers and outputs of a `RunConfig`, and running them."""

from __future__ import annotations

import time
from collections import Counter
from contextlib import ExitStack, closing
from typing import Any, Callable, NamedTuple, Sequence

from edgefer.capture.base import Source
from edgefer.capture.factory import open_camera_source
from edgefer.capture.reader import ThreadedFrameReader
from edgefer.errors import EdgeferError, InputError
from edgefer.pipeline.config import RunConfig
from edgefer.pipeline.factory import open_analyzer, open_input_source, open_power_meter
from edgefer.pipeline.jobs import Job, JobRunner
from edgefer.pipeline.outputs import OutputFiles
from edgefer.pipeline.report import build_report, print_report, write_report
from edgefer.utils.signals import stop_on_signals
from edgefer.utils.system_info import CAMERA_SIZE
from edgefer.vision.analyzer import Analyzer


class RunResult(NamedTuple):
    """The outcome of a run that raised no error."""

    report: dict[str, Any] | None  # As `--report` writes it. None if no frame was analysed.
    interrupt_signal: int | None  # The signal that stopped a file early. None for live sources, which have no end.


def run_pipeline(config: RunConfig) -> RunResult:
    """Analyse the sources of `config` into its outputs: files sequentially, and live sources concurrently.

    Raises `EdgeferError` if a model, source or output fails. The results and the report up to then are still written.
    """
    started_at = config.started_at or time.perf_counter()
    if not (config.inputs or config.cameras):
        raise InputError("RunConfig has no source. Specify inputs or cameras.")
    with ExitStack() as stack:
        analyzer = stack.enter_context(open_analyzer(config.analyzer))
        sources = open_sources(config, needs_colour=analyzer.needs_colour or config.outputs.needs_pixels)
        is_concurrent = len(sources) > 1 and sources[0].live
        output_files = OutputFiles(config.outputs, sources, is_concurrent)
        output_files.reserve_paths(stack, config.inputs)
        jobs: list[Job] = []
        for name, source in zip(make_names_unique([source.name for source in sources]), sources):
            if jobs and is_concurrent:
                analyzer = stack.enter_context(open_analyzer(config.analyzer))
            jobs.append(create_job(name, source, analyzer, config))
        power_meter = stack.enter_context(open_power_meter(config.power_sensor, analyzer))
        runner = JobRunner(config, jobs, output_files, power_meter)
        run_jobs = runner.run_concurrently if is_concurrent else runner.run_sequentially
        return run_and_report(runner, run_jobs, started_at, stack)


def open_sources(config: RunConfig, needs_colour: bool) -> list[Source]:
    """Return one source per input or camera of `config`."""
    if config.inputs:
        return [open_input_source(path, config.loop, needs_colour) for path in config.inputs]
    camera_size = config.camera_size or CAMERA_SIZE
    return [open_camera_source(address, camera_size, needs_colour) for address in config.cameras]


def make_names_unique(names: Sequence[str]) -> list[str]:
    """Append its position to each repeated name. Two URLs may differ only in the query, which is redacted."""
    counts = Counter(names)
    return [f"{name} #{position}" if counts[name] > 1 else name for position, name in enumerate(names, 1)]


def create_job(name: str, source: Source, analyzer: Analyzer, config: RunConfig) -> Job:
    """Return the job that analyses `source` with `analyzer`."""
    job = Job(name=name, analyzer=analyzer, reader=ThreadedFrameReader(source))
    if source.is_image_set:  # Only image files need Pillow, which these modules import.
        from edgefer.capture.images import ImageSource
        from edgefer.pipeline.batch import analyze_images

        assert isinstance(source, ImageSource)
        job.image_results = analyze_images(source, analyzer, config)
    return job


def run_and_report(runner: JobRunner, run_jobs: Callable[[], None], started_at: float, stack: ExitStack) -> RunResult:
    """Call `run_jobs`, close the outputs of `runner`, and write the report, even if `run_jobs` raises.

    `started_at` is the origin of the report's `startup_s`. Signal handlers stay installed until `stack` closes.
    """
    config = runner.config
    received_signals = stop_on_signals(stack, runner.stop) if config.handle_signals else []
    run_error: EdgeferError | BrokenPipeError | None = None
    try:
        with closing(runner.output_files):
            run_jobs()
    except (EdgeferError, BrokenPipeError) as error:
        run_error = error

    report = None
    if any(job.statistics.frame_count for job in runner.jobs):
        report = build_report(runner.jobs, runner.power_meter, started_at, run_error)
        write_report(report, config.outputs)
        if config.outputs.print_status and not isinstance(run_error, BrokenPipeError):
            print_report(report, config.outputs)
    if run_error:
        raise run_error
    is_interrupted = received_signals and not runner.jobs[0].reader.source.live
    return RunResult(report=report, interrupt_signal=received_signals[0] if is_interrupted else None)
