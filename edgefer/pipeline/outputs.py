"""The output files of a run: validating their paths, and sharing their sinks between sources."""

from __future__ import annotations

import logging
import threading
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Callable, Sequence

from edgefer.capture.base import Source
from edgefer.errors import OutputError
from edgefer.pipeline.config import OutputConfig
from edgefer.pipeline.sinks.base import Sink, SynchronizedSink
from edgefer.pipeline.sinks.tables import STANDARD_OUTPUT, CsvSink, JsonLinesSink
from edgefer.utils.files import reserve_output_paths
from edgefer.vision.analyzer import Analyzer

logger = logging.getLogger(__name__)

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".csv")
VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")
REPORT_SUFFIXES = (".json", "")


def is_stream(path: Path) -> bool:
    """Return whether `path` is stdout, a FIFO or a character device, whose suffix implies no format."""
    return path == STANDARD_OUTPUT or path.is_fifo() or path.is_char_device()


def open_annotation_sink(path: Path) -> Sink:
    """Return a video or image sink, according to the suffix of `path`."""
    from edgefer.pipeline.sinks.annotated import AnnotatedImageSink, AnnotatedVideoSink

    return AnnotatedVideoSink(path) if path.suffix.lower() in VIDEO_SUFFIXES else AnnotatedImageSink(path)


def open_table_sink(path: Path, analyzer: Analyzer, with_source: bool) -> Sink:
    """Return a CSV or JSON Lines sink, according to the suffix of `path`."""
    if path.suffix.lower() == ".csv":
        return CsvSink(path, analyzer.labels, analyzer.action_units, with_source)
    return JsonLinesSink(path)


class OutputFiles:
    """The files of `config`, shared by `sources`. With `is_concurrent`, writes are synchronized.

    Each file opens at its first result, so that a source that fails to open overwrites nothing.
    """

    def __init__(self, config: OutputConfig, sources: Sequence[Source], is_concurrent: bool) -> None:
        self._config = config
        self._sources = sources
        self._is_concurrent = is_concurrent
        self._sinks_by_path: dict[Path, Sink] = {}
        self._stack = ExitStack()
        self._lock = threading.Lock()

    def reserve_paths(self, stack: ExitStack, input_paths: Sequence[Path]) -> None:
        """Validate every path before any file is modified, and reserve them until `stack` closes.

        Raises `OutputError` if a path has an unsupported suffix, is unwritable, is one of `input_paths`, or exists
        and may not be overwritten.
        """
        config = self._config
        self._check_formats()
        self._check_annotations()
        paths = [path for path in (*config.tables, *config.annotations, *config.reports) if path != STANDARD_OUTPUT]
        stack.enter_context(reserve_output_paths(paths, input_paths, config.overwrite))

    def open_sinks(self, source_index: int, analyzer: Analyzer) -> list[Sink]:
        """Return the sinks of the source at `source_index`, whose faces come from `analyzer`."""
        open_table = partial(open_table_sink, analyzer=analyzer, with_source=len(self._sources) > 1)
        with self._lock:
            sinks = [self._get_or_open(path, open_annotation_sink) for path in self._get_annotation_paths(source_index)]
            sinks += [self._get_or_open(path, open_table) for path in self._config.tables]
        return sinks

    def close(self) -> None:
        """Close every sink that was opened."""
        self._stack.close()

    def _check_formats(self) -> None:
        for path in self._config.tables:
            if not is_stream(path) and path.suffix.lower() not in TABLE_SUFFIXES:
                raise OutputError(
                    f"--output {path} has an unsupported format. Use the suffix .jsonl or .csv; video is --annotate."
                )
        for path in self._config.reports:
            if not is_stream(path) and path.suffix.lower() not in REPORT_SUFFIXES:
                raise OutputError(f"--report {path} has an unsupported format. Use the suffix .json.")
        if self._config.tables.count(STANDARD_OUTPUT) > 1:
            raise OutputError("--output - is specified more than once, which would repeat every row. Specify it once.")

    def _check_annotations(self) -> None:
        path_count = len(self._config.annotations)
        source_count = len(self._sources)
        if self._is_concurrent and source_count > 1 and path_count not in (0, source_count):
            raise OutputError(f"{source_count} cameras require {source_count} --annotate files, got {path_count}.")
        has_own_paths = source_count in (1, path_count)
        for index, source in enumerate(self._sources):
            for path in self._get_annotation_paths(index):
                if path.suffix.lower() in VIDEO_SUFFIXES:
                    continue
                suffixes: tuple[str, ...] = VIDEO_SUFFIXES
                if has_own_paths and source.is_single_image():
                    suffixes += IMAGE_SUFFIXES
                if path.suffix.lower() not in suffixes:
                    raise OutputError(
                        f"Cannot annotate {source.name} into {path}. Use one of the suffixes {', '.join(suffixes)}."
                    )

    def _get_annotation_paths(self, source_index: int) -> Sequence[Path]:
        """With as many paths as sources, each source has its own. Otherwise every path gets every source."""
        paths = self._config.annotations
        return [paths[source_index]] if len(paths) == len(self._sources) else paths

    def _get_or_open(self, path: Path, open_sink: Callable[[Path], Sink]) -> Sink:
        if path not in self._sinks_by_path:
            sink = self._stack.enter_context(closing(open_sink(path)))
            self._sinks_by_path[path] = SynchronizedSink(sink) if self._is_concurrent else sink
            logger.debug("Opened output %s", path)
        return self._sinks_by_path[path]
