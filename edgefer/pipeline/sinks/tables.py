"""Sinks that write results as JSON Lines or CSV. Coordinates are in the source's stored pixels."""

from __future__ import annotations

import csv
import io
import os
import sys
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Iterable, Sequence

import msgspec

from edgefer.capture.base import Frame
from edgefer.errors import OutputError
from edgefer.kernels.geometry import HeadPose
from edgefer.pipeline.frame_result import scale_to_stored_pixels
from edgefer.vision.face import Face

LANDMARK_NAMES = ("eye0", "eye1", "nose", "mouth0", "mouth1")
STANDARD_OUTPUT = Path("-")
# The keys of `serialize_face` in column order. Append new ones, so that existing columns keep their positions.
CSV_FIELDS = (
    *("id", "label", "confidence", "eyes_closed", "sad_to_pain", "box", "probabilities", "landmarks"),
    *("readable", "pain_expression", "yawning", "head_pose", "action_units"),
)


def round_score(score: float | None) -> float | None:
    """Round to four decimal places. This is several times faster than `round(score, 4)`."""
    return None if score is None else round(score * 1e4) / 1e4


def serialize_face(face: Face) -> dict[str, Any]:
    """Return the JSON object of `face`, with pixels and degrees rounded to one decimal place and scores to four."""
    return {
        "id": face.id,
        "box": [round(value * 10) / 10 for value in face.box],
        "landmarks": [(round(x * 10) / 10, round(y * 10) / 10) for x, y in face.landmarks],
        "label": face.label,
        "confidence": round_score(face.confidence),
        "probabilities": {label: round(score * 1e4) / 1e4 for label, score in face.probabilities.items()},
        "eyes_closed": round_score(face.eyes_closed),
        "sad_to_pain": round_score(face.sad_to_pain),
        "readable": face.readable,
        "pain_expression": round_score(face.pain_expression),
        "yawning": face.yawning,
        "head_pose": face.head_pose and [round(angle * 10) / 10 for angle in face.head_pose],
        "action_units": {name: round(score * 1e4) / 1e4 for name, score in face.action_units.items()},
    }


class RowWriter:
    """Writes rows to `path`, which is `STANDARD_OUTPUT` or exists already.

    Writes are unbuffered, so that a reader sees results immediately and a killed run leaves complete rows.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size_bytes = 0
        if path == STANDARD_OUTPUT:
            self._descriptor = os.dup(sys.stdout.fileno())
        else:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)

    def append_rows(self, rows: bytes) -> None:
        """Write `rows`. If that fails, truncate the file to its previous rows and raise `OutputError`."""
        written_bytes = 0
        try:
            while written_bytes < len(rows):
                written_bytes += os.write(self._descriptor, rows[written_bytes:])
        except BrokenPipeError:
            raise
        except OSError as error:
            if self._path != STANDARD_OUTPUT:
                with suppress(OSError):
                    os.ftruncate(self._descriptor, self._size_bytes)
            raise OutputError(
                f"Cannot write {self._path}: {error.strerror}. Earlier rows are kept. "
                "Free disk space, or use another path."
            ) from None
        self._size_bytes += written_bytes

    def close(self) -> None:
        os.close(self._descriptor)


class JsonLinesSink(RowWriter):
    """Writes one JSON object per frame."""

    def write(self, frame: Frame, faces: list[Face]) -> None:
        row = {
            "frame": frame.number,
            "time_s": round(frame.time_s, 6),
            "faces": list(map(serialize_face, scale_to_stored_pixels(frame, faces))),
        }
        if frame.file is not None:
            row["file"] = frame.file
        if frame.source is not None:
            row["source"] = frame.source
        self.append_rows(msgspec.json.encode(row) + b"\n")


def escape_spreadsheet_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def flatten_field(value: object) -> list[object]:
    """Return the CSV cells of one field of a serialized face. Booleans become 0 or 1."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list):
        return [*chain.from_iterable(value)] if value and isinstance(value[0], tuple) else value
    if isinstance(value, str):
        return [escape_spreadsheet_cell(value)]
    return [int(value) if isinstance(value, bool) else value]


def encode_csv_rows(rows: Iterable[Sequence[object]]) -> bytes:
    """Return `rows` as UTF-8 CSV."""
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


class CsvSink(RowWriter):
    """Writes a header, and one row per face. A frame with no face has one row, empty from `id` on.

    `labels` and `action_units` are the model's, and get one column each. `with_source` adds a first column, `source`.
    """

    def __init__(
        self, path: Path, labels: Sequence[str], action_units: Sequence[str] = (), with_source: bool = False
    ) -> None:
        super().__init__(path)
        self._with_source = with_source
        expanded_columns = {
            "box": ["x", "y", "w", "h"],
            "probabilities": [f"p_{label}" for label in labels],
            "landmarks": [f"{landmark}_{axis}" for landmark in LANDMARK_NAMES for axis in "xy"],
            "head_pose": HeadPose._fields,
            "action_units": action_units,
        }
        self._columns_by_field = {field: expanded_columns.get(field, [field]) for field in CSV_FIELDS}
        self._face_columns = [*chain.from_iterable(self._columns_by_field.values())]
        header = ["frame", "time_s", "file", *self._face_columns]
        if with_source:
            header.insert(0, "source")
        self.append_rows(encode_csv_rows([header]))

    def write(self, frame: Frame, faces: list[Face]) -> None:
        frame_cells = [frame.number, f"{frame.time_s:.6f}", escape_spreadsheet_cell(frame.file or "")]
        if self._with_source:
            frame_cells.insert(0, escape_spreadsheet_cell(frame.source or ""))
        cells_by_face = [self._build_cells(face) for face in scale_to_stored_pixels(frame, faces)]
        if not faces:
            cells_by_face.append([None] * len(self._face_columns))
        self.append_rows(encode_csv_rows([*frame_cells, *face_cells] for face_cells in cells_by_face))

    def _build_cells(self, face: Face) -> list[object]:
        """Return one cell per face column. A field that is None or empty leaves its cells empty."""
        fields = serialize_face(face)
        cells: list[object] = []
        for field, columns in self._columns_by_field.items():
            values = flatten_field(fields[field])
            cells += values if len(values) == len(columns) else [None] * len(columns)
        return cells
