"""The public interface of `Analyzer`, with the bundled models."""

import copy
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from edgefer import Analyzer, EdgeferError, Image
from edgefer.datasets.astronaut import FACE_X, FACE_Y
from edgefer.datasets.fer2013 import LABELS
from support.fakes.cameras import encode_frame
from support.helpers import copy_with_action_units, get_center, render_scene

FACE_CROP = np.s_[60:172, 168:280]


@pytest.mark.parametrize("engine", [None, "nano.onnx"])
def test_smiling_face_is_detected_and_classified(portrait, engine):
    with Analyzer(engine) as analyzer:
        (face,) = analyzer.analyze(portrait)
    assert get_center(face.box) == pytest.approx((FACE_X, FACE_Y), abs=10)
    assert face.label == "happy"
    assert tuple(face.probabilities) == LABELS
    assert sum(face.probabilities.values()) == pytest.approx(1)
    assert face.confidence == face.probabilities["happy"]
    assert 0 <= face.eyes_closed < 0.3
    assert np.array(face.landmarks[:2]) == pytest.approx(np.array([(203, 101), (247, 103)]), abs=5)


@pytest.mark.parametrize("degrees", range(0, 360, 45))
def test_label_is_invariant_to_roll(analyzer, portrait, degrees):
    (face,) = analyzer.analyze(render_scene(portrait, (300, 180, 100, degrees)))
    assert face.label == "happy"
    (left_x, left_y), (right_x, right_y) = face.landmarks[:2]
    assert math.cos(math.atan2(right_y - left_y, right_x - left_x) - math.radians(degrees)) > 0.97


def test_analyze_detects_large_and_small_faces_in_one_image(analyzer, portrait):
    placements = [(700, 750, 600, 0), (1700, 300, 90, 0), (1800, 1200, 36, 0), (1500, 1000, 36, 90)]
    faces = analyzer.analyze(render_scene(portrait, *placements, size=(2000, 1500)))
    assert len(faces) == 4
    assert get_center(faces[0].box) == pytest.approx((700, 750), abs=60)


def test_face_that_fills_the_image_is_detected(analyzer, portrait):
    assert [face.label for face in analyzer.analyze(portrait[50:185, 165:285])] == ["happy"]


@pytest.mark.parametrize("shape", [(4, 4), (5, 3000), (481, 641), (1080, 1920, 3)])
def test_image_without_faces_returns_an_empty_list(analyzer, shape):
    for image in (np.zeros(shape, np.uint8), np.random.default_rng(0).integers(0, 256, shape, np.uint8)):
        assert analyzer.analyze(image) == analyzer.process(image) == []


PIXEL_FORMATS = {
    "grey": lambda bgr: cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY),
    "one channel": lambda bgr: cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)[..., None],
    "alpha": lambda bgr: cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA),
    "16 bits": lambda bgr: bgr.astype(np.uint16) * 257,
    "10 bits": lambda bgr: bgr.astype(np.uint16) * 4,
    "reversed view": lambda bgr: bgr[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "column-major": np.asfortranarray,
    "dark": lambda bgr: bgr // 5,
    "yuyv": lambda bgr: Image.from_yuyv(encode_frame(bgr, "YUYV")),
    "nv12": lambda bgr: Image.from_nv12(encode_frame(bgr, "NV12").reshape(-1, bgr.shape[1])),
}


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
def test_every_pixel_format_gives_the_same_face(analyzer, portrait, pixel_format):
    (expected,) = analyzer.analyze(portrait)
    (face,) = analyzer.analyze(PIXEL_FORMATS[pixel_format](portrait))
    assert face.box == pytest.approx(expected.box, abs=4)
    assert face.probabilities == pytest.approx(expected.probabilities, abs=0.05)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "NumPy array"),
        (np.zeros((9, 9, 3), np.float32), "uint8"),
        (np.zeros((3, 99, 99), np.uint8), "shaped"),
        (np.zeros(99, np.uint8), "shaped"),
        (np.zeros((0, 0, 3), np.uint8), "0x0"),
        (np.zeros((8, 20000), np.uint8), "16384"),
    ],
)
def test_invalid_image_is_rejected_by_every_method(analyzer, image, message):
    for method in (analyzer.analyze, analyzer.process, analyzer.classify):
        with pytest.raises(EdgeferError, match=message):
            method(image)


@pytest.mark.parametrize("size", [48, 112, 600])
def test_classify_accepts_a_crop_of_any_size(analyzer, portrait, size):
    crop = cv2.resize(portrait[FACE_CROP], (size, size), interpolation=cv2.INTER_AREA)
    assert analyzer.classify(crop)["happy"] > 0.8
    assert analyzer.classify(PIXEL_FORMATS["grey"](crop)) == pytest.approx(analyzer.classify(crop), abs=0.02)


def test_specified_boxes_are_classified_and_validated(analyzer, portrait):
    (face,) = analyzer.analyze(portrait, boxes=np.array([[178, 60, 92, 116]]))
    assert (face.label, face.box, face.landmarks) == ("happy", (178, 60, 92, 116), ())
    assert face.head_pose is None
    assert analyzer.analyze(portrait, boxes=[]) == []
    for boxes in ([[1, 2, 3]], [[0, 0, 0, 0]], [[900, 0, 50, 50]], [[math.nan, 0, 50, 50]], [178, 60, 92, 116]):
        with pytest.raises(EdgeferError, match="box"):
            analyzer.analyze(portrait, boxes=boxes)


def test_face_below_readable_size_is_uncertain(analyzer, portrait):
    (face,) = analyzer.analyze(render_scene(portrait, (100, 80, 19, 0), size=(240, 160)))
    assert face.label == "uncertain"


def test_results_are_independent_of_later_calls(analyzer, portrait):
    first = analyzer.process(portrait, 0.0)
    expected = copy.deepcopy(first)
    second = analyzer.process(np.roll(portrait, 9, 1), 0.03)
    assert first == expected != second
    second[0].probabilities.clear()
    assert analyzer.process(portrait, 0.06)[0].label == "happy"


def test_analyze_neither_reads_nor_changes_the_tracks(analyzer, portrait):
    expected = analyzer.analyze(portrait)
    _, second = analyzer.process(render_scene(portrait, (120, 180, 100, 0), (500, 180, 100, 0)), 0.0)
    assert analyzer.analyze(portrait) == expected
    (face,) = analyzer.process(render_scene(portrait, (*get_center(second.box), 100, 0)), 0.03)
    assert face.id == second.id == 2  # A new tracker would start at 1.


@pytest.mark.parametrize("degrees", [0, 40, -100, 170])
def test_head_roll_is_clockwise_and_leaves_yaw_and_pitch_unchanged(analyzer, portrait, degrees):
    (upright,) = analyzer.analyze(render_scene(portrait, (300, 180, 100, 0)))
    (face,) = analyzer.analyze(render_scene(portrait, (300, 180, 100, degrees)))
    assert upright.head_pose == pytest.approx((0, 0, 0), abs=15)
    assert face.head_pose == pytest.approx(np.add(upright.head_pose, (0, 0, degrees)), abs=10)


@pytest.mark.parametrize("bundled", ["nano.tflite", "nano.onnx", "trivit.tflite"])
def test_named_outputs_become_action_units_and_never_labels(portrait, bundled):
    with Analyzer(copy_with_action_units(bundled, f"models/{bundled}")) as analyzer:
        assert analyzer.action_units == ("AU04", "AU07", "AU10", "AU26")
        probabilities = analyzer.classify(portrait[FACE_CROP])
        assert tuple(probabilities) == analyzer.labels
        assert sum(probabilities.values()) == pytest.approx(1)
        for (face,) in (analyzer.analyze(portrait), analyzer.process(portrait, 0.0), analyzer.process(portrait, 0.1)):
            assert tuple(face.action_units) == analyzer.action_units
            assert all(0 <= score <= 1 for score in (*face.action_units.values(), face.pain_expression))
        assert pickle.loads(pickle.dumps(face)) == face


def test_concurrent_calls_match_sequential_calls(analyzer, portrait):
    images = [portrait, render_scene(portrait, (200, 180, 80, 30))] * 10
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(analyzer.analyze, images)) == [analyzer.analyze(image) for image in images]


def test_invalid_arguments_and_use_after_close_are_rejected(analyzer, portrait):
    with pytest.raises(EdgeferError, match="seconds"):
        analyzer.process(portrait, math.nan)
    with pytest.raises(EdgeferError, match="threads"):
        Analyzer(threads=0)
    analyzer.close()
    with pytest.raises(EdgeferError, match="closed"):
        analyzer.analyze(portrait)


def test_run_command_imports_no_optional_library(video_path):
    script = "import sys, edgefer.cli.main; edgefer.cli.main.main(sys.argv[1:]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, "run", "--input", video_path], text=True).split()
    assert "edgefer.vision.analyzer" in loaded
    assert not {"torch", "onnxruntime", "cv2", "tensorflow"} & set(loaded)


def test_stage_times_are_not_overwritten_by_another_thread(analyzer, portrait):
    analyzer.process(portrait, 0.0)
    expected = analyzer.stage_s
    assert min(expected) > 0
    with ThreadPoolExecutor(1) as pool:
        pool.submit(analyzer.analyze, portrait).result()
    assert analyzer.stage_s == expected


def test_specified_finder_replaces_both_bundled_finders(analyzer):
    with Analyzer(finder="facefinder") as custom:
        assert [network.spec.task for network in custom.networks].count("find") == 1
    assert [network.spec.task for network in analyzer.networks].count("find") == 2
