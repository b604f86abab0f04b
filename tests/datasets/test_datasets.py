"""Data set layouts, and errors in their files."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgefer.datasets.annotations import list_entries
from edgefer.datasets.blendshapes import COLUMNS
from edgefer.datasets.faces import load_faces
from edgefer.datasets.fer2013 import LABELS, compute_majority_labels, load_fer2013
from edgefer.datasets.wider_face import get_split, read_labels
from edgefer.errors import InputError
from edgefer.metadata.architectures import LUMA
from support.helpers import write_tree
from support.sample_data import write_fer2013

CSV_DIALECTS = {
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "upper case": str.upper,
    "empty rows": lambda text: text.replace("\n", "\n\n" if "eye0" in text else "\n,,\n\n"),
    "title": lambda text: "Faces, as exported\n\n" + text,
}


def list_labelled_files(path, split):
    return [(entry.path.name, entry.label) for entry in list_entries(Path(path), split).entries]


@pytest.mark.parametrize(
    ("votes", "expected"),
    [
        ([6, 4, 0, 0, 0, 0, 0, 0, 0, 0], 0),
        ([5, 5, 0, 0, 0, 0, 0, 0, 0, 0], -1),
        ([1, 1, 1, 4, 3, 0, 0, 0, 0, 0], 3),
        ([2, 0, 0, 0, 0, 0, 0, 0, 8, 0], -1),
        ([1, 1, 1, 1, 1, 1, 1, 1, 1, 1], -1),
    ],
)
def test_majority_label_needs_over_half_of_non_single_votes(votes, expected):
    assert compute_majority_labels(np.array([votes])) == [expected]


def test_original_labels_are_used_without_fer_plus_votes():
    write_fer2013(Path(), 10)
    Path("fer2013new.csv").unlink()
    assert set(load_fer2013(Path())["training"].get_majority_labels()) == {LABELS.index("angry")}


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_csv_dialect_loads_identically(dialect):
    write_fer2013(Path(), 10)
    expected = load_fer2013(Path())["training"]
    for path in Path().glob("*.csv"):
        path.write_bytes(CSV_DIALECTS[dialect](path.read_text()).encode())
    np.testing.assert_equal(vars(load_fer2013(Path())["training"]), vars(expected))


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("fer2013.csv", lambda text: text.replace(",Training", " 7,Training", 1), "line 2: .*2305 pixels"),
        ("fer2013.csv", lambda text: text.replace("pixels", "dots"), "pixels"),
        ("fer2013new.csv", lambda text: text.replace(",10", ",ten", 1), "line 2"),
        ("fer2013cues.csv", lambda text: text + "0.1,0.1\n", "rows align"),
        ("fer2013cues.csv", lambda text: text.replace("0.90,0.90", "90,90", 1), "from 0 to 1"),
    ],
)
def test_invalid_fer2013_file_error_names_cause(name, corrupt, message):
    write_fer2013(Path(), 10)
    Path(name).write_text(corrupt(Path(name).read_text()))
    with pytest.raises(InputError, match=message):
        load_fer2013(Path())


@pytest.mark.parametrize(("row", "value", "message"), [("30", "0", "from 0 to 29"), ("0", "1.5", "line 2")])
def test_invalid_blendshapes_are_rejected(row, value, message):
    write_fer2013(Path(), 30)
    Path("fer2013blendshapes.csv").write_text(f"row,{','.join(COLUMNS)}\n{row}{f',{value}' * len(COLUMNS)}")
    with pytest.raises(InputError, match=message):
        load_fer2013(Path())


def test_raf_db_uses_its_own_splits_and_class_ids():
    write_tree(Path("raf"), {"EmoLabel/list_patition_label.txt": "train_00001.jpg 5\ntest_0001.jpg 1"})
    assert list_labelled_files("raf", "training") == [("train_00001_aligned.jpg", "sad")]
    assert list_labelled_files("raf", "test") == [("test_0001_aligned.jpg", "surprise")]


def test_affectnet_uses_its_own_splits_and_class_ids():
    for directory, class_id in (("train_set", "7"), ("val_set", "3")):
        Path("affectnet", directory, "annotations").mkdir(parents=True)
        np.save(f"affectnet/{directory}/annotations/9_exp.npy", class_id)
    assert list_labelled_files("affectnet", "training") == [("9.jpg", "contempt")]
    assert list_labelled_files("affectnet", "test") == [("9.jpg", "surprise")]


@pytest.mark.parametrize(
    ("row", "message"), [("a.png;hapy;P1", "line 4: the label 'hapy'"), ("b.png;Happy;P1", "line 4: .*b.png")]
)
def test_csv_list_error_names_line_number(portrait, row, message):
    cv2.imwrite("a.png", portrait)
    Path("list.csv").write_text(f"Ward 3\nPath;Label;Subject\na.png;HAPPY;P2\n{row}\n")
    with pytest.raises(InputError, match=message):
        load_faces(Path("list.csv"), "training", LABELS, LUMA, is_cropped=False)


def test_video_yields_ten_aligned_faces_per_second(video_path):
    Path("videos/happy").mkdir(parents=True)
    shutil.copy(video_path, "videos/happy/one.MP4")
    faces = load_faces(Path("videos"), "training", LABELS, LUMA, is_cropped=False)
    assert len(faces) == 10
    assert len(set(faces.subjects)) == 1
    assert np.corrcoef(faces.images[0].ravel(), faces.images[-1].ravel())[0, 1] > 0.8


def test_invalid_face_label_error_names_line_number():
    Path("label.txt").write_text("# a.jpg\n\n1 2 3 4\n")
    with pytest.raises(InputError, match="line 3"):
        read_labels(Path("label.txt"))


def test_image_split_assignment_is_stable():
    """The bundled face networks' scores are valid only while their test images stay out of training."""
    splits = [get_split(f"houses/{index:05}.jpg") for index in range(1300)]
    assert splits.count("test") == 145
    assert splits.count("validation") == 71
