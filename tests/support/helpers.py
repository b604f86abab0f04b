"""Test inputs: synthetic scenes, copies of the bundled models, and small file trees."""

import json
import shutil
import sys
from pathlib import Path

import cv2
import msgspec
import numpy as np
from msgspec.structs import replace

from edgefer.datasets.astronaut import FACE_SIZE, FACE_X, FACE_Y
from edgefer.metadata.artifacts import WEIGHTS_DIRECTORY
from edgefer.metadata.manifest import get_manifest_path, hash_file, load_manifest

CHECKOUT = Path(__file__).resolve().parents[2]
EDGEFER = [sys.executable, "-m", "edgefer"]


def read_json_lines(path):
    """Return the records in a JSON Lines file."""
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def get_center(box):
    """Return the centre of an (x, y, width, height) box."""
    x, y, width, height = box
    return np.array([x + width / 2, y + height / 2])


def render_scene(portrait, *faces, size=(640, 360)):
    """Return a grey frame with the head from `portrait` at each (x, y, face size, clockwise degrees) in `faces`."""
    width, height = size
    frame = np.full((height, width, 3), 150, np.uint8)
    head_mask = np.zeros(portrait.shape[:2], np.uint8)
    cv2.circle(head_mask, (FACE_X, FACE_Y - 8), 100, 255, cv2.FILLED)
    for x, y, face_size, degrees in faces:
        matrix = cv2.getRotationMatrix2D((FACE_X, FACE_Y), -degrees, face_size / FACE_SIZE)
        matrix[:, 2] += x - FACE_X, y - FACE_Y
        blurred = cv2.GaussianBlur(portrait, (0, 0), 0.4 * FACE_SIZE / face_size)
        is_head = cv2.warpAffine(head_mask, matrix, size) > 127
        frame[is_head] = cv2.warpAffine(blurred, matrix, size)[is_head]
    return frame


def copy_model(bundled_name, target, content=None, **changes):
    """Copy a bundled model to `target`, with any replacement `content`, and its manifest with `changes` applied."""
    target = Path(target)
    target.parent.mkdir(exist_ok=True)
    shutil.copy(WEIGHTS_DIRECTORY / bundled_name, target)
    if content is not None:
        target.write_bytes(content)
    manifest = json.loads(get_manifest_path(WEIGHTS_DIRECTORY / bundled_name).read_text())
    get_manifest_path(target).write_text(json.dumps({**manifest, "sha256": hash_file(target), **changes}))
    return target


def copy_with_action_units(bundled_name, target):
    """Copy a bundled classifier, with a manifest that renames its last five scores to eyes_closed and action units."""
    manifest = load_manifest(WEIGHTS_DIRECTORY / bundled_name)
    labels = ("neutral", "happy", "surprise", "sad", *(f"class{index}" for index in range(manifest.model.outputs - 9)))
    spec = replace(manifest.model, labels=labels, named_outputs=("AU04", "AU07", "AU10", "AU26"))
    return copy_model(bundled_name, target, model=msgspec.to_builtins(spec))


def write_tree(root, files):
    """Write each value of `files`, with a final newline, to its relative path under `root`."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def write_program(directory, name, body):
    """Write `body` as the executable `name` in `directory`."""
    directory.mkdir(exist_ok=True)
    (directory / name).write_text(body)
    (directory / name).chmod(0o755)


def add_default_flags(argv, default_flags):
    """Return `argv` with each (flag, value) pair in the flat list `default_flags` whose flag it lacks."""
    result = list(argv)
    for flag, value in zip(default_flags[::2], default_flags[1::2]):
        if flag not in argv:
            result += [flag, value]
    return result
