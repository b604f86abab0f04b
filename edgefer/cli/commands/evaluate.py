"""`edgefer eval`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from edgefer.cli.arguments import add_cropped_argument, add_model_arguments
from edgefer.cli.console import print_table
from edgefer.cli.results import add_result_arguments, write_results
from edgefer.utils.files import reserve_output_paths

HELP = "evaluate a checkpoint or engine file on labelled faces"
CLASS_METRICS = ("precision", "recall", "f1", "auc")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_model_arguments(parser)
    parser.add_argument("--data", type=Path, required=True, metavar="PATH", help="a data set; its test part, if split")
    add_cropped_argument(parser)
    add_result_arguments(parser)
    parser.add_argument(
        "--pictures", action="store_true", help="embed images of the lowest-confidence faces in the HTML report"
    )
    parser.add_argument("--no-robustness", action="store_true", help="skip the five perturbations")


def print_report(report: dict[str, Any]) -> None:
    """Print the per-class metrics, the means of any named outputs, and the totals."""
    from edgefer.web.charts import format_value

    class_rows = [
        [label, metrics["faces"], *(format_value(metrics[key], ".3f") for key in CLASS_METRICS)]
        for label, metrics in report["classes"].items()
    ]
    print_table(["class", "faces", *CLASS_METRICS], class_rows)
    if named_outputs := report["named_outputs"]:
        labels = next(iter(named_outputs.values()))
        mean_rows = [[label, *(f"{means[label]:.2f}" for means in named_outputs.values())] for label in labels]
        print()
        print_table(["mean", *named_outputs], mean_rows)
    print(
        f"\nAccuracy {report['accuracy']:.2%} on {report['faces']:,} faces ({report['layout']}); "
        f"mean recall {report['mean_recall']:.1%}; calibration error {report['calibration']['ece']:.3f}"
    )
    if report["robustness"]:
        accuracies = [f"{name} {result['accuracy']:.1%}" for name, result in report["robustness"].items()]
        print(f"Robustness: {', '.join(accuracies)}")


def main(args: argparse.Namespace) -> int:
    """Run the evaluation, write and print its report, and return the exit status."""
    from edgefer.engines.tensorrt.plan_cache import resolve_model
    from edgefer.evaluation.runner import EvaluationConfig, evaluate_model
    from edgefer.metadata.manifest import get_manifest_path

    model_path = resolve_model(args.model)
    config = EvaluationConfig(
        model=model_path,
        data=args.data,
        cropped=args.cropped,
        provider=args.provider,
        with_robustness=not args.no_robustness,
        with_embedding=any(path.suffix.lower() == ".html" for path in args.output),
    )
    with reserve_output_paths(args.output, [model_path, get_manifest_path(model_path)], args.overwrite):
        evaluation = evaluate_model(config)
        write_results(args.output, evaluation.report, lambda: evaluation.render_html(with_images=args.pictures))
    print_report(evaluation.report)
    return 0
