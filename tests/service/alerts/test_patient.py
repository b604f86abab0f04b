"""Identifying the patient. The bundled networks locate the faces, and the expressions are scripted."""

import numpy as np
import pytest

from support.bedside import ASLEEP, CALM, CRYING, Head, MonitorHarness, analyse_room, script_room

SLEEPER = Head(240, expression=ASLEEP)
PATIENT = Head(240)
WALL_PHOTO = Head(400, 60, 44, identity=1)
VISITOR = Head(340, identity=1)


def play_room(analyzer, get_heads, duration_s, rate, **thresholds):
    """Return the `MonitorHarness` after the scene, and the state after each frame."""
    with MonitorHarness(**thresholds) as harness:
        return harness, harness.play_scene(duration_s, analyse_room(analyzer, get_heads), rate)


@pytest.mark.parametrize("other", [WALL_PHOTO, VISITOR, Head(340)], ids=["photo", "visitor", "twin"])
def test_face_that_stays_does_not_replace_a_patient_who_returns(analyzer, other):
    harness, states = play_room(analyzer, lambda time_s: [other] if 5 <= time_s < 40 else [PATIENT, other], 54, 1)
    assert set(states[5:40]) == {"no_face", "face_lost"}
    assert harness.events == [(35, "+face_lost"), (pytest.approx(51, abs=1), "-face_lost")]


@pytest.mark.parametrize("hidden_s", [0.5, 4])
def test_bystander_does_not_replace_a_hidden_patient(analyzer, hidden_s):
    def get_heads(time_s):
        return [WALL_PHOTO] if 2 <= time_s < 2 + hidden_s else [SLEEPER, WALL_PHOTO]

    harness, _ = play_room(analyzer, get_heads, 26, 2, eyes_closed_still_s=20)
    assert harness.events == [(pytest.approx(20 + hidden_s, abs=0.5), "+eyes_closed_still")]


@pytest.mark.parametrize("rate", [2, 10])
@pytest.mark.parametrize(("start_x", "end_x", "identity"), [(70, 400, 1), (400, 70, 2), (70, 400, 0)])
def test_visitor_who_passes_in_front_does_not_replace_the_patient(analyzer, start_x, end_x, identity, rate):
    def get_heads(time_s):
        return [SLEEPER, Head(np.interp(time_s, [0, 3], [start_x, end_x]), size=70, identity=identity)]

    harness, _ = play_room(analyzer, get_heads, 10, rate, eyes_closed_still_s=5)
    assert harness.event_names == ["+eyes_closed_still"]


@pytest.mark.parametrize("is_seen_walking", [True, False])
def test_visitor_who_takes_the_patients_position_is_not_the_patient(analyzer, is_seen_walking):
    def get_heads(time_s):
        if time_s < 3:
            return [PATIENT, VISITOR]
        return [Head(np.interp(time_s, [4, 7], [340, 240]), identity=1)] if is_seen_walking or time_s > 8 else []

    _, states = play_room(analyzer, get_heads, 16, 2)
    assert set(states[8:]) == {"no_face"}


@pytest.mark.parametrize("stranger", [Head(380, identity=2), Head(240, size=110, identity=2)], ids=["aside", "nearer"])
def test_stranger_at_another_position_or_size_is_not_the_patient(analyzer, stranger):
    _, states = play_room(analyzer, lambda time_s: [PATIENT] if time_s < 3 else [stranger], 12, 2)
    assert set(states[8:]) == {"no_face"}


def test_patient_displaces_a_stranger_who_took_the_position(analyzer):
    def get_heads(time_s):
        stranger = Head(np.interp(time_s, [20, 22], [240, 380]), identity=2)
        if time_s < 6:
            return [PATIENT] if time_s < 3 else []
        return [stranger] if time_s < 24 else [Head(240, expression=CRYING), stranger]

    harness, _ = play_room(analyzer, get_heads, 30, 2)
    assert [(alert.kind, alert.face) for alert in harness.alerts] == [("distress", "patient")]


def test_stranger_who_walks_to_the_patients_position_does_not_prevent_face_lost(analyzer):
    def get_heads(time_s):
        if time_s < 6:
            return [PATIENT] if time_s < 3 else []
        return [Head(np.interp(time_s, [6, 12], [60, 240]), identity=2)]

    harness, states = play_room(analyzer, get_heads, 36, 2)
    assert set(states[8:]) == {"no_face", "face_lost"}
    assert harness.events == [(pytest.approx(33, abs=0.5), "+face_lost")]


def test_unrecognised_face_must_stay_a_minute_to_clear_face_lost():
    with MonitorHarness() as harness:
        harness.play_scene(3, script_room(PATIENT), rate=1)
        harness.play_scene(37, script_room(), rate=1)
        harness.play_scene(75, script_room(Head(240, identity=2), first_id=2), rate=1)
    assert harness.events == [(33, "+face_lost"), (pytest.approx(110, abs=1), "-face_lost")]


def test_unrecognised_face_that_reappears_in_place_is_the_patient_in_another_pose():
    with MonitorHarness() as harness:
        harness.play_scene(3, script_room(PATIENT), rate=1)
        harness.play_scene(20, script_room(), rate=1)
        states = harness.play_scene(40, script_room(Head(240, identity=2), first_id=2), rate=1)
    assert set(states[2:]) == {"watching"}
    assert harness.events == []


def test_patient_who_returns_nearby_is_recognised_despite_a_bystander(analyzer):
    def get_heads(time_s):
        return [VISITOR, *([PATIENT] if time_s < 3 else []), *([Head(140, expression=CRYING)] if time_s > 8 else [])]

    harness, _ = play_room(analyzer, get_heads, 16, 2)
    assert [(alert.kind, alert.face) for alert in harness.alerts] == [("distress", "patient")]


def test_patient_is_followed_across_the_room(analyzer):
    _, states = play_room(analyzer, lambda time_s: [Head(240 - 30 * time_s, size=64 + 5 * time_s), VISITOR], 5, 5)
    assert set(states) == {"watching"}


def test_new_track_ids_reset_nothing_and_keep_each_role():
    with MonitorHarness() as harness:
        harness.play_scene(3, script_room(Head(240, expression=CRYING), VISITOR))
        harness.play_scene(2, script_room(VISITOR, Head(240, expression=CRYING), first_id=3))
        assert (harness.events, harness.alerts[0].face) == ([(pytest.approx(4), "+distress")], "patient")
        harness.play_scene(9, script_room(VISITOR, first_id=5))
        assert harness.monitor.patient is None


def test_passer_by_who_is_seen_first_does_not_keep_the_role():
    with MonitorHarness() as harness:
        harness.play_scene(0.6, script_room(Head(60, identity=1)))
        harness.play_scene(3, script_room())
        assert harness.play_scene(3, script_room(PATIENT, first_id=2))[-1] == "watching"


@pytest.mark.parametrize(("blinks", "expected_id"), [(False, 2), (True, 1)])
def test_static_image_that_is_selected_first_is_replaced_but_a_person_is_not(blinks, expected_id):
    with MonitorHarness() as harness:
        harness.play_scene(1, script_room(Head(400, 60, 44, identity=1, expression=ASLEEP if blinks else CALM)), rate=1)
        harness.play_scene(4, script_room(WALL_PHOTO), rate=1)
        harness.play_scene(65, script_room(WALL_PHOTO, SLEEPER), rate=1)
        assert harness.monitor.patient.id == expected_id


def test_pause_keeps_the_patient_and_a_region_change_or_driving_selects_again():
    with MonitorHarness() as harness:
        harness.play_scene(3, script_room(VISITOR, PATIENT))
        harness.set_context(paused=True)
        harness.set_context(paused=False)
        assert set(harness.play_scene(4, script_room(VISITOR))) == {"no_face"}
        harness.set_context(region=(0.6, 0, 0.4, 1))
        assert set(harness.play_scene(2, script_room(VISITOR))) == {"watching"}
        harness.set_context(driving=True, region=(0, 0, 1, 1))
        harness.set_context(driving=False)
        assert set(harness.play_scene(1, script_room(Head(80, identity=2), first_id=9))) == {"watching"}
