"""Covered faces are unknown, and dolls are not faces, with the bundled face networks."""

import cv2
import numpy as np
import pytest

from edgefer import Analyzer
from edgefer.datasets.astronaut import FACE_SIZE, FACE_X, FACE_Y
from edgefer.errors import EngineError
from edgefer.vision.track_checker import ROUTINE_INTERVAL_S

EYES = ((203, 101), (247, 103))
FRAME_INTERVAL_S = 1 / 30


def add_mask(portrait, luma=200):
    outline = np.array([(180, 120), (224, 112), (268, 122), (258, 160), (222, 178), (188, 158)])
    return cv2.fillPoly(portrait.copy(), [outline], (luma,) * 3, cv2.LINE_AA)


def add_hand(portrait):
    """Four fingers across the mouth, in the colour of the cheek."""
    image = portrait.copy()
    skin = portrait[120, 198].astype(float)
    cv2.ellipse(image, (280, 158), (36, 30), 20, 0, 360, (0.92 * skin).tolist(), cv2.FILLED, cv2.LINE_AA)
    for index, tip_x in enumerate((196, 188, 193, 205)):
        ends = (tip_x, 132 + 12 * index), (265, 137 + 12 * index)
        cv2.line(image, *ends, (0.65 * skin).tolist(), 13, cv2.LINE_AA)
        cv2.line(image, *ends, skin.tolist(), 9, cv2.LINE_AA)
    return image


def add_glasses(portrait, thickness):
    image = portrait.copy()
    for eye in EYES:
        cv2.ellipse(image, eye, (19, 13), 2, 0, 360, (20, 20, 20), thickness, cv2.LINE_AA)
    return image


def draw_doll():
    image = np.full((512, 512, 3), 120, np.uint8)
    cv2.ellipse(image, (FACE_X, FACE_Y - 14), (62, 70), 0, 0, 360, (50,) * 3, cv2.FILLED, cv2.LINE_AA)
    cv2.ellipse(image, (FACE_X, FACE_Y), (48, 60), 0, 0, 360, (215,) * 3, cv2.FILLED, cv2.LINE_AA)
    for eye in EYES:
        cv2.circle(image, eye, 7, (20,) * 3, cv2.FILLED, cv2.LINE_AA)
    cv2.circle(image, (224, 125), 3, (150,) * 3, cv2.FILLED, cv2.LINE_AA)
    return cv2.ellipse(image, (223, 140), (20, 10), 0, 0, 180, (50,) * 3, 4, cv2.LINE_AA)


def process_segments(analyzer, *segments):
    """Return the faces of each frame, for segments of (image, frame count)."""
    frames = [image for image, count in segments for _ in range(count)]
    return [analyzer.process(frame, index * FRAME_INTERVAL_S) for index, frame in enumerate(frames)]


@pytest.mark.parametrize("options", [{}, {"engine": "trivit"}, {"finder": "facefinder", "follower": "facefollower"}])
def test_mask_or_hand_makes_a_face_uncertain(portrait, options):
    with Analyzer(**options) as analyzer:
        (face,) = analyzer.analyze(portrait)
        assert (face.label, face.readable) == ("happy", True)
        for image in (add_mask(portrait), add_mask(portrait, luma=40), add_hand(portrait)):
            (face,) = analyzer.analyze(image)
            assert (face.label, face.readable, face.pain_expression) == ("uncertain", False, None)
            assert face.eyes_closed is not None


def test_sunglasses_hide_the_eyes_and_spectacles_do_not(analyzer, portrait):
    (face,) = analyzer.analyze(add_glasses(portrait, cv2.FILLED))
    assert (face.readable, face.eyes_closed) == (True, None)
    (face,) = analyzer.analyze(add_glasses(portrait, 2))
    assert face.readable
    assert face.eyes_closed < 0.5


def test_doll_is_not_a_face(analyzer):
    assert analyzer.analyze(draw_doll()) == []
    assert not any(process_segments(analyzer, (draw_doll(), 10)))


def test_faces_in_a_callers_boxes_are_checked(analyzer, portrait):
    box = FACE_X - FACE_SIZE / 2, FACE_Y - FACE_SIZE / 2, FACE_SIZE, FACE_SIZE
    labels = [analyzer.analyze(image, [box])[0].label for image in (portrait, add_mask(portrait), draw_doll())]
    assert labels == ["happy", "uncertain", "uncertain"]


@pytest.mark.parametrize(("follower", "delay_frames"), [(None, 3), ("facefollower", 7)])
def test_track_is_unreadable_while_it_is_covered(portrait, follower, delay_frames):
    with Analyzer(follower=follower) as analyzer:
        faces = [
            face for (face,) in process_segments(analyzer, (portrait, 10), (add_mask(portrait), 10), (portrait, 10))
        ]
    assert {face.id for face in faces} == {1}
    assert all(face.readable for face in faces[:10] + faces[20 + delay_frames :])
    assert not any(face.readable for face in faces[10 + delay_frames : 20])


def test_track_ends_when_a_doll_replaces_its_face(analyzer, portrait):
    results = process_segments(analyzer, (portrait, 5), (draw_doll(), 45))
    assert results[4]
    assert not any(results[-5:])


def test_steady_track_is_checked_only_at_the_routine_interval(analyzer, portrait, monkeypatch):
    checker = analyzer.networks[3]
    frame = portrait[:220, 120:330]
    process_segments(analyzer, (frame, 10))
    crop_counts = []
    run = checker.run
    monkeypatch.setattr(checker, "run", lambda crops: crop_counts.append(len(crops)) or run(crops))
    for index in range(10, 100):
        analyzer.process(frame, index * FRAME_INTERVAL_S)
    assert sum(crop_counts) == pytest.approx(90 * FRAME_INTERVAL_S / ROUTINE_INTERVAL_S, abs=1)


def test_checker_without_occlusion_outputs_is_rejected():
    with pytest.raises(EngineError, match="expression_hidden and eyes_hidden"):
        Analyzer(checker="facefollower")
