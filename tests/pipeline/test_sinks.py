"""Each sink, on constructed frames and faces."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from edgefer import Face, HeadPose, Image
from edgefer.capture.base import Frame
from edgefer.pipeline.frame_result import FrameResult
from edgefer.pipeline.loop import run_loop
from edgefer.pipeline.sinks import terminal
from edgefer.pipeline.sinks.drawing import PAIN_BGR, annotate_image
from edgefer.pipeline.sinks.formatting import format_faces
from edgefer.pipeline.sinks.tables import CsvSink, JsonLinesSink
from edgefer.pipeline.statistics import Statistics
from edgefer.telemetry.power import PowerMeter
from support.helpers import read_json_lines

BLACK_IMAGE = Image.from_array(np.zeros((400, 600), np.uint8))
BLACK_FRAME = Frame(number=0, time_s=0.0, image=BLACK_IMAGE, file=None, captured_at=0.0, capture_s=0.0)
PAIN_FACE = Face(
    id=1,
    box=(200, 100, 150, 180),
    landmarks=((245, 170), (305, 170), (275, 205), (250, 240), (300, 240)),
    label="sad",
    confidence=0.75,
    probabilities={"neutral": 0.25, "sad": 0.75},
    eyes_closed=0.1,
    action_units={"AU04": 0.9, "AU26": 0.05},
    pain_expression=0.8,
    head_pose=HeadPose(yaw=40.0, pitch=0.0, roll=-0.2),
)


def test_new_csv_columns_follow_the_released_ones_and_stay_aligned():
    Path("out.csv").touch()
    without_landmarks = replace(PAIN_FACE, landmarks=(), head_pose=None, pain_expression=None, yawning=True)
    with closing(CsvSink(Path("out.csv"), ("neutral", "sad"), ("AU04", "AU26"))) as sink:
        sink.write(BLACK_FRAME, [without_landmarks])
    assert Path("out.csv").read_text().splitlines() == [
        "frame,time_s,file,id,label,confidence,eyes_closed,sad_to_pain,x,y,w,h,p_neutral,p_sad,"
        "eye0_x,eye0_y,eye1_x,eye1_y,nose_x,nose_y,mouth0_x,mouth0_y,mouth1_x,mouth1_y,"
        "readable,pain_expression,yawning,yaw,pitch,roll,AU04,AU26",
        "0,0.000000,,1,sad,0.75,0.1,,200.0,100.0,150.0,180.0,0.25,0.75,,,,,,,,,,,1,,1,,,,0.9,0.05",
    ]


def test_json_lines_contain_every_face_field():
    Path("out.jsonl").touch()
    with closing(JsonLinesSink(Path("out.jsonl"))) as sink:
        sink.write(BLACK_FRAME, [PAIN_FACE])
    assert read_json_lines("out.jsonl")[0]["faces"] == [json.loads(json.dumps(vars(PAIN_FACE)))]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "#1 sad 75%, pain expression 0.80, AU04, yaw 40 pitch 0 roll 0"),
        ({"yawning": True, "action_units": {}, "pain_expression": None, "head_pose": None}, "#1 sad 75%, yawning"),
        (
            {"label": "uncertain", "readable": False, "pain_expression": None, "head_pose": None},
            "#1 uncertain, pain expression n/a",
        ),
    ],
)
def test_format_faces_lists_available_outputs(changes, expected):
    assert format_faces([replace(PAIN_FACE, **changes)]) == expected


def test_drawing_shows_pain_action_units_and_head_direction():
    annotated = annotate_image(BLACK_IMAGE, [PAIN_FACE])
    baseline = annotate_image(BLACK_IMAGE, [replace(PAIN_FACE, action_units={}, pain_expression=None, head_pose=None)])
    changed = (annotated != baseline).any(2)
    assert (annotated[280:] == PAIN_BGR).all(2).sum() > 500
    assert changed[100:130, 355:].sum() > 300
    assert changed[204:207, 285:320].any(0).all()  # A positive yaw points right.
    assert not changed[110:270, 205:270].any()


@pytest.mark.parametrize("slow_sink_index", [0, 1])
def test_status_line_latency_is_independent_of_sink_order(monkeypatch, capsys, slow_sink_index):
    clock = SimpleNamespace(now_s=100.0)
    for module in ("edgefer.pipeline.loop", "edgefer.pipeline.sinks.terminal"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(perf_counter=lambda: clock.now_s))

    def write_slowly(frame, faces):
        clock.now_s += 0.5

    def generate_results():
        for index in range(6):
            frame = BLACK_FRAME._replace(number=index, captured_at=clock.now_s - 0.003)
            yield FrameResult(frame=frame, faces=[], locate_s=0.002, classify_s=0.001)

    statistics = Statistics()
    sinks = [terminal.StatusLineSink(SimpleNamespace(total_frames=6), statistics, PowerMeter(None))]
    sinks.insert(slow_sink_index, SimpleNamespace(write=write_slowly))
    run_loop(generate_results(), sinks, statistics)
    assert "of 6 | 2 FPS | 3.00 ms | power n/a | no face" in capsys.readouterr().err
    assert statistics.get_summary()["stage_ms"] == {"capture": 0, "locate": 2, "classify": 1, "output": 500}
