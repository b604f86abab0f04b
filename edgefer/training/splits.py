"""Validation folds that are stratified by label and grouped by subject or video."""

from __future__ import annotations

import warnings

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from edgefer.datasets.faces import FaceSet
from edgefer.errors import InputError


def split_faces(faces: FaceSet, fold_count: int, fold_index: int, seed: int) -> tuple[FaceSet, FaceSet]:
    """Return the training faces, and the labelled faces of fold `fold_index`. Raise `InputError` if too few."""
    subject_count = len(np.unique(faces.subjects))
    # With one face per subject, the ungrouped splitter gives the same guarantee and is much faster.
    splitter_type = StratifiedKFold if subject_count == len(faces) else StratifiedGroupKFold
    splitter = splitter_type(fold_count, shuffle=True, random_state=seed)
    error = InputError(
        f"{len(faces)} faces from {subject_count} subjects or videos are too few for folds = {fold_count}. "
        "Add data, or lower folds."
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The caller reports a class without training faces by name.
            folds = list(splitter.split(faces.ground_truth, faces.ground_truth, faces.subjects))
    except ValueError:
        raise error from None
    training_rows, held_out_rows = folds[fold_index]
    validation_rows = held_out_rows[faces.ground_truth[held_out_rows] >= 0]
    if subject_count < fold_count or not len(validation_rows):
        raise error
    return faces[training_rows], faces[validation_rows]
