"""The configuration of a benchmark suite, and of each of its cases."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Optional, Sequence, Tuple

from edgefer.bench.results import Case
from edgefer.errors import InputError
from edgefer.utils.serialization import StrictStruct
from edgefer.utils.system_info import CAMERA_SIZE

MAX_FACE_COUNT = 64
MIN_SCENE_SIZE_PX = 64
MAX_SCENE_SIZE_PX = 8192


@dataclass(frozen=True)
class SuiteConfig:
    """The cases to measure: every combination of a source, an engine, a thread count and a rate.

    Attributes:
        engines: Classifier names or files. If empty, every available classifier is measured.
        provider: The ONNX Runtime provider for `engines`.
        video_paths: Videos that replace the built-in scene.
        camera: The address of a camera that replaces the built-in scene. It runs at its own rate.
        sizes: The widths and heights of the built-in scene. The first is also requested from `camera`.
        face_counts: The numbers of faces in the built-in scene.
        thread_counts: The numbers of inference threads.
        rates: Frame rates in FPS. None means unthrottled.
        window_s: The duration of one measurement window.
        window_count: The number of windows for each case.
        power_sensor: The name of a power sensor, or None for the board's own.

    Raises:
        InputError: One of `sizes` or `face_counts` is out of range.
    """

    engines: Sequence[str] = ()
    provider: str = "cpu"
    video_paths: Sequence[Path] = ()
    camera: Optional[str] = None
    sizes: Sequence[Tuple[int, int]] = (CAMERA_SIZE,)
    face_counts: Sequence[int] = (1,)
    thread_counts: Sequence[int] = (1,)
    rates: Sequence[Optional[float]] = (None, 30.0)
    window_s: float = 1.0
    window_count: int = 3
    power_sensor: Optional[str] = None

    def __post_init__(self) -> None:
        for face_count in self.face_counts:
            if not 0 <= face_count <= MAX_FACE_COUNT:
                raise InputError(f"--faces must be from 0 to {MAX_FACE_COUNT}, got {face_count}.")
        for width, height in self.sizes:
            if any(size % 2 or not MIN_SCENE_SIZE_PX <= size <= MAX_SCENE_SIZE_PX for size in (width, height)):
                raise InputError(
                    f"--size must have an even width and height from {MIN_SCENE_SIZE_PX} to {MAX_SCENE_SIZE_PX}, "
                    f"got {width}x{height}."
                )


class SourceConfig(StrictStruct, frozen=True):
    """The frame source of a case."""

    kind: Literal["scene", "video", "camera"]
    address: str  # A file's path, or a camera's address, which may contain a password.
    description: str  # Safe to display.
    camera_size: Tuple[int, int] = CAMERA_SIZE


class CaseConfig(StrictStruct, frozen=True):
    """The input of one worker process. The last three fields are those of `SuiteConfig`."""

    case: Case
    source: SourceConfig
    launched_at: float  # A time.monotonic value, which is comparable between processes.
    window_s: float
    window_count: int
    power_sensor: Optional[str] = None
