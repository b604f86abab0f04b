"""The tracker's rules, with a scripted detector, scripted appearances and simulated time."""

import math
from typing import NamedTuple

import numpy as np
import pytest

from edgefer import Image
from edgefer.kernels import Detection
from edgefer.vision.tracker import Track, Tracker, TrackPoint, get_assignment_cost, get_distance, is_occluded

LIT = Image.from_array(np.full((8, 8), 100, np.uint8))
DARK = Image.from_array(np.full((8, 8), 5, np.uint8))
TEMPLATES = np.eye(3)  # By identity. Different identities have a similarity of 0.
FOLLOW_RADIUS_PX = 30


def create_face(x, y=0, size=100, identity=0):
    """Return a detection. Its landmarks encode `identity` for `ScriptedScene.sample_template`."""
    return Detection(score=1.0, x=x, y=y, width=size, height=size, angle=0.0, size=size, landmarks=((identity, 0),))


def create_track(face, seen_s=5.0, recent_points=()):
    return Track(id=1, detection=face, seen_s=seen_s, template=TEMPLATES[0], template_s=0, recent_points=recent_points)


class Search(NamedTuple):
    time_s: float
    is_fast: bool


class ScriptedScene:
    """Runs a `Tracker` at `frame_rate`, and replaces its detector and its appearance sampler."""

    def __init__(self, frame_rate=10):
        self.frame_rate = frame_rate
        self.frame_index = 0
        self.faces = []
        self.searches = []
        self.tracker = Tracker(self, math.inf)
        self.tracker.appearance = self

    @property
    def time_s(self):
        return self.frame_index / self.frame_rate

    def follow(self, image, known):
        return [
            next((face for face in self.faces if abs(face.x - previous.x) < FOLLOW_RADIUS_PX), None)
            for previous in known
        ]

    def search(self, image, min_face_px, known, fast):
        self.searches.append(Search(time_s=self.time_s, is_fast=fast))
        return [face for face in self.faces if face not in known]

    def sample_template(self, image, landmarks, size):
        return TEMPLATES[landmarks[0][0]]

    def play(self, *faces, duration_s=0.0, image=LIT):
        """Show `faces` for `duration_s`, or for one frame. Return the x coordinate of each track, by ID."""
        self.faces = faces
        for _ in range(max(round(duration_s * self.frame_rate), 1)):
            tracks = self.tracker.update(image, self.time_s, 1 / self.frame_rate if self.frame_index else math.inf)
            self.frame_index += 1
        return {track.id: track.detection.x for track in tracks}


@pytest.mark.parametrize(("time_s", "expected"), [(4, (50, 80)), (5.5, (60, 75)), (9, (70, 70))])
def test_position_is_extrapolated_forwards_for_at_most_one_second(time_s, expected):
    points = TrackPoint(time_s=3, x=10, y=100), TrackPoint(time_s=4.5, x=0, y=0)
    assert create_track(create_face(50, 80), recent_points=points).predict_position(time_s) == pytest.approx(expected)


@pytest.mark.parametrize("points", [(), (TrackPoint(time_s=5, x=0, y=0),)])
def test_position_is_constant_without_an_earlier_point(points):
    assert create_track(create_face(50, 80), recent_points=points).predict_position(6) == (50, 80)


def test_distance_and_occlusion_are_relative_to_the_larger_face():
    face = create_face(10, 20, size=50)
    assert get_distance(face, create_face(40, 60)) == pytest.approx(0.5)
    assert is_occluded(face, [face, create_face(109, 20)])
    assert not is_occluded(face, [face, create_face(111, 20)])


@pytest.mark.parametrize(
    ("face", "time_s", "expected"),
    [
        (create_face(40, 60), 5, 0.5),
        (create_face(40, 60), 5.5, 0.5 / 2),
        (create_face(40, 60), 15, 0.5 / 3),
        (create_face(10, 20, size=150), 5, 2 * math.log(1.5)),
        (create_face(10, 20, size=49), 5, math.inf),
        (create_face(150, 20, identity=1), 5, 1.4 + 3),
        (create_face(170, 20, identity=1), 5, math.inf),
        (create_face(300, 20), 5, 2.9),
        (create_face(320, 20), 5, math.inf),
    ],
)
def test_assignment_cost_combines_distance_size_and_appearance(face, time_s, expected):
    template = TEMPLATES[face.landmarks[0][0]]
    assert get_assignment_cost(create_track(create_face(10, 20)), face, template, time_s, 3) == pytest.approx(expected)


@pytest.mark.parametrize(("offset", "expected_distance"), [(200, 0), (50, 1), (100, 1), (0, 0.5)])
def test_assignment_cost_allows_for_a_face_that_stopped(offset, expected_distance):
    track = create_track(create_face(500, 300), recent_points=(TrackPoint(time_s=4, x=300, y=300),))
    assert get_assignment_cost(track, create_face(500 + offset, 300), TEMPLATES[0], 6, 3) == pytest.approx(
        expected_distance / 3
    )


def test_assignment_cost_allows_for_a_face_that_slowed():
    track = create_track(create_face(0), recent_points=(TrackPoint(time_s=4, x=-100, y=0),))
    assert get_assignment_cost(track, create_face(20), TEMPLATES[0], 6, 3) == pytest.approx((0.5 + 0.1) / 3)


def test_steady_scene_is_searched_every_200_ms_and_thoroughly_every_two_seconds():
    scene = ScriptedScene()
    scene.play(create_face(0), duration_s=3)
    assert [search.time_s for search in scene.searches] == pytest.approx(np.arange(0, 3, 0.2))
    assert [search.time_s for search in scene.searches if not search.is_fast] == [0, 2]


@pytest.mark.parametrize("remaining_faces", [(), (create_face(0),)])
def test_searches_are_immediate_and_thorough_while_a_face_is_missing(remaining_faces):
    scene = ScriptedScene(frame_rate=50)
    scene.play(create_face(0), create_face(900), duration_s=0.1)
    scene.play(*remaining_faces, duration_s=1)
    assert scene.searches[1].time_s == 0.1
    assert 5 <= len(scene.searches) <= 7
    assert not any(search.is_fast for search in scene.searches)


def test_empty_scene_is_always_searched_thoroughly():
    scene = ScriptedScene()
    scene.play(duration_s=1)
    assert [search.is_fast for search in scene.searches] == [False] * 5


def test_face_is_detected_in_the_first_lit_frame():
    scene = ScriptedScene(frame_rate=50)
    scene.play(image=DARK, duration_s=0.1)
    assert scene.play(create_face(0)) == {1: 0}


@pytest.mark.parametrize(
    ("frame_rate", "dark_s", "expected_scores"), [(100, 0.3, [1.0]), (100, 0.34, []), (4, 0.5, [1.0]), (4, 0.75, [])]
)
def test_missing_face_keeps_its_scores_for_300_ms_and_two_frames(frame_rate, dark_s, expected_scores):
    scene = ScriptedScene(frame_rate)
    scene.play(create_face(0), duration_s=1)
    scene.tracker.tracks[0].scores = [1.0]
    scene.play(image=DARK, duration_s=dark_s)
    assert scene.play(create_face(0)) == {1: 0}
    assert scene.tracker.tracks[0].scores == expected_scores


def test_search_of_a_dark_frame_is_repeated_if_the_next_frame_is_lit():
    scene = ScriptedScene(frame_rate=50)
    scene.play(create_face(0), image=DARK)
    assert scene.play(create_face(0), create_face(900)) == {1: 0, 2: 900}


def test_dark_frame_triggers_no_search():
    scene = ScriptedScene(frame_rate=50)
    scene.play(create_face(0), duration_s=0.06)
    assert scene.play(image=DARK) == {}
    assert scene.play(create_face(0)) == {1: 0}
    assert len(scene.searches) == 1


@pytest.mark.parametrize(("missing_s", "expected_id"), [(2.25, 1), (2.5, 2)])
def test_id_expires_after_two_seconds_and_two_frames(missing_s, expected_id):
    scene = ScriptedScene(frame_rate=4)
    scene.play(create_face(0), duration_s=3)
    scene.play(duration_s=missing_s)
    assert scene.play(create_face(0)) == {expected_id: 0}


def test_unknown_frame_interval_does_not_extend_the_id_timeout():
    scene = ScriptedScene()
    scene.play(create_face(0))
    scene.play()
    scene.faces = [create_face(0)]
    assert [track.id for track in scene.tracker.update(LIT, 2.5, math.inf)] == [2]


@pytest.mark.parametrize(("occluded_s", "expected_id"), [(31, 1), (33, 3)])
def test_id_of_an_occluded_face_expires_after_30_seconds(occluded_s, expected_id):
    scene = ScriptedScene(frame_rate=4)
    rear = create_face(0)
    front = create_face(60, identity=1)
    scene.play(rear, front, duration_s=5)
    assert scene.play(front, duration_s=occluded_s) == {2: 60}
    assert scene.play(rear, front) == {expected_id: 0, 2: 60}


def test_merged_faces_keep_the_id_whose_appearance_matches():
    scene = ScriptedScene()
    scene.play(create_face(0), create_face(50, identity=1))
    assert scene.play(create_face(25, identity=1)) == {2: 25}
    assert [track.id for track in scene.tracker.missing] == [1]


def test_visible_track_has_priority_over_a_slightly_nearer_missing_one():
    scene = ScriptedScene(frame_rate=100)
    scene.play(create_face(0), create_face(100))
    scene.play(create_face(100))
    assert scene.play(create_face(45)) == {2: 45}


@pytest.mark.parametrize(("frame_rate", "x", "expected_id"), [(2, 240, 1), (2, 260, 2), (0.25, 490, 1), (0.25, 510, 2)])
def test_maximum_displacement_grows_with_the_frame_interval(frame_rate, x, expected_id):
    scene = ScriptedScene(frame_rate)
    scene.play(create_face(0))
    assert scene.play(create_face(x)) == {expected_id: x}


@pytest.mark.parametrize(("neighbour_x", "expected_identity"), [(900, 1), (80, 0)])
def test_template_is_refreshed_each_second_unless_the_face_is_occluded(neighbour_x, expected_identity):
    scene = ScriptedScene()
    neighbour = create_face(neighbour_x, identity=2)
    scene.play(create_face(0), neighbour, duration_s=1.1)
    scene.play(create_face(0, identity=1), neighbour, duration_s=0.8)
    assert scene.tracker.tracks[0].template.argmax() == 0
    scene.play(create_face(0, identity=1), neighbour, duration_s=0.4)
    assert scene.tracker.tracks[0].template.argmax() == expected_identity


def test_velocity_comes_from_the_last_two_searches():
    scene = ScriptedScene()
    for x in (0, 0, 0, 0, 0, 10, 20):
        scene.play(create_face(x))
    assert scene.tracker.tracks[0].predict_position(0.7) == pytest.approx((30, 0))


def test_dropped_track_never_regains_its_id():
    scene = ScriptedScene(frame_rate=4)
    faces = create_face(0), create_face(900)
    scene.play(*faces)
    scene.tracker.drop_track(1)
    assert scene.play(*faces) == {2: 900, 3: 0}
