"""The bundled models on real videos and held-out data. These need the directory that EDGEFER_SHARED names."""

import runpy

import numpy as np
import pytest

from edgefer import Analyzer
from edgefer.datasets.fer2013 import load_fer2013
from support.detection_rates import HeldOutData, measure_rolls
from support.helpers import read_json_lines

pytestmark = pytest.mark.workstation


@pytest.fixture
def run_video(edgefer, shared):
    def run(name):
        edgefer.assert_success(
            "run", "--input", shared / "data" / "videos" / name, "--output", "out.jsonl", "--overwrite"
        )
        return [row["faces"] for row in read_json_lines("out.jsonl")]

    return run


@pytest.fixture
def held_out(shared, data):
    return HeldOutData(data, "test", runpy.run_path(str(shared / "peers" / "peers.py"))["reference_faces"])


def test_int8_quantization_preserves_accuracy(edgefer, data):
    test = load_fer2013(data / "fer2013")["publictest"]
    test = test[test.get_majority_labels() >= 0]
    assert len(test) == 3199
    edgefer.assert_success("export", "nano", "--precision", "int8", "--output", "int8.onnx")

    def measure_accuracy(engine):
        with Analyzer(engine) as analyzer:
            return np.mean(
                [np.argmax(list(analyzer.classify(image).values())) for image in test.images]
                == test.get_majority_labels()
            )

    min_accuracy = measure_accuracy("nano.onnx") - 0.005
    assert measure_accuracy("nano") >= max(0.885, min_accuracy)
    assert measure_accuracy("int8.onnx") >= min_accuracy


def test_faces_are_found_at_every_rotation_and_not_in_empty_rooms(analyzer, held_out):
    found, false_faces = measure_rolls(analyzer, held_out)
    assert found.pop("portraits").mean(0).min() >= 0.98
    recall = np.concatenate(list(found.values())).mean(0)
    assert recall[0] >= 0.95
    assert recall.min() >= recall[0] - 0.03
    assert false_faces.mean() <= 0.01


def test_face_is_dropped_in_the_first_frame_after_a_scene_cut(run_video, shared):
    import av

    with av.open(str(shared / "data" / "videos" / "face_then_noface.mov")) as file:
        small = np.array([frame.to_ndarray(width=32, height=18, format="gray") for frame in file.decode(video=0)], int)
    cut = int(np.abs(np.diff(small, axis=0)).mean((1, 2)).argmax()) + 1
    assert [len(faces) for faces in run_video("face_then_noface.mov")] == [1] * cut + [0] * (len(small) - cut)


def test_label_changes_from_neutral_to_happy(run_video):
    labels = [faces[0]["label"] for faces in run_video("neutral_to_smile.mp4")]
    assert (labels[0], labels[-1]) == ("neutral", "happy")


@pytest.mark.parametrize(
    ("name", "person_count"),
    [("webcam_720p.mp4", 1), ("two_faces_head_roll.mp4", 2), ("three_faces.mp4", 3), ("skull_print_shirt.mkv", 1)],
)
def test_each_person_keeps_one_id(run_video, name, person_count):
    frames = run_video(name)
    assert {face["id"] for faces in frames for face in faces} == set(range(1, person_count + 1))
    assert np.mean([len(faces) for faces in frames]) > 0.9 * person_count
