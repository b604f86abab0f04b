"""The messages between robots and hubs, as docs/messages.md specifies them.

Readers skip unknown keys, so a schema version can gain keys.
"""

from datetime import datetime
from typing import Dict, Final, List, Literal, Optional, Tuple, Union

import msgspec
from typing_extensions import Annotated

from edgefer.utils.serialization import StrictStruct
from edgefer.utils.stdio import escape_control_characters

SCHEMA: Final = 1
MAX_MESSAGE_BYTES = 64_000
MAX_TEXT_LENGTH = 500
STATUS_INTERVAL_S = 5
SUMMARY_INTERVAL_S = 60

NAME_PATTERN = r"^[^/+#\x00-\x1f\x7f\ud800-\udfff]{1,64}\Z"  # It must fit in one level of an MQTT topic.
Name = Annotated[str, msgspec.Meta(pattern=NAME_PATTERN)]
OptionalName = Annotated[str, msgspec.Meta(pattern=r"^[^/+#\x00-\x1f\x7f]{0,64}\Z")]
Text = Annotated[str, msgspec.Meta(pattern=rf"^[^\x00]{{0,{MAX_TEXT_LENGTH}}}\Z")]
Bed = Annotated[str, msgspec.Meta(pattern=r"^[^\x00-\x1f\ud800-\udfff]{0,64}\Z")]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
SequenceNumber = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Timestamp = Annotated[datetime, msgspec.Meta(tz=True)]
UnitInterval = Annotated[float, msgspec.Meta(ge=0, le=1)]
Region = Tuple[
    UnitInterval, UnitInterval, UnitInterval, UnitInterval
]  # x, y, width and height, as fractions of the image.
FULL_FRAME = (0.0, 0.0, 1.0, 1.0)

Kind = Literal[
    "distress",
    "pain_expression",
    "eyes_closed_still",
    "cannot_assess",
    "face_lost",
    "camera_blind",
    "camera_down",
    "unwatched",
]
FaceRole = Literal["patient", "other"]
PATIENT_KINDS = (
    "distress",
    "pain_expression",
    "eyes_closed_still",
)  # The others mean that the patient is not observed.
DISPLAY_NAMES = {
    "distress": "Distress",
    "pain_expression": "Pain expression",
    "eyes_closed_still": "Eyes closed and no movement",
    "cannot_assess": "Cannot assess",
    "face_lost": "Face lost",
    "camera_blind": "Camera blind",
    "camera_down": "Camera down",
    "unwatched": "Bed unwatched",
    "robot_silent": "Robot silent",
    "name_conflict": "Two robots have one name",
    "watching": "Face in view",
    "no_face": "No face in view",
    "uncertain": "Expression uncertain",
    "driving": "Driving",
    "paused": "Privacy pause",
    "starting": "Starting",
}


def build_topic(robot: str, subject: str) -> str:
    """Return the MQTT topic of `subject`, such as "alerts", for `robot`."""
    return f"edgefer/{robot}/{subject}"


def sanitize_text(text: str) -> str:
    """Return `text` as a valid `Text`. A path in an error may hold bytes that JSON cannot encode."""
    return escape_control_characters(text)[:MAX_TEXT_LENGTH]


def check_region(region: Optional[Region]) -> None:
    """Raise ValueError unless `region` is None, or is non-empty and inside the image."""
    if region and not (min(region[2:]) > 0 and max(region[0] + region[2], region[1] + region[3]) <= 1.001):
        raise ValueError(
            f"region must be x, y, width and height as fractions of the image, and inside it, got {region}"
        )


class Message(msgspec.Struct, frozen=True):
    """The keys that every message from or to a robot has."""

    schema: Literal[1]
    robot: Name


class Alert(Message, frozen=True):
    """The raising or the clearing of one alert."""

    id: Name  # Of this message.
    alert_id: Name  # The same when it is raised and when it clears.
    event: Literal["raised", "cleared"]
    kind: Kind
    camera: Name
    bed: Bed
    text: Text
    raised_at: Timestamp
    at: Timestamp  # Of this event.
    clock_synchronised: bool = False
    age_s: Optional[NonNegative] = None  # From the event to its sending; None across a reboot.
    face: Optional[FaceRole] = None  # Whose face raised it. None if no face did.
    expressions: Dict[Name, NonNegative] = msgspec.field(
        default_factory=dict
    )  # Mean strength of each contributing one.
    score: Optional[NonNegative] = None  # The mean of the value that was compared with the threshold.
    duration_s: Optional[NonNegative] = None  # How long the condition had lasted at this event.
    box: Optional[Region] = None  # That face, or where the patient last was, when the alert was raised.


class CameraStatus(msgspec.Struct, frozen=True):
    """One camera's part of a `Status`."""

    camera: Name
    bed: Bed
    state: Name
    alerts: List[Kind]
    fps: NonNegative
    detail: Text = ""
    lag_s: Optional[NonNegative] = None  # How far the stream is behind real time. None if unknown.


class Status(Message, frozen=True):
    """A robot's current state. It is retained at the broker."""

    online: bool
    at: Optional[Timestamp] = None  # None in a last will.
    cameras: List[CameraStatus] = msgspec.field(default_factory=list)
    power_w: Optional[NonNegative] = None
    temperature_c: Optional[float] = None
    uplink_bytes_per_s: NonNegative = 0
    unsent: NonNegative = 0
    problems: List[Text] = msgspec.field(default_factory=list)
    instance: Optional[Name] = None  # Distinguishes robots that have one name. It is the same after a restart.
    open_alerts: Optional[List[Alert]] = None  # The `raised` message of each. None if they are not listed.
    outbox_id: Optional[Name] = None
    last_sequence: SequenceNumber = 0  # Of the newest alert message in the outbox, or 0.
    last_id: OptionalName = ""  # That message's `id`.
    confirmed_sequence: Optional[SequenceNumber] = None  # From a hub's receipt. None if no hub has sent one.


class Position(msgspec.Struct, frozen=True):
    """The keys that number an alert message on MQTT, and link it to the previous message in the outbox."""

    outbox_id: Name
    sequence: SequenceNumber
    id: Name
    previous_sequence: SequenceNumber = 0
    previous_id: OptionalName = ""


class Receipt(Message, frozen=True):
    """From a hub: it has every message of `outbox_id` up to `sequence`, and requests the later ones."""

    outbox_id: Name
    sequence: SequenceNumber
    id: OptionalName  # Of the message at `sequence`; empty for 0.


class HubError(msgspec.Struct, frozen=True):
    """From a hub that can publish, but does not receive or store alerts."""

    schema: Literal[1]
    error: Text


class Summary(Message, frozen=True):
    """Totals of one camera over one `SUMMARY_INTERVAL_S`."""

    id: Name
    camera: Name
    bed: Bed
    at: Timestamp  # Its end.
    seconds: Dict[Name, NonNegative]  # By state.
    labels: Dict[str, NonNegative]  # Seconds by the patient's label.
    fps: NonNegative
    power_w: Optional[NonNegative]
    temperature_c: Optional[float]
    clock_synchronised: bool = False
    age_s: Optional[NonNegative] = None
    pain_expression_mean: Optional[NonNegative] = None  # None if the patient's face could not be scored.
    pain_expression_peak: Optional[NonNegative] = None
    yawn_count: Optional[Annotated[int, msgspec.Meta(ge=0, le=1_000_000)]] = None  # None without action units.


class Context(StrictStruct, frozen=True, omit_defaults=True):
    """A robot's location and monitoring mode. As an update, a field that is None stays unchanged."""

    camera: Optional[Name] = None  # None for all.
    bed: Optional[Bed] = None
    driving: Optional[bool] = None
    paused: Optional[bool] = None
    region: Optional[Region] = None

    def __post_init__(self) -> None:
        check_region(self.region)


class ContextMessage(StrictStruct, frozen=True):
    """A context as it is published. A name may be a number, as in the TOML file."""

    camera: Union[Name, int, None] = None
    bed: Union[Bed, int, None] = None
    driving: Optional[bool] = None
    paused: Optional[bool] = None
    region: Optional[Region] = None
    at: Optional[Timestamp] = None  # When the command was issued.

    def to_context(self) -> Context:
        """Return the update. Raise ValueError or `msgspec.ValidationError` if a value is out of range."""
        values = msgspec.structs.asdict(self)
        del values["at"]
        values.update({key: str(values[key]) for key in ("camera", "bed") if values[key] is not None})
        return msgspec.convert(values, Context)
