"""Classifying expressions, and deciding when a label is uncertain."""

from __future__ import annotations

import math
from typing import NoReturn, Sequence

import numpy as np

from edgefer.errors import EngineError
from edgefer.kernels import Detection, Image, SamplingRegion, get_face_region
from edgefer.kernels.decoder import create_score_decoder
from edgefer.kernels.geometry import create_framer, measure_face
from edgefer.metadata.labels import UNCERTAIN
from edgefer.metadata.manifest import EYES_CLOSED, FER_FRAMING, Preprocessing
from edgefer.vision.face import Face
from edgefer.vision.network import Crop, Network
from edgefer.vision.occlusion import VISIBLE, Occlusion
from edgefer.vision.output_heads import OutputHead, create_heads
from edgefer.vision.state_history import StateHistory
from edgefer.vision.tracker import Track

MIN_CONFIDENCE = 0.5  # Under this, the best label is more likely wrong than right.
MIN_READABLE_PX = 24
MIN_EYE_SPAN = 0.2  # In face sizes: 0.4 from the front, and half that at 60 degrees of yaw.
MIN_VISIBLE_FRACTION = 0.7  # Of the box, inside the frame.
SMOOTHING_S = 0.15  # Time constant. It attenuates a blink or an outlier frame; a real change appears within 0.2 s.
MAX_INTERVAL_S = 2.0  # The maximum duration of one frame for the output heads.


def get_fer_crop_region(spec: Preprocessing, crop: Image) -> SamplingRegion:
    """Return the region that `spec` requires from a `crop` that is framed like FER2013."""
    size = math.sqrt(crop.width * crop.height) / FER_FRAMING.scale
    return get_face_region(spec, crop.width / 2, crop.height / 2 - FER_FRAMING.shift * size, size, 0.0)


class Classifier:
    """Runs a classifier network and builds `Face` records.

    Scores are plain lists, which are faster than NumPy at this size: one probability per label, then one value from
    0 to 1 per name in `spec.sigmoid_outputs`.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.spec = network.spec
        self.labels = self.spec.labels
        self.get_region = create_framer(self.spec.input)
        self.eyes_index = self.spec.output_indices.get(EYES_CLOSED)
        self.image_heads = create_heads(self.spec)
        self.decode_scores = create_score_decoder(
            self.spec, network.engine.output.scale, network.engine.output.zero_point
        )

    def classify_faces(
        self, image: Image, detections: Sequence[Detection], occlusions: Sequence[Occlusion]
    ) -> list[Face]:
        """Classify the faces in a single image, with IDs from 1."""
        scores = self.score_crops([(image, self.get_region(face)) for face in detections])
        return [
            self.build_face(face_id, detection, face_scores, image, self.image_heads, None, occlusion)
            for face_id, (detection, face_scores, occlusion) in enumerate(zip(detections, scores, occlusions), 1)
        ]

    def classify_tracks(self, image: Image, tracks: Sequence[Track], time_s: float, elapsed_s: float) -> list[Face]:
        """Classify the tracks in a video frame. `elapsed_s` is the time since the previous frame, or infinity."""
        crops = [(image, self.get_region(track.detection)) for track in tracks]
        if self.spec.input.memory:
            outputs = self.run_streaming([(*crop, track.state_history) for crop, track in zip(crops, tracks)], time_s)
        else:
            outputs = self.network.run(crops)
        previous_weight = math.exp(-elapsed_s / SMOOTHING_S)
        interval_s = elapsed_s if elapsed_s < MAX_INTERVAL_S else MAX_INTERVAL_S
        faces = []
        for track, output in zip(tracks, outputs):
            track_interval_s = interval_s if track.scores else 0.0
            track.scores = self.decode_scores(output, track.scores, previous_weight) or self.raise_invalid_output()
            if track.heads is None:
                track.heads = create_heads(self.spec)
            faces.append(
                self.build_face(
                    track.id, track.detection, track.scores, image, track.heads, track_interval_s, track.check.occlusion
                )
            )
        return faces

    def run_streaming(
        self, crops: Sequence[tuple[Image, SamplingRegion, StateHistory]], time_s: float
    ) -> list[np.ndarray]:
        """Run a streaming model on each crop with its earlier state, and store the new state."""
        outputs = self.network.run([(image, region, history.get_state(time_s)) for image, region, history in crops])
        for (_, _, history), output in zip(crops, outputs):
            history.add_state(time_s, self.network.extract_state(output))
        return outputs

    def score_crops(self, crops: Sequence[Crop]) -> list[list[float]]:
        """Return the unsmoothed scores of each crop."""
        return [
            self.decode_scores(output, [], 0.0) or self.raise_invalid_output() for output in self.network.run(crops)
        ]

    def raise_invalid_output(self) -> NoReturn:
        """Raise the `EngineError` for scores that are not finite."""
        raise EngineError(f"{self.network.path} returned invalid scores. Export it again at a higher precision.")

    def build_face(
        self,
        face_id: int,
        detection: Detection,
        scores: list[float],
        image: Image,
        heads: Sequence[OutputHead] = (),
        interval_s: float | None = None,
        occlusion: Occlusion = VISIBLE,
    ) -> Face:
        """Decide `label`, `readable` and `eyes_closed`; then `heads`, which read those, set the optional fields."""
        visible_fraction, eye_span, box, head_pose = measure_face(detection, image.width, image.height)
        readable = (
            detection.size >= MIN_READABLE_PX
            and visible_fraction >= MIN_VISIBLE_FRACTION
            and eye_span >= MIN_EYE_SPAN
            and not occlusion.expression_hidden
        )
        eyes_closed = None if occlusion.eyes_hidden or self.eyes_index is None else scores[self.eyes_index]
        probabilities = dict(zip(self.labels, scores))
        confidence = max(probabilities.values())
        label = self.labels[scores.index(confidence)] if readable and confidence >= MIN_CONFIDENCE else UNCERTAIN
        # Positional arguments, since keywords are slower and this runs for each face of each frame.
        face = Face(face_id, box, detection.landmarks, label, confidence, probabilities, eyes_closed, readable)
        face.head_pose = head_pose
        for head in heads:
            head.decode(face, scores, interval_s)
        return face
