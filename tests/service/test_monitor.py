"""What a monitor publishes: the alerts' contents, contexts, restarts, status and summaries."""

import math
import weakref

import cv2
import msgspec
import numpy as np
import pytest

from edgefer.messaging.schema import Alert, Summary
from support.bedside import (
    ASLEEP,
    CALM,
    CRYING,
    GRIMACING,
    HEIGHT,
    OCCLUDED,
    WIDTH,
    YAWNING,
    Head,
    MonitorHarness,
    analyse_room,
    render_room,
    script_room,
)

WALL_PHOTO = Head(400, 60, 40, identity=1)


def script_patient(expression, *others):
    return script_room(Head(240, expression=expression), *others)


@pytest.fixture
def harness():
    with MonitorHarness() as opened:
        yield opened


def test_distress_alert_has_the_face_role_score_and_expressions(harness):
    harness.play_scene(6, script_patient(CRYING))
    harness.play_scene(11, script_patient(CALM))
    raised, cleared = harness.alerts
    assert raised.text == "Distress. The patient's face scored 0.90 for 4 s: sad 70%, fear 20%."
    assert (raised.face, raised.score, raised.duration_s) == ("patient", 0.9, 4)
    assert raised.expressions == {"sad": 0.7, "fear": 0.2}
    assert raised.box == pytest.approx((208 / WIDTH, 104 / HEIGHT, 64 / WIDTH, 64 / HEIGHT), abs=0.001)
    assert raised.alert_id == cleared.alert_id != cleared.id
    assert cleared.duration_s == pytest.approx(16, abs=0.3)


def test_distress_on_a_screen_is_not_the_patients_and_does_not_hide_it(harness):
    screen = Head(400, 60, 40, identity=1, expression=CRYING)
    assert set(harness.play_scene(5, script_patient(CALM, screen))) == {"watching"}
    (alert,) = harness.alerts
    assert "not the patient's" in alert.text
    harness.play_scene(5, script_patient(CRYING, screen))
    assert [(alert.kind, alert.face) for alert in harness.alerts] == [("distress", "other"), ("distress", "patient")]
    assert harness.monitor.get_status(0).alerts == ["distress"]


def test_sustained_pain_expression_raises_its_own_alert(harness):
    harness.play_scene(7, script_patient(GRIMACING))
    (alert,) = harness.alerts
    assert alert.text == "Pain expression. The patient's face scored 0.80 for 6 s: AU04 90%, AU07 60%."
    assert harness.state == "pain_expression"


def test_yawns_raise_nothing_and_are_summarised_with_pain_expression(harness):
    for expression, duration_s in [(CALM, 3), (YAWNING, 8), (CALM, 3), (YAWNING, 3), (OCCLUDED, 1), (YAWNING, 3)]:
        harness.play_scene(duration_s, script_patient(expression))
    harness.play_scene(2, script_patient(GRIMACING))
    assert harness.alerts == []
    summary = msgspec.json.decode(msgspec.json.encode(harness.monitor.flush_summary(None, None)), type=Summary)
    assert (summary.yawn_count, summary.pain_expression_peak) == (2, 0.8)
    assert summary.pain_expression_mean == pytest.approx((6 * 0.1 + 2 * 0.8) / 8, abs=0.01)
    assert summary.seconds == {"watching": 22, "uncertain": 1}


def test_summary_figures_are_null_for_a_model_without_action_units(harness):
    harness.play_scene(2, script_patient({**CALM, "pain_expression": None, "action_units": {}}))
    summary = harness.monitor.flush_summary(None, None)
    assert (summary.yawn_count, summary.pain_expression_mean, summary.pain_expression_peak) == (None, None, None)


def test_occluded_face_cannot_be_assessed_and_does_not_count_against_closed_eyes():
    with MonitorHarness(eyes_closed_still_s=20) as harness:
        harness.play_scene(15, script_patient(ASLEEP), rate=1)
        assert set(harness.play_scene(119, script_patient(OCCLUDED), rate=1)) == {"uncertain"}
        harness.play_scene(2, script_patient(OCCLUDED), rate=1)
        harness.play_scene(7, script_patient(ASLEEP), rate=1)
    assert harness.events == [(135, "+cannot_assess"), (142, "+eyes_closed_still")]


def test_probability_split_between_distress_labels_is_distress(harness):
    split = {**CALM, "label": "uncertain", "probabilities": {"sad": 0.4, "Fearful": 0.4, "neutral": 0.2}}
    assert set(harness.play_scene(5, script_patient({**split, "readable": False}))) == {"uncertain"}
    harness.play_scene(5, script_patient(split))
    assert harness.event_names == ["+distress"]


def test_configured_distress_label_raises_a_valid_message():
    with MonitorHarness(distress_labels=("crying/sobbing",)) as harness:
        harness.play_scene(5, script_patient({**CALM, "probabilities": {"crying/sobbing": 0.9, "sad": 0.1}}))
    alert = msgspec.json.decode(msgspec.json.encode(harness.alerts[0]), type=Alert)
    assert alert.expressions == {"crying sobbing": 0.9}


@pytest.mark.parametrize("background", [None, np.full((HEIGHT, WIDTH), 150, np.uint8)], ids=["furnished", "bare"])
def test_head_movement_is_measured_relative_to_camera_shake(analyzer, background):
    amplitude_px = 12 if background is None else 5

    def shake_camera(pixels, time_s):
        matrix = cv2.getRotationMatrix2D((240, 136), 2 * math.sin(2 * time_s), 1.1)
        matrix[:, 2] += amplitude_px * math.sin(3 * time_s), amplitude_px / 2 * math.cos(4 * time_s)
        return cv2.warpAffine(pixels, matrix, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)

    def get_heads(time_s):
        return [Head(240 + (25 * math.sin(2.5 * time_s) if time_s < 8 else 0), expression=ASLEEP)]

    with MonitorHarness(eyes_closed_still_s=5) as harness:
        harness.play_scene(15, analyse_room(analyzer, get_heads, shake_camera, background))
    assert harness.events == [(pytest.approx(13, abs=1.5), "+eyes_closed_still")]


def test_face_outside_the_region_raises_nothing_and_is_not_the_patient(harness):
    harness.set_context(region=(0, 0, 0.4, 1))
    harness.play_scene(31, script_patient(CRYING), rate=1)
    assert harness.event_names == ["+face_lost"]


def test_driving_raises_nothing_and_a_bed_change_resets_the_evidence(harness):
    harness.play_scene(3, script_patient(CRYING))
    harness.set_context(driving=True)
    harness.play_scene(8, script_patient(CRYING))
    harness.set_context(driving=False, bed="5")
    next_patient = script_room(Head(100, identity=2, expression=CRYING), first_id=2)
    harness.play_scene(3, next_patient)
    assert harness.alerts == []
    harness.play_scene(2, next_patient)
    harness.set_context(bed="6")
    assert [(alert.event, alert.face, alert.bed) for alert in harness.alerts] == [
        ("raised", "patient", "5"),
        ("cleared", "patient", "5"),
    ]
    assert harness.alerts[1].text == "Distress: no longer watched"


@pytest.mark.parametrize("reason", ["paused", "driving"])
def test_bed_that_stays_unwatched_raises_an_alert(harness, reason):
    harness.play_scene(10, script_patient(CALM), rate=0.2)
    harness.set_context(**{reason: True})
    harness.play_scene(910, script_patient(CALM), rate=0.2)
    assert harness.events == [(910, "+unwatched")]
    assert harness.alerts[0].text == f"Bed unwatched. The bed is unwatched: {reason} for 15 min."
    assert (harness.state, harness.monitor.get_status(0).alerts) == (reason, ["unwatched"])
    harness.set_context(**{reason: False})
    assert harness.event_names == ["+unwatched", "-unwatched"]


@pytest.mark.parametrize(("unwatched_s", "expected"), [(20, [(20, "+unwatched")]), (31, []), (0, [])])
def test_pause_and_driving_add_up_until_the_bed_is_watched(unwatched_s, expected):
    with MonitorHarness(unwatched_s=unwatched_s) as harness:
        for changes in ({"paused": True}, {"paused": False, "driving": True}, {"driving": False}, {"paused": True}):
            harness.set_context(**changes)
            harness.play_scene(15, script_patient(CALM), rate=1)
    assert [event for event in harness.events if event[1][0] == "+"] == expected


def test_restored_alert_continues_and_clears_under_its_id(harness):
    harness.play_scene(5, script_patient(CRYING))
    harness.restart_monitor()
    assert harness.monitor.get_status(0).alerts == ["distress"]
    harness.play_scene(40, script_patient(CRYING), rate=1)
    assert harness.state == "distress"
    harness.play_scene(12, script_patient(CALM), rate=1)
    raised, cleared = harness.alerts
    assert (cleared.event, cleared.alert_id, cleared.raised_at) == ("cleared", raised.alert_id, raised.raised_at)


@pytest.mark.parametrize("changes", [{"bed": "5"}, {"paused": True}, {"driving": True}])
def test_restored_alert_of_a_bed_that_is_no_longer_watched_clears(harness, changes):
    harness.play_scene(5, script_patient(CRYING))
    harness.restart_monitor(**changes)
    assert [(alert.bed, alert.text) for alert in harness.alerts[1:]] == [("4", "Distress: no longer watched")]


def test_restored_face_lost_is_not_cleared_by_a_wall_photo(harness):
    harness.play_scene(5, script_patient(CALM, WALL_PHOTO), rate=1)
    harness.play_scene(35, script_room(WALL_PHOTO, first_id=2), rate=1)
    harness.restart_monitor()
    harness.play_scene(60, script_room(WALL_PHOTO, first_id=2), rate=1)
    assert harness.event_names == ["+face_lost"]
    harness.play_scene(15, script_patient(CALM, WALL_PHOTO), rate=1)
    assert harness.event_names == ["+face_lost", "-face_lost"]


@pytest.mark.parametrize("kind", ["camera_blind", "camera_down", "unwatched"])
def test_restored_camera_alert_lasts_as_long_as_its_cause(kind):
    frozen_frame = script_patient(CALM)(0)
    with MonitorHarness(unwatched_s=20, clear_s=3) as harness:
        harness.set_context(paused=kind == "unwatched")
        for _ in range(2):
            if kind == "camera_blind":
                harness.play_scene(30, lambda _: frozen_frame, rate=1)
            else:
                harness.advance_time(30)
            harness.restart_monitor()
        assert harness.event_names == [f"+{kind}"]
        harness.set_context(paused=False)
        harness.play_scene(15, script_patient(CALM), rate=1)
    assert harness.event_names == [f"+{kind}", f"-{kind}"]


def test_duplicate_restored_alert_is_cleared(harness):
    harness.play_scene(5, script_patient(CRYING))
    harness.alerts.append(msgspec.structs.replace(harness.alerts[0], alert_id="second", face=None))
    harness.restart_monitor()
    assert [(alert.event, alert.alert_id) for alert in harness.alerts[2:]] == [("cleared", "second")]


@pytest.mark.parametrize("rate", [0.2, 0.5, 30])
def test_camera_is_down_three_seconds_after_a_frame_is_due(harness, rate):
    duration_s = 5 if rate > 1 else 20
    harness.play_scene(duration_s, script_patient(CALM), rate)
    harness.monitor.set_source_error("The stream ended.")
    harness.advance_time(10)
    assert harness.events == [(pytest.approx(duration_s + 3, abs=0.3), "+camera_down")]
    assert harness.alerts[0].text == "Camera down. The stream ended."
    assert harness.monitor.get_errors() == ["main: waiting. The stream ended."]


def test_ended_video_is_not_watching_and_raises_nothing(harness):
    harness.play_scene(1, script_patient(CALM))
    harness.monitor.close()
    harness.advance_time(10)
    assert (harness.state, harness.alerts) == ("camera_down", [])


def test_lag_is_in_the_status_and_an_error_while_sustained(harness):
    room = script_patient(CALM)
    harness.play_scene(0.6, room, lag_s=2.5)
    harness.play_scene(3, room)
    assert (harness.monitor.get_status(0).lag_s, harness.monitor.get_errors()) == (2.5, [])
    harness.play_scene(3, room, lag_s=1.5)
    harness.play_scene(20, room, rate=1)
    assert "lags more than 1 s" in harness.monitor.get_errors()[0]
    harness.play_scene(12, room, rate=1)
    assert (harness.monitor.get_status(0).lag_s, harness.monitor.get_errors()) == (0, [])


def test_pause_releases_every_image(harness):
    pixels = render_room([])
    reference = weakref.ref(pixels)
    harness.play_scene(0.4, lambda _, frame=(pixels, []): frame)
    del pixels
    assert reference() is not None
    harness.set_context(paused=True)
    assert reference() is None


@pytest.mark.parametrize(
    ("visible", "covered", "expected_events"),
    [
        (CRYING, OCCLUDED, [(4, "+distress")]),
        (CRYING, {**OCCLUDED, "probabilities": CALM["probabilities"]}, []),
        (CALM, OCCLUDED, []),
        (YAWNING, OCCLUDED, []),
    ],
)
def test_distress_that_began_in_view_continues_behind_a_hand(harness, visible, covered, expected_events):
    harness.play_scene(1.5, script_patient(visible))
    assert set(harness.play_scene(10, script_patient(covered))) <= {"uncertain", "distress"}
    assert [(round(time_s), name) for time_s, name in harness.events] == expected_events


def test_shout_with_an_open_jaw_raises_distress_without_delay(harness):
    harness.play_scene(6, script_patient({**YAWNING, "probabilities": {"neutral": 0.02, "angry": 0.98}}))
    assert [(round(time_s), name) for time_s, name in harness.events] == [(4, "+distress")]
