"""Running one loop per source, sequentially or concurrently."""

from __future__ import annotations

import itertools
import logging
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Callable, Generator, Iterator, Literal, Sequence

from edgefer.capture.reader import STOP_POLL_S, FrameReader
from edgefer.errors import EdgeferError, SourceError
from edgefer.pipeline.config import RunConfig
from edgefer.pipeline.frame_result import FrameResult
from edgefer.pipeline.loop import analyze_frames, run_loop
from edgefer.pipeline.outputs import OutputFiles
from edgefer.pipeline.sinks.base import Sink
from edgefer.pipeline.sinks.terminal import ImageLineSink, StatusLineSink
from edgefer.pipeline.statistics import Statistics
from edgefer.telemetry.power import PowerMeter
from edgefer.vision.analyzer import Analyzer

logger = logging.getLogger(__name__)


@dataclass
class Job:
    """One source's loop, and its outcome."""

    name: str  # Unique within the run.
    analyzer: Analyzer
    reader: FrameReader
    extra_sinks: list[Sink] = field(default_factory=list)  # In addition to those of `OutputConfig`.
    allows_status_line: bool = True
    image_results: Generator[FrameResult, None, None] | None = None  # For image files, in place of `reader`.
    statistics: Statistics = field(default_factory=Statistics)
    outcome: Literal["complete", "stopped", "failed"] = "stopped"
    error: str | None = None


class JobRunner:
    """Runs `jobs` into `output_files`, which must have been built from their sources in the same order."""

    def __init__(
        self, config: RunConfig, jobs: Sequence[Job], output_files: OutputFiles, power_meter: PowerMeter
    ) -> None:
        self.config = config
        self.jobs = jobs
        self.output_files = output_files
        self.power_meter = power_meter

    def stop(self) -> None:
        """End every job at its next frame. A signal handler may call it."""
        for job in self.jobs:
            job.reader.stop()

    def run_sequentially(self) -> None:
        """Run the jobs in order. A source that fails is logged and skipped, and `SourceError` is raised at the end."""
        for index, job in enumerate(self.jobs):
            if job.reader.stopping:
                break
            if index > 0:
                job.analyzer.reset()
            try:
                self._run_job(index)
            except SourceError as error:
                if len(self.jobs) == 1:
                    raise
                logger.error("%s", error, exc_info=True)
        if failed_names := [job.name for job in self.jobs if job.error]:
            raise SourceError(
                f"{len(failed_names)} of {len(self.jobs)} inputs failed: {', '.join(failed_names)}. "
                "The other results are kept."
            )

    def run_concurrently(self, poll_interval_s: float = STOP_POLL_S, on_poll: Callable[[], None] | None = None) -> None:
        """Run each job on its own thread until all have ended or one fails, and re-raise that failure.

        `on_poll` is called on this thread every `poll_interval_s`.
        """
        with ThreadPoolExecutor(len(self.jobs), thread_name_prefix="camera") as pool:
            futures = [pool.submit(self._run_job, index) for index in range(len(self.jobs))]
            try:
                while True:
                    done, pending = wait(futures, poll_interval_s, FIRST_EXCEPTION)
                    if not pending or any(future.exception() for future in done):
                        break
                    if on_poll:
                        on_poll()
            finally:
                self.stop()
        for future in futures:
            future.result()

    def _run_job(self, index: int) -> None:
        job = self.jobs[index]
        logger.debug("%s: opening %s", job.name, type(job.reader.source).__name__)
        try:
            with ExitStack() as stack:
                results = self._open_results(job, stack)
                if first_result := next(results, None):
                    sinks = self._open_sinks(index, first_result, stack)
                    run_loop(itertools.chain([first_result], results), sinks, job.statistics)
                job.outcome = "stopped" if job.reader.stopping else "complete"
        except EdgeferError as error:
            job.outcome = "failed"
            job.error = str(error)
            raise
        finally:
            frame_count = job.statistics.frame_count
            logger.debug("%s: %s after %d frames, %d dropped", job.name, job.outcome, frame_count, job.reader.dropped)

    def _open_results(self, job: Job, stack: ExitStack) -> Iterator[FrameResult]:
        results: Iterator[FrameResult]
        if job.image_results:
            stack.enter_context(closing(job.image_results))
            results = itertools.takewhile(lambda _: not job.reader.stopping, job.image_results)
        else:
            stack.enter_context(job.reader)
            results = analyze_frames(job.reader, job.analyzer, self.config.duration_s)
        if len(self.jobs) == 1:
            return results
        return (result._replace(frame=result.frame._replace(source=job.name)) for result in results)

    def _open_sinks(self, index: int, first_result: FrameResult, stack: ExitStack) -> list[Sink]:
        job = self.jobs[index]
        source = job.reader.source
        outputs = self.config.outputs
        sinks: list[Sink] = []

        def add_sink(sink: Sink) -> None:
            sinks.append(stack.enter_context(closing(sink)))

        for sink in job.extra_sinks:
            add_sink(sink)
        if outputs.show_window:  # Opened before the files, so that a missing display truncates none of them.
            from edgefer.pipeline.sinks.window import WindowSink

            add_sink(WindowSink(is_live=source.live, on_close=self.stop))
        sinks += self.output_files.open_sinks(index, job.analyzer)  # Shared with other jobs, so not closed here.
        is_image = first_result.frame.file is not None
        if is_image and outputs.print_image_results and not outputs.tables:
            add_sink(ImageLineSink())
        elif outputs.print_status and job.allows_status_line:
            add_sink(StatusLineSink(source, job.statistics, self.power_meter))
        return sinks
