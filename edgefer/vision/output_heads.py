"""Decoders from scores to the optional fields of `Face`. To add an output, add a head to `create_heads`."""

from __future__ import annotations

import re
from typing import Protocol

from edgefer.metadata.labels import normalize_label
from edgefer.metadata.manifest import EYES_CLOSED, ModelSpec
from edgefer.vision.face import Face
from edgefer.vision.pain import DISTRESS_EXPONENT, DISTRESS_LABELS, EYES_CLOSED_WEIGHT, MIDPOINT, PainBaseline
from edgefer.vision.yawn import MIN_SQUINT, OPEN_JAW, YawnTimer


def get_action_units(spec: ModelSpec) -> tuple[str, ...]:
    """Return the named outputs that are action units of the Facial Action Coding System, such as "AU04"."""
    return tuple(name for name in spec.named_outputs if re.fullmatch(r"AU\d+", name))


class OutputHead(Protocol):
    """Sets some fields of a `Face`. Each track has its own instances, so a head may keep state between frames."""

    def decode(self, face: Face, scores: list[float], interval_s: float | None) -> None:
        """Set the fields. `interval_s` is the time since the previous frame; if None, use and change no state."""


class ActionUnitHead:
    """Sets `action_units`."""

    def __init__(self, spec: ModelSpec) -> None:
        indices = spec.output_indices
        self.indices = [(name, indices[name]) for name in get_action_units(spec)]

    def decode(self, face: Face, scores: list[float], interval_s: float | None) -> None:
        action_units = face.action_units
        for name, index in self.indices:
            action_units[name] = scores[index]


class YawnHead:
    """Sets `yawning`."""

    def __init__(self, spec: ModelSpec, timer: YawnTimer) -> None:
        self.jaw_index = spec.output_indices["AU26"]
        self.squint_index = spec.output_indices.get("AU07")
        self.timer = timer

    def decode(self, face: Face, scores: list[float], interval_s: float | None) -> None:
        if face.readable:
            jaw_drop = scores[self.jaw_index]
            has_yawn_jaw = jaw_drop >= OPEN_JAW if interval_s is None else self.timer.update(jaw_drop, interval_s)
            if has_yawn_jaw:
                face.yawning = self.squint_index is None or scores[self.squint_index] >= MIN_SQUINT


class PainHead:
    """Sets `pain_expression` by the formula in pain.py. It reads `yawn_timer`, which a `YawnHead` updates."""

    def __init__(self, spec: ModelSpec, yawn_timer: YawnTimer) -> None:
        indices = spec.output_indices
        self.brow_index = indices["AU04"]
        self.squint_index = indices["AU07"]
        self.lip_index = indices["AU10"]
        self.jaw_index = indices["AU26"]
        self.has_eyes_output = EYES_CLOSED in indices
        self.distress_indices = [
            index for index, name in enumerate(spec.labels) if normalize_label(name) in DISTRESS_LABELS
        ]
        self.yawn_timer = yawn_timer
        self.baseline = PainBaseline()

    def decode(self, face: Face, scores: list[float], interval_s: float | None) -> None:
        if not face.readable or (face.eyes_closed is None and self.has_eyes_output):
            return  # Most terms of the score are action units around the eyes.
        distress = 0.0 if self.distress_indices else 1.0
        for index in self.distress_indices:
            distress += scores[index]
        jaw_drop = scores[self.jaw_index]
        if interval_s is not None and self.yawn_timer.is_prolonged:
            jaw_drop *= 1.0 - distress  # The jaw term exists to reject yawns, and this may be a scream.
        gain = distress**DISTRESS_EXPONENT * (1.0 - jaw_drop)
        upper_face = scores[self.brow_index] + scores[self.squint_index]
        intensity = upper_face + scores[self.lip_index] + EYES_CLOSED_WEIGHT * (face.eyes_closed or 0.0)
        if interval_s is not None:
            if intensity * gain < MIDPOINT and not self.yawn_timer.is_open:
                self.baseline.update(upper_face, interval_s)
            intensity -= self.baseline.offset
        squared = (intensity * gain) ** 2 if intensity > 0.0 else 0.0
        face.pain_expression = squared / (squared + MIDPOINT * MIDPOINT)


class SadToPainHead:
    """Sets `sad_to_pain`. An image, or the first frame of a track, counts as its own previous frame."""

    def __init__(self, spec: ModelSpec) -> None:
        self.sad_index = spec.labels.index("sad")
        self.painful_index = spec.labels.index("painful")
        self.previous_sad: float | None = None

    def decode(self, face: Face, scores: list[float], interval_s: float | None) -> None:
        sad = scores[self.sad_index]
        previous_sad = sad if interval_s is None or self.previous_sad is None else self.previous_sad
        face.sad_to_pain = max(previous_sad, scores[self.painful_index])
        if interval_s is not None:
            self.previous_sad = sad


def create_heads(spec: ModelSpec) -> list[OutputHead]:
    """Create the heads for which the model has the required outputs, in the order in which they must run."""
    heads: list[OutputHead] = []
    yawn_timer = YawnTimer()
    if get_action_units(spec):
        heads.append(ActionUnitHead(spec))
    if "AU26" in spec.named_outputs:
        heads.append(YawnHead(spec, yawn_timer))
    if {"AU04", "AU07", "AU10", "AU26"} <= set(spec.named_outputs):
        heads.append(PainHead(spec, yawn_timer))
    if {"sad", "painful"} <= set(spec.labels):
        heads.append(SadToPainHead(spec))
    return heads
