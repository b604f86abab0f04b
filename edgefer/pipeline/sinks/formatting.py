"""Faces as short text, for the terminal and for captions."""

from __future__ import annotations

from edgefer.metadata.labels import UNCERTAIN
from edgefer.vision.face import Face

MAX_LISTED_FACES = 8
ACTIVE_THRESHOLD = 0.5  # Closed eyes and action units are listed above this score.


def format_label(face: Face) -> str:
    """Return the ID, label and flags of `face`, such as "#1 neutral 93%, yawning"."""
    text = f"#{face.id} {face.label}"
    if face.label != UNCERTAIN:
        text += f" {face.confidence:.0%}"
    if (face.eyes_closed or 0) > ACTIVE_THRESHOLD:
        text += ", eyes closed"
    if face.yawning:
        text += ", yawning"
    return text


def format_pain_expression(face: Face) -> str:
    """Return the score as text: "n/a" if `face` cannot be scored, and empty if the model has no action units."""
    if face.pain_expression is None:
        return "pain expression n/a" if face.action_units else ""
    return f"pain expression {face.pain_expression:.2f}"


def format_face(face: Face, is_detailed: bool = True) -> str:
    """Return the label and pain expression; if `is_detailed`, also the active action units and the head pose."""
    parts = [format_label(face), format_pain_expression(face)]
    if is_detailed and face.readable:
        parts.append("+".join(name for name, score in face.action_units.items() if score > ACTIVE_THRESHOLD))
    if is_detailed and face.head_pose:
        parts.append(" ".join(f"{axis} {round(angle)}" for axis, angle in face.head_pose._asdict().items()))
    return ", ".join(filter(None, parts))


def format_faces(faces: list[Face]) -> str:
    """Return one line for `faces`. Only a single face gets details, since the line has to fit a terminal."""
    parts = [format_face(face, is_detailed=len(faces) == 1) for face in faces[:MAX_LISTED_FACES]]
    if len(faces) > MAX_LISTED_FACES:
        parts.append(f"{len(faces) - MAX_LISTED_FACES} more")
    return "; ".join(parts) or "no face"
