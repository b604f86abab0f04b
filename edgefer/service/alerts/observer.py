"""Measuring the patient, the other faces and the camera's health in one frame."""

from __future__ import annotations

from typing import Sequence

from edgefer.kernels import Image
from edgefer.messaging.schema import FULL_FRAME, Context, Region
from edgefer.metadata.labels import UNCERTAIN
from edgefer.service.alerts.camera_health import CameraHealth
from edgefer.service.alerts.condition import Measurement
from edgefer.service.alerts.movement import MovementDetector
from edgefer.service.alerts.patient import PatientIdentifier
from edgefer.service.alerts.people import is_in_region
from edgefer.service.alerts.policy import EYES_OPEN, FaceState, Observation
from edgefer.service.config import Thresholds
from edgefer.vision.face import Face


class Observer:
    """Turns one camera's frames into observations for `Policy`."""

    def __init__(self, thresholds: Thresholds) -> None:
        self.thresholds = thresholds
        self.distress_labels: dict[tuple[str, ...], tuple[str, ...]] = {}  # By the model's labels.
        self.camera_health = CameraHealth()
        self.movement = MovementDetector()
        self.identifier = PatientIdentifier()
        self.patient: Face | None = None  # In the last frame.

    def reset_patient(self, rest_box: Region | None = None) -> None:
        """Select the patient again: at `rest_box` if it is given, and otherwise from the next faces."""
        self.identifier = PatientIdentifier(rest_box)
        self.movement.reset()
        self.patient = None

    def discard_images(self) -> None:
        """Release every frame and thumbnail, as a privacy pause requires."""
        self.camera_health = CameraHealth()
        self.movement.reset()
        self.patient = None

    def observe_frame(
        self, image: Image, faces: Sequence[Face], time_s: float, context: Context, quiet_hours: bool
    ) -> Observation:
        """Return the observation for one frame, and set `patient`."""
        health = self.camera_health
        health.update(image, faces, time_s)
        patient_state = None
        other_states = []
        if not context.driving:  # The faces that a driving robot passes are not its patient's.
            region = context.region or FULL_FRAME
            patient = self.patient = self.identifier.identify_patient(image, faces, region, time_s)
            if patient:
                patient_state = self.measure_face(patient, self.detect_movement(image, patient, faces, time_s))
            other_states = [
                self.measure_face(face) for face in faces if face is not patient and is_in_region(face, image, region)
            ]
        return Observation(
            time_s,
            patient=patient_state,
            others=other_states,
            blind_s=time_s - health.blindness.since_s if health.blindness else None,
            is_seeing=health.is_seeing,
            driving=bool(context.driving),
            quiet_hours=quiet_hours,
        )

    def detect_movement(self, image: Image, patient: Face, faces: Sequence[Face], time_s: float) -> bool:
        """Return whether the head moves. It is measured only while the eyes are seen, and not open."""
        if not patient.readable or patient.eyes_closed is None:
            return False
        if patient.eyes_closed <= EYES_OPEN:
            self.movement.reset()
            return False
        return self.movement.update(image, patient, faces, time_s)

    def measure_face(self, face: Face, moved: bool = False) -> FaceState:
        """Return the scores of `face`. An unreadable face has only `unreadable_distress`."""
        labels = tuple(face.probabilities)
        if labels not in self.distress_labels:
            self.distress_labels[labels] = self.thresholds.select_distress_labels(labels)
        expressions = {label: face.probabilities[label] for label in self.distress_labels[labels]}
        distress = sum(expressions.values())
        if not face.readable:
            return FaceState(unreadable_distress=Measurement(distress, expressions, face))
        # Probability that is split between sad and fear gives no label, but still counts as distress.
        is_known = face.label != UNCERTAIN or distress >= self.thresholds.distress_raise
        pain = face.pain_expression
        return FaceState(
            distress=Measurement(distress, expressions, face) if is_known else None,
            pain_expression=None if pain is None else Measurement(pain, face.action_units, face),
            eyes_closed=None if face.eyes_closed is None else Measurement(face.eyes_closed, {}, face),
            moved=moved,
            yawning=face.yawning,
        )
