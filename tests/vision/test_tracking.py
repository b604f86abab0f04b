"""Tracking through `Analyzer.process`, with the bundled networks on generated scenes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefer import Analyzer
from edgefer.vision.tiles import MIN_RELIABLE_FACE_PX, TILE_OVERLAP_PX, get_search_regions
from support.bedside import Head, render_room
from support.helpers import get_center, render_scene


def test_moving_faces_keep_their_ids_and_are_located_on_every_frame(analyzer, portrait):
    ids = []
    for frame in range(45):
        placements = [(120 + 3 * frame, 120, 70, 2 * frame), (520 - 2 * frame, 250, 60 + frame / 2, 0)]
        faces = sorted(analyzer.process(render_scene(portrait, *placements), frame / 30), key=lambda face: face.box[0])
        assert np.array([get_center(face.box) for face in faces]) == pytest.approx(np.array(placements)[:, :2], abs=8)
        ids.append(tuple(face.id for face in faces))
    assert set(ids) in ({(1, 2)}, {(2, 1)})


@pytest.mark.parametrize("frame_rate", [5, 10, 30, 120])
def test_new_face_is_detected_within_250_ms(analyzer, portrait, frame_rate):
    one_face = render_scene(portrait, (150, 180, 80, 0))
    two_faces = render_scene(portrait, (150, 180, 80, 0), (480, 180, 80, 0))
    for first_frame in range(1, frame_rate // 4 + 3):
        analyzer.reset()
        frames = range(first_frame + frame_rate // 4)
        counts = [
            len(analyzer.process(one_face if frame < first_frame else two_faces, frame / frame_rate))
            for frame in frames
        ]
        assert counts[-1] == 2


def test_missing_face_is_dropped_immediately(analyzer, portrait):
    assert analyzer.process(render_scene(portrait, (300, 180, 100, 0)), 0.0)
    assert analyzer.process(render_scene(portrait), 0.01) == []


def test_displaced_face_is_detected_in_the_same_frame_with_its_id(analyzer, portrait):
    (before,) = analyzer.process(render_scene(portrait, (300, 180, 80, 0)), 0.0)
    (after,) = analyzer.process(render_scene(portrait, (385, 180, 80, 0)), 0.01)
    assert after.id == before.id
    assert get_center(after.box) == pytest.approx((385, 180), abs=8)


@pytest.mark.parametrize(
    ("absence_s", "x", "keeps_id"), [(0.5, 300, True), (1.75, 300, True), (3.0, 300, False), (0.5, 560, False)]
)
def test_id_is_restored_only_within_timeout_and_distance(analyzer, portrait, absence_s, x, keeps_id):
    (before,) = analyzer.process(render_scene(portrait, (300, 180, 80, 0)), 0.0)
    for time_s in np.arange(0.25, absence_s, 0.25):
        analyzer.process(render_scene(portrait), time_s)
    (after,) = analyzer.process(render_scene(portrait, (x, 180, 80, 0)), absence_s)
    assert (after.id == before.id) == keeps_id


def get_nearest_id(faces, x):
    return min(faces, key=lambda face: abs(get_center(face.box)[0] - x)).id


@pytest.mark.parametrize("frame_rate", [5, 15, 30])
@pytest.mark.parametrize("rear_identity", [0, 1])
@pytest.mark.parametrize(("front_speed", "rear_speed"), [(-110, 110), (0, 110), (110, 0)])
def test_crossing_faces_keep_their_ids(analyzer, front_speed, rear_speed, rear_identity, frame_rate):
    front_ids = set()
    for index in range(3 * frame_rate):
        offset_s = index / frame_rate - 1.5
        rear = Head(240 + rear_speed * offset_s, identity=rear_identity)
        front = Head(240 + front_speed * offset_s, size=70)
        faces = analyzer.process(render_room([rear, front] if index else [rear]), index / frame_rate)
        if index / frame_rate > 0.3:  # The rear face is seen first, and so has the lower id.
            front_ids.add(get_nearest_id(faces, front.x))
    assert front_ids == {2}
    assert get_nearest_id(faces, rear.x) == 1


def test_face_keeps_its_id_while_occluded_by_another(analyzer):
    for time_s in np.arange(0, 9, 0.2):
        front_x = np.interp(time_s, [0, 1.5, 7, 8.5], [400, 240, 240, 400])
        faces = analyzer.process(render_room([Head(240), Head(front_x, size=70, identity=1)]), time_s)
        if time_s == 0:
            first_ids = get_nearest_id(faces, 240), get_nearest_id(faces, 400)
    assert (get_nearest_id(faces, 240), get_nearest_id(faces, 400)) == first_ids


def test_non_increasing_time_triggers_detection(analyzer, portrait):
    assert analyzer.process(render_scene(portrait), 5.0) == []
    assert len(analyzer.process(render_scene(portrait, (150, 180, 80, 0)), 5.0)) == 1
    assert len(analyzer.process(render_scene(portrait, (150, 180, 80, 0), (480, 180, 80, 0)), 1.0)) == 2


def test_frame_size_may_change_between_frames(analyzer, portrait):
    assert analyzer.process(render_scene(portrait, (1700, 900, 200, 0), size=(1920, 1080)), 0.0)
    (face,) = analyzer.process(render_scene(portrait, (120, 300, 60, 0), size=(240, 426)), 0.03)
    assert get_center(face.box) == pytest.approx((120, 300), abs=8)


def test_min_face_px_detects_faces_below_the_default_size(portrait):
    frame = render_scene(portrait, (3000, 1500, 40, 0), size=(3840, 2160))
    with Analyzer(min_face_px=36) as analyzer:
        assert len(analyzer.process(frame, 0.0)) == 1


@given(
    st.integers(60, 5000), st.integers(60, 5000), st.floats(20, 200), st.floats(0, 1), st.floats(0, 1), st.floats(1, 50)
)
def test_some_tile_contains_each_face_at_a_detectable_size(width, height, min_size, x, y, ratio):
    size = min_size * ratio
    if size > min(width, height):
        return
    left, top = x * (width - size), y * (height - size)

    def contains_face(region):
        centre_x, centre_y, step, angle = region
        half_width, half_height = (96 * step, 160 * step) if angle else (160 * step, 96 * step)
        overhangs = (abs(left + size / 2 - centre_x) - half_width, abs(top + size / 2 - centre_y) - half_height)
        return max(overhangs) + size / 2 < 1e-3 and size / step > MIN_RELIABLE_FACE_PX - 1e-3

    assert TILE_OVERLAP_PX >= 3 * MIN_RELIABLE_FACE_PX
    assert any(map(contains_face, get_search_regions((width, height), (320, 192), min_size)))
