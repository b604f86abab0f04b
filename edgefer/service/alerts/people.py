"""The position, appearance and history of each face in one room."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterable, NamedTuple, Sequence

import numpy as np

from edgefer.kernels import Image
from edgefer.messaging.schema import Region
from edgefer.service.alerts.policy import EYES_OPEN
from edgefer.vision.appearance import get_similarity
from edgefer.vision.face import Face

MAX_SIZE_RATIO = 1.4
# Distances are in face sizes.
JITTER_DISTANCE = 0.1  # The jitter of a face that cannot move.
STATIONARY_DISTANCE = 0.4
RETURN_DISTANCE = 1.0  # Within this, one position continues another.


class Position(NamedTuple):
    """A face's centre and size as fractions of the image's width, so that the resolution may change."""

    x: float
    y: float
    size: float

    @classmethod
    def from_box(cls, box: Sequence[float], image_width: float) -> Position:
        """Convert a box of x, y, width and height in pixels."""
        x, y, width, height = box
        size = max(math.sqrt(width * height), 1.0)
        return cls((x + width / 2) / image_width, (y + height / 2) / image_width, size / image_width)

    def get_distance(self, other: Position) -> float:
        """Return the distance to `other` in this face's sizes, or infinity if the two sizes are incompatible."""
        size_ratio = max(other.size / self.size, self.size / other.size)
        if size_ratio > MAX_SIZE_RATIO:
            return math.inf
        return math.hypot(math.hypot(other.x - self.x, other.y - self.y) / self.size, size_ratio - 1)


@dataclass(eq=False)
class Person:
    """The state of the face with one track ID."""

    position: Position
    template: np.ndarray
    first_template: np.ndarray
    first_position: Position
    first_seen_s: float
    seen_s: float
    template_s: float
    stationary_position: Position
    stationary_since_s: float
    arrived_s: float | None = None  # Since when it has been at the patient's position, as another person.
    has_moved: bool = False  # Or blinked: it is not a static image.
    is_bystander: bool = False  # It was seen beside the face that was taken for the patient's.
    is_excluded: bool = False  # And that face also looked like the patient's, so this one never takes over.

    def move_to(self, position: Position, face: Face, time_s: float) -> None:
        """Record that the person is at `position`."""
        self.position = position
        self.seen_s = time_s
        if self.stationary_position.get_distance(position) > STATIONARY_DISTANCE:
            self.stationary_position = position
            self.stationary_since_s = time_s
        if not self.has_moved:
            has_blinked = face.eyes_closed is None or face.eyes_closed > EYES_OPEN
            self.has_moved = has_blinked or self.first_position.get_distance(position) > JITTER_DISTANCE

    def has_jumped(self, position: Position) -> bool:
        """Return whether `position` breaks the continuity of position or size."""
        return self.position.get_distance(position) > RETURN_DISTANCE

    def match_template(self, template: np.ndarray) -> float:
        """Return the similarity of `template` to this person."""
        return max(get_similarity(self.template, template), get_similarity(self.first_template, template))

    @property
    def stationary_s(self) -> float:
        """How long the person has been seen at one position."""
        return self.seen_s - self.stationary_since_s


def is_in_region(face: Face, image: Image, region: Region) -> bool:
    """Return whether the centre of `face` lies in `region`."""
    x, y, width, height = face.box
    return bool(
        0 <= (x + width / 2) / image.width - region[0] <= region[2]
        and 0 <= (y + height / 2) / image.height - region[1] <= region[3]
    )


def get_min_distance(origins: Iterable[Position], position: Position) -> float:
    """Return the distance to `position` from the nearest of `origins`."""
    return min(origin.get_distance(position) for origin in origins)


def get_relative_box(face: Face, image: Image) -> Region:
    """Return the box of `face` as fractions of `image`."""
    relative = np.divide(face.box, (image.width, image.height) * 2)
    x, y, width, height = relative.clip(0, 1).round(3).tolist()
    return x, y, width, height


def contains_centre(region: Region, box: Region) -> bool:
    """Return whether the centre of `box` lies in `region`. Both are in fractions of the image."""
    return all(0 <= box[axis] + box[axis + 2] / 2 - region[axis] <= region[axis + 2] for axis in (0, 1))
