"""The text of an alert: whose face raised it, and why."""

from __future__ import annotations

import re
from typing import Mapping

from edgefer.service.alerts.condition import Cause
from edgefer.service.alerts.policy import AlertKey

MIN_STRENGTH = 0.05
MAX_EXPRESSION_COUNT = 4
SUBJECTS = {"patient": "The patient's face", "other": "A face that is not the patient's"}


def select_expressions(expressions: Mapping[str, float]) -> dict[str, float]:
    """Return the strongest of `expressions`, strongest first, under names that a message accepts."""
    strongest = sorted(expressions.items(), key=lambda item: -item[1])[:MAX_EXPRESSION_COUNT]
    return {
        re.sub(r"[/+#\x00-\x1f\x7f]", " ", name)[:64]: round(min(strength, 1.0), 2)
        for name, strength in strongest
        if strength >= MIN_STRENGTH
    }


def format_duration(duration_s: float) -> str:
    """Return `duration_s` in seconds, or from two minutes in minutes."""
    return f"{duration_s / 60:.0f} min" if duration_s >= 120 else f"{round(duration_s, 1):g} s"


def describe_face_alert(key: AlertKey, cause: Cause) -> str:
    """Return the sentence that explains an alert about a face."""
    subject = SUBJECTS[key.face or "patient"]
    duration = format_duration(cause.duration_s)
    if key.kind == "face_lost":
        return f"{subject} has been out of view for {duration}."
    if key.kind == "cannot_assess":
        return f"{subject} has been covered, turned away or unclear for {duration}."
    if key.kind == "eyes_closed_still":
        return f"The patient's eyes have been closed, with no head movement, for {duration}."
    strengths = ", ".join(f"{name} {strength:.0%}" for name, strength in select_expressions(cause.expressions).items())
    scored = f"{subject} scored {cause.score or 0:.2f} for {duration}"
    return f"{scored}: {strengths}." if strengths else f"{scored}."
