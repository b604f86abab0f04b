"""Each published architecture on a CPU: a short training on real faces, then each export, and its inference time.

usage: zoo.py DATA [NAME...]. Each trains for a few minutes to separate happy faces from neutral ones.
"""

from __future__ import annotations

import importlib
import json
import re
import subprocess
import sys
import timeit
from pathlib import Path

import msgspec
import numpy as np
from common import EDGEFER, enter_temporary_directory, print_table, train_variant, write_class_directories

from edgefer import Analyzer
from edgefer.cli.main import main as run_edgefer
from edgefer.datasets.fer2013 import load_fer2013
from edgefer.metadata.architectures import CLASSIFIERS
from edgefer.metadata.manifest import load_manifest
from edgefer.models.checkpoint import load_checkpoint, save_checkpoint
from edgefer.models.config import ModelConfig
from edgefer.models.factory import create_model

CLASS_DIRECTORIES = {"neutral": "neutral", "happy": "happy"}
# Per class.
TRAINING_FACE_COUNT = 2000
TEST_FACE_COUNT = 100
CALIBRATION_FACE_COUNT = 20
TRAINING_INPUT_SIZE = 64  # For resizable models. Their fp32 files are exported at their default size.
CHECKPOINT_PATH = Path("model.pt")
# vitfer and resnet18 use AdamW here, since their papers' SGD needs many more steps.
SCHEDULES: dict[str, dict[str, object]] = {
    "trivit-paper": {"steps": 280, "batch_size": 64},
    "litefer": {"steps": 300, "batch_size": 32},
    "tricaffnet": {"steps": 280, "batch_size": 32},
    "vitfer": {"steps": 100, "batch_size": 32, "optimizer": "adamw", "learning_rate": 5e-5, "sam_radius": 0},
    "resnet18": {"steps": 200, "batch_size": 32, "optimizer": "adamw", "learning_rate": 1e-3},
    "pca-cnn": {"steps": 400, "batch_size": 64},
    "yolov8-sa": {"steps": 400, "batch_size": 64},
}


def run_command(*argv: object) -> None:
    if status := run_edgefer([str(argument) for argument in argv]):
        sys.exit(status)


def train_model(name: str) -> None:
    design: dict[str, object] = {"side": TRAINING_INPUT_SIZE} if CLASSIFIERS[name].is_resizable else {}
    if name == "trivit-paper":
        design["pretrained"] = False
    overrides = {"design": design, "training": SCHEDULES[name], "classes": {"folds": 100}}
    train_variant(name, overrides, str(CHECKPOINT_PATH), "--data", "training", "--cropped")


def restore_input_size(name: str) -> None:
    """Rewrite the checkpoint at the architecture's default input size, with new position embeddings."""
    trained, spec = load_checkpoint(CHECKPOINT_PATH)
    config = ModelConfig(msgspec.structs.replace(spec, input=CLASSIFIERS[name].input))
    model = create_model(name, config)
    weights = {key: value for key, value in trained.state_dict().items() if not re.search("positions|pos_embed", key)}
    model.load_state_dict(weights, strict=False)
    save_checkpoint(CHECKPOINT_PATH, name, config, model)


def evaluate_checkpoint() -> str:
    run_command("eval", CHECKPOINT_PATH, "--data", "test", "--cropped", "--no-robustness", "--output", "eval.json")
    report = json.loads(Path("eval.json").read_text())
    return f"{report['accuracy']:.0%}; {report['classes']['happy']['auc']:.2f}"


def export_for_edge_tpu() -> str:
    """Return the export's output on one line: the int8 error or the rejection, and the predicted operator mapping."""
    argv = [EDGEFER, "export", str(CHECKPOINT_PATH), "--calibration", "calibration", "--output", "int8_edgetpu.tflite"]
    output = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    errors = [load_manifest(path).verification.relative_error for path in Path().glob("int8*.tflite")]
    return " ".join([*(f"Error {error:.1%}." for error in errors if error is not None), *output.split()])


def measure_fp32_error(output_path: Path) -> str:
    run_command("export", CHECKPOINT_PATH, "--precision", "fp32", "--output", output_path)
    return f"{load_manifest(output_path).verification.relative_error:.0e}"


def measure_plan_size(onnx_path: Path) -> str:
    run_command("export", onnx_path, "--precision", "fp32", "--output", "model.plan")
    return f"{Path('model.plan').stat().st_size / 1e6:.0f} MB"


def measure_inference_ms(engine_path: Path, crop: np.ndarray) -> str:
    with Analyzer(engine_path) as analyzer:
        durations_s = timeit.repeat(lambda: analyzer.classify(crop), number=1, repeat=7)
    return f"{1000 * min(durations_s):.1f}"


def main() -> None:
    sys.modules["tensorrt"] = importlib.import_module("tensorrt_rtx_bindings")  # It builds plans without a GPU.
    faces = load_fer2013(Path(sys.argv[1], "fer2013"))["training"]
    # Duplicate images are dropped, so that none is in both sets.
    unique_rows = np.sort(np.unique(faces.images, axis=0, return_index=True)[1])
    training_faces = faces[unique_rows[0::2]]
    test_faces = faces[unique_rows[1::2]]
    for name in sys.argv[2:] or SCHEDULES:
        with enter_temporary_directory():
            write_class_directories(Path("training"), training_faces, CLASS_DIRECTORIES, TRAINING_FACE_COUNT)
            write_class_directories(Path("calibration"), training_faces, CLASS_DIRECTORIES, CALIBRATION_FACE_COUNT)
            write_class_directories(Path("test"), test_faces, CLASS_DIRECTORIES, TEST_FACE_COUNT)
            train_model(name)
            rows = [["Held-out accuracy; AUC", evaluate_checkpoint()], ["int8 and Edge TPU", export_for_edge_tpu()]]
            restore_input_size(name)
            rows += [
                ["ONNX error", measure_fp32_error(Path("model.onnx"))],
                ["TFLite error", measure_fp32_error(Path("model.tflite"))],
                ["TensorRT-RTX", measure_plan_size(Path("model.onnx"))],
                ["ms per face, fp32", measure_inference_ms(Path("model.tflite"), test_faces.images[0])],
            ]
            print_table([name, "Result"], rows)


if __name__ == "__main__":
    main()
