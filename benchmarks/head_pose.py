"""The error of `Face.head_pose` against the rigid pose of MediaPipe's face mesh, which is itself a model's estimate.

usage: head_pose.py DATA. DATA holds photos/ and portraits/. The constants in kernels/csrc/geometry.c were fitted to the
images at even indices of each directory, so this reads the odd ones; Pointing'04 shows the same 15 people in both.
"""

from __future__ import annotations

import importlib
import math
import sys
from pathlib import Path
from typing import Any, Iterable, Iterator

import cv2
import numpy as np
from common import get_shared_directory, print_table

from edgefer import Analyzer, HeadPose

MAX_IMAGE_COUNT = 250


def predict_meshes(analyzer: Analyzer, face_mesh: Any, paths: Iterable[Path]) -> Iterator[tuple[HeadPose, np.ndarray]]:
    """Yield the estimated pose and the centred 3D mesh (x right, y down, z away) of the largest face in each image."""
    teacher = face_mesh.MediaPipeTeacher()
    mesh_index = teacher.mesh_model.get_output_details()[0]["index"]
    for path in paths:
        image = cv2.imread(str(path))
        for face in analyzer.analyze(image)[:1]:
            x, y, width, height = face.box
            points, presence = teacher.predict_mesh(image, (x + width / 2, y + height / 2), 1.5 * height)
            crop_mesh = teacher.mesh_model.get_tensor(mesh_index).reshape(-1, 3)
            scale = points.var(0).sum() ** 0.5 / crop_mesh[:, :2].var(0).sum() ** 0.5
            mesh = np.column_stack([points, crop_mesh[:, 2] * scale])
            if presence > 0 and face.head_pose:
                yield face.head_pose, mesh - mesh.mean(0)


def fit_pose(mesh: np.ndarray, frontal_mesh: np.ndarray) -> HeadPose:
    """Decompose the least-squares rotation from `frontal_mesh` to `mesh` as yaw, then pitch, then roll."""
    left, _, right = np.linalg.svd(mesh.T @ frontal_mesh)
    rotation = left @ right
    yaw = math.atan2(rotation[2, 0], rotation[2, 2])
    pitch = math.asin(-rotation[2, 1])
    roll = math.atan2(-rotation[0, 1], rotation[1, 1])
    return HeadPose(*np.degrees([yaw, pitch, roll]))


def main() -> None:
    data_directory = Path(sys.argv[1])
    sys.path.append(str(get_shared_directory() / "teachers"))
    face_mesh = importlib.import_module("face_mesh")
    rows = []
    with Analyzer(min_face_px=60) as analyzer:
        portraits = predict_meshes(analyzer, face_mesh, sorted(data_directory.glob("portraits/neutral/*.jpg")))
        frontal_mesh = np.mean([mesh / np.linalg.norm(mesh) for _, mesh in portraits], 0)
        for name in ("pointing04", "lfw"):
            paths = sorted((data_directory / "photos" / "images" / name).glob("*.jpg"))[1::2]
            paths = paths[:: math.ceil(len(paths) / MAX_IMAGE_COUNT)]
            pairs = [(pose, fit_pose(mesh, frontal_mesh)) for pose, mesh in predict_meshes(analyzer, face_mesh, paths)]
            actual, expected = np.array(pairs).transpose(1, 2, 0)
            errors = np.abs(actual - expected).mean(1)
            correlations = (np.corrcoef(*angles)[0, 1] for angles in zip(actual, expected))
            rows.append(
                [
                    name,
                    len(pairs),
                    *(f"{error:.1f}; {correlation:.2f}" for error, correlation in zip(errors, correlations)),
                ]
            )
    print("Mean absolute difference in degrees; correlation.\n")
    print_table(["Data set", "Faces", *HeadPose._fields], rows)


if __name__ == "__main__":
    main()
