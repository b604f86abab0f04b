"""When an alert is raised, and when it clears."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from edgefer.messaging.schema import FaceRole, Kind
from edgefer.service.alerts.condition import Cause, Condition, Evidence, Measurement
from edgefer.service.config import Thresholds

MAX_FRAME_INTERVAL_S = 7.5  # 0.2 FPS, with jitter. A longer gap between frames is unobserved time.
ABSENCE_DELAY_S = 1.0  # A face that is missing for less, as in the unlit frames of a strobe, is still in view.
CAMERA_RECOVERY_S = 1.0
EYES_CLOSED = 0.6
EYES_OPEN = 0.3
MIN_READABLE_DISTRESS_S = 0.5  # Counted distress after which an unreadable face may continue the count.
MIN_SHOUT_DISTRESS = 0.95  # A yawning face with this distress score is counted as a shout.

FOR = Evidence(True)
AGAINST = Evidence(False)
INCONCLUSIVE = Evidence(None)


class AlertKey(NamedTuple):
    """What distinguishes one camera's open alerts."""

    kind: Kind
    face: FaceRole | None = None


DISTRESS = AlertKey("distress", "patient")
PAIN_EXPRESSION = AlertKey("pain_expression", "patient")
EYES_CLOSED_STILL = AlertKey("eyes_closed_still", "patient")
CANNOT_ASSESS = AlertKey("cannot_assess", "patient")
FACE_LOST = AlertKey("face_lost", "patient")
OTHER_DISTRESS = AlertKey("distress", "other")
OTHER_PAIN_EXPRESSION = AlertKey("pain_expression", "other")
CAMERA_BLIND = AlertKey("camera_blind")
CAMERA_DOWN = AlertKey("camera_down")
UNWATCHED = AlertKey("unwatched")


class FaceState(NamedTuple):
    """One face in one frame. None is unknown."""

    distress: Measurement | None = None
    pain_expression: Measurement | None = None
    eyes_closed: Measurement | None = None
    moved: bool = False
    yawning: bool = False
    unreadable_distress: Measurement | None = None  # The unreliable score of a covered or turned face.


class Observation(NamedTuple):
    """The input of `Policy` for one frame."""

    time_s: float
    patient: FaceState | None = None
    others: Sequence[FaceState] = ()
    blind_s: float | None = None  # How long the camera has been blind; None if it is not.
    is_seeing: bool = True  # False also while that is not yet known.
    driving: bool = False
    quiet_hours: bool = False


class Transition(NamedTuple):
    """An alert's raising, or its clearing if `cause` is None."""

    key: AlertKey
    cause: Cause | None


def compare_score(measurement: Measurement | None, clear_score: float, raise_score: float) -> Evidence:
    """Return evidence for at `raise_score` or more, and against at `clear_score` or less."""
    if measurement is None or clear_score < measurement.score < raise_score:
        return INCONCLUSIVE
    return Evidence(True, measurement) if measurement.score >= raise_score else AGAINST


def select_strongest(measurements: Sequence[Measurement | None]) -> Measurement:
    """Return the one with the highest score, or a score of 0 if none is known."""
    return max(filter(None, measurements), key=lambda measurement: measurement.score, default=Measurement(0.0, {}))


def get_countable_distress(face: FaceState) -> Measurement | None:
    """Return `face.distress`, or None during a yawn, which can score as distress."""
    if face.yawning and face.distress and face.distress.score < MIN_SHOUT_DISTRESS:
        return None
    return face.distress


class Policy:
    """One camera's alerts, as a state machine without I/O. It does not depend on track IDs."""

    def __init__(self, thresholds: Thresholds) -> None:
        self.thresholds = thresholds
        self.frame_time_s = math.inf
        self.time_s = 0.0  # Advances with the frames, but not across gaps or backwards.
        self.view_state = "starting"
        self.conditions = {
            # The caller has already waited before it reports a camera down, and every outage is reported.
            CAMERA_DOWN: Condition(raise_s=0, clear_s=CAMERA_RECOVERY_S, cooldown_s=0),
            CAMERA_BLIND: Condition(thresholds.blind_s, thresholds.clear_s, thresholds.cooldown_s),
            UNWATCHED: Condition(raise_s=thresholds.unwatched_s, clear_s=0, cooldown_s=0),
        }
        self.reset_patient()

    @property
    def raised_keys(self) -> list[AlertKey]:
        """The open alerts, the most urgent of each face first."""
        return [key for key, condition in self.conditions.items() if condition.is_raised]

    def reset_patient(self) -> list[Transition]:
        """Restart every count that concerns a face. Return the clearings of the alerts that this ends."""
        thresholds = self.thresholds
        ended = [Transition(key, None) for key in self.raised_keys if key.face]
        for key, raise_s in (
            (DISTRESS, thresholds.distress_s),
            (PAIN_EXPRESSION, thresholds.pain_expression_s),
            (EYES_CLOSED_STILL, thresholds.eyes_closed_still_s),
            (CANNOT_ASSESS, thresholds.cannot_assess_s),
            (FACE_LOST, thresholds.face_lost_s),
            (OTHER_DISTRESS, thresholds.distress_s),
            (OTHER_PAIN_EXPRESSION, thresholds.pain_expression_s),
        ):
            self.conditions[key] = Condition(raise_s, thresholds.clear_s, thresholds.cooldown_s)
        self.patient_seen_s = -math.inf
        self.other_seen_s = -math.inf
        self.absent_since_s: float | None = None
        self.view_state = "starting"
        return ended

    def update(self, observation: Observation) -> list[Transition]:
        """Count one frame, and set `view_state`."""
        interval_s = observation.time_s - self.frame_time_s
        self.frame_time_s = observation.time_s
        if not 0 <= interval_s <= MAX_FRAME_INTERVAL_S:
            interval_s = 0.0
            self.patient_seen_s = -math.inf
        self.time_s += interval_s
        return self.count_evidence(self.collect_evidence(observation), interval_s)

    def report_camera_down(self) -> list[Transition]:
        """Raise `camera_down`. The time until the next frame is not counted."""
        self.frame_time_s = math.inf
        self.view_state = "camera_down"
        self.conditions[CAMERA_DOWN].against_s = 0.0
        return self.count_evidence({CAMERA_DOWN: FOR}, 0.0)

    def report_unwatched(self, duration_s: float | None) -> list[Transition]:
        """Count `duration_s` of pause or driving so far. None means that the bed is watched."""
        is_watched = duration_s is None or not self.thresholds.unwatched_s
        condition = self.conditions[UNWATCHED]
        if is_watched:
            has_changed = condition.count_against(0.0, 0.0)
        else:
            has_changed = condition.count_for(FOR, (duration_s or 0.0) - condition.for_s, 0.0)
        return [self.build_transition(UNWATCHED)] if has_changed else []

    def count_evidence(self, evidence: dict[AlertKey, Evidence], interval_s: float) -> list[Transition]:
        """Update the conditions in `evidence`. The others are unobserved in this frame."""
        return [
            self.build_transition(key)
            for key, item in evidence.items()
            if self.conditions[key].update(item, self.time_s, interval_s)
        ]

    def build_transition(self, key: AlertKey) -> Transition:
        """Describe the state that the condition of `key` has just entered."""
        condition = self.conditions[key]
        return Transition(key, condition.get_cause() if condition.is_raised else None)

    def collect_evidence(self, observation: Observation) -> dict[AlertKey, Evidence]:
        """Return the evidence in `observation` for each condition that it observes."""
        evidence = {CAMERA_DOWN: AGAINST}
        if observation.blind_s is not None:
            evidence[CAMERA_BLIND] = Evidence(True, held_s=observation.blind_s)
            self.view_state = "camera_blind"
            self.absent_since_s = None
            return evidence
        if observation.is_seeing:
            evidence[CAMERA_BLIND] = AGAINST
        if observation.driving:
            self.view_state = "driving"
            return evidence
        if observation.patient:
            evidence.update(self.assess_patient(observation.patient, observation.quiet_hours))
        else:
            evidence.update(self.assess_absence())
        evidence.update(self.assess_others(observation.others))
        return evidence

    def assess_patient(self, patient: FaceState, quiet_hours: bool) -> dict[AlertKey, Evidence]:
        """Return the evidence of a frame that shows the patient."""
        self.patient_seen_s = self.time_s
        self.absent_since_s = None
        self.view_state = "watching" if patient.distress else "uncertain"
        is_awake = quiet_hours or patient.moved or patient.yawning
        pain_expression = None if patient.yawning else patient.pain_expression
        return {
            DISTRESS: self.assess_patient_distress(patient),
            PAIN_EXPRESSION: self.assess_pain(PAIN_EXPRESSION, pain_expression),
            EYES_CLOSED_STILL: AGAINST if is_awake else compare_score(patient.eyes_closed, EYES_OPEN, EYES_CLOSED),
            CANNOT_ASSESS: AGAINST if patient.distress else FOR,
            FACE_LOST: AGAINST,
        }

    def assess_patient_distress(self, patient: FaceState) -> Evidence:
        """A crying person often covers the face, so an unreadable one may continue a count, but not start or end it."""
        if patient.unreadable_distress and self.conditions[DISTRESS].for_s >= MIN_READABLE_DISTRESS_S:
            return compare_score(patient.unreadable_distress, -math.inf, self.thresholds.distress_raise)
        return self.assess_distress(get_countable_distress(patient))

    def assess_absence(self) -> dict[AlertKey, Evidence]:
        """Return the evidence of a frame that does not show the patient."""
        if self.absent_since_s is None:
            self.absent_since_s = self.time_s
        if self.time_s - self.patient_seen_s < ABSENCE_DELAY_S and self.view_state in ("watching", "uncertain"):
            return {}
        self.view_state = "no_face"
        return {FACE_LOST: Evidence(True, held_s=self.time_s - self.absent_since_s)}

    def assess_others(self, others: Sequence[FaceState]) -> dict[AlertKey, Evidence]:
        """Return the evidence about the other faces. Unlike the patient's, their alerts end when they leave."""
        if not others:
            has_left = self.time_s - self.other_seen_s >= ABSENCE_DELAY_S
            return {OTHER_DISTRESS: AGAINST, OTHER_PAIN_EXPRESSION: AGAINST} if has_left else {}
        self.other_seen_s = self.time_s
        pain_expression = select_strongest([face.pain_expression for face in others if not face.yawning])
        return {
            OTHER_DISTRESS: self.assess_distress(select_strongest([get_countable_distress(face) for face in others])),
            OTHER_PAIN_EXPRESSION: self.assess_pain(OTHER_PAIN_EXPRESSION, pain_expression),
        }

    def assess_distress(self, distress: Measurement | None) -> Evidence:
        """Compare `distress` with its thresholds."""
        return compare_score(distress, self.thresholds.distress_clear, self.thresholds.distress_raise)

    def assess_pain(self, key: AlertKey, pain_expression: Measurement | None) -> Evidence:
        """Compare `pain_expression` with its thresholds.

        A sleeping face can rest between the two for hours. So that its brief peaks do not add up, any score under
        `pain_expression_raise` counts against an alert that is not yet raised.
        """
        raise_score = self.thresholds.pain_expression_raise
        clear_score = self.thresholds.pain_expression_clear if self.conditions[key].is_raised else raise_score
        return compare_score(pain_expression, clear_score, raise_score)
