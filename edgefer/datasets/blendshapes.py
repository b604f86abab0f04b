"""Facial action units from tables of MediaPipe Face Landmarker's blendshapes."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from edgefer.datasets.csv_reader import read_table

# Each action unit is the mean of these blendshapes. The landmarker has no usable output for AU6 and AU9.
ACTION_UNITS = {
    "AU01": ("browinnerup",),
    "AU02": ("browouterupleft", "browouterupright"),
    "AU04": ("browdownleft", "browdownright"),
    "AU07": ("eyesquintleft", "eyesquintright"),
    "AU10": ("mouthupperupleft", "mouthupperupright"),
    "AU12": ("mouthsmileleft", "mouthsmileright"),
    "AU26": ("jawopen",),
}
EYE_COLUMNS = ("eyeblinkleft", "eyeblinkright")
COLUMNS = (*(column for columns in ACTION_UNITS.values() for column in columns), *EYE_COLUMNS)


def parse_blendshapes(cells: list[str]) -> tuple[str, list[float]]:
    """Return a row's key, and its eye closure followed by its action units. Raise `ValueError` if out of range."""
    values = {column: float(cell.replace(",", ".") or "nan") for column, cell in zip(COLUMNS, cells[1:])}
    for column, value in values.items():
        if value < 0 or value > 1:
            raise ValueError(f"{column} must be empty or from 0 to 1, got {value}")
    action_units = [sum(values[column] for column in columns) / len(columns) for columns in ACTION_UNITS.values()]
    return cells[0], [min(values[column] for column in EYE_COLUMNS), *action_units]


def read_blendshapes(path: Path, key_column: str) -> dict[str, np.ndarray]:
    """Return, by the value in `key_column`, the more open eye's closure followed by each of `ACTION_UNITS`.

    An empty cell gives NaN. Raise `InputError` if the file is invalid.
    """
    rows = read_table(path, (key_column, *COLUMNS), parse_blendshapes).values()
    return {key: np.array(values, np.float32) for key, values in rows}


def create_unknown_action_units(face_count: int) -> np.ndarray:
    """Return a (face_count, len(ACTION_UNITS)) array of NaN."""
    return np.full((face_count, len(ACTION_UNITS)), np.nan, np.float32)
