"""`edgefer train`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from edgefer.cli.arguments import add_cropped_argument, add_repeatable_argument, parse_positive_int
from edgefer.utils.extras import require_extra

HELP = "train or fine-tune a model from a recipe; the same command resumes a stopped run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    parser.add_argument("recipe", help="a TOML file, or the name of a bundled recipe such as finetune")
    add_repeatable_argument(
        parser, "--data", type=Path, required=True, metavar="PATH", help="a data set; repeat it to merge several"
    )
    add_repeatable_argument(
        parser, "--public", type=Path, metavar="PATH", help="a data set to train on but never validate on"
    )
    add_repeatable_argument(
        parser, "--unlabelled", type=Path, metavar="PATH", help="images or videos for the recipe's teacher to label"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIRECTORY", help="for the checkpoint and log")
    add_cropped_argument(parser)
    parser.add_argument("--cross-validate", action="store_true", help="train one model per fold")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    parser.add_argument(
        "--threads", type=parse_positive_int, default=os.cpu_count(), metavar="N", help="default: all cores"
    )
    parser.add_argument(
        "--finder", type=Path, metavar="FILE", help="the finder checkpoint whose false proposals a follower trains on"
    )


def print_fold_summary(fold_scores: list[dict[str, float]]) -> None:
    """Print each score's mean and standard deviation over `fold_scores`."""
    import statistics

    for name in fold_scores[0]:
        values = [scores[name] for scores in fold_scores]
        print(f"Over {len(values)} folds: {name} {statistics.mean(values):.4f} ± {statistics.stdev(values):.4f}")


def main(args: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    from edgefer.training.config import TrainingConfig

    with require_extra("train", "Training"):
        from edgefer.training.runner import train_models

    config = TrainingConfig(
        recipe=args.recipe,
        data_paths=args.data,
        output_directory=args.output,
        public_paths=args.public,
        unlabelled_paths=args.unlabelled,
        is_cropped=args.cropped,
        cross_validate=args.cross_validate,
        finder_path=args.finder,
        device=args.device,
        thread_count=args.threads,
    )
    fold_scores = []
    for result in train_models(config):
        formatted_scores = ", ".join(f"{name} {value:.4f}" for name, value in result.scores.items())
        print(f"Wrote {result.checkpoint_path}. Validation: {formatted_scores}")
        fold_scores.append(result.scores)
    if len(fold_scores) > 1:
        print_fold_summary(fold_scores)
    return 0
