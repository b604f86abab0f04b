"""Recorded faults of perception, through the command line. They need EDGEFER_SHARED."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("name", "expected_titles"),
    [
        ("control_closed_eyes", ["Eyes closed and no movement"]),
        ("patient_hidden_one_frame", ["Eyes closed and no movement"]),
        ("visitor_passes_patient", ["Eyes closed and no movement"]),
        ("patient_leaves_wall_photo", ["Face lost"]),
        ("frozen_with_timestamp", ["Camera blind"]),
        ("covered_with_timestamp", ["Camera blind"]),
        ("strobed_illumination", []),
    ],
)
def test_recorded_case_raises_expected_alerts(edgefer, shared, name, expected_titles):
    Path("c.toml").write_text("[alerts]\neyes_closed_still_s = 20")
    result = edgefer.assert_success("run", "--config", "c.toml", "--input", shared / "cases" / f"{name}.mp4")
    assert re.findall(r"raised: ([^.]+)\.", result.stderr) == expected_titles


def test_crying_behind_a_hand_raises_distress(edgefer, shared):
    video_path = shared / "data" / "videos" / "emoting_woman.mp4"
    Path("c.toml").write_text("")
    result = edgefer.assert_success("run", "--config", "c.toml", "--input", video_path)
    assert re.findall(r"raised: ([^.]+)\.", result.stderr) == ["Distress"]
