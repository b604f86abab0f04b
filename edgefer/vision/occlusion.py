"""What a mask, a hand or sunglasses hide of a face, from the checker's scores."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Sequence

from edgefer.errors import EngineError
from edgefer.kernels import Detection, Image
from edgefer.metadata.manifest import OCCLUSION_OUTPUTS
from edgefer.vision.detector import Detector

EXPRESSION_HIDDEN_SCORE = 0.35  # It flags under 3% of uncovered validation faces.
EYES_HIDDEN_SCORE = 0.5
RELEASE_RATIO = 0.6  # Hysteresis: a hidden part is visible again below this fraction of its threshold.
MIN_FACE_SCORE = 0.03  # Under this, the checker rejects a face that a track or a caller's box asserts.


class Occlusion(NamedTuple):
    """The checker's result for one face."""

    expression_hidden: bool = False
    eyes_hidden: bool = False
    is_rejected: bool = False  # It is no human face, so nothing can be read from it.


VISIBLE = Occlusion()
REJECTED = Occlusion(expression_hidden=True, eyes_hidden=True, is_rejected=True)


@dataclass
class CheckState:
    """A track's last check."""

    occlusion: Occlusion = VISIBLE
    checked_s: float = -math.inf
    due_s: float = -math.inf
    signal: float = 0.0  # The sum of the follower's occlusion scores at `checked_s`.
    rejection_count: int = 0


class OcclusionChecker:
    """Runs the checker of `detector` on faces that are already located."""

    def __init__(self, detector: Detector) -> None:
        self.checker = detector.checker
        self.is_verifier = detector.verifier is detector.checker
        network = self.checker.network
        if network.spec.named_outputs != OCCLUSION_OUTPUTS:
            raise EngineError(
                f"checker must have the outputs {' and '.join(OCCLUSION_OUTPUTS)}, which {network.path} lacks. "
                "Give a model trained with export/facechecker.toml."
            )

    def check_faces(self, image: Image, faces: Sequence[Detection]) -> list[Occlusion]:
        """Return the occlusion of each of an image's `faces`. Those that the checker accepted have its scores."""
        return [
            self.apply_thresholds(face, VISIBLE) if face.named_scores else self.check_face(image, face, VISIBLE)
            for face in faces
        ]

    def check_face(self, image: Image, face: Detection, previous: Occlusion) -> Occlusion:
        """Return the occlusion of `face`, which was `previous` at its last check."""
        checked = self.checker.score_face(image, face)
        if self.is_verifier and checked.score < MIN_FACE_SCORE:
            return REJECTED
        return self.apply_thresholds(checked, previous)

    @staticmethod
    def apply_thresholds(checked: Detection, previous: Occlusion) -> Occlusion:
        """Convert the scores of `checked` to flags, with hysteresis from `previous`."""
        expression_score, eyes_score = checked.named_scores
        return Occlusion(
            expression_score >= EXPRESSION_HIDDEN_SCORE * (RELEASE_RATIO if previous.expression_hidden else 1),
            eyes_score >= EYES_HIDDEN_SCORE * (RELEASE_RATIO if previous.eyes_hidden else 1),
        )
