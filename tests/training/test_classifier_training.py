"""Training a classifier on a user's data: folds, fine-tuning, teachers and recipe options."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefer.datasets.faces import PER_FACE_FIELDS, FaceSet
from edgefer.datasets.fer2013 import LABELS
from edgefer.metadata.manifest import load_manifest
from edgefer.metadata.recipe import find_recipe
from support.helpers import read_json_lines
from support.sample_data import prepare_training, write_band_images, write_fer2013

pytestmark = pytest.mark.workstation

pytest.importorskip("torch")

from edgefer.training import classifier_data
from edgefer.training.sampling import FaceSampler
from edgefer.training.splits import split_faces

WARD_LABELS = ("neutral", "happy", "sad", "disgust", "fear", "painful", "unconscious")


def prepare_band_training(model="nano", steps=4, **options):
    return prepare_training("mine", model, data=("bands", "--cropped"), steps=steps, **options)


@given(seed=st.integers(0, 999), fold_count=st.integers(2, 5), is_grouped=st.booleans())
def test_folds_partition_faces_and_share_no_subject(seed, fold_count, is_grouped):
    indices = np.arange(120)
    arrays = dict.fromkeys(PER_FACE_FIELDS, indices)
    arrays["ground_truth"] = indices % 3
    if is_grouped:
        arrays["subjects"] = np.random.default_rng(seed).integers(0, 30, len(indices))
    faces = FaceSet(layout="", is_fer_framed=True, **arrays)
    validated_names = []
    for fold_index in range(fold_count):
        training, validation = split_faces(faces, fold_count, fold_index, seed)
        assert not set(training.subjects) & set(validation.subjects)
        assert set(validation.ground_truth) == {0, 1, 2}
        validated_names += validation.names.tolist()
    assert sorted(validated_names) == indices.tolist()


def test_ward_recipe_gives_model_with_sad_to_pain_score(edgefer, video_path):
    write_band_images("bands", WARD_LABELS, 5)
    write_fer2013(Path(), 20)
    Path("ward.toml").write_text(find_recipe("ward").path.read_text().replace("steps = 1500", "steps = 2"))
    edgefer.assert_success("train", "ward.toml", "--data", "bands", "--cropped", "--public", ".", "--output", "run")
    edgefer.assert_success("export", "run/ward.pt", "--output", "ward.onnx")
    edgefer.assert_success("run", "--input", video_path, "--engine", "ward.onnx", "--output", "out.jsonl")
    previous, current = (row["faces"][0] for row in read_json_lines("out.jsonl")[-2:])
    assert tuple(current["probabilities"]) == WARD_LABELS
    assert current["sad_to_pain"] == max(previous["probabilities"]["sad"], current["probabilities"]["painful"])
    assert current["eyes_closed"] < 0.5


@pytest.mark.parametrize(
    ("model", "schedule"),
    [
        ("nano", {"steps": 30, "optimizer": "sgd", "sam_radius": 0.05}),
        ("trivit", {"steps": 30}),
        ("pca-cnn", {"steps": 120, "optimiser": "adamw"}),
    ],
)
def test_model_learns_arbitrary_labels(edgefer, model, schedule):
    write_band_images("bands", ["calm", "Grimace"], 20)
    edgefer.assert_success(*prepare_band_training(model, **schedule))
    edgefer.assert_success(
        "eval", "mine/mine.pt", "--data", "bands", "--cropped", "--no-robustness", "--output", "report.json"
    )
    report = json.loads(Path("report.json").read_text())
    assert list(report["classes"]) == ["calm", "grimace"]
    assert report["accuracy"] > 0.9


def test_head_is_fitted_to_new_labels_before_first_step(edgefer):
    write_band_images("bands", ["calm", "painful"], 40)
    edgefer.assert_success(
        *prepare_band_training(classes={"start_from": "nano"}, steps=2, batch_size=128, learning_rate=1e-9)
    )
    assert read_json_lines("mine/log.jsonl")[-1]["held_out_loss"] < 0.4


def test_teacher_targets_lower_loss_of_student_initialized_from_teacher(edgefer):
    def measure_first_loss(**classes):
        edgefer.assert_success(*prepare_band_training(classes={"start_from": "nano", **classes}, steps=1))
        loss = read_json_lines("mine/log.jsonl")[0]["loss"]
        shutil.rmtree("mine")
        return loss

    write_band_images("bands", LABELS, 5)
    baseline_loss = measure_first_loss()
    assert measure_first_loss(teacher="nano") < 0.85 * baseline_loss
    assert measure_first_loss(teacher=["nano", "trivit"], teach_each_step=True) < 0.85 * baseline_loss


def test_teachers_label_unlabelled_faces_below_max_confidence(edgefer, face_directory, monkeypatch):
    example_sets = []

    def record_examples(examples, *args):
        example_sets.append(examples)
        return FaceSampler(examples, *args)

    write_band_images("bands", LABELS, 5)
    monkeypatch.setattr("edgefer.training.tasks.classifier.FaceSampler", record_examples)
    argv = prepare_band_training(classes={"teacher": ["nano", "trivit"]}, steps=1)
    for max_confidence in (0, 1):
        monkeypatch.setattr(classifier_data, "MAX_TEACHER_CONFIDENCE", max_confidence)
        edgefer.assert_success(*argv, "--unlabelled", face_directory)
        shutil.rmtree("mine")
    labelled, combined = example_sets
    assert len(labelled) == 32
    assert len(combined) == 32 + len(list(face_directory.iterdir()))
    assert set(combined.targets[32:, : len(LABELS)].argmax(1).tolist()) == {LABELS.index("happy")}


def test_unlabelled_flag_requires_teacher_and_faces(edgefer):
    write_band_images("bands", LABELS, 5)
    assert "requires a teacher" in edgefer.assert_error(*prepare_band_training(), "--unlabelled", "bands")
    argv = prepare_band_training(classes={"teacher": "nano"})
    assert "No face was found" in edgefer.assert_error(*argv, "--unlabelled", "bands")


def test_side_sets_input_size_of_resizable_model(edgefer):
    write_band_images("bands", ["a", "b"])
    edgefer.assert_success(*prepare_band_training("litefer", design={"side": 64}, steps=1))
    edgefer.assert_success("export", "mine/mine.pt", "--output", "small.onnx")
    assert load_manifest(Path("small.onnx")).model.input.width == 64


@pytest.mark.parametrize(
    ("model", "design", "message"),
    [
        ("litefer", {"side": 70}, "multiple of 32 from 64 to 512, got 70"),
        ("nano", {"side": 64}, "input size is fixed"),
        ("trivit", {"without": ["gam"]}, "ablations are: mobilenet"),
    ],
)
def test_unsupported_design_option_is_rejected(edgefer, model, design, message):
    assert message in edgefer.assert_error(*prepare_band_training(model, design=design))


def test_each_cross_validation_fold_stops_early_on_noise(edgefer):
    write_band_images("bands", ["a", "b"])
    for path in Path("bands").glob("*/*.png"):
        cv2.imwrite(str(path), np.random.default_rng(list(bytes(path))).integers(0, 255, (48, 48), np.uint8))
    argv = prepare_band_training(classes={"folds": 2}, steps=200, save_every=1, patience=2)
    assert "Over 2 folds: accuracy" in edgefer.assert_success(*argv, "--cross-validate").stdout
    assert all(3 <= len(read_json_lines(f"mine/fold-{fold}/log.jsonl")) < 200 for fold in (0, 1))


def test_two_processes_write_one_checkpoint():
    write_band_images("bands", ["a", "b"])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    argv = [*torchrun, "--no-python", Path(sys.executable).with_name("edgefer"), *prepare_band_training()]
    result = subprocess.run(argv, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(b"Wrote mine/mine.pt") == 1
    assert len(read_json_lines("mine/log.jsonl")) == 1


def test_download_error_names_its_remedy(edgefer, monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("timm.create_model", raise_connection_error)
    write_band_images("bands", ["a", "b"])
    argv = prepare_band_training("resnet18", design={"pretrained": True})
    assert "pretrained = false" in edgefer.assert_error(*argv)
