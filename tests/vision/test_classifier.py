"""From a classifier's scores to `Face` records, with scripted network outputs and simulated time."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefer import Image
from edgefer.datasets.fer2013 import LABELS
from edgefer.engines.base import TensorSpec
from edgefer.errors import EngineError
from edgefer.kernels import Detection
from edgefer.metadata.manifest import FER_FRAMING, FORMAT_VERSION, Manifest, ModelSpec, Preprocessing, Verification
from edgefer.vision import pain, yawn
from edgefer.vision.classifier import Classifier
from edgefer.vision.network import Network
from edgefer.vision.occlusion import Occlusion
from edgefer.vision.tracker import Track

ACTION_UNITS = ("AU01", "AU02", "AU04", "AU07", "AU10", "AU12", "AU26")
INPUT = Preprocessing(width=4, height=4, colour="grey", stretch=False, mean=(0.5,), std=(0.5,), framing=FER_FRAMING)
IMAGE = Image.from_array(np.zeros((200, 200), np.uint8))
LANDMARKS = ((80, 85), (120, 85), (100, 108), (83, 127), (117, 127))
DETECTION = Detection(score=1.0, x=100, y=100, width=90, height=110, angle=0.0, size=99.5, landmarks=LANDMARKS)

CALM = {"neutral": 0.95, "sad": 0.05, "AU04": 0.15, "AU07": 0.35}
LOWERED_BROWS = {**CALM, "AU04": 0.45}
GRIMACE = {"neutral": 0.4, "sad": 0.6, "AU04": 0.6, "AU07": 0.6, "AU10": 0.15}
YAWN = {**GRIMACE, "AU26": 0.7}
SCREAM = {"neutral": 0.1, "fear": 0.9, "AU04": 0.6, "AU07": 0.6, "AU10": 0.3, "AU26": 0.7}


class ScriptedEngine:
    backend = "scripted"
    max_batch = 1
    input = TensorSpec((1, 4, 4), np.dtype(np.float32))

    def __init__(self, spec):
        self.names = (*spec.labels, *spec.sigmoid_outputs)
        self.output = TensorSpec((spec.outputs,), np.dtype(np.float32))
        self.scores = {}

    def get_input_buffer(self):
        return np.empty((1, 1, 4, 4), np.float32)

    def infer(self, count):
        return np.float32([[self.scores.get(name, 0) for name in self.names]])


def create_track(track_id):
    return Track(track_id, DETECTION, seen_s=0.0, template=np.zeros(1), template_s=0.0)


class ScriptedFace:
    """One face whose network outputs the test specifies by name."""

    def __init__(self, labels=LABELS, named_outputs=ACTION_UNITS, eyes_closed=True, frame_rate=10):
        spec = ModelSpec(
            name="scripted",
            task="classify",
            input=INPUT,
            labels=labels,
            scores="probabilities",
            eyes_closed=eyes_closed,
            named_outputs=named_outputs,
        )
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            sha256="",
            model=spec,
            layout="NCHW",
            precision="fp32",
            verification=Verification(status="unverified", detail=""),
            built_with={},
            rebuild="",
            probe=(),
        )
        self.engine = ScriptedEngine(spec)
        self.classifier = Classifier(Network(Path("scripted"), manifest, self.engine))
        self.frame_rate = frame_rate
        self.track = create_track(1)

    def classify_image(self, scores, detection=DETECTION):
        self.engine.scores = scores
        return self.classifier.classify_faces(IMAGE, [detection], [Occlusion()])[0]

    def classify_video(self, scores, duration_s):
        self.engine.scores = scores
        frame_count = max(round(duration_s * self.frame_rate), 1)
        interval_s = 1 / self.frame_rate
        return [self.classifier.classify_tracks(IMAGE, [self.track], 0.0, interval_s)[0] for _ in range(frame_count)]


def get_image_score(scores):
    return ScriptedFace().classify_image(scores).pain_expression


@pytest.mark.parametrize("frame_rate", [10, 30, 100])
def test_smoothing_is_in_seconds_at_any_frame_rate(frame_rate):
    scripted_face = ScriptedFace(frame_rate=frame_rate)
    scripted_face.classify_video({"neutral": 1}, 0)
    faces = scripted_face.classify_video({"fear": 1, "AU01": 1}, 0.2)
    assert faces[0].label == "neutral"
    expected = pytest.approx(1 - math.exp(-0.2 / 0.15))
    assert (faces[-1].probabilities["fear"], faces[-1].action_units["AU01"]) == (expected, expected)


@pytest.mark.parametrize(
    ("changes", "readable"),
    [
        ({}, True),
        ({"landmarks": ((94, 85), (106, 85), *LANDMARKS[2:])}, False),
        ({"x": 5}, False),
        ({"size": 20}, False),
    ],
)
def test_profile_truncated_and_small_faces_are_not_scored(changes, readable):
    face = ScriptedFace().classify_image(YAWN, DETECTION._replace(**changes))
    assert (face.readable, face.label) == (readable, "sad" if readable else "uncertain")
    assert (face.pain_expression is not None, face.yawning) == (readable, readable)
    assert face.box[0] >= 0


def test_low_confidence_label_is_uncertain_but_has_a_pain_score():
    face = ScriptedFace().classify_image({**GRIMACE, "neutral": 0.4, "sad": 0.3, "angry": 0.3})
    assert (face.label, face.readable) == ("uncertain", True)
    assert face.pain_expression > 0.65


@pytest.mark.parametrize(
    ("flag", "label", "eyes_closed"), [("expression_hidden", "uncertain", 0), ("eyes_hidden", "sad", None)]
)
def test_an_occluded_face_has_no_pain_score(flag, label, eyes_closed):
    scripted_face = ScriptedFace()
    scores = [float(GRIMACE.get(name, 0)) for name in scripted_face.engine.names]
    heads = scripted_face.classifier.image_heads
    face = scripted_face.classifier.build_face(1, DETECTION, scores, IMAGE, heads, occlusion=Occlusion(**{flag: True}))
    assert (face.label, face.eyes_closed, face.pain_expression) == (label, eyes_closed, None)


def test_invalid_outputs_raise_an_error():
    with pytest.raises(EngineError, match="invalid scores"):
        ScriptedFace().classify_image({**CALM, "AU04": math.nan})
    with pytest.raises(EngineError, match="invalid scores"):
        ScriptedFace().classify_video({**CALM, "AU04": math.nan}, 0)


@given(st.permutations((*ACTION_UNITS, "other")), st.booleans())
def test_outputs_are_found_by_name_in_any_order(named_outputs, eyes_closed):
    face = ScriptedFace(named_outputs=tuple(named_outputs), eyes_closed=eyes_closed).classify_image(
        {**YAWN, "other": 1}
    )
    assert face.action_units == pytest.approx({name: YAWN.get(name, 0) for name in ACTION_UNITS})
    assert face.eyes_closed == (0 if eyes_closed else None)
    assert face.pain_expression == get_image_score(YAWN)


@pytest.mark.parametrize("named_outputs", [(), ("AU04", "AU26")])
def test_a_model_without_the_required_units_has_no_pain_score(named_outputs):
    face = ScriptedFace(named_outputs=named_outputs).classify_image(YAWN)
    assert (tuple(face.action_units), face.pain_expression, face.yawning) == (named_outputs, None, bool(named_outputs))
    assert face.head_pose is not None


@given(st.tuples(*[st.floats(0, 1, width=32)] * 6))
def test_an_image_is_scored_by_the_documented_formula(values):
    brow, squint, lip, jaw, eyes, distress = values
    scores = {"AU04": brow, "AU07": squint, "AU10": lip, "AU26": jaw, "eyes_closed": eyes, "happy": 1 - distress}
    scores.update(dict.fromkeys(("sad", "angry", "disgust", "fear"), distress / 4))
    raw = (brow + squint + lip + 0.2 * eyes) * distress**0.1 * (1 - jaw)
    assert get_image_score(scores) == pytest.approx(raw**2 / (raw**2 + 0.77**2), abs=1e-4)


def test_pain_score_does_not_saturate():
    strongest = {"sad": 1, "AU04": 1, "AU07": 1, "AU10": 1, "eyes_closed": 1}
    assert round(get_image_score({**strongest, "AU10": 0.99}), 4) < round(get_image_score(strongest), 4) < 1


def test_single_images_do_not_change_state():
    scripted_face = ScriptedFace()
    assert len({scripted_face.classify_image(LOWERED_BROWS).pain_expression for _ in range(200)}) == 1


@pytest.mark.parametrize("frame_rate", [1, 30])
def test_the_baseline_reduces_the_score_of_a_face_with_high_resting_units(frame_rate):
    faces = ScriptedFace(frame_rate=frame_rate).classify_video(LOWERED_BROWS, 12)
    assert faces[0].pain_expression == get_image_score(LOWERED_BROWS)
    assert faces[-1].pain_expression == pytest.approx(get_image_score({**LOWERED_BROWS, "AU04": 0.25}), abs=1e-4)


def test_the_baseline_raises_the_score_of_a_face_with_low_resting_units():
    scripted_face = ScriptedFace()
    scripted_face.classify_video({**CALM, "AU04": 0, "AU07": 0.1}, 12)
    assert scripted_face.classify_video(GRIMACE, 2)[-1].pain_expression > get_image_score(GRIMACE) + 0.02


@pytest.mark.parametrize("calm_s", [0, 3, 60])
def test_the_baseline_never_absorbs_a_lasting_expression(calm_s):
    scripted_face = ScriptedFace(frame_rate=2)
    if calm_s:
        scripted_face.classify_video(CALM, calm_s)
    faces = scripted_face.classify_video(GRIMACE, 600)
    assert faces[-1].pain_expression == pytest.approx(get_image_score(GRIMACE), abs=0.01)


def test_the_baseline_does_not_absorb_a_gradual_onset():
    scripted_face = ScriptedFace(frame_rate=2)
    for progress in np.linspace(0, 1, 60):
        scores = {name: CALM.get(name, 0) * (1 - progress) + value * progress for name, value in GRIMACE.items()}
        faces = scripted_face.classify_video(scores, 10)
    assert faces[-1].pain_expression == pytest.approx(get_image_score(GRIMACE), abs=0.01)


def test_the_baseline_decreases_when_resting_units_decrease():
    scripted_face = ScriptedFace(frame_rate=2)
    scripted_face.classify_video(LOWERED_BROWS, 15)
    assert scripted_face.classify_video(CALM, 180)[-1].pain_expression == pytest.approx(get_image_score(CALM), abs=0.01)


@given(st.lists(st.tuples(st.floats(0, 2), st.floats(0, 2)), max_size=60))
def test_the_baseline_is_bounded(frames):
    baseline = pain.PainBaseline()
    for intensity, interval_s in frames:
        baseline.update(intensity, interval_s)
        assert pain.MIN_OFFSET <= baseline.offset <= pain.MAX_OFFSET


def test_each_track_has_its_own_baseline():
    scripted_face = ScriptedFace()
    scripted_face.classify_video(LOWERED_BROWS, 12)
    scripted_face.track = create_track(2)
    assert scripted_face.classify_video(GRIMACE, 0)[0].pain_expression == get_image_score(GRIMACE)


@pytest.mark.parametrize("frame_rate", [2, 10, 60])
def test_repeated_yawns_are_flagged_and_score_low(frame_rate):
    scripted_face = ScriptedFace(frame_rate=frame_rate)
    for _ in range(4):
        assert not any(face.yawning for face in scripted_face.classify_video(CALM, 8)[frame_rate:])
        faces = scripted_face.classify_video(YAWN, 7)
        assert all(face.yawning for face in faces[frame_rate:])
        assert max(face.pain_expression for face in faces) < 0.5


def test_an_open_jaw_with_wide_eyes_is_not_a_yawn():
    gasp = {"neutral": 0.1, "fear": 0.9, "AU07": 0.05, "AU26": 0.7}
    scripted_face = ScriptedFace()
    assert scripted_face.classify_image(YAWN).yawning
    assert not scripted_face.classify_image(gasp).yawning
    assert not any(face.yawning for face in scripted_face.classify_video(gasp, 5))


def test_speech_is_not_a_yawn():
    scripted_face = ScriptedFace(frame_rate=30)
    for _ in range(50):
        faces = scripted_face.classify_video({**CALM, "AU26": 0.5}, 0.2) + scripted_face.classify_video(CALM, 0.15)
        assert not any(face.yawning for face in faces)


@pytest.mark.parametrize("pause_s", [0, 1])
def test_screaming_stops_counting_as_a_yawn(pause_s):
    scripted_face = ScriptedFace()
    for _ in range(8):
        faces = scripted_face.classify_video(SCREAM, 3)
        if pause_s:
            scripted_face.classify_video(GRIMACE, pause_s)
    assert not any(face.yawning for face in faces)
    assert min(face.pain_expression for face in faces) > 0.65
    scripted_face.classify_video(CALM, yawn.MAX_ACCUMULATED_S)
    assert scripted_face.classify_video(YAWN, 2)[-1].yawning


def test_sleeping_with_an_open_mouth_scores_low():
    faces = ScriptedFace(frame_rate=2).classify_video({**CALM, "AU07": 0.55, "AU26": 0.5, "eyes_closed": 1}, 120)
    assert max(face.pain_expression for face in faces) < 0.3


def test_a_trained_painful_class_gives_sad_to_pain_and_counts_as_distress():
    scripted_face = ScriptedFace(labels=("neutral", "sad", "painful"), frame_rate=0.1)
    assert scripted_face.classify_image({"neutral": 0.1, "sad": 0.7, "painful": 0.2}).sad_to_pain == pytest.approx(0.7)
    scripted_face.classify_video({"neutral": 0.1, "sad": 0.9}, 0)
    faces = scripted_face.classify_video({**GRIMACE, "sad": 0, "painful": 0.6}, 20)
    assert [face.sad_to_pain for face in faces] == pytest.approx([0.9, 0.6])
    assert (faces[-1].label, faces[-1].pain_expression) == ("painful", pytest.approx(get_image_score(GRIMACE)))
