"""The manifest: a JSON file beside each model file that describes its input, outputs and verification."""

import hashlib
from pathlib import Path
from typing import Dict, Literal, Optional, Tuple

import msgspec

from edgefer.errors import EngineError
from edgefer.metadata.labels import UNCERTAIN
from edgefer.utils.files import write_atomically
from edgefer.utils.serialization import StrictStruct, check_format_version, decode_format_version

FORMAT_VERSION = 2  # Version 2 only adds fields, whose defaults describe a version 1 model.
STRETCH_MIN_RANGE = 32  # Grey levels. Stretching a narrower range would only amplify its noise.
MAX_INPUT_SIZE = 2048
MAX_MEMORY_PLANES = 16
MEMORY_GAIN = 8  # A model multiplies its state, from -1 to 1, by this, so that it suits the logits' int8 scale.
OCCLUSION_OUTPUTS = ("expression_hidden", "eyes_hidden")  # The named outputs of a face checker.
EYES_CLOSED = "eyes_closed"

Task = Literal["classify", "find", "follow"]
Precision = Literal["fp32", "fp16", "int8"]
Layout = Literal["NCHW", "NHWC"]


class Framing(StrictStruct, frozen=True):
    """The upright crop around a face, in face sizes (the square root of its box's area)."""

    scale: float  # The crop's height.
    shift: float  # From the face's centre towards the chin.

    def __post_init__(self) -> None:
        if not (0.1 <= self.scale <= 10 and abs(self.shift) <= 1):
            raise ValueError(
                f"framing needs a scale from 0.1 to 10 and a shift from -1 to 1, got {self.scale} and {self.shift}"
            )


FER_FRAMING = Framing(scale=1.1, shift=-0.02)  # Matches the eye and mouth positions in FER2013's crops.


class Preprocessing(StrictStruct, frozen=True):
    """A model's input. Levels are scaled to 0-1, stretched to that range if `stretch`, then normalized."""

    width: int
    height: int
    colour: Literal["grey", "rgb", "bgr"]
    stretch: bool
    mean: Tuple[float, ...]
    std: Tuple[float, ...]
    framing: Optional[Framing]  # None for a model whose input is a full frame.
    texture: Optional[Literal["square", "circular"]] = None  # Adds an LBP plane of this kind, and a HOG plane.
    memory: int = 0  # The number of planes for the state that a streaming model returned for an earlier frame.
    centre_stretch: bool = False  # Limits the stretch to levels near those of the central third, for backlit heads.

    def __post_init__(self) -> None:
        if not (1 <= self.width <= MAX_INPUT_SIZE and 1 <= self.height <= MAX_INPUT_SIZE):
            raise ValueError(f"width and height must be from 1 to {MAX_INPUT_SIZE}, got {self.width}x{self.height}")
        if not len(self.mean) == len(self.std) == self.channels or not all(std > 0 for std in self.std):
            raise ValueError(
                f"{self.colour} input needs {self.channels} of mean and of std, with std above 0, "
                f"got mean {self.mean} and std {self.std}"
            )
        if not 0 <= self.memory <= MAX_MEMORY_PLANES:
            raise ValueError(f"memory must be from 0 to {MAX_MEMORY_PLANES} planes, got {self.memory}")
        if self.texture and min(self.width, self.height) < 2:
            raise ValueError(f"texture needs at least 2x2 pixels, got {self.width}x{self.height}")
        if self.centre_stretch and not (self.stretch and self.colour == "grey"):
            raise ValueError("centre_stretch requires stretch and grey input")

    @property
    def channels(self) -> int:
        """The number of colour channels."""
        return 1 if self.colour == "grey" else 3

    @property
    def planes(self) -> int:
        """The number of input planes: colour, then texture, then state."""
        return self.channels + 2 * bool(self.texture) + self.memory

    @property
    def memory_size(self) -> int:
        """The number of values in the state planes."""
        return self.memory * self.width * self.height

    def get_shape(self, layout: Layout, batch: int = 1) -> Tuple[int, int, int, int]:
        """Return the shape of an input tensor with `layout` and `batch` samples."""
        if layout == "NCHW":
            return batch, self.planes, self.height, self.width
        return batch, self.height, self.width, self.planes


class ModelSpec(StrictStruct, frozen=True):
    """The properties of a model that are independent of its file format.

    A classifier's output vector holds one score per label, one per name in `sigmoid_outputs`, then its state.
    A follower's holds one cell, then one logit per name in `named_outputs`.
    """

    name: str
    task: Task
    input: Preprocessing
    labels: Tuple[str, ...]
    scores: Literal["logits", "probabilities"]
    eyes_closed: bool  # Whether a score for closed eyes follows the labels' scores.
    named_outputs: Tuple[str, ...] = ()  # Further independent scores, such as the action unit "AU04".

    def __post_init__(self) -> None:
        if not self.labels or len(set(self.labels)) < len(self.labels) or {UNCERTAIN, ""} & set(self.labels):
            raise ValueError(
                f"labels must be present, distinct, and neither empty nor '{UNCERTAIN}', got {self.labels}"
            )
        if self.task != "find" and self.input.framing is None:
            raise ValueError(f"the task '{self.task}' needs a framing for its face crops")
        names = self.named_outputs
        if names and self.task == "find":
            raise ValueError("named_outputs must be empty for the task 'find'")
        if len(set(names)) < len(names) or {EYES_CLOSED, "", *self.labels} & set(names):
            raise ValueError(
                f"named_outputs must be distinct, non-empty, and neither labels nor '{EYES_CLOSED}', got {names}"
            )

    @property
    def sigmoid_outputs(self) -> Tuple[str, ...]:
        """The names of the independent scores that follow the labels' scores, in output order."""
        return (EYES_CLOSED, *self.named_outputs) if self.eyes_closed else self.named_outputs

    @property
    def output_indices(self) -> Dict[str, int]:
        """The index in the output vector of each name in `sigmoid_outputs`."""
        return {name: index for index, name in enumerate(self.sigmoid_outputs, len(self.labels))}

    @property
    def outputs(self) -> int:
        """The number of scores in a classifier's output vector, excluding its state."""
        return len(self.labels) + len(self.sigmoid_outputs)


class Verification(StrictStruct, frozen=True):
    """The result of comparing a model file with its source at export."""

    status: Literal["verified", "unverified"]
    detail: str
    samples: int = 0
    relative_error: Optional[float] = None
    agreement: Optional[float] = None
    accuracy_change: Optional[float] = None
    named_output_error: Optional[float] = None  # The largest root-mean-square error of a named output, from 0 to 1.


Ranges = Dict[str, Tuple[float, float]]  # The minimum and maximum of each activation tensor, by name.


class Manifest(StrictStruct, frozen=True):
    """Describes the one model file whose hash is `sha256`."""

    format_version: int
    sha256: str
    model: ModelSpec
    layout: Layout
    precision: Precision
    verification: Verification
    built_with: Dict[str, str]
    rebuild: str  # The command that rebuilds the file.
    probe: Tuple[float, ...]  # The first outputs for a fixed pattern, which `edgefer doctor` compares with its own.
    dla_core: Optional[int] = None
    # Activation ranges measured on real faces, so that int8 export needs no data.
    ranges: Ranges = msgspec.field(default_factory=dict)


def get_manifest_path(artifact: Path) -> Path:
    """Return the path of the manifest for the model file `artifact`."""
    return artifact.with_name(artifact.name + ".json")


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def load_manifest(artifact: Path) -> Manifest:
    """Return the manifest of `artifact`. Raise `EngineError` if it is missing, invalid, newer or for another file."""
    path = get_manifest_path(artifact)
    remedy = "Copy both files again, or rebuild them with `edgefer export`."
    try:
        digest = hash_file(artifact)
        content = path.read_bytes()
        check_format_version(path, decode_format_version(content), FORMAT_VERSION, error_type=EngineError)
        manifest = msgspec.json.decode(content, type=Manifest)
    except OSError as error:
        raise EngineError(
            f"Cannot read {error.filename}: {error.strerror}. A model needs its manifest beside it. {remedy}"
        ) from None
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise EngineError(f"{path} is not a valid manifest: {error}. {remedy}") from None
    if manifest.sha256 != digest:
        raise EngineError(
            f"{artifact} is corrupt or modified: its SHA-256 differs from the one in {path.name}. {remedy}"
        )
    return manifest


def save_manifest(artifact: Path, manifest: Manifest) -> None:
    """Write `manifest` atomically beside `artifact`."""
    with write_atomically(get_manifest_path(artifact)) as temporary_path:
        temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
