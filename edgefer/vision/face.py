"""The result record of `Analyzer`."""

from __future__ import annotations

from dataclasses import dataclass, field

from edgefer.kernels.geometry import HeadPose


@dataclass
class Face:
    """One face in one frame. Later calls never change it."""

    id: int  # Constant while a face is tracked. For a single image, an index from 1.
    box: tuple[float, float, float, float]  # x, y, width and height in frame pixels, within the frame.
    landmarks: tuple[tuple[float, float], ...]  # Two eyes, nose, two mouth corners. Empty for a caller's box.
    label: str  # "uncertain" if `confidence` is low, or the face is not `readable`.
    confidence: float  # The largest of `probabilities`.
    probabilities: dict[str, float]
    eyes_closed: float | None  # From 0 to 1; None if the eyes are hidden, or the model has no such output.
    readable: bool = True  # Whether it is large, visible and frontal enough for `probabilities` to be valid.
    # For a model with both classes: the larger of the previous frame's "sad" and this frame's "painful".
    # It indicates a transition from one to the other, and is not a probability of pain.
    sad_to_pain: float | None = None
    # Intensities from 0 to 1, such as {"AU04": 0.7}. Empty for a model without action units.
    action_units: dict[str, float] = field(default_factory=dict)
    # Pain-related facial action, from 0 to 1. None if the face is not `readable`, or the model lacks its inputs.
    pain_expression: float | None = None
    head_pose: HeadPose | None = None  # None without `landmarks`.
    yawning: bool = False  # False for a model without the jaw-drop action unit, AU26.
