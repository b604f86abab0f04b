"""The records in a benchmark's JSON file. Their field names are the file's keys."""

import statistics
from pathlib import Path
from typing import Dict, List, Optional, Tuple

import msgspec

from edgefer.errors import InputError
from edgefer.utils.serialization import StrictStruct, check_format_version, decode_format_version

FORMAT_VERSION = 1
CAMERA_NATIVE_RATE = 0.0


class Case(StrictStruct, frozen=True):
    """The conditions of one measurement. Runs in two files are comparable if their cases are equal."""

    engine: str
    provider: str
    scene: str  # The built-in scene's description, a video's path, or a camera's name.
    threads: int
    rate: Optional[float]  # In FPS. None means unthrottled; a camera has CAMERA_NATIVE_RATE.

    @property
    def title(self) -> str:
        """A one-line description, for tables and charts."""
        engine = self.engine
        if self.provider != "cpu":
            engine += f" on {self.provider}"
        if self.threads > 1:
            engine += f", {self.threads} threads"
        if self.rate is None:
            rate = "unthrottled"
        elif self.rate == CAMERA_NATIVE_RATE:
            rate = "native rate"
        else:
            rate = f"{self.rate:g} FPS"
        return f"{engine}; {self.scene}; {rate}"


class Window(StrictStruct, frozen=True):
    """One measurement window: a repeat, or one interval of a sustained run."""

    end_s: float
    fps: float
    watts: Optional[float]
    temperature_c: Optional[float]
    throttled: Optional[bool]


class Run(StrictStruct, frozen=True):
    """The measurements of one case. docs/bench.md defines each."""

    case: Case
    models: List[Dict[str, str]]
    startup_s: float
    frames: int
    faces_per_frame: float
    fps: float
    fps_range: Tuple[float, float]
    latency_ms: Dict[str, float]
    stage_ms: Dict[str, float]
    dropped_frames: int
    share_over_33_ms: float
    cpu_percent: float  # Of one core.
    peak_memory_mb: float
    idle_w: Optional[float]
    power_w: Optional[float]
    millijoules_per_frame: Optional[float]
    power_note: str
    temperature_c: Optional[float]
    throttled: Optional[bool]
    windows: List[Window]

    @property
    def spread(self) -> float:
        """The range of the windows' FPS, as a fraction of its midpoint."""
        min_fps, max_fps = self.fps_range
        return (max_fps - min_fps) / statistics.mean(self.fps_range)


class Results(StrictStruct, frozen=True):
    """The runs of one suite, and the machine that they ran on."""

    format_version: int
    date: str
    board: str
    power_mode: Optional[str]
    versions: Dict[str, str]
    runs: List[Run]
    skipped: Dict[str, str]  # The error message of each engine that failed.


def load_results(path: Path) -> Results:
    """Read the JSON file at `path`. Raise `InputError` if it is invalid or has an unsupported format version."""
    try:
        content = path.read_bytes()
        check_format_version(path, decode_format_version(content), FORMAT_VERSION)
        return msgspec.json.decode(content, type=Results)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a benchmark result: {error}. Create one with `edgefer bench --output`."
        ) from None
