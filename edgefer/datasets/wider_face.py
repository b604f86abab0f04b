"""Photos with face boxes and landmarks, in the layout of RetinaFace's WIDER FACE labels."""

from __future__ import annotations

import csv
import zlib
from dataclasses import dataclass
from fnmatch import filter as match_names
from pathlib import Path

import numpy as np

from edgefer.capture.images import list_images, read_image
from edgefer.datasets.fer2013 import load_fer2013
from edgefer.errors import InputError

FACE_SCORE = 0.7  # A label under this marks a region that is neither face nor background.
LABEL_VALUES = 20
LABELS_FILE = "label.txt"
ATTRIBUTES_FILE = "attributes.csv"
ATTRIBUTES = ("expression_hidden", "eyes_hidden", "not_human")
UNKNOWN = -1.0


@dataclass(frozen=True)
class Photo:
    """A grey image and its labelled faces. Coordinates are in pixels."""

    name: str
    pixels: np.ndarray  # (height, width) uint8
    labels: np.ndarray  # (faces, LABEL_VALUES), as in label.txt
    attributes: np.ndarray  # (faces, len(ATTRIBUTES)): 0, 1 or UNKNOWN


class ImageSet:
    """The images of `directory`, by name: files under images/ or the directory itself, or FER2013 Training rows."""

    def __init__(self, directory: Path) -> None:
        self.root = directory / "images" if (directory / "images").is_dir() else directory
        self.fer_images: dict[str, np.ndarray] = {}
        if (directory / "fer2013.csv").is_file():
            images = load_fer2013(directory)["training"].images
            self.fer_images = {str(index): pixels for index, pixels in enumerate(images)}

    def list_names(self) -> list[str]:
        """Return the name of every image."""
        return list(self.fer_images) or [path.relative_to(self.root).as_posix() for path in list_images(self.root)]

    def read_pixels(self, name: str) -> np.ndarray:
        """Return the image `name` as a (height, width) uint8 array."""
        if name in self.fer_images:
            return self.fer_images[name]
        return np.asarray(read_image(self.root / name, colour=False).planes[0])


def get_split(name: str) -> str:
    """Return the split of the photo `name`. It depends only on the name, so adding photos moves none."""
    bucket = zlib.crc32(name.encode()) % 100
    return "test" if bucket < 10 else "validation" if bucket < 16 else "training"


def read_labels(path: Path) -> dict[str, list[list[float]]]:
    """Return the label rows of each photo in the file `path`. Raises InputError for a malformed line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Give a directory with label.txt and images/.") from None
    labels: dict[str, list[list[float]]] = {}
    faces = None
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if line.startswith("#"):
            faces = labels.setdefault(line[1:].strip(), [])
        elif line:
            try:
                values = [float(field) for field in line.split()]
            except ValueError:
                values = []
            if faces is None or len(values) != LABEL_VALUES or not min(values[2:4]) > 0:
                raise InputError(
                    f"{path}, line {line_number} is not a face label. Under a '# photo' line, write x, y, width, "
                    "height, five times 'x y 0' and a score."
                )
            faces.append(values)
    return labels


def read_attributes(path: Path, face_counts: dict[str, int]) -> dict[str, np.ndarray]:
    """Return each photo's attributes. They are 0 unless a row of the optional CSV file `path` sets them.

    A row has a photo name or a pattern with `*`, a face index or nothing for all faces, and each of ATTRIBUTES as
    0, 1 or nothing for unknown. Later rows override earlier ones.
    """
    attributes = {name: np.zeros((count, len(ATTRIBUTES)), np.float32) for name, count in face_counts.items()}
    if not path.exists():
        return attributes
    values = {"0": 0.0, "1": 1.0, "": UNKNOWN}
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        for line_number, row in enumerate(csv.DictReader(file), 2):
            try:
                faces = int(row["face"]) if row["face"] else slice(None)
                for name in match_names(attributes, row["path"]) if "*" in row["path"] else [row["path"]]:
                    attributes[name][faces] = [values[row[key]] for key in ATTRIBUTES]
            except (KeyError, ValueError, IndexError, TypeError):
                raise InputError(
                    f"{path}, line {line_number} is invalid. Its columns must be path and face, which name a face in "
                    f"{LABELS_FILE}, then {', '.join(ATTRIBUTES)}, each 0, 1 or empty."
                ) from None
    return attributes


def load_photos(directory: Path, splits: tuple[str, ...]) -> dict[str, list[Photo]]:
    """Return the photos of `directory` that belong to each of `splits`."""
    labels = read_labels(directory / LABELS_FILE)
    attributes = read_attributes(directory / ATTRIBUTES_FILE, {name: len(faces) for name, faces in labels.items()})
    images = ImageSet(directory)
    photos: dict[str, list[Photo]] = {split: [] for split in splits}
    for name, faces in labels.items():
        if (split := get_split(name)) in photos:
            rows = np.array(faces, np.float32).reshape(-1, LABEL_VALUES)
            photos[split].append(Photo(name, images.read_pixels(name), rows, attributes[name]))
    return photos
