"""The ward recipe, end to end. Two FER+ classes that the base model never trained on substitute for its new labels.

usage: fine_tuning.py DATA. The result tests fine-tuning, and says nothing about recognizing pain.
"""

from __future__ import annotations

import sys
from pathlib import Path

from common import enter_temporary_directory, train_variant, write_class_directories

from edgefer.cli.main import main as run_edgefer
from edgefer.datasets.fer2013 import LABELS, load_fer2013

SUBSTITUTE_LABELS = {"angry": "painful", "surprise": "unconscious"}
FACES_PER_CLASS = 150
BASE_STEP_COUNT = 600
WARD_STEP_COUNT = 200


def train_recipe(name: str, step_count: int, classes: dict[str, object], *data_options: str) -> None:
    train_variant(name, {"training": {"steps": step_count}, "classes": classes}, f"{name}/{name}.pt", *data_options)


def main() -> None:
    fer_directory = Path(sys.argv[1], "fer2013").resolve()
    splits = load_fer2013(fer_directory)
    class_directories = {label: SUBSTITUTE_LABELS.get(label, label) for label in LABELS if label != "contempt"}
    base_labels = [label for label in LABELS if label not in SUBSTITUTE_LABELS]
    ward_data_options = ["--data", "faces", "--cropped"]
    with enter_temporary_directory():
        write_class_directories(Path("faces/train"), splits["training"], class_directories, FACES_PER_CLASS)
        write_class_directories(Path("faces/test"), splits["publictest"], class_directories)
        train_recipe("nano", BASE_STEP_COUNT, {"labels": base_labels}, "--data", str(fer_directory))
        train_recipe(
            "ward", WARD_STEP_COUNT, {"start_from": "nano/nano.pt"}, *ward_data_options, "--public", str(fer_directory)
        )
        sys.exit(run_edgefer(["eval", "ward/ward.pt", *ward_data_options, "--no-robustness"]))


if __name__ == "__main__":
    main()
