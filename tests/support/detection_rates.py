"""Measuring detection and occlusion rates on held-out images, for tests and benchmarks."""

from __future__ import annotations

import csv
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterable, Sequence

import cv2
import numpy as np

from edgefer import Analyzer, Face
from edgefer.datasets.wider_face import ImageSet, get_split

SURE_SCORE = 0.8
SURE_PX = 24
MATCH_IOU = 0.4
QUARTER_TURNS = (0, 1, 2, 3)
BACKLIT_GAIN = 0.08
BACKLIT_MIN_PX = 48
VIDEO_SIZE = (640, 360)
AGE_GROUPS = {"0-2": "0-9", "3-9": "0-9", "60-69": "60+", "70+": "60+"}

Box = Sequence[float]


@dataclass(frozen=True)
class HeldOutData:
    """The images of `split` in the data sets under `root`."""

    root: Path
    split: str
    detect_reference: Callable[[np.ndarray], list[Box]]  # Returns rows of x, y, width, height and score.

    def find_sure_boxes(self, image: np.ndarray, min_px: float = SURE_PX) -> list[Box]:
        """Return the boxes of the reference detector that have at least SURE_SCORE and `min_px`."""
        return [row[:4] for row in self.detect_reference(image) if row[4] >= SURE_SCORE and max(row[2:4]) >= min_px]

    def read_images(self, directory: str, prefix: str = "") -> dict[str, np.ndarray]:
        """Return BGR images by name. Portraits and yawns are never trained on, so all of them are test images."""
        images = ImageSet(self.root / directory)
        never_trained = directory in ("portraits", "yawns")
        names = [
            name
            for name in images.list_names()
            if name.startswith(prefix) and ("test" if never_trained else get_split(name)) == self.split
        ]
        return {name: cv2.cvtColor(images.read_pixels(name), cv2.COLOR_GRAY2BGR) for name in names}


def compute_iou(first: Box, second: Box) -> float:
    width, height = (
        max(0.0, min(first[i] + first[i + 2], second[i] + second[i + 2]) - max(first[i], second[i])) for i in (0, 1)
    )
    return width * height / (first[2] * first[3] + second[2] * second[3] - width * height)


def find_match(box: Box, faces: Iterable[Face]) -> Face | None:
    return next((face for face in faces if compute_iou(box, face.box) >= MATCH_IOU), None)


def rotate_box(box: Box, shape: Sequence[int], rotation_steps: int) -> Box:
    """Return where `box` lies after np.rot90."""
    x, y, width, height = box
    rows, columns = shape[:2]
    for _ in range(rotation_steps):
        x, y = y, columns - x - width
        width, height = height, width
        rows, columns = columns, rows
    return x, y, width, height


def is_found_in_video(analyzer: Analyzer, image: np.ndarray, box: Box) -> bool:
    """Return whether the face is still tracked in the third frame of a video with `image` on a grey background."""
    scale = min(1.0, VIDEO_SIZE[0] / image.shape[1], VIDEO_SIZE[1] / image.shape[0])
    left, top = (np.array(VIDEO_SIZE) - scale * np.array(image.shape[1::-1])) // 2
    frame = cv2.warpAffine(image, np.array([[scale, 0, left], [0, scale, top]]), VIDEO_SIZE, borderValue=(110,) * 3)
    analyzer.reset()
    for time_s in (0.0, 0.1, 0.2):
        faces = analyzer.process(frame, time_s)
    return find_match((scale * np.array(box) + (left, top, 0, 0)).tolist(), faces) is not None


def measure_rolls(analyzer: Analyzer, data: HeldOutData) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return whether each sure face is found at each quarter turn, by set; and the false faces in each empty room."""
    images = data.read_images("photos")
    images.update({f"portraits/{name}": image for name, image in data.read_images("portraits").items()})
    found = defaultdict(list)
    false_faces = []
    for name, image in images.items():
        group = name.split("/")[0]
        boxes = [] if group == "houses" else data.find_sure_boxes(image)
        if not boxes and group != "houses":
            continue
        results = [analyzer.analyze(np.rot90(image, turns)) for turns in QUARTER_TURNS]
        if group == "houses":
            false_faces.append(list(map(len, results)))
        for box in boxes:
            matches = [find_match(rotate_box(box, image.shape, turns), results[turns]) for turns in QUARTER_TURNS]
            found[group].append([match is not None for match in matches])
    return {group: np.array(flags) for group, flags in found.items()}, np.array(false_faces)


def measure_groups(analyzer: Analyzer, data: HeldOutData) -> dict[str, list[tuple[bool, bool]]]:
    """Return whether each sure FairFace face is found as a still and in video, by age and by ethnicity."""
    with (data.root / "fairface" / "people.csv").open(newline="") as file:
        people = {Path(row["path"]).name: row for row in csv.DictReader(file)}
    found = defaultdict(list)
    for name, image in data.read_images("fairface").items():
        age, ethnicity = people[name]["age"], people[name]["ethnicity"]
        for box in data.find_sure_boxes(image)[:1]:
            flags = find_match(box, analyzer.analyze(image)) is not None, is_found_in_video(analyzer, image, box)
            for group in ("all", f"age {AGE_GROUPS.get(age, age)}", ethnicity):
                found[group].append(flags)
    return dict(sorted(found.items()))


def apply_backlight(image: np.ndarray, box: Box) -> np.ndarray:
    """Return `image` with the head and shoulders at `box` scaled by BACKLIT_GAIN, against white."""
    x, y, width, height = map(round, box)
    person = np.zeros(image.shape, np.uint8)
    cv2.ellipse(person, ((x + width / 2, y + 0.4 * height), (1.3 * width, 1.4 * height), 0), (255,) * 3, -1)
    cv2.rectangle(person, (x + width // 6, y + height // 2), (x + width - width // 6, y + 2 * height), (255,) * 3, -1)
    cv2.rectangle(person, (x - width // 2, y + height * 4 // 3), (x + width * 3 // 2, len(image)), (255,) * 3, -1)
    weight = cv2.GaussianBlur(person, (0, 0), width / 80) / 255
    return np.round(weight * BACKLIT_GAIN * image + (1 - weight) * 255).astype(np.uint8)


def measure_backlight(analyzer: Analyzer, data: HeldOutData, images: Iterable[np.ndarray]) -> list[tuple[bool, bool]]:
    """Return whether the main face of each of `images` is found when backlit, as a still and in video."""
    found = []
    for image in images:
        for box in data.find_sure_boxes(image, BACKLIT_MIN_PX)[:1]:
            backlit = apply_backlight(image, box)
            found.append(
                (find_match(box, analyzer.analyze(backlit)) is not None, is_found_in_video(analyzer, backlit, box))
            )
    return found


def measure_occlusion(analyzer: Analyzer, images: Iterable[np.ndarray]) -> list[tuple[bool, bool]]:
    """Return whether the largest face of each image is unreadable, and whether its eyes are unknown.

    A face that is unreadable for its size, position or yaw alone is omitted.
    """
    flags = []
    for image in images:
        padded = cv2.copyMakeBorder(image, *[len(image) // 4] * 4, cv2.BORDER_REPLICATE)
        for face in analyzer.analyze(padded)[:1]:
            size = np.sqrt(face.box[2] * face.box[3])
            if size >= 1.1 * SURE_PX and np.linalg.norm(np.subtract(*face.landmarks[:2])) >= 0.21 * size:
                flags.append((not face.readable, face.eyes_closed is None))
    return flags
