"""Face detection in crowds and against backlight."""

import cv2
import numpy as np
import pytest

from edgefer import Analyzer
from edgefer.datasets.astronaut import FACE_X, FACE_Y
from edgefer.errors import InputError
from edgefer.vision.detector import MAX_FACES
from support.helpers import get_center


def build_crowd(portrait, columns, rows):
    head = cv2.resize(
        portrait[FACE_Y - 80 : FACE_Y + 80, FACE_X - 80 : FACE_X + 80], (44, 44), interpolation=cv2.INTER_AREA
    )
    return np.tile(head, (rows, columns, 1))


def test_crowd_is_found_up_to_the_limit_and_rejected_past_it(portrait):
    with Analyzer(min_face_px=20) as analyzer:
        assert len(analyzer.analyze(build_crowd(portrait, 40, MAX_FACES // 40))) >= 0.99 * MAX_FACES
        with pytest.raises(InputError, match=f"more than {MAX_FACES} faces"):
            analyzer.analyze(build_crowd(portrait, 40, MAX_FACES // 40 + 1))


def test_backlit_head_is_found_and_followed(analyzer, portrait):
    person = np.zeros(portrait.shape, np.uint8)
    cv2.ellipse(person, (FACE_X, FACE_Y - 12), (66, 84), 0, 0, 360, (1, 1, 1), cv2.FILLED)
    cv2.rectangle(person, (FACE_X - 40, FACE_Y), (FACE_X + 40, 512), (1, 1, 1), cv2.FILLED)
    backlit = np.where(person, np.round(0.08 * portrait), 255).astype(np.uint8)
    for faces in (analyzer.analyze(backlit), *(analyzer.process(backlit, index / 30) for index in range(5))):
        (face,) = faces
        assert face.id == 1
        assert np.abs(get_center(face.box) - (FACE_X, FACE_Y)).max() < 12
