"""The service's TOML file. deploy/edgefer.toml shows every key."""

import os
from datetime import datetime, time
from pathlib import Path
from typing import Any, Dict, Optional, Sequence, Tuple, Type, TypeVar
from urllib.parse import quote

import msgspec
from typing_extensions import Annotated

from edgefer.errors import InputError
from edgefer.messaging.config import BrokerConfig
from edgefer.messaging.schema import FULL_FRAME, Bed, Name, Region, UnitInterval, check_region
from edgefer.metadata.labels import normalize_label
from edgefer.utils.serialization import StrictStruct
from edgefer.utils.system_info import CAMERA_SIZE

MAX_CAMERAS = 16
DEFAULT_DISTRESS_LABELS = ("fear", "angry", "sad", "disgust", "painful", "unconscious")
NON_DISTRESS_LABELS = ("neutral", "happy", "surprise", "contempt", "calm")
Seconds = Annotated[float, msgspec.Meta(gt=0, le=86_400)]
ClockTime = Annotated[str, msgspec.Meta(pattern=r"^([01]?\d|2[0-3]):[0-5]\d\Z")]
PositiveInt = Annotated[int, msgspec.Meta(gt=0)]
Parsed = TypeVar("Parsed")


class Thresholds(StrictStruct, frozen=True):
    """The `[alerts]` table."""

    distress_s: Seconds = 4
    distress_raise: UnitInterval = 0.6
    distress_clear: UnitInterval = 0.4
    distress_labels: Optional[Annotated[Tuple[str, ...], msgspec.Meta(min_length=1)]] = None
    pain_expression_s: Seconds = 6
    pain_expression_raise: UnitInterval = 0.65
    pain_expression_clear: UnitInterval = 0.5
    eyes_closed_still_s: Seconds = 300
    cannot_assess_s: Seconds = 120
    face_lost_s: Seconds = 30
    blind_s: Seconds = 5
    unwatched_s: Annotated[float, msgspec.Meta(ge=0, le=86_400)] = 900  # 0 disables the alert.
    clear_s: Seconds = 10
    cooldown_s: Seconds = 30
    quiet_hours: Optional[Tuple[ClockTime, ClockTime]] = None

    def __post_init__(self) -> None:
        for kind in ("distress", "pain_expression"):
            clear_score = getattr(self, f"{kind}_clear")
            raise_score = getattr(self, f"{kind}_raise")
            if clear_score >= raise_score:
                raise ValueError(f"{kind}_clear ({clear_score}) must be less than {kind}_raise ({raise_score})")

    def select_distress_labels(self, model_labels: Sequence[str]) -> Tuple[str, ...]:
        """Return those of `model_labels` that count as distress. Case and synonyms are ignored."""
        selected = {normalize_label(label) for label in self.distress_labels or DEFAULT_DISTRESS_LABELS}
        return tuple(label for label in model_labels if normalize_label(label) in selected)

    def check_labels(self, model_labels: Sequence[str]) -> None:
        """Raise `InputError` unless it is known, for each of `model_labels`, whether it counts as distress."""
        remedy = f"Set distress_labels under [alerts] to those that mean distress, from: {', '.join(model_labels)}."
        if self.distress_labels:
            available = {normalize_label(label) for label in model_labels}
            if missing := [label for label in self.distress_labels if normalize_label(label) not in available]:
                raise InputError(f"distress_labels has {', '.join(missing)}, which the model lacks. {remedy}")
        else:
            known = DEFAULT_DISTRESS_LABELS + NON_DISTRESS_LABELS
            if unknown := [label for label in model_labels if normalize_label(label) not in known]:
                raise InputError(f"It is not known whether the model's {', '.join(unknown)} means distress. {remedy}")
        selected = self.select_distress_labels(model_labels)
        if not selected:
            raise InputError(f"The model has no distress label, so it could never raise that alert. {remedy}")
        if len(selected) == len(model_labels):
            raise InputError(f"All of the model's labels count as distress, so any face would raise it. {remedy}")

    def is_in_quiet_hours(self, now: time) -> bool:
        """Return whether the local time `now` is within `quiet_hours`, which may span midnight."""
        if not self.quiet_hours:
            return False
        start, end = (datetime.strptime(text, "%H:%M").time() for text in self.quiet_hours)
        return start <= now < end if start <= end else now >= start or now < end


class Camera(StrictStruct, frozen=True):
    """One `[[cameras]]` table."""

    name: Name = "main"
    source: Optional[str] = None
    source_file: Optional[str] = None
    size: Tuple[PositiveInt, PositiveInt] = CAMERA_SIZE
    bed: Bed = ""
    region: Region = FULL_FRAME

    def __post_init__(self) -> None:
        check_region(self.region)
        if (self.source is None) == (self.source_file is None):
            raise ValueError(f"camera '{self.name}' must have exactly one of source and source_file")


class Webhook(StrictStruct, frozen=True):
    """The `[webhook]` table."""

    url: Optional[str] = None
    url_file: Optional[str] = None


class Serve(StrictStruct, frozen=True):
    """The `[serve]` table, which enables the live page."""

    address: Optional[str] = None
    token_file: Optional[str] = None


class Models(StrictStruct, frozen=True):
    """The `[models]` table."""

    engine: Optional[str] = None
    finder: Optional[str] = None
    follower: Optional[str] = None
    checker: Optional[str] = None
    threads: PositiveInt = 1
    min_face: Optional[float] = None
    provider: str = "cpu"
    allow_cpu_fallback: bool = False


class Settings(StrictStruct, frozen=True):
    """The complete file."""

    robot: Optional[Name] = None
    state_folder: Optional[str] = None
    power_sensor: Optional[str] = None
    keep_alerts_days: Annotated[float, msgspec.Meta(gt=0, le=366)] = 7
    cameras: Tuple[Camera, ...] = ()
    models: Models = Models()
    alerts: Thresholds = Thresholds()
    mqtt: BrokerConfig = BrokerConfig()
    webhook: Webhook = Webhook()
    serve: Serve = Serve()

    def __post_init__(self) -> None:
        names = [camera.name for camera in self.cameras]
        if len(names) > MAX_CAMERAS:
            raise ValueError(f"cameras must have at most {MAX_CAMERAS} entries, got {len(names)}")
        if len(set(names)) < len(names):
            raise ValueError(f"each camera must have a unique name, got {', '.join(names)}")

    def get_state_path(self, suffix: str) -> Path:
        """Return the path of ROBOT.`suffix` in `state_folder`, else in systemd's state directory, else the user's."""
        user_directory = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "edgefer"
        directory = Path(self.state_folder or os.environ.get("STATE_DIRECTORY") or user_directory)
        return directory / f"{quote(self.robot or 'robot', safe='')}.{suffix}"


def convert_settings(values: Any, struct_type: Type[Parsed], origin: str) -> Parsed:
    """Return `values` as a `struct_type`. Raise `InputError`, naming `origin`, if they are invalid."""
    try:
        return msgspec.convert(values, struct_type)
    except msgspec.ValidationError as error:
        raise InputError(f"{origin} is not valid: {error}. Correct it; see docs/service.md.") from None


def normalize_table(table: Dict[str, Any], base_directory: Path) -> None:
    """Resolve paths against `base_directory` and convert integer names to strings, recursively and in place."""
    for key, value in table.items():
        if key.endswith(("_file", "_folder")) and isinstance(value, str):
            table[key] = str(base_directory / value)
        elif key in ("bed", "source", "name", "robot", "address") and type(value) is int:
            table[key] = str(value)
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, dict):
                normalize_table(child, base_directory)


def load_settings(path: Path) -> Settings:
    """Read the TOML file `path`, whose paths are relative to its directory. Raise `InputError` if it is invalid."""
    try:
        values = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
        normalize_table(values, path.parent)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it, and save it as UTF-8.") from None
    return convert_settings(values, Settings, str(path))
