"""The tables of expressions.py on action units, pain expression and yawns. All targets are model-labelled."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Iterable, Sequence

import cv2
import numpy as np
from common import print_table

from edgefer import Analyzer, Face
from edgefer.datasets.blendshapes import ACTION_UNITS, read_blendshapes
from edgefer.datasets.fer2013 import LABELS, FerSplit
from edgefer.datasets.wider_face import get_split
from edgefer.service.config import Thresholds

THRESHOLDS = Thresholds()
PAIN_MIDPOINT = 0.5
RATE_HEADER = [
    "Found",
    "With a pain score",
    f"Pain over {PAIN_MIDPOINT}",
    f"Pain over {THRESHOLDS.pain_expression_raise}",
    f"Distress over {THRESHOLDS.distress_raise}",
    "The same, and not yawning",
    "Yawning",
]


def analyze_files(analyzer: Analyzer, paths: Iterable[Path]) -> list[Face | None]:
    """Return the largest face in each image, or None."""
    return [next(iter(analyzer.analyze(cv2.imread(str(path)))), None) for path in paths]


def compute_correlations(faces: Sequence[Face | None], targets: np.ndarray, names: Sequence[str]) -> list[str]:
    """Return the number of readable faces that have targets, then Pearson's r for each action unit in `names`."""
    pairs = [(face, row) for face, row in zip(faces, targets) if face and face.readable and np.isfinite(row).all()]
    cells = [str(len(pairs))]
    for name in names:
        column = list(ACTION_UNITS).index(name)
        correlation = np.corrcoef([(face.action_units[name], row[column]) for face, row in pairs], rowvar=False)[0, 1]
        cells.append(f"{correlation:.3f}")
    return cells


def compute_rates(results: Sequence[Face | None], distress_labels: Sequence[str]) -> list[str]:
    """Return the cells of RATE_HEADER. Rates are of the faces found; an unreadable face exceeds no threshold."""
    faces = [face for face in results if face]
    pain = np.array([face.pain_expression for face in faces], float)
    distress = np.array([face.readable * sum(face.probabilities[label] for label in distress_labels) for face in faces])
    is_yawning = np.array([face.yawning for face in faces], bool)
    is_distressed = distress >= THRESHOLDS.distress_raise
    conditions = (
        np.isfinite(pain),
        pain >= PAIN_MIDPOINT,
        pain >= THRESHOLDS.pain_expression_raise,
        is_distressed,
        is_distressed & ~is_yawning,
        is_yawning,
    )
    return [f"{len(faces)} of {len(results)}", *(f"{is_met.mean():.1%}" if faces else "n/a" for is_met in conditions)]


def print_facial_action_tables(
    analyzer: Analyzer, data_directory: Path, fer: FerSplit, fer_faces: Sequence[Face], limit: int | None
) -> None:
    """Print both tables. `fer_faces` are the results for `fer`; at most `limit` images of each other set are used."""
    with (data_directory / "fairface" / "people.csv").open(newline="") as file:
        people = [row for row in csv.DictReader(file) if get_split(row["path"]) == "test"][:limit]
    fairface = analyze_files(analyzer, (data_directory / "fairface" / row["path"] for row in people))

    if names := [name for name in analyzer.action_units if name in ACTION_UNITS]:
        blendshapes = read_blendshapes(data_directory / "fairface" / "blendshapes.csv", "path")
        targets = np.array([blendshapes[row["path"]][1:] for row in people])
        rows = [
            ["FER2013 PublicTest", *compute_correlations(fer_faces, fer.action_units, names)],
            ["FairFace, held out", *compute_correlations(fairface, targets, names)],
        ]
        print_table(["Correlation with the target", "Faces", *names], rows)

    patterns = {
        "Yawns": "yawns/*.jpg",
        "Closed eyes": "closed_eyes/*.jpg",
        "Portraits, neutral": "portraits/neutral/*.jpg",
        "Portraits, smiling": "portraits/happy/*.jpg",
    }
    groups = {
        name: analyze_files(analyzer, sorted(data_directory.glob(pattern))[:limit])
        for name, pattern in patterns.items()
    }
    for label in ("neutral", "happy", "surprise", "sad", "angry", "disgust"):
        groups[f"FER+ {label}"] = [
            fer_faces[index] for index in np.flatnonzero(fer.get_majority_labels() == LABELS.index(label))
        ]
    groups["FairFace, held out"] = fairface
    for column in ("age", "ethnicity", "sex"):
        for value in sorted({row[column] for row in people}, key=get_group_order):
            groups[f"FairFace, {value}"] = [face for face, row in zip(fairface, people) if row[column] == value]
    distress_labels = THRESHOLDS.select_distress_labels(analyzer.labels)
    print_table(
        ["Images", *RATE_HEADER], [[name, *compute_rates(faces, distress_labels)] for name, faces in groups.items()]
    )


def get_group_order(name: str) -> tuple[int, str]:
    """Sort age ranges such as "3-9" and "70+" numerically, and other names alphabetically."""
    lower_bound = name.partition("-")[0].rstrip("+")
    return int(lower_bound) if lower_bound.isdigit() else 0, name
