"""Scripted timelines at several frame rates, and the settings of the alerts."""

import itertools
from datetime import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefer.errors import InputError
from edgefer.metadata.manifest import get_manifest_path
from edgefer.service.alerts.condition import Cause, Measurement
from edgefer.service.alerts.policy import DISTRESS, UNWATCHED, FaceState, Observation, Policy, Transition
from edgefer.service.config import Thresholds
from support.helpers import copy_model


def build_state(distress=0.05, eyes_closed=0.0, pain_expression=0.1, **flags):
    return FaceState(
        distress=Measurement(distress, {}),
        pain_expression=Measurement(pain_expression, {}),
        eyes_closed=Measurement(eyes_closed, {}),
        **flags,
    )


SCENES = {
    "calm": {"patient": build_state()},
    "distress": {"patient": build_state(0.9)},
    "borderline_distress": {"patient": build_state(0.5)},
    "pain": {"patient": build_state(pain_expression=0.8)},
    "borderline_pain": {"patient": build_state(pain_expression=0.55)},
    "yawn": {"patient": build_state(0.9, 1.0, 0.9, yawning=True)},
    "eyes_closed": {"patient": build_state(eyes_closed=1.0)},
    "eyes_half_closed": {"patient": build_state(eyes_closed=0.45)},
    "eyes_closed_moving": {"patient": build_state(eyes_closed=1.0, moved=True)},
    "eyes_closed_in_quiet_hours": {"patient": build_state(eyes_closed=1.0), "quiet_hours": True},
    "distress_in_quiet_hours": {"patient": build_state(0.9), "quiet_hours": True},
    "occluded": {"patient": FaceState()},
    "visitor_distress": {"patient": build_state(), "others": [build_state(), build_state(0.9)]},
    "visitor_yawn": {"patient": build_state(), "others": [build_state(0.9, 1.0, 0.9, yawning=True)]},
    "no_face": {},
    "driving": {"driving": True},
    "distress_while_driving": {"driving": True, "patient": build_state(0.9)},
    "blind": {"blind_s": 0.0},
    "down": None,
}
THRESHOLDS = Thresholds(eyes_closed_still_s=60, cannot_assess_s=40)


def play_script(script, rate):
    """Return the time and the signed kind of each transition. A scene of 0 seconds lasts one frame."""
    policy = Policy(THRESHOLDS)
    frame_indices = itertools.count()
    events = []
    for scene, duration_s in script:
        for index in itertools.islice(frame_indices, max(round(duration_s * rate), 1)):
            if scene == "down":
                transitions = policy.report_camera_down()
            else:
                transitions = policy.update(Observation(index / rate, **SCENES[scene]))
            for key, cause in transitions:
                sign = "+" if cause else "-"
                suffix = " of other" if key.face == "other" else ""
                events.append((index / rate, sign + key.kind + suffix))
    return events


@pytest.mark.parametrize("rate", [5, 15, 30, 60])
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ([("calm", 5), ("distress", 10), ("calm", 20)], [(9, "+distress"), (25, "-distress")]),
        ([("calm", 20), ("distress", 0), ("eyes_closed", 0.3), ("calm", 5), ("yawn", 9), ("calm", 5)] * 4, []),
        ([("distress", 3), ("calm", 0), ("no_face", 0), ("occluded", 0), ("distress", 3)], [(4.4, "+distress")]),
        ([("borderline_distress", 30)], []),
        (
            [("distress", 5), ("borderline_distress", 30), ("no_face", 20), ("occluded", 20), ("yawn", 12)],
            [(4, "+distress")],
        ),
        ([("distress", 5), ("calm", 11), ("distress", 40)], [(4, "+distress"), (15, "-distress"), (45, "+distress")]),
        ([("pain", 8), ("borderline_pain", 30), ("calm", 12)], [(6, "+pain_expression"), (48, "-pain_expression")]),
        ([("pain", 2), ("borderline_pain", 5)] * 10, []),
        ([("pain", 8), ("occluded", 30), ("yawn", 12)], [(6, "+pain_expression")]),
        (
            [("eyes_closed", 50), ("yawn", 3), ("eyes_closed", 20), ("yawn", 3), ("eyes_closed", 9)],
            [(66, "+eyes_closed_still")],
        ),
        ([("eyes_closed", 50), ("calm", 12), ("eyes_closed", 50)], []),
        ([("eyes_closed", 50), ("occluded", 30), ("eyes_closed", 12)], [(90, "+eyes_closed_still")]),
        (
            [("eyes_closed_moving", 90), ("eyes_closed_in_quiet_hours", 90), ("distress_in_quiet_hours", 5)],
            [(184, "+distress")],
        ),
        ([("occluded", 45), ("calm", 12)], [(40, "+cannot_assess"), (55, "-cannot_assess")]),
        ([("calm", 5), ("no_face", 35)], [(35, "+face_lost")]),
        ([("visitor_distress", 5), ("calm", 12)], [(4, "+distress of other"), (16, "-distress of other")]),
        ([("visitor_distress", 5), ("distress", 5)], [(4, "+distress of other"), (9, "+distress")]),
        ([("visitor_yawn", 9)], []),
        ([("driving", 90), ("distress_while_driving", 20)], []),
        ([("distress", 5), ("blind", 60)], [(4, "+distress"), (10, "+camera_blind")]),
        ([("down", 60), ("calm", 3), ("down", 1)], [(0, "+camera_down"), (61, "-camera_down"), (63, "+camera_down")]),
    ],
)
def test_timeline_raises_expected_alerts(script, expected, rate):
    events = play_script(script, rate)
    assert [name for _, name in events] == [name for _, name in expected]
    np.testing.assert_allclose([time_s for time_s, _ in events], [time_s for time_s, _ in expected], atol=0.6)


@pytest.mark.parametrize("rate", [0.2, 0.5, 1, 2, 60])
@pytest.mark.parametrize(
    ("scene", "delay_s"),
    [("distress", 4), ("pain", 6), ("eyes_closed", 60), ("occluded", 40), ("no_face", 30), ("blind", 5)],
)
def test_alert_times_hold_to_one_frame_at_any_rate(scene, delay_s, rate):
    (raised_s, _), (cleared_s, _) = play_script([("calm", 10), (scene, 70), ("calm", 30)], rate)
    assert raised_s == pytest.approx(10 + delay_s, abs=1.01 / rate)
    assert cleared_s == pytest.approx(90, abs=1.01 / rate)


@pytest.mark.parametrize("rate", [0.2, 0.5, 1])
def test_one_frame_raises_nothing_at_a_low_rate(rate):
    assert (
        play_script([("calm", 10), ("distress", 0), ("calm", 10), ("pain", 0), ("blind", 0), ("calm", 10)], rate) == []
    )


@given(st.lists(st.tuples(st.sampled_from(list(SCENES)), st.floats(0, 45)), max_size=10))
def test_each_alert_alternates_and_clears_only_on_a_clear_view(script):
    names = [name for _, name in play_script(script, 2)]
    for kind in {name[1:] for name in names}:
        signs = "".join(name[0] for name in names if name[1:] == kind)
        assert signs == ("+-" * len(signs))[: len(signs)]
    unseen = [(scene, 45) for scene in ("occluded", "no_face", "blind", "down")]
    later_names = {name for _, name in play_script(script + unseen, 2)[len(names) :]}
    assert not later_names & {"-distress", "-pain_expression", "-eyes_closed_still"}


def test_gap_in_time_is_not_evidence():
    policy = Policy(THRESHOLDS)
    assert [policy.update(Observation(time_s, **SCENES["distress"])) for time_s in (0, 7200, -7200)] == [[], [], []]


def test_cause_has_the_time_weighted_means_of_the_evidence_for_the_alert():
    policy = Policy(THRESHOLDS)
    frames = [(0, 0.05), (0.5, 0.6), (1.25, 0.6), (1.75, 1.0), (4.25, 1.0)]
    for time_s, score in frames:
        transitions = policy.update(Observation(time_s, FaceState(distress=Measurement(score, {"sad": score / 2}))))
    mean_score = (1.25 * 0.6 + 3 * 1.0) / 4.25
    expected = Cause(4.25, pytest.approx(mean_score), {"sad": pytest.approx(mean_score / 2)}, face=None)
    assert transitions == [Transition(DISTRESS, expected)]


@pytest.mark.parametrize(("rate", "period", "expected_s"), [(10, 5, 4), (10, 15, None), (1, 2, 5), (1, 3, None)])
def test_intermittent_face_counts_for_the_time_between_its_frames_only_across_short_gaps(rate, period, expected_s):
    """The face is in every `period`-th frame. The others show a blind camera, which is no evidence about it."""
    policy = Policy(Thresholds(blind_s=100))
    raised_times_s = []
    for index in range(8 * rate):
        scene = "blind" if index % period else "distress"
        if policy.update(Observation(index / rate, **SCENES[scene])):
            raised_times_s.append(index / rate)
    assert raised_times_s == ([] if expected_s is None else [pytest.approx(expected_s, abs=1)])


def test_brief_contrary_evidence_costs_only_its_duration():
    events = play_script([("calm", 1), ("distress", 1), ("calm", 0.5), ("distress", 5)], rate=10)
    assert events == [(pytest.approx(5.9), "+distress")]


def test_alert_clears_after_the_complete_clear_time():
    assert play_script([("distress", 4.1), ("calm", 12)], rate=10) == [(4, "+distress"), (14, "-distress")]


def test_half_closed_eyes_are_no_evidence_either_way():
    events = play_script([("eyes_closed", 50), ("eyes_half_closed", 30), ("eyes_closed", 12)], rate=5)
    assert events == [(pytest.approx(90, abs=0.5), "+eyes_closed_still")]


def test_view_state_is_watching_only_within_a_second_of_a_readable_patient():
    policy = Policy(THRESHOLDS)
    for time_s, scene, expected_state in [
        (0, "no_face", "no_face"),
        (1, "occluded", "uncertain"),
        (2, "calm", "watching"),
        (2.9, "no_face", "watching"),
        (3.1, "no_face", "no_face"),
        (4, "calm", "watching"),
        (60, "no_face", "no_face"),  # The gap is not counted as time, but the patient is no longer known to be there.
    ]:
        policy.update(Observation(time_s, **SCENES[scene]))
        assert policy.view_state == expected_state, time_s


def test_unwatched_is_raised_at_its_threshold_and_clears_immediately():
    policy = Policy(Thresholds(unwatched_s=20))
    for _ in range(2):
        assert [policy.report_unwatched(duration_s) for duration_s in (None, 0, 10, 19.5)] == [[]] * 4
        assert policy.report_unwatched(20) == [Transition(UNWATCHED, Cause(20, None, {}, None))]
        assert policy.report_unwatched(25) == []
        assert policy.report_unwatched(None) == [Transition(UNWATCHED, None)]
    assert Policy(Thresholds(unwatched_s=0)).report_unwatched(10_000) == []


def test_quiet_hours_may_span_midnight():
    night = Thresholds(quiet_hours=("22:00", "6:30"))
    assert [night.is_in_quiet_hours(time(hour)) for hour in (21, 22, 0, 6, 7)] == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("model_labels", "distress_labels", "message"),
    [
        (("neutral", "angry", "crying"), None, "whether the model's crying means distress"),
        (("neutral", "happy"), None, "no distress label"),
        (("neutral", "crying"), ("sad",), "sad, which the model lacks"),
        (("neutral", "crying"), ("neutral", "crying"), "All of the model's labels"),
    ],
)
def test_labels_of_unknown_meaning_are_rejected(model_labels, distress_labels, message):
    with pytest.raises(InputError, match=message):
        Thresholds(distress_labels=distress_labels).check_labels(model_labels)


def test_labels_match_without_regard_to_case_or_synonyms():
    model_labels = ("Neutral", "Sadness", "PAIN")
    Thresholds().check_labels(model_labels)
    assert Thresholds().select_distress_labels(model_labels) == ("Sadness", "PAIN")
    assert Thresholds(distress_labels=("sad",)).select_distress_labels(model_labels) == ("Sadness",)


def test_check_and_start_reject_a_model_until_distress_labels_are_set(edgefer, video_path):
    model_path = copy_model("nano.tflite", "models/renamed.tflite").resolve()
    manifest = get_manifest_path(model_path)
    manifest.write_text(manifest.read_text().replace('"sad"', '"crying"'))
    settings = f"[[cameras]]\nsource = '0'\n[models]\nengine = '{model_path}'\n"
    Path("c.toml").write_text(settings)
    assert "distress_labels" in edgefer.assert_error("service", "check", "--config", "c.toml")
    assert "distress_labels" in edgefer.assert_error("run", "--config", "c.toml", "--input", video_path)
    Path("c.toml").write_text(f"{settings}[alerts]\ndistress_labels = ['crying', 'fear']")
    assert "is valid" in edgefer.assert_success("service", "check", "--config", "c.toml").stdout
