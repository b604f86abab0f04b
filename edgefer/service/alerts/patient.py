"""Identifying the patient's face.

The patient is selected once. After that, a face is the patient's only by continuity of track, position and size.
Appearance resolves ambiguous cases, such as which of two occluded people has returned.
"""

from __future__ import annotations

import math
from collections import deque
from typing import Sequence

import numpy as np

from edgefer.kernels import Image
from edgefer.messaging.schema import Region
from edgefer.service.alerts.people import (
    RETURN_DISTANCE,
    STATIONARY_DISTANCE,
    Person,
    Position,
    get_min_distance,
    get_relative_box,
    is_in_region,
)
from edgefer.vision.appearance import MATCH_SIMILARITY, AppearanceSampler, get_similarity
from edgefer.vision.face import Face

SELECTION_S = 2.0  # A better face that appears this soon after the first one replaces it.
STABLE_S = 1.0  # A first face that leaves without having stood still this long was a passer-by.
TEMPLATE_INTERVAL_S = 0.5
TRACK_GAP_S = 0.5  # After a longer gap, an unchanged track id alone does not prove an unchanged person.
RETURN_S = 2.0  # A face that is not recognised must stay this long at the patient's position.
STRANGER_RETURN_S = 60.0  # The same for a face that is probably a stranger's. It exceeds the default face_lost_s.
REST_S = 10.0  # A position that the patient keeps this long is where the patient is expected back.
NEW_POSE_S = 30.0  # After this long without a match, the appearance of a continuously tracked patient is learnt.
NEW_PATIENT_S = 600.0  # The same for a face that was accepted by its position alone.
RECENT_BYSTANDER_S = 300.0
STATIC_IMAGE_S = 60.0  # A face that has never moved or blinked in this time may be a photograph or a screen.
CENTRE_RADIUS = 0.15  # Of the region's width. Within it, size counts more than centrality.
BETTER_COST_RATIO = 0.7
MAX_PEOPLE = 64  # Of those out of view.
MATCHED_RETURN_DISTANCE = 2.0  # In face sizes, for a face that is recognised.
RESEMBLANCE_SIMILARITY = 0.72  # Too weak to identify a face alone, but enough beside other evidence.
SIMILARITY_MARGIN = 0.04


def is_better_match(similarity: float, competing_similarity: float) -> bool:
    """Return whether `similarity` is a match, and clearly above `competing_similarity`."""
    return similarity >= max(MATCH_SIMILARITY, competing_similarity + SIMILARITY_MARGIN)


class PatientIdentifier:
    """Finds the patient of one bed in each frame. `rest_box` is where an earlier process saw the patient."""

    def __init__(self, rest_box: Region | None = None) -> None:
        self.rest_box = rest_box  # As fractions of the image.
        self.appearance = AppearanceSampler()
        self.people: dict[int, Person] = {}  # By track id.
        self.patient: Person | None = None
        self.selected_s = -math.inf
        self.is_stable = False  # Whether the selected face has stayed, unlike that of a passer-by.
        self.rest_positions: deque[Position] = deque(maxlen=4)  # The newest last.
        self.gallery: deque[np.ndarray] = deque(maxlen=16)  # Templates of the patient.
        self.gallery_s = -math.inf
        self.is_verified = False  # Whether `patient` resembled the gallery at its last template.
        self.was_verified = False  # Whether it has done so at all.
        # Where `patient` was accepted without being recognised. If it soon leaves again, it was passing by.
        self.provisional_position: Position | None = None
        self.is_face_lost = False  # Whether that alert is open. The caller sets it.
        self.time_s = -math.inf  # Of the last frame.

    def identify_patient(self, image: Image, faces: Sequence[Face], region: Region, time_s: float) -> Face | None:
        """Return the one of `faces` that is the patient's, if it is in `region`."""
        if self.rest_box and not self.rest_positions:
            box = np.multiply(self.rest_box, (image.width, image.height) * 2)
            self.rest_positions.append(Position.from_box(box.tolist(), image.width))
        visible = {self.update_person(image, face, faces, time_s): face for face in faces}
        self.time_s = time_s
        candidates = [person for person, face in visible.items() if is_in_region(face, image, region)]
        if candidates != [self.patient]:
            self.update_patient(candidates, image, region, time_s)
        patient = self.patient
        if patient is None or patient not in candidates:
            return None
        if patient.template_s == time_s:
            self.learn_patient(patient, time_s)
            if self.rest_positions[-1].get_distance(patient.position) <= STATIONARY_DISTANCE:
                self.rest_box = get_relative_box(visible[patient], image)
        for person in visible:
            if person is not patient:
                person.is_bystander = True
                # Only a fresh template counts, since the patient's track may just have passed to another face.
                person.is_excluded |= self.is_verified and patient.template_s == time_s
        return visible[patient]

    def update_person(self, image: Image, face: Face, faces: Sequence[Face], time_s: float) -> Person:
        """Return the person that `face` belongs to, moved to its position."""
        position = Position.from_box(face.box, image.width)
        person = self.people.get(face.id)
        if person is None or abs(time_s - person.template_s) >= TEMPLATE_INTERVAL_S or person.has_jumped(position):
            template = self.appearance.sample_template(image, face.landmarks, position.size * image.width)
            if person is None or not self.is_same_person(person, position, template, time_s):
                if person is not None:  # The id has passed to another face. Track ids are positive.
                    self.people[min(0, *self.people) - 1] = person
                    del self.people[face.id]
                person = self.people[face.id] = self.add_person(position, template, faces, time_s)
            person.template = template
            person.template_s = time_s
        person.move_to(position, face, time_s)
        return person

    def is_same_person(self, person: Person, position: Position, template: np.ndarray, time_s: float) -> bool:
        """Return whether a face with the track id of `person` still belongs to that person."""
        patient_similarity = self.match_patient(template)
        if person is not self.patient:
            # The id of a bystander who covered the patient may stay behind on the patient's face.
            competing_similarity = get_similarity(person.first_template, template) + 2 * SIMILARITY_MARGIN
            has_changed = is_better_match(patient_similarity, competing_similarity)
            return not (has_changed and self.is_at_patient_position(position))
        own_similarity = get_similarity(person.template, template)
        if self.resembles_bystander(template, max(patient_similarity, own_similarity)):
            return False
        if self.provisional_position and self.provisional_position.get_distance(position) > RETURN_DISTANCE:
            person.position = self.provisional_position
            return patient_similarity >= MATCH_SIMILARITY
        is_continuous = time_s - person.seen_s <= TRACK_GAP_S and not person.has_jumped(position)
        if is_continuous or max(patient_similarity, own_similarity) >= RESEMBLANCE_SIMILARITY:
            return True
        # At a low frame rate, the patient's own pose can change this much from one frame to the next.
        if person.seen_s == self.time_s and self.is_at_patient_position(position):
            self.provisional_position = self.provisional_position or person.position
            self.was_verified = False
            person.stationary_since_s = time_s
            return True
        return False

    def add_person(self, position: Position, template: np.ndarray, faces: Sequence[Face], time_s: float) -> Person:
        """Return the person for a new track: a bystander who has come back, or else a new record."""
        visible_ids = {face.id for face in faces}
        out_of_view = {track_id: person for track_id, person in self.people.items() if track_id not in visible_ids}
        if len(out_of_view) > MAX_PEOPLE:
            oldest_id = min(out_of_view, key=lambda track_id: out_of_view[track_id].seen_s)
            del self.people[oldest_id]
            del out_of_view[oldest_id]
        others = {track_id: person for track_id, person in out_of_view.items() if person is not self.patient}
        if others:
            patient_similarity = self.match_patient(template)
            similar_id = max(others, key=lambda track_id: others[track_id].match_template(template))
            if is_better_match(others[similar_id].match_template(template), patient_similarity):
                return self.people.pop(similar_id)
            nearest_id = min(others, key=lambda track_id: others[track_id].position.get_distance(position))
            nearest = others[nearest_id]
            is_patient = is_better_match(patient_similarity, nearest.match_template(template))
            max_distance = min(RETURN_DISTANCE, self.get_patient_distance(position))
            if not is_patient and nearest.position.get_distance(position) < max_distance:
                # At the patient's own position this match is tentative, and the patient's appearance may override it.
                nearest.is_excluded &= not self.is_at_patient_position(position)
                return self.people.pop(nearest_id)
        return Person(
            position=position,
            template=template,
            first_template=template,
            first_position=position,
            first_seen_s=time_s,
            seen_s=time_s,
            template_s=time_s,
            stationary_position=position,
            stationary_since_s=time_s,
        )

    def match_patient(self, template: np.ndarray) -> float:
        """Return the similarity of `template` to the patient."""
        return max((get_similarity(template, known) for known in self.gallery), default=0.0)

    def match_bystanders(self, template: np.ndarray) -> float:
        """Return the similarity of `template` to the most similar excluded bystander."""
        excluded = (person for person in self.people.values() if person.is_excluded)
        return max((person.match_template(template) for person in excluded), default=0.0)

    def resembles_bystander(self, template: np.ndarray, patient_similarity: float) -> bool:
        """Return whether `template` is clearly more like a recent excluded bystander than like the patient."""
        min_similarity = max(RESEMBLANCE_SIMILARITY, patient_similarity + 2 * SIMILARITY_MARGIN)
        return any(
            person.match_template(template) >= min_similarity
            for person in self.people.values()
            if person.is_excluded and self.time_s - person.seen_s < RECENT_BYSTANDER_S
        )

    def get_patient_distance(self, position: Position) -> float:
        """Return the distance from `position` to where the patient is expected."""
        if not self.rest_positions:
            return math.inf
        rest_position = self.rest_positions[-1]
        distance = rest_position.get_distance(position)
        # A last position far from the bed, such as the door, is where the patient left, and not where to wait.
        if self.patient and rest_position.get_distance(self.patient.position) <= MATCHED_RETURN_DISTANCE:
            return min(distance, self.patient.position.get_distance(position))
        return distance

    def is_at_patient_position(self, position: Position) -> bool:
        """Return whether a face at `position` continues the patient's position and size."""
        return self.get_patient_distance(position) <= RETURN_DISTANCE

    def update_patient(self, candidates: list[Person], image: Image, region: Region, time_s: float) -> None:
        """Make one of `candidates`, the people in `region`, the patient if the evidence supports it."""
        centre = region[0] + region[2] / 2, (region[1] + region[3] / 2) * image.height / image.width

        def get_selection_cost(person: Person) -> float:
            """Central and large faces cost least."""
            return (math.dist(person.position[:2], centre) + CENTRE_RADIUS * region[2]) / person.position.size

        patient = self.patient
        if not self.rest_positions:
            if candidates:
                self.select_patient(min(candidates, key=get_selection_cost), time_s)
            return
        other_candidates = [person for person in candidates if person is not patient]
        if patient and patient in candidates and other_candidates:
            best = min(other_candidates, key=get_selection_cost)
            is_late_detection = time_s - self.selected_s <= SELECTION_S and best.first_seen_s == time_s
            replaces_static_image = (
                not patient.has_moved
                and patient.first_seen_s <= self.selected_s < best.first_seen_s
                and best.has_moved
                and best.stationary_s >= STATIC_IMAGE_S
            )
            is_better = get_selection_cost(best) < BETTER_COST_RATIO * get_selection_cost(patient)
            if is_better and (is_late_detection or replaces_static_image):
                self.select_patient(best, time_s)
                return
        if patient and patient not in candidates and not self.is_stable:  # The first face was only passing by.
            stable = [
                person for person in other_candidates if not person.is_bystander and person.stationary_s >= RETURN_S
            ]
            if stable:
                self.select_patient(min(stable, key=get_selection_cost), time_s)
                return
        for person in other_candidates:
            if not self.is_at_patient_position(person.position):
                person.arrived_s = None
            elif person.arrived_s is None:
                person.arrived_s = time_s
        returned = [person for person in other_candidates if self.has_returned(person, patient in candidates)]
        if returned:
            self.patient = min(returned, key=lambda person: self.get_patient_distance(person.position))
            self.patient.is_bystander = False
            self.is_verified = self.was_verified = False
            self.provisional_position = self.patient.position
            self.gallery_s = time_s
            # One record for one patient, so that the old one cannot be taken for a bystander's.
            if patient not in candidates:
                self.people = {track_id: person for track_id, person in self.people.items() if person is not patient}

    def has_returned(self, person: Person, is_patient_visible: bool) -> bool:
        """Return whether `person` is the patient, come back under another track id."""
        if person.is_excluded:
            return False
        similarity = self.match_patient(person.template)
        if self.resembles_bystander(person.template, similarity):
            return False
        is_recognised = is_better_match(similarity, self.match_bystanders(person.template))
        if self.patient and is_patient_visible:  # The current one may be a stranger who took the patient's position.
            is_recognised &= is_better_match(similarity, self.match_patient(self.patient.template) + SIMILARITY_MARGIN)
            return is_recognised and get_min_distance(self.rest_positions, person.position) <= RETURN_DISTANCE
        is_stable = person.stationary_s >= RETURN_S
        if self.is_at_patient_position(person.position):
            if is_recognised:
                return True
            return is_stable and not person.is_bystander and not self.is_probable_stranger(person, similarity)
        known_positions = [*self.rest_positions, *([self.patient.position] if self.patient else [])]
        is_near = get_min_distance(known_positions, person.position) <= MATCHED_RETURN_DISTANCE
        return is_recognised and is_stable and is_near

    def is_probable_stranger(self, person: Person, patient_similarity: float) -> bool:
        """Return whether `person`, who is at the patient's position, must not be accepted by that position yet.

        A patient who turns over does not resemble the gallery either, but reappears in place. So a face is held back
        only if it arrived from elsewhere, or if face_lost is open already, so that holding it back raises no alert.
        """
        if not self.gallery or patient_similarity >= RESEMBLANCE_SIMILARITY:
            return False
        if person.arrived_s is not None and self.time_s - person.arrived_s >= STRANGER_RETURN_S:
            return False  # A new patient in the bed, or a lasting change of appearance.
        travelled_distance = math.dist(person.first_position[:2], person.position[:2]) / person.position.size
        return self.is_face_lost or travelled_distance > MATCHED_RETURN_DISTANCE

    def select_patient(self, person: Person, time_s: float) -> None:
        """Restart with `person` as the patient."""
        self.patient = person
        self.selected_s = time_s
        self.is_stable = False
        self.rest_positions.clear()
        self.rest_positions.append(person.position)
        self.gallery.clear()
        self.gallery.append(person.template)
        self.gallery_s = time_s
        self.is_verified = self.was_verified = True
        self.provisional_position = None
        person.is_bystander = person.is_excluded = False

    def learn_patient(self, patient: Person, time_s: float) -> None:
        """Update the gallery and the rest position from a new template of `patient`."""
        similarity = self.match_patient(patient.template)
        if not self.gallery or time_s - self.gallery_s > (NEW_POSE_S if self.was_verified else NEW_PATIENT_S):
            self.gallery.append(patient.template)
            similarity = 1.0
        self.is_verified = similarity >= MATCH_SIMILARITY
        if self.is_verified or patient.stationary_s >= REST_S:
            self.provisional_position = None
        if self.is_verified:
            self.was_verified = True
            self.gallery_s = time_s
            if similarity < MATCH_SIMILARITY + SIMILARITY_MARGIN:  # The gallery follows gradual changes of pose.
                self.gallery.append(patient.template)
        self.is_stable |= patient.stationary_s >= STABLE_S or time_s - self.selected_s >= REST_S
        has_moved = self.rest_positions[-1].get_distance(patient.position) > STATIONARY_DISTANCE
        if has_moved and patient.stationary_s >= REST_S:
            self.rest_positions.append(patient.position)
