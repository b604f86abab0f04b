"""Analysing image files, in this process or in several."""

from __future__ import annotations

import logging
import time
from contextlib import closing
from functools import partial
from typing import Generator, Iterable, Iterator, Sequence

import numpy as np

from edgefer.capture.base import Frame
from edgefer.capture.images import ImageSource
from edgefer.errors import InputError, SourceError
from edgefer.kernels import Image
from edgefer.pipeline.config import AnalyzerConfig, RunConfig
from edgefer.pipeline.factory import open_analyzer
from edgefer.pipeline.frame_result import FrameResult, scale_to_stored_pixels
from edgefer.pipeline.loop import analyze_frame
from edgefer.utils.concurrency import WORKER_COUNT
from edgefer.utils.processes import map_in_processes
from edgefer.vision.analyzer import Analyzer

logger = logging.getLogger(__name__)

MIN_MULTIPROCESS_IMAGES = 300  # With fewer, a worker process costs more start-up time than it saves.
PLACEHOLDER_IMAGE = Image.from_array(np.zeros((4, 4), np.uint8))


def analyze_images(source: ImageSource, analyzer: Analyzer, config: RunConfig) -> Generator[FrameResult, None, None]:
    """Yield the result of every page of `source`, in order. A large directory is analysed in several processes.

    Raises `SourceError` after the last file if any file was unreadable.
    """
    # An accelerator gains nothing from more copies of a model, and drawing needs the pixels in this process.
    can_use_processes = analyzer.devices == {"cpu"} and not config.outputs.needs_pixels
    if can_use_processes and len(source.paths) >= MIN_MULTIPROCESS_IMAGES:
        logger.debug("Analysing %d images in %d processes", len(source.paths), WORKER_COUNT)
        return analyze_in_workers(source, config.analyzer, WORKER_COUNT)
    return analyze_in_process(source, analyzer)


def analyze_pages(pages: Iterable[Frame | SourceError], analyzer: Analyzer) -> Iterator[FrameResult | SourceError]:
    """Analyse one file's `pages`. A page that exceeds a limit of `analyzer` ends that file with an error."""
    for page in pages:
        if isinstance(page, SourceError):
            yield page
            continue
        try:
            result = analyze_frame(page, analyzer)
        except InputError as error:
            yield SourceError(f"{page.file}: {error}")
            return
        yield result


def analyze_in_process(source: ImageSource, analyzer: Analyzer) -> Generator[FrameResult, None, None]:
    """Analyse every page of `source` in this process."""
    results_by_file = (analyze_pages(pages, analyzer) for pages in source.prefetch_files())
    for frame_number, result in source.enumerate_pages(results_by_file):
        yield result._replace(frame=result.frame._replace(number=frame_number))


def discard_pixels(result: FrameResult) -> FrameResult:
    """Return `result` with a placeholder image, so that it is cheap to send to another process."""
    faces = scale_to_stored_pixels(result.frame, result.faces)  # The conversion needs the original image's size.
    return result._replace(frame=result.frame._replace(image=PLACEHOLDER_IMAGE, stored_grid=None), faces=faces)


def analyze_shard(
    source: ImageSource, config: AnalyzerConfig, file_indices: Sequence[int]
) -> Generator[list[FrameResult | SourceError], None, None]:
    """Yield the results of each file in `file_indices`, without their pixels."""
    with open_analyzer(config) as analyzer:
        for index in file_indices:
            results = analyze_pages(source.read_file(index), analyzer)
            yield [result if isinstance(result, SourceError) else discard_pixels(result) for result in results]


def analyze_in_workers(
    source: ImageSource, config: AnalyzerConfig, process_count: int
) -> Generator[FrameResult, None, None]:
    """Analyse every page of `source` in `process_count` processes. The frames hold `PLACEHOLDER_IMAGE`."""
    results_by_file = map_in_processes(partial(analyze_shard, source, config), range(len(source.paths)), process_count)
    with closing(results_by_file):
        for frame_number, result in source.enumerate_pages(results_by_file):
            # Latency excludes the wait for earlier files.
            captured_at = time.perf_counter() - result.locate_s - result.classify_s
            yield result._replace(frame=result.frame._replace(number=frame_number, captured_at=captured_at))
