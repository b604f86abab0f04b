"""`edgefer models`."""

from __future__ import annotations

import argparse
import json
from typing import Any

HELP = "list the models that edgefer bundles or can train"

TABLE_HEADER = ["name", "task", "weights", "input", "parameters", "paper's", "MACs", "paper's"]
COUNT_KEYS = ("parameters", "paper_parameters", "macs", "paper_macs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    parser.add_argument("--json", action="store_true", help="print a JSON array with one object per model")


def describe_model(name: str) -> dict[str, Any]:
    """Return the `--json` object for the architecture `name`."""
    from edgefer.metadata.architectures import ARCHITECTURES
    from edgefer.metadata.artifacts import BUNDLED_MODELS, WEIGHTS_DIRECTORY
    from edgefer.metadata.manifest import load_manifest

    architecture = ARCHITECTURES[name]
    model_input = architecture.input
    is_bundled = name in BUNDLED_MODELS
    return {
        "name": name,
        "task": architecture.task,
        "shipped": is_bundled,
        "input": f"{model_input.width}x{model_input.height} {model_input.colour}",
        "parameters": architecture.cost.parameters,
        "macs": architecture.cost.macs,
        "paper_parameters": architecture.published_cost.parameters,
        "paper_macs": architecture.published_cost.macs,
        "labels": load_manifest(WEIGHTS_DIRECTORY / f"{name}.tflite").model.labels if is_bundled else [],
        "switches": architecture.ablations,
    }


def format_row(model: dict[str, Any]) -> list[str]:
    """Return the table cells of `model`."""
    counts = [f"{model[key] / 1e6:,.2f} M" if model[key] else "" for key in COUNT_KEYS]
    return [model["name"], model["task"], "shipped" if model["shipped"] else "train it", model["input"], *counts]


def main(args: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    from edgefer.cli.console import print_table
    from edgefer.metadata.architectures import ARCHITECTURES
    from edgefer.metadata.artifacts import BUNDLED_MODELS

    models = [describe_model(name) for name in dict.fromkeys([*BUNDLED_MODELS, *ARCHITECTURES])]
    if args.json:
        print(json.dumps(models, indent=2))
    else:
        print_table(TABLE_HEADER, [format_row(model) for model in models])
    return 0
