"""Loads labelled face crops for a classifier, from any supported layout."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from edgefer.capture.factory import open_file_source
from edgefer.datasets import fer2013
from edgefer.datasets.annotations import Entry, Listing, Split, list_entries
from edgefer.datasets.blendshapes import create_unknown_action_units
from edgefer.errors import InputError, SourceError
from edgefer.kernels import Image, SamplingRegion, get_face_region
from edgefer.kernels.sampler import render_region
from edgefer.metadata.labels import normalize_label
from edgefer.metadata.manifest import Preprocessing
from edgefer.vision.classifier import get_fer_crop_region
from edgefer.vision.detector import Detector, open_bundled_detector

logger = logging.getLogger(__name__)

VIDEO_SAMPLING_FPS = 10
SINGLE_VOTE_WEIGHT = 0.3  # A single vote is often a labelling error.
MIN_FACE_FRACTION = 1 / 12  # Of the image's shorter dimension. A smaller face is assumed not to be its subject.
MAX_FACELESS_FRACTION = 0.5
PER_FACE_FIELDS = ("images", "soft_labels", "ground_truth", "eye_closure", "action_units", "subjects", "names")


@dataclass(frozen=True)
class FaceSet:
    """Face crops and their annotations, as parallel arrays. Indexing with an array selects rows."""

    layout: str
    is_fer_framed: bool  # Whether the crops are FER2013's own, rather than at the model's size and framing.
    images: np.ndarray  # An object array of uint8 grey or BGR crops, whose sizes may differ.
    soft_labels: np.ndarray  # (n, label_count). A row sums to less than 1 if some votes were for other classes.
    ground_truth: np.ndarray  # The label's index, or -1 if no label has a majority.
    eye_closure: np.ndarray  # NaN if unknown.
    action_units: np.ndarray  # (n, len(ACTION_UNITS)), NaN if unknown.
    subjects: np.ndarray
    names: np.ndarray

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: np.ndarray) -> FaceSet:
        return replace(self, **{field: getattr(self, field)[rows] for field in PER_FACE_FIELDS})


def create_object_array(crops: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Return a one-dimensional array whose elements are `crops`, even if their shapes are equal."""
    images = np.empty(len(crops), object)
    for index, crop in enumerate(crops):
        images[index] = crop
    return images


def concatenate_face_sets(face_sets: Sequence[FaceSet]) -> FaceSet:
    """Return all faces in `face_sets`, with the first set's `layout` and `is_fer_framed`."""
    arrays = {field: np.concatenate([getattr(faces, field) for faces in face_sets]) for field in PER_FACE_FIELDS}
    return FaceSet(layout=face_sets[0].layout, is_fer_framed=face_sets[0].is_fer_framed, **arrays)


def find_fer_directory(path: Path) -> Path | None:
    """Return the directory of the FER2013 files that `path` names, or None if it names another data set."""
    directory = path.parent if path.name in (fer2013.PIXELS_FILE, fer2013.VOTES_FILE) else path
    return directory if (directory / fer2013.PIXELS_FILE).is_file() else None


def list_labels(paths: Sequence[Path]) -> tuple[str, ...]:
    """Return the labels in the training data at `paths`: FER+'s in its order, then the others alphabetically."""
    labels: set[str] = set()
    for path in paths:
        if directory := find_fer_directory(path):
            labels.update(fer2013.list_labels(directory))
        else:
            labels.update(entry.label for entry in list_entries(path, "training").entries)
    return (*(label for label in fer2013.LABELS if label in labels), *sorted(labels - set(fer2013.LABELS)))


def load_fer_faces(directory: Path, split: Split, labels: list[str]) -> FaceSet:
    """Load `split` of FER2013, without the faces whose majority label is missing from `labels`."""
    usage = "training" if split == "training" else "publictest"
    fer = fer2013.load_fer2013(directory).get(usage)
    if fer is None:
        raise InputError(
            f"{directory / fer2013.PIXELS_FILE} has no rows whose Usage is {usage}. Use the published file."
        )
    votes = np.where(fer.votes == 1, SINGLE_VOTE_WEIGHT, fer.votes)
    vote_fractions = votes / votes.sum(1, keepdims=True).clip(1)
    label_mapping = np.array([[fer_label == label for label in labels] for fer_label in fer2013.LABELS], np.float32)
    # The last element maps a majority label of -1 to -1.
    label_indices = np.array([*(labels.index(label) if label in labels else -1 for label in fer2013.LABELS), -1])
    majority_labels = fer.get_majority_labels()
    names = np.array([f"{usage} row {row + 1}" for row in range(len(fer))])
    faces = FaceSet(
        layout="FER+" if (directory / fer2013.VOTES_FILE).exists() else "FER2013",
        is_fer_framed=True,
        images=create_object_array(fer.images),
        soft_labels=vote_fractions[:, : len(fer2013.LABELS)] @ label_mapping,
        ground_truth=label_indices[majority_labels],
        eye_closure=fer.eye_closure,
        action_units=fer.action_units,
        subjects=names,
        names=names,
    )
    return faces[(majority_labels < 0) | (faces.ground_truth >= 0)]


def read_images(path: Path, is_color: bool, origin: str) -> Iterator[tuple[str, Image]]:
    """Yield the name and pixels of the image at `path`, or of its video's frames at `VIDEO_SAMPLING_FPS`.

    Raise `InputError`, prefixed with `origin`, if the file is unreadable.
    """
    last_sample_index = -1
    try:
        for frame in open_file_source(path, is_color).read_frames():
            sample_index = int(frame.time_s * VIDEO_SAMPLING_FPS + 0.01)
            if sample_index > last_sample_index:
                last_sample_index = sample_index
                yield (str(path) if frame.file else f"{path} at {frame.time_s:.1f} s"), frame.image
    except SourceError as error:
        raise InputError(f"{origin}: {error}") from None


def find_subject_region(image: Image, spec: Preprocessing, detector: Detector | None) -> SamplingRegion | None:
    """Return the aligned region of the largest face in `image`, or None. Without `detector`, `image` is the crop."""
    if not detector:
        return get_fer_crop_region(spec, image)
    faces = detector.search(image, MIN_FACE_FRACTION * min(image.width, image.height))
    face = max(faces, key=lambda face: face.size, default=None)
    return face and get_face_region(spec, face.x, face.y, face.size, face.angle)


def select_entries(listing: Listing, labels: list[str]) -> list[Entry]:
    """Return the entries that have one of `labels`. Raise `InputError` for another label that may be a typing error."""
    for entry in listing.entries:
        if entry.label not in labels and not listing.has_fixed_labels:
            raise InputError(
                f"{entry.origin}: the label '{entry.label}' is not one of {', '.join(labels)}. Correct it."
            )
    return [entry for entry in listing.entries if entry.label in labels]


def report_faceless_images(names: list[str], image_count: int) -> None:
    """Log a warning about the images `names`, or raise `InputError` if they exceed `MAX_FACELESS_FRACTION`."""
    message = f"No face was found in {len(names)} of {image_count} images, such as {', '.join(names[:3])}."
    if len(names) > MAX_FACELESS_FRACTION * image_count:
        raise InputError(f"{message} If they are tight crops already, pass --cropped.")
    logger.warning(f"{message} They are skipped.")


def load_listed_faces(listing: Listing, labels: list[str], spec: Preprocessing, is_cropped: bool) -> FaceSet:
    """Crop the faces of `listing` to `spec`. With `is_cropped`, each image is a face already."""
    is_color = spec.colour != "grey"
    entries = select_entries(listing, labels)
    crops = []
    crop_entries = []
    crop_names = []
    faceless_names = []
    with open_bundled_detector() as detector:
        for entry in tqdm(entries, "Finding faces", disable=None, leave=False):
            for name, image in read_images(entry.path, is_color, entry.origin):
                region = find_subject_region(image, spec, None if is_cropped else detector)
                if region is None:
                    faceless_names.append(name)
                    continue
                crops.append(render_region(image, region, spec.width, spec.height, is_color))
                crop_entries.append(entry)
                crop_names.append(name)
    if faceless_names:
        report_faceless_images(faceless_names, len(crops) + len(faceless_names))
    if not crops:
        raise InputError(f"The {listing.layout} data has none of the classes {', '.join(labels)}. Use other data.")
    ground_truth = np.array([labels.index(entry.label) for entry in crop_entries])
    return FaceSet(
        layout=listing.layout,
        is_fer_framed=False,
        images=create_object_array(crops),
        soft_labels=np.eye(len(labels), dtype=np.float32)[ground_truth],
        ground_truth=ground_truth,
        eye_closure=np.full(len(crops), np.nan),
        action_units=create_unknown_action_units(len(crops)),
        subjects=np.array([entry.subject for entry in crop_entries]),
        names=np.array(crop_names),
    )


def load_faces(path: Path, split: Split, labels: Sequence[str], spec: Preprocessing, is_cropped: bool) -> FaceSet:
    """Load `split` of the data set at `path`, or all of it if it is not split, as crops for the input `spec`.

    With `is_cropped`, each image is already a face crop. Raise `InputError` for an unreadable file or unknown label.
    """
    normalized_labels = [normalize_label(label) for label in labels]
    if directory := find_fer_directory(path):
        return load_fer_faces(directory, split, normalized_labels)
    return load_listed_faces(list_entries(path, split), normalized_labels, spec, is_cropped)
