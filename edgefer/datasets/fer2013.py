"""FER2013's images, with their FER+ votes and model-labelled eye closure and action units."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgefer.datasets.blendshapes import create_unknown_action_units, read_blendshapes
from edgefer.datasets.csv_reader import read_table
from edgefer.errors import InputError

PIXELS_FILE = "fer2013.csv"
VOTES_FILE = "fer2013new.csv"
EYE_CLOSURE_FILE = "fer2013cues.csv"
BLENDSHAPES_FILE = "fer2013blendshapes.csv"
LABELS = ("neutral", "happy", "surprise", "sad", "angry", "disgust", "fear", "contempt")
ORIGINAL_LABELS = dict(zip("0123456", ("angry", "disgust", "fear", "happy", "sad", "surprise", "neutral")))
VOTE_COLUMNS = ("neutral", "happiness", "surprise", "sadness", "anger", "disgust", "fear", "contempt", "unknown", "nf")
SPLITS = ("training", "publictest", "privatetest")
IMAGE_SIZE = 48
VOTER_COUNT = 10
MAX_VOTES = 100


@dataclass(frozen=True)
class FerSplit:
    """The faces of one split. Indexing with an array selects rows."""

    images: np.ndarray  # (n, 48, 48) uint8
    votes: np.ndarray  # (n, 10): LABELS, then unknown and not-a-face
    eye_closure: np.ndarray  # (n,): the more open eye's closure, NaN if unknown
    action_units: np.ndarray  # (n, len(ACTION_UNITS)), NaN if unknown

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: np.ndarray) -> FerSplit:
        return FerSplit(
            images=self.images[rows],
            votes=self.votes[rows],
            eye_closure=self.eye_closure[rows],
            action_units=self.action_units[rows],
        )

    def get_majority_labels(self) -> np.ndarray:
        """Return each face's index in `LABELS`, or -1 if no label has a majority."""
        return compute_majority_labels(self.votes)


def compute_majority_labels(votes: np.ndarray) -> np.ndarray:
    """Apply FER+'s rule: drop single votes, then require over half of the rest for one of `LABELS`, else give -1."""
    votes = np.where(votes > 1, votes, 0)
    top_indices = votes.argmax(1)
    has_majority = (2 * votes.max(1) > votes.sum(1)) & (top_indices < len(LABELS))
    labels: np.ndarray = np.where(has_majority, top_indices, -1)
    return labels


def parse_face(cells: list[str]) -> tuple[str, np.ndarray]:
    """Return a row's split name and image. Raise `ValueError` if either is invalid."""
    usage, pixel_text = cells
    pixels = np.loadtxt([pixel_text or "0"], np.uint8, comments=None, ndmin=1)
    if len(pixels) != IMAGE_SIZE * IMAGE_SIZE:
        raise ValueError(f"expected {IMAGE_SIZE * IMAGE_SIZE} pixels, got {len(pixels)} pixels")
    if usage.lower() not in SPLITS:
        raise ValueError(f"Usage must be Training, PublicTest or PrivateTest, got '{usage}'")
    return usage.lower(), pixels.reshape(IMAGE_SIZE, IMAGE_SIZE)


def parse_votes(cells: list[str]) -> list[float]:
    """Return a row's vote counts. Raise `ValueError` if one is out of range."""
    votes = [float(cell.replace(",", ".")) for cell in cells]
    if not all(0 <= count <= MAX_VOTES for count in votes):
        raise ValueError(f"votes must be from 0 to {MAX_VOTES}, got {votes}")
    return votes


def parse_eye_closure(cells: list[str]) -> float:
    """Return the closure of the more open eye, or NaN. Raise `ValueError` if one is out of range."""
    closures = np.array([float(cell.replace(",", ".") or "nan") for cell in cells])
    if ((closures < 0) | (closures > 1)).any():
        raise ValueError(f"eye closure must be empty or from 0 to 1, got {closures.tolist()}")
    return float(closures.min())


def parse_original_label(cells: list[str]) -> list[float]:
    """Return unanimous votes for FER2013's original label."""
    (emotion,) = cells
    if emotion not in ORIGINAL_LABELS:
        raise ValueError(f"emotion must be from 0 to 6, got '{emotion}'")
    votes = [0.0] * len(VOTE_COLUMNS)
    votes[LABELS.index(ORIGINAL_LABELS[emotion])] = VOTER_COUNT
    return votes


def read_votes(directory: Path) -> np.ndarray:
    """Return the FER+ votes in `directory` if it has them, otherwise unanimous votes for the original labels."""
    if (directory / VOTES_FILE).exists():
        rows = read_table(directory / VOTES_FILE, VOTE_COLUMNS, parse_votes)
    else:
        rows = read_table(directory / PIXELS_FILE, ("emotion",), parse_original_label)
    return np.array(list(rows.values()), np.float32).reshape(-1, len(VOTE_COLUMNS))


def list_labels(directory: Path) -> list[str]:
    """Return the labels that at least one face in `directory` has."""
    if not (directory / VOTES_FILE).exists():
        return list(ORIGINAL_LABELS.values())
    return [LABELS[index] for index in np.unique(compute_majority_labels(read_votes(directory))) if index >= 0]


def read_eye_closure(path: Path, face_count: int) -> np.ndarray:
    """Return each face's eye closure from `path`, or NaN for `face_count` faces if the file is missing."""
    if not path.exists():
        return np.full(face_count, np.nan, np.float32)
    rows = read_table(path, ("eye0_closed", "eye1_closed"), parse_eye_closure, keep_empty_rows=True)
    return np.array(list(rows.values()), np.float32)


def read_action_units(path: Path, face_count: int) -> np.ndarray:
    """Return the action units of `face_count` faces from `path`. Unknown values are NaN."""
    action_units = create_unknown_action_units(face_count)
    if not path.exists():
        return action_units
    for row, values in read_blendshapes(path, "row").items():
        if not (row.isdecimal() and int(row) < face_count):
            raise InputError(f"{path}: row must be a row of {PIXELS_FILE} from 0 to {face_count - 1}, got '{row}'.")
        action_units[int(row)] = values[1:]
    return action_units


def load_fer2013(directory: Path) -> dict[str, FerSplit]:
    """Return each of `SPLITS` that `directory` holds. Only `PIXELS_FILE` is required. Raise `InputError` if invalid."""
    rows = list(read_table(directory / PIXELS_FILE, ("usage", "pixels"), parse_face).values())
    votes = read_votes(directory)
    eye_closure = read_eye_closure(directory / EYE_CLOSURE_FILE, len(rows))
    if not 0 < len(rows) == len(votes) == len(eye_closure):
        raise InputError(
            f"{directory}: {PIXELS_FILE}, {VOTES_FILE} and {EYE_CLOSURE_FILE} have {len(rows)}, {len(votes)} and "
            f"{len(eye_closure)} rows. Use files whose rows align."
        )
    usages = np.array([usage for usage, _ in rows])
    faces = FerSplit(
        images=np.stack([image for _, image in rows]),
        votes=votes,
        eye_closure=eye_closure,
        action_units=read_action_units(directory / BLENDSHAPES_FILE, len(rows)),
    )
    return {str(usage): faces[usages == usage] for usage in np.unique(usages)}
