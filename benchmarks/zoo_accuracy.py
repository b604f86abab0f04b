"""Each recipe's accuracy on FER+ PublicTest after full training, through `train`, `export` and `eval`. It needs a GPU.

usage: zoo_accuracy.py DATA [RECIPE...]. Results go to runs/ in the checkout, and a finished run is not repeated.
A RECIPE such as trivit-distilled-without-vit is an ablation: a short run without that mechanism, or without `none`.
"""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path

import msgspec
from common import CHECKOUT, print_table

from edgefer.cli.main import main as run_edgefer
from edgefer.metadata.architectures import TRIVIT_ABLATIONS
from edgefer.metadata.recipe import find_recipe, load_recipe
from edgefer.models.checkpoint import load_classifier_spec

TEACHERS = ("dinov2-base", "convnext-tiny")
STUDENTS = ("pico", "femto", "nano-distilled", "trivit-distilled", "litefer-distilled")
PUBLISHED = ("trivit-paper", "litefer", "tricaffnet", "vitfer", "resnet18", "pca-cnn", "yolov8-sa")
ABLATIONS = tuple(f"trivit-distilled-without-{mechanism}" for mechanism in ("none", *TRIVIT_ABLATIONS))
ABLATION_SCHEDULE = {"steps": 1000, "batch_size": 512, "compile": False}
RUNS_DIRECTORY = CHECKOUT / "runs"


def prepare_recipe(name: str) -> Path:
    """Return the path of the recipe `name`, writing it first if it is an ablation."""
    base_name, _, mechanism = name.partition("-without-")
    path = find_recipe(base_name).path
    if not mechanism:
        return path
    recipe = msgspec.toml.decode(path.read_bytes())
    recipe.setdefault("design", {})["without"] = [] if mechanism == "none" else [mechanism]
    recipe["training"].update(ABLATION_SCHEDULE)
    path = RUNS_DIRECTORY / f"{name}.toml"  # runs/ and export/ are siblings, so "../runs/" is valid in both.
    path.write_bytes(msgspec.toml.encode(recipe))
    return path


def run_command(*argv: object) -> None:
    if status := run_edgefer([str(argument) for argument in argv]):
        sys.exit(status)


def measure_recipe(name: str, data_directory: Path) -> list[object]:
    """Train, export and evaluate the recipe `name`, and return its table row."""
    recipe_path = prepare_recipe(name)
    recipe = load_recipe(recipe_path)
    assert recipe.training
    fer_directory = data_directory / "fer2013"
    output_directory = RUNS_DIRECTORY / name
    checkpoint_path = output_directory / f"{name}.pt"
    engine_path = output_directory / f"{name}.onnx"
    report_path = output_directory / f"{name}.json"
    data_options = ["--data", fer_directory]
    if recipe.classes.pool:
        data_options += ["--unlabelled", data_directory / "fairface"]
        data_options += ["--unlabelled", data_directory / "photos" / "images"]

    start_s = time.monotonic()
    run_command("train", recipe_path, *data_options, "--device", "cuda", "--output", output_directory)
    training_s = time.monotonic() - start_s
    run_command("export", checkpoint_path, "--calibration", fer_directory, "--output", engine_path, "--overwrite")
    run_command("eval", engine_path, "--data", fer_directory, "--no-robustness", "--output", report_path, "--overwrite")
    report = json.loads(report_path.read_text())
    return [
        name,
        load_classifier_spec(checkpoint_path).input.width,
        f"{recipe.training.steps * recipe.training.batch_size:,}",
        f"{training_s:.0f}",
        f"{report['accuracy']:.2%}",
        f"{report['mean_recall']:.1%}",
    ]


def main() -> None:
    data_directory = Path(sys.argv[1]).resolve()
    names = sys.argv[2:] or (*TEACHERS, *STUDENTS, *PUBLISHED, *ABLATIONS)
    os.chdir(CHECKOUT)
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    rows = [measure_recipe(name, data_directory) for name in names]
    print_table(["Recipe", "Input size", "Samples", "Training, s", "Accuracy", "Mean recall"], rows)


if __name__ == "__main__":
    main()
