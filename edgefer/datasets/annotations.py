"""Lists the labelled files of a data set, in each supported layout."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from edgefer.capture.base import IMAGE_SUFFIXES
from edgefer.capture.images import list_files
from edgefer.datasets.csv_reader import read_table
from edgefer.errors import InputError
from edgefer.metadata.labels import normalize_label

Split = Literal["training", "test"]

VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".avi", ".webm", ".m4v", ".mpg", ".wmv")
MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
SPLIT_DIRECTORIES = {"training": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
RAF_LABELS_FILE = Path("EmoLabel", "list_patition_label.txt")  # The data set's own spelling.
RAF_LABELS = dict(zip("1234567", ("surprise", "fear", "disgust", "happy", "sad", "angry", "neutral")))
AFFECTNET_LABELS = dict(
    zip("01234567", ("neutral", "happy", "sad", "surprise", "fear", "disgust", "angry", "contempt"))
)


class Entry(NamedTuple):
    """One labelled image or video."""

    path: Path
    label: str
    subject: str  # The person's ID if known, otherwise the file's path.
    origin: str  # The location of the label, for error messages.


class Listing(NamedTuple):
    """The entries of one split of a data set."""

    layout: str
    entries: list[Entry]
    has_fixed_labels: bool  # If so, a label that the model lacks is skipped, since it cannot be a typing error.


def parse_csv_entry(cells: list[str]) -> list[str]:
    """Return `cells`. Raise `ValueError` if one is empty."""
    if not all(cells):
        raise ValueError("path, label and subject must not be empty")
    return cells


def list_csv_entries(csv_path: Path) -> Listing:
    """Return the entries of a CSV file with path, label and optional subject columns."""
    entries = []
    rows = read_table(csv_path, ("path", "label"), parse_csv_entry, optional_columns=("subject",))
    for line_number, (name, label, *subjects) in rows.items():
        path = csv_path.parent / name.replace("\\", "/")
        subject = subjects[0].casefold() if subjects else str(path)
        origin = f"{csv_path}, line {line_number}"
        entries.append(Entry(path=path, label=normalize_label(label), subject=subject, origin=origin))
    return Listing(layout="a CSV list", entries=entries, has_fixed_labels=False)


def find_split_directory(root: Path, split: Split) -> Path:
    """Return the subdirectory of `root` for `split`, or `root` if it has no split's subdirectory."""
    directories = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    for name in SPLIT_DIRECTORIES[split]:
        if name in directories:
            return directories[name]
    if any(name in directories for names in SPLIT_DIRECTORIES.values() for name in names):
        raise InputError(f"{root} is split, but has no {SPLIT_DIRECTORIES[split][0]}/ directory. Add it.")
    return root


def list_class_directory_entries(root: Path) -> Listing:
    """List `root`/LABEL/FILE and `root`/LABEL/SUBJECT/FILE."""
    entries = []
    for path in list_files(root, MEDIA_SUFFIXES):
        label, *subpath = path.relative_to(root).parts
        if not subpath:
            raise InputError(f"{path} has no label. Move it into a directory named after its class.")
        subject = subpath[0].casefold() if len(subpath) > 1 else str(path)
        entries.append(Entry(path=path, label=normalize_label(label), subject=subject, origin=str(root / label)))
    return Listing(layout="class folders", entries=entries, has_fixed_labels=False)


def list_raf_db_entries(root: Path, split: Split) -> Listing:
    """Return the entries of `split` in the RAF-DB directory `root`."""
    labels_path = root / RAF_LABELS_FILE
    prefix = "train" if split == "training" else "test"
    entries = []
    for line_number, line in enumerate(labels_path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
        name, _, class_id = line.strip().partition(" ")
        origin = f"{labels_path}, line {line_number}"
        if name and class_id.strip() not in RAF_LABELS:
            raise InputError(f"{origin}: the class must be from 1 to 7, got '{class_id}'.")
        if name.startswith(prefix):
            path = root / "Image" / "original" / name
            if not path.exists():
                path = root / "Image" / "aligned" / name.replace(".jpg", "_aligned.jpg")
            entries.append(Entry(path=path, label=RAF_LABELS[class_id.strip()], subject=str(path), origin=origin))
    return Listing(layout="RAF-DB", entries=entries, has_fixed_labels=True)


def list_affectnet_entries(root: Path, split: Split) -> Listing:
    """Return the entries of `split` in the AffectNet directory `root`."""
    directory = root / ("train_set" if split == "training" else "val_set")
    entries = []
    for label_path in sorted((directory / "annotations").glob("*_exp.npy")):
        try:
            label = AFFECTNET_LABELS[str(np.load(label_path).item())]
        except (KeyError, ValueError, EOFError):
            raise InputError(f"{label_path} does not hold a class from 0 to 7. Unpack the data set again.") from None
        path = directory / "images" / label_path.name.replace("_exp.npy", ".jpg")
        entries.append(Entry(path=path, label=label, subject=str(path), origin=str(label_path)))
    return Listing(layout="AffectNet", entries=entries, has_fixed_labels=True)


def list_entries(path: Path, split: Split) -> Listing:
    """Detect the layout of the data set at `path`, and list its `split`. Raise `InputError` if invalid or empty."""
    if not path.exists():
        raise InputError(f"There is no file or directory {path}. Check the path.")
    if path.is_file():
        listing = list_csv_entries(path)
    elif (path / RAF_LABELS_FILE).exists():
        listing = list_raf_db_entries(path, split)
    elif any(path.glob("*_set/annotations")):
        listing = list_affectnet_entries(path, split)
    else:
        listing = list_class_directory_entries(find_split_directory(path, split))
    if not listing.entries:
        raise InputError(
            f"{path}, read as {listing.layout}, has no {split} faces. See docs/training.md for the layouts."
        )
    return listing
