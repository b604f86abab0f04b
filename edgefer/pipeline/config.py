"""The configuration of a run. This module imports no numerical library."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Sequence

from edgefer.errors import InputError


def convert_sequence_fields(config: object, convert_item: Callable[[Any], object], *field_names: str) -> None:
    """Replace each named field of the frozen dataclass `config` with a tuple of its converted items.

    Raises `InputError` for a bare string or path, which would otherwise be read as a sequence of characters.
    """
    for field_name in field_names:
        items = getattr(config, field_name)
        if isinstance(items, (str, os.PathLike)):
            raise InputError(f"{field_name} must be a list or tuple, got {type(items).__name__}.")
        object.__setattr__(config, field_name, tuple(map(convert_item, items)))


@dataclass(frozen=True)
class AnalyzerConfig:
    """The arguments of `Analyzer`. None selects the default, or in the service the settings file's value."""

    engine: str | None = None
    finder: str | None = None
    follower: str | None = None
    checker: str | None = None
    threads: int | None = None
    min_face_px: float | None = None
    provider: str | None = None
    allow_cpu_fallback: bool = False


@dataclass(frozen=True)
class OutputConfig:
    """The outputs of a run. By default, nothing is written or printed.

    Attributes:
        tables: JSON Lines or CSV files. "-" is stdout.
        annotations: Annotated videos or images: one per source, or each for all sources.
        reports: JSON files for the final report. "-" is stdout.
        overwrite: Replace files that exist.
        show_window: Show the annotated frames in a window.
        print_image_results: Print one line per image on stdout, unless `tables` is specified.
        print_status: Print the status line during the run, and the report after it.
    """

    tables: Sequence[Path] = ()
    annotations: Sequence[Path] = ()
    reports: Sequence[Path] = ()
    overwrite: bool = False
    show_window: bool = False
    print_image_results: bool = False
    print_status: bool = False

    def __post_init__(self) -> None:
        convert_sequence_fields(self, Path, "tables", "annotations", "reports")

    @property
    def needs_pixels(self) -> bool:
        """Whether any output draws on the frames."""
        return self.show_window or bool(self.annotations)


@dataclass(frozen=True)
class RunConfig:
    """The sources, models and outputs of a run. Raises `InputError` if the fields conflict.

    Attributes:
        inputs: Videos, images, directories or pipes. "-" is stdin.
        cameras: Camera addresses, as for `--camera`. Excludes `inputs`.
        loop: Replay each of `inputs` indefinitely at its own frame rate, as a live source.
        camera_size: The width and height to request from cameras. None selects the default.
        duration_s: The time after which each video or camera ends.
        analyzer: The models.
        outputs: The files, window and terminal output.
        power_sensor: The name of a power sensor. None selects the board's own.
        handle_signals: Stop cleanly on SIGINT, SIGTERM and SIGHUP. Requires the main thread.
        started_at: The `time.perf_counter` value from which `startup_s` counts. None is the start of the run.
    """

    inputs: Sequence[Path] = ()
    cameras: Sequence[str] = ()
    loop: bool = False
    camera_size: tuple[int, int] | None = None
    duration_s: float = math.inf
    analyzer: AnalyzerConfig = AnalyzerConfig()  # Frozen.
    outputs: OutputConfig = OutputConfig()
    power_sensor: str | None = None
    handle_signals: bool = False
    started_at: float | None = None

    def __post_init__(self) -> None:
        convert_sequence_fields(self, Path, "inputs")
        convert_sequence_fields(self, str, "cameras")
        if self.inputs and self.cameras:
            raise InputError("--input and --camera are mutually exclusive.")
        if self.loop and not self.inputs:
            raise InputError("--loop requires --input.")
        if not self.duration_s > 0:
            raise InputError(f"duration_s must be positive, got {self.duration_s}.")
        live_source_count = len(self.inputs if self.loop else self.cameras)
        if self.outputs.show_window and live_source_count > 1:
            raise InputError(f"--show supports one live source, got {live_source_count}. Use --serve for several.")
