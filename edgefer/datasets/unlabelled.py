"""Loads faces without expression labels, for a teacher to label."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Generator, Sequence

import numpy as np
from tqdm import tqdm

from edgefer.capture.images import list_files
from edgefer.datasets.annotations import MEDIA_SUFFIXES
from edgefer.datasets.blendshapes import ACTION_UNITS, read_blendshapes
from edgefer.datasets.faces import FaceSet, create_object_array, read_images
from edgefer.datasets.wider_face import get_split
from edgefer.errors import InputError
from edgefer.kernels import get_face_region
from edgefer.kernels.geometry import measure_face
from edgefer.kernels.sampler import render_region
from edgefer.metadata.manifest import Preprocessing
from edgefer.utils.processes import map_in_processes
from edgefer.vision.classifier import MIN_EYE_SPAN
from edgefer.vision.detector import open_bundled_detector

BLENDSHAPES_FILE = "blendshapes.csv"
MIN_FACE_SIZE_PX = 30
MIN_FILES_PER_PROCESS = 200  # With fewer, a process's start-up time exceeds the time that it saves.
UNKNOWN_BLENDSHAPES = np.full(1 + len(ACTION_UNITS), np.nan, np.float32)


def crop_faces(spec: Preprocessing, paths: Sequence[Path]) -> Generator[list[np.ndarray], None, None]:
    """For each of `paths`, yield the crops of its faces that are large and frontal enough to classify."""
    is_color = spec.colour != "grey"
    with open_bundled_detector() as detector:
        for path in paths:
            crops = []
            for _, image in read_images(path, is_color, origin="--unlabelled"):
                for face in detector.search(image, MIN_FACE_SIZE_PX):
                    eye_span = measure_face(face, image.width, image.height).eye_span
                    if face.size >= MIN_FACE_SIZE_PX and eye_span >= MIN_EYE_SPAN:
                        region = get_face_region(spec, face.x, face.y, face.size, face.angle)
                        crops.append(render_region(image, region, spec.width, spec.height, is_color))
            yield crops


def list_training_files(directory: Path) -> dict[Path, np.ndarray]:
    """Return each file's blendshape values. With a `BLENDSHAPES_FILE`, only its files outside the test split."""
    if not (directory / BLENDSHAPES_FILE).is_file():
        return dict.fromkeys(list_files(directory, MEDIA_SUFFIXES), UNKNOWN_BLENDSHAPES)
    rows = read_blendshapes(directory / BLENDSHAPES_FILE, "path")
    return {directory / name: values for name, values in rows.items() if get_split(name) != "test"}


def load_unlabelled(directories: Sequence[Path], label_count: int, spec: Preprocessing, process_count: int) -> FaceSet:
    """Crop the faces in the images and videos under `directories`, in up to `process_count` processes.

    Their `soft_labels` are `label_count` zeros. Raise `InputError` if a file is unreadable or no face is found.
    """
    files = {path: values for directory in directories for path, values in list_training_files(directory).items()}
    process_count = min(process_count, len(files) // MIN_FILES_PER_PROCESS + 1)
    crops: list[np.ndarray] = []
    blendshape_rows = []
    with closing(map_in_processes(partial(crop_faces, spec), list(files), process_count)) as results:
        progress = tqdm(results, "Finding unlabelled faces", len(files), disable=None, leave=False)
        for values, file_crops in zip(files.values(), progress):
            crops += file_crops
            # A file's row does not identify which of several faces it describes.
            blendshape_rows += [values if len(file_crops) == 1 else UNKNOWN_BLENDSHAPES] * len(file_crops)
    if not crops:
        raise InputError(f"No face was found in {', '.join(map(str, directories))}. Use images or videos of faces.")
    blendshapes = np.array(blendshape_rows)
    names = np.array([f"unlabelled face {index}" for index in range(len(crops))])
    return FaceSet(
        layout="unlabelled",
        is_fer_framed=False,
        images=create_object_array(crops),
        soft_labels=np.zeros((len(crops), label_count), np.float32),
        ground_truth=np.full(len(crops), -1),
        eye_closure=blendshapes[:, 0],
        action_units=blendshapes[:, 1:],
        subjects=names,
        names=names,
    )
