"""`edgefer bench`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgefer.cli.arguments import (
    add_power_sensor_argument,
    add_provider_arguments,
    parse_pixel_size,
    parse_positive_int,
    parse_positive_number,
)
from edgefer.cli.console import print_table
from edgefer.cli.results import add_result_arguments, write_results
from edgefer.errors import InputError
from edgefer.utils.files import reserve_output_paths
from edgefer.utils.stdio import escape_control_characters
from edgefer.utils.system_info import CAMERA_SIZE

if TYPE_CHECKING:
    from edgefer.bench.config import SuiteConfig
    from edgefer.bench.results import Results

HELP = "measure FPS, latency and power of each engine on this machine"
SUSTAINED_WINDOW_COUNT = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    repeatable: dict[str, Any] = {"action": "extend", "nargs": "+"}
    parser.add_argument("--engine", metavar="FILE|NAME", help="classifiers (default: all available)", **repeatable)
    add_provider_arguments(parser)
    parser.add_argument("--input", type=Path, metavar="VIDEO", help="videos to use instead of the scene", **repeatable)
    parser.add_argument("--camera", help="a camera to use instead of the scene, at its native rate")
    parser.add_argument(
        "--size", type=parse_pixel_size, metavar="WxH", help="scene or camera size (default: 1280x720)", **repeatable
    )
    parser.add_argument("--faces", type=int, metavar="N", help="faces in the scene (default: 1)", **repeatable)
    parser.add_argument(
        "--threads", type=parse_positive_int, metavar="N", help="inference threads (default: 1)", **repeatable
    )
    parser.add_argument(
        "--rate", type=parse_positive_number, default=30.0, metavar="FPS", help="rate of paced cases (default: 30)"
    )
    parser.add_argument(
        "--mode",
        choices=("both", "flat-out", "paced"),
        default="both",
        help="flat-out is unthrottled, and paced is limited to --rate (default: both)",
    )
    parser.add_argument(
        "--duration", type=parse_positive_number, default=1.0, metavar="S", help="seconds per repeat (default: 1)"
    )
    parser.add_argument(
        "--repeats", type=parse_positive_int, default=3, metavar="N", help="repeats per case (default: 3)"
    )
    parser.add_argument(
        "--sustain", type=parse_positive_number, metavar="S", help="run each case this long, to show thermal throttling"
    )
    add_power_sensor_argument(parser)
    parser.add_argument("--compare", type=Path, nargs=2, metavar=("OLD", "NEW"), help="compare two JSON results")
    add_result_arguments(parser)


def build_suite_config(args: argparse.Namespace) -> SuiteConfig:
    """Return the configuration for `args`. Raise `InputError` if they conflict or are out of range."""
    from edgefer.bench.config import SuiteConfig

    if args.faces and (args.input or args.camera):
        raise InputError("--faces applies only to the built-in scene. Omit it, or omit --input and --camera.")
    if args.size and args.input and not args.camera:
        raise InputError("--size applies only to the built-in scene or --camera. Omit it, or omit --input.")
    rates_by_mode = {"both": [None, args.rate], "flat-out": [None], "paced": [args.rate]}
    return SuiteConfig(
        engines=args.engine or [],
        provider=args.provider,
        video_paths=args.input or [],
        camera=args.camera,
        sizes=args.size or [CAMERA_SIZE],
        face_counts=args.faces or [1],
        thread_counts=args.threads or [1],
        rates=rates_by_mode[args.mode],
        window_s=args.sustain / SUSTAINED_WINDOW_COUNT if args.sustain else args.duration,
        window_count=SUSTAINED_WINDOW_COUNT if args.sustain else args.repeats,
        power_sensor=args.power_sensor,
    )


def print_comparison(old_path: Path, new_path: Path) -> None:
    """Print the changes between two JSON results."""
    from edgefer.bench.results import load_results
    from edgefer.bench.tables import build_comparison_table

    before = load_results(old_path)
    after = load_results(new_path)
    header, *rows = build_comparison_table(before, after)
    print(escape_control_characters(f"{before.board}, {before.date}, to {after.board}, {after.date}"))
    print_table(header, rows)


def print_results(results: Results, is_sustained: bool) -> None:
    """Print the tables and notes of `results`, and the first and last FPS of each run if `is_sustained`."""
    from edgefer.bench.tables import build_notes, build_tables

    print(escape_control_characters(f"{results.board}; power mode {results.power_mode or 'unknown'}"), end="\n\n")
    for header, *rows in build_tables(results).values():
        print_table(header, rows)
        print()
    if is_sustained:
        for run in results.runs:
            trend = f"{run.windows[0].fps:,.1f} FPS in the first window, {run.windows[-1].fps:,.1f} in the last"
            print(escape_control_characters(f"{run.case.title}: {trend}."))
    for note in build_notes(results):
        print(escape_control_characters(note))


def main(args: argparse.Namespace) -> int:
    """Run the suite, or compare two results. Return 1 if an engine from `--engine` failed, and otherwise 0."""
    import msgspec

    from edgefer.bench.report import render_report
    from edgefer.bench.suite import run_suite

    if args.compare:
        if args.output:
            raise InputError("--compare only prints a table. Omit --output.")
        print_comparison(*args.compare)
        return 0
    config = build_suite_config(args)
    with reserve_output_paths(args.output, config.video_paths, args.overwrite):
        results = run_suite(config)
        write_results(args.output, msgspec.to_builtins(results), lambda: render_report(results))
    print_results(results, is_sustained=bool(args.sustain))
    return 1 if config.engines and results.skipped else 0
