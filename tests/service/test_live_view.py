"""The per-face results on the live page."""

import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from edgefer import Face, HeadPose, Image
from edgefer.capture.base import Frame
from edgefer.service.monitor import MonitoredFrame
from edgefer.service.web.view import LiveView
from support.bedside import Head, MonitorHarness, script_room

pytest.importorskip("jinja2")

PATIENT = Face(
    id=1,
    box=(10, 10, 50, 50),
    landmarks=(),
    label="sad",
    confidence=1.0,
    probabilities={"sad": 1.0},
    eyes_closed=0.0,
    action_units={"AU04": 0.87, "AU26": 0.41},
    pain_expression=0.73,
    head_pose=HeadPose(yaw=21.4, pitch=-7.6, roll=0.2),
    yawning=True,
)


def render_live_page(patient, frame_age_s=0.0):
    from edgefer.web.rendering import render_page

    monitor = SimpleNamespace(frame_timeout_s=600)
    view = LiveView(monitor, ("sad",))
    image = Image.from_array(np.zeros((80, 80), np.uint8))
    frame = Frame(0, 0.0, image, None, time.perf_counter() - frame_age_s, 0.0)
    monitor.on_frame(MonitoredFrame(frame=frame, faces=[patient], patient=patient))
    status = SimpleNamespace(robot="robot", problems=[], cameras=[])
    return view, render_page("live.html", status=status, views=[view], display_names={})


def test_page_shows_the_patients_facial_actions():
    view, page = render_live_page(PATIENT)
    for expected in (
        "<b>0.73</b>score",
        "<b>yes</b>yawning",
        "<b>21°</b>yaw",
        "<b>-8°</b>pitch",
        "brow lowerer",
        "0.87",
    ):
        assert expected in page
    assert [score for _, score in view.get_pain_series()] == [0.73]


@pytest.mark.parametrize(
    ("patient", "frame_age_s"),
    [(None, 0), (PATIENT, 1000), (replace(PATIENT, readable=False, pain_expression=None, yawning=False), 0)],
)
def test_missing_stale_or_unreadable_face_is_shown_as_unknown(patient, frame_age_s):
    _, page = render_live_page(patient, frame_age_s)
    assert "<b>n/a</b>score" in page
    assert "<b>n/a</b>yawning" in page
    assert "0.87" not in page


def test_view_gets_each_frames_patient_from_the_monitor_and_releases_the_frame_on_pause():
    with MonitorHarness() as harness:
        view = LiveView(harness.monitor, ("sad",))
        pixels, faces = script_room(Head(240))(0)
        harness.write_frame(pixels, faces)
        assert view.newest.patient is faces[0]
        assert [sample.face for sample in view.timeline] == faces
        harness.set_context(paused=True)
        assert view.newest is None
