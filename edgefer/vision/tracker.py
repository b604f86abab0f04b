"""Assigning each face an ID that persists between frames.

Each face is followed from its last position. Only when that is ambiguous, because a face vanished, appeared or merged
with another, are detections assigned to tracks by motion, size and appearance.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from edgefer.kernels import Detection, Image
from edgefer.vision.appearance import MATCH_SIMILARITY, AppearanceSampler, get_similarity
from edgefer.vision.detector import Detector, overlaps_any
from edgefer.vision.lighting import is_brighter, measure_brightness
from edgefer.vision.occlusion import CheckState
from edgefer.vision.output_heads import OutputHead
from edgefer.vision.state_history import StateHistory

DETECTION_INTERVAL_S = 0.24  # Between full-frame detections: the maximum delay for a new face.
THOROUGH_INTERVAL_S = 2.0  # While every known face is followed, the detections in between use the fast finder.
FOLLOW_MISSING_S = 0.3  # A missing face is still followed this long, so that it is found in the next lit frame.
ID_TIMEOUT_S = 2.0  # A face that reappears within this time, near its last position, keeps its ID.
OCCLUDED_ID_TIMEOUT_S = 30.0  # The same, while another face covers its position.
TEMPLATE_INTERVAL_S = 1.0
MAX_EXTRAPOLATION_S = 1.0
MAX_SIZE_RATIO = 2.0
# Distances are in face sizes.
OCCLUSION_DISTANCE = 1.0
MAX_DISTANCE = 1.5
MAX_MATCHED_DISTANCE = 5.0  # For a face with the same appearance, at a low frame rate.
MAX_SPEED = 2.0  # Per second.
# Added to the distances that assume that the face slowed to half its speed, or stopped.
SLOWED_PENALTY = 0.1
STOPPED_PENALTY = 0.5
# Weights of the assignment cost, in which a distance of one face size counts 1.
SIZE_WEIGHT = 2.0
APPEARANCE_WEIGHT = 3.0
MISSING_COST = 0.2


class TrackPoint(NamedTuple):
    """A track's position at one full-frame detection."""

    time_s: float
    x: float
    y: float


@dataclass(eq=False)
class Track:
    """One face over time. A face that reappears with its ID has the same `Track`."""

    id: int
    detection: Detection
    seen_s: float
    template: np.ndarray
    template_s: float
    recent_points: tuple[TrackPoint, ...] = ()  # The last two, oldest first.
    occluded_s: float = -math.inf  # When another face last covered its position.
    scores: list[float] = field(default_factory=list)  # Smoothed, and reset once the face is no longer followed.
    state_history: StateHistory = field(default_factory=StateHistory)
    check: CheckState = field(default_factory=CheckState)
    heads: list[OutputHead] | None = None  # Created by the classifier. They hold the pain baseline.

    def predict_position(self, time_s: float) -> tuple[float, float]:
        """Extrapolate the centre to `time_s` at constant velocity."""
        x, y = self.detection.x, self.detection.y
        if not self.recent_points or self.seen_s <= self.recent_points[0].time_s:
            return x, y
        start = self.recent_points[0]
        ratio = min(max(time_s - self.seen_s, 0), MAX_EXTRAPOLATION_S) / (self.seen_s - start.time_s)
        return x + ratio * (x - start.x), y + ratio * (y - start.y)


def get_distance(first: Detection, second: Detection) -> float:
    """Return the distance between two centres, in sizes of the larger face."""
    return math.hypot(first.x - second.x, first.y - second.y) / max(first.size, second.size)


def is_occluded(face: Detection, others: list[Detection]) -> bool:
    """Return whether one of `others`, apart from `face` itself, is near enough to cover part of it."""
    return any(other is not face and get_distance(face, other) < OCCLUSION_DISTANCE for other in others)


def get_assignment_cost(
    track: Track, face: Detection, template: np.ndarray, time_s: float, max_matched_distance: float
) -> float:
    """Return the cost of assigning `face`, whose appearance is `template`, to `track`; infinity if impossible."""
    previous = track.detection
    size_error = abs(math.log(face.size / previous.size))
    predicted_distance = math.dist((face.x, face.y), track.predict_position(time_s)) / previous.size
    previous_distance = math.hypot(face.x - previous.x, face.y - previous.y) / previous.size
    similarity = get_similarity(track.template, template)
    max_distance = max_matched_distance if similarity >= MATCH_SIMILARITY else MAX_DISTANCE
    if size_error >= math.log(MAX_SIZE_RATIO) or min(predicted_distance, previous_distance) >= max_distance:
        return math.inf
    slowed_distance = (predicted_distance + previous_distance) / 2 + SLOWED_PENALTY
    distance = min(predicted_distance, slowed_distance, previous_distance + STOPPED_PENALTY)
    # The position's uncertainty grows with the time since the face was last seen.
    motion_cost = distance / (1 + MAX_SPEED * min(abs(time_s - track.seen_s), MAX_EXTRAPOLATION_S))
    return motion_cost + SIZE_WEIGHT * size_error + APPEARANCE_WEIGHT * (1 - similarity)


class Tracker:
    """Tracks the faces of one video with `detector`, which searches for faces down to `min_face_px`."""

    def __init__(self, detector: Detector, min_face_px: float) -> None:
        self.detector = detector
        self.min_face_px = min_face_px
        self.appearance = AppearanceSampler()
        self.tracks: list[Track] = []  # Those in the latest frame, sorted by ID.
        self.missing: list[Track] = []  # Not in the latest frame, and not yet timed out.
        self.track_ids = itertools.count(1)
        self.time_s = -math.inf
        self.detected_s = -math.inf  # The time of the latest full-frame detection.
        self.detected_brightness = 0.0
        self.thorough_s = -math.inf  # The time of the latest one that did not use the fast finder.

    def update(self, image: Image, time_s: float, elapsed_s: float) -> list[Track]:
        """Return the tracks in this frame. `elapsed_s` is the time since the last one, or infinity if unknown."""
        candidates = self.tracks + self.select_missing_tracks(time_s, elapsed_s) if self.missing else self.tracks
        followed: list[Track] = []
        faces: list[Detection] = []
        for track, face in zip(candidates, self.detector.follow(image, [track.detection for track in candidates])):
            if face and not overlaps_any(face, faces):
                followed.append(track)
                faces.append(face)
        has_changed = followed != self.tracks
        is_detection_due = time_s + elapsed_s - self.detected_s > DETECTION_INTERVAL_S
        if not is_detection_due and (has_changed or not faces or self.detected_s == self.time_s):
            is_detection_due = self.needs_early_detection(image, followed)
        if is_detection_due:
            faces += self.detect_new_faces(image, faces, time_s, has_changed)
        if has_changed or len(faces) > len(followed):
            self.assign_faces(image, followed, faces, time_s, elapsed_s)
        else:
            for track, face in zip(followed, faces):
                track.detection = face
                track.seen_s = time_s
        if is_detection_due:
            self.record_history(image, time_s)
        self.time_s = time_s
        return self.tracks

    def detect_new_faces(
        self, image: Image, known: list[Detection], time_s: float, has_changed: bool
    ) -> list[Detection]:
        """Return the faces that are not among `known`. `has_changed` is whether a track was lost or recovered."""
        self.detected_s = time_s
        self.detected_brightness = measure_brightness(image)
        is_steady = bool(known) and not has_changed and not self.missing
        is_fast = is_steady and 0 <= time_s - self.thorough_s < THOROUGH_INTERVAL_S
        if not is_fast:
            self.thorough_s = time_s
        return self.detector.search(image, self.min_face_px, known, fast=is_fast)

    def drop_track(self, track_id: int) -> None:
        """Stop following a track that is not a face."""
        self.tracks = [track for track in self.tracks if track.id != track_id]

    def select_missing_tracks(self, time_s: float, elapsed_s: float) -> list[Track]:
        """Delete the missing tracks that have timed out. Return those that must still be followed."""
        interval_s = elapsed_s if math.isfinite(elapsed_s) else 0.0
        visible = [track.detection for track in self.tracks]
        for track in self.missing:
            if is_occluded(track.detection, visible) and abs(time_s - track.seen_s) < OCCLUDED_ID_TIMEOUT_S:
                track.occluded_s = time_s
        self.missing = [
            track
            for track in self.missing
            if abs(time_s - max(track.seen_s, track.occluded_s)) <= ID_TIMEOUT_S + 2 * interval_s
        ]
        recent = []
        for track in self.missing:
            if track.occluded_s < track.seen_s < time_s <= track.seen_s + FOLLOW_MISSING_S + 2 * interval_s:
                recent.append(track)
            else:
                track.scores = []
        return recent

    def needs_early_detection(self, image: Image, followed: list[Track]) -> bool:
        """Return whether the last full-frame detection was of an unlit frame, or a face vanished from a lit one."""
        brightness = measure_brightness(image)
        if is_brighter(brightness, self.detected_brightness):
            return True
        return not set(followed).issuperset(self.tracks) and not is_brighter(self.detected_brightness, brightness)

    def assign_faces(
        self, image: Image, followed: list[Track], faces: list[Detection], time_s: float, elapsed_s: float
    ) -> None:
        """Assign a track to each of `faces`. The first ones were found by following `followed`; the rest are new."""
        visible = set(self.tracks)
        tracks_by_face = dict(enumerate(followed))
        competing_tracks = [track for track in self.tracks + self.missing if track not in followed]
        unmatched = [track.detection for track in competing_tracks] + faces[len(followed) :]
        max_matched_distance = min(MAX_DISTANCE + MAX_SPEED * elapsed_s, MAX_MATCHED_DISTANCE)
        # The follower may have drifted to another face, so a track near an unmatched face or track is reassigned.
        for index in range(len(followed)):
            if any(get_distance(faces[index], other) < max_matched_distance for other in unmatched):
                competing_tracks.append(tracks_by_face.pop(index))
        templates = {
            index: self.appearance.sample_template(image, face.landmarks, face.size)
            for index, face in enumerate(faces)
            if index not in tracks_by_face
        }
        assignments = []
        for track in competing_tracks:
            missing_cost = 0.0 if track in visible else MISSING_COST
            for index, template in templates.items():
                if get_distance(track.detection, faces[index]) < MAX_MATCHED_DISTANCE:
                    cost = get_assignment_cost(track, faces[index], template, time_s, max_matched_distance)
                    assignments.append((cost + missing_cost, index, track))
        unassigned = set(competing_tracks)
        for cost, index, track in sorted(assignments, key=itemgetter(0)):
            if math.isfinite(cost) and index not in tracks_by_face and track in unassigned:
                tracks_by_face[index] = track
                unassigned.remove(track)
        for index, face in enumerate(faces):
            if index not in tracks_by_face:
                tracks_by_face[index] = Track(
                    id=next(self.track_ids), detection=face, seen_s=time_s, template=templates[index], template_s=time_s
                )
            tracks_by_face[index].detection = face
            tracks_by_face[index].seen_s = time_s
        self.tracks = sorted(tracks_by_face.values(), key=lambda track: track.id)
        self.missing = [track for track in competing_tracks if track in unassigned]

    def record_history(self, image: Image, time_s: float) -> None:
        """Record each track's position, and refresh the expired templates of faces that are not occluded."""
        for track in self.tracks:
            face = track.detection
            track.recent_points = (*track.recent_points[-1:], TrackPoint(time_s, face.x, face.y))
            if abs(time_s - track.template_s) >= TEMPLATE_INTERVAL_S:
                track.template_s = time_s
                if not is_occluded(face, [other.detection for other in self.tracks + self.missing]):
                    track.template = self.appearance.sample_template(image, face.landmarks, face.size)
