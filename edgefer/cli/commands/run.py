"""`edgefer run`: its flags, and their conversion to a `RunConfig` and `ServiceOptions`."""

from __future__ import annotations

import argparse
import logging
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

from edgefer.cli.arguments import (
    UsageError,
    add_overwrite_argument,
    add_power_sensor_argument,
    add_provider_arguments,
    add_repeatable_argument,
    parse_pixel_size,
    parse_positive_int,
    parse_positive_number,
)
from edgefer.errors import InputError

if TYPE_CHECKING:
    from edgefer.pipeline.config import RunConfig
    from edgefer.pipeline.runner import RunResult
    from edgefer.service.options import ServiceOptions

HELP = "detect faces and classify their expressions, from a camera, video, image or directory"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `edgefer run`."""
    sources = parser.add_mutually_exclusive_group()
    add_repeatable_argument(
        sources, "--camera", help="0, /dev/video0, csi://0, rtsp://HOST/PATH or gst:PIPELINE; repeatable"
    )
    add_repeatable_argument(
        sources, "--input", type=Path, metavar="PATH", help="a video, an image, a directory, or - for stdin; repeatable"
    )
    parser.add_argument("--loop", action="store_true", help="replay the video indefinitely, at its own frame rate")
    add_pipeline_arguments(parser)

    ward = parser.add_argument_group("ward", "Any of these enables alerts, and reconnects to a camera that fails.")
    ward.add_argument("--config", type=Path, metavar="FILE", help="TOML settings; flags override them")
    ward.add_argument("--mqtt", metavar="URL", help="a broker: mqtt://HOST:PORT or mqtts://HOST:PORT")
    ward.add_argument("--webhook", metavar="URL", help="POST each alert to this URL")
    ward.add_argument("--robot", metavar="NAME", help="default: the host name")
    add_repeatable_argument(ward, "--bed", metavar="NAME", help="the bed that the cameras monitor; or one per camera")
    ward.add_argument("--serve", nargs="?", const="8080", metavar="[HOST:]PORT", help="a live page (default: 8080)")
    ward.add_argument("--token-file", metavar="FILE", help="the live page's token; required for other users and hosts")


def add_pipeline_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `build_run_config` reads."""
    parser.add_argument("--camera-size", type=parse_pixel_size, metavar="WxH", help="default: 1280x720")
    parser.add_argument(
        "--duration", type=parse_positive_number, default=math.inf, metavar="S", help="stop after S seconds"
    )

    models = parser.add_argument_group("models")
    models.add_argument("--engine", metavar="FILE|NAME", help="the classifier (default: nano)")
    models.add_argument("--finder", metavar="FILE|NAME", help="replaces the bundled facefinder")
    models.add_argument("--follower", metavar="FILE|NAME", help="replaces the bundled facefollower-lite")
    models.add_argument("--checker", metavar="FILE|NAME", help="replaces the bundled facechecker")
    models.add_argument("--threads", type=parse_positive_int, metavar="N", help="for the classifier (default: 1)")
    models.add_argument("--min-face", type=parse_positive_number, metavar="PX", help="the minimum face size to detect")
    add_provider_arguments(models, default=None)
    models.add_argument(
        "--allow-cpu-fallback", action="store_true", help="use the CPU for what the provider cannot run"
    )

    outputs = parser.add_argument_group("outputs", "--output, --annotate and --report are repeatable.")
    add_repeatable_argument(
        outputs, "--output", type=Path, metavar="FILE", help="results as .jsonl or .csv; - for standard output"
    )
    add_repeatable_argument(
        outputs, "--annotate", type=Path, metavar="FILE", help="a video with the results drawn; or a .jpg or .png"
    )
    outputs.add_argument("--show", action="store_true", help="open a window")
    add_repeatable_argument(outputs, "--report", type=Path, metavar="FILE", help="the final report as JSON")
    add_power_sensor_argument(outputs)
    add_overwrite_argument(outputs)


def build_run_config(
    args: argparse.Namespace, *, inputs: Sequence[Path] = (), cameras: Sequence[str] = (), loop: bool = False
) -> RunConfig:
    """Return the configuration for the specified sources and `args`. Raises `UsageError` if they conflict."""
    from edgefer.pipeline.config import AnalyzerConfig, OutputConfig, RunConfig

    analyzer = AnalyzerConfig(
        engine=args.engine,
        finder=args.finder,
        follower=args.follower,
        checker=args.checker,
        threads=args.threads,
        min_face_px=args.min_face,
        provider=args.provider,
        allow_cpu_fallback=args.allow_cpu_fallback,
    )
    outputs = OutputConfig(
        tables=args.output,
        annotations=args.annotate,
        reports=args.report,
        overwrite=args.overwrite,
        show_window=args.show,
        print_image_results=True,
        print_status=args.log_level <= logging.INFO,
    )
    try:
        return RunConfig(
            inputs=inputs,
            cameras=cameras,
            loop=loop,
            camera_size=args.camera_size,
            duration_s=args.duration,
            analyzer=analyzer,
            outputs=outputs,
            power_sensor=args.power_sensor,
            handle_signals=True,
            started_at=args.started_at,
        )
    except InputError as error:
        raise UsageError(str(error)) from None


def build_service_options(args: argparse.Namespace) -> ServiceOptions | None:
    """Return the ward flags of `args`, or None if none is specified."""
    from edgefer.service.options import ServiceOptions

    options = ServiceOptions(
        settings_path=args.config,
        mqtt_url=args.mqtt,
        webhook_url=args.webhook,
        robot=args.robot,
        beds=args.bed,
        serve_address=args.serve,
        token_file=args.token_file,
    )
    return None if options == ServiceOptions() else options


def limit_blas_threads() -> None:
    """Call before NumPy is imported: its BLAS threads spin at import, and the pipeline never uses them."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def get_exit_status(result: RunResult) -> int:
    """Return 0, or the shell's status for the signal that interrupted a file."""
    return 128 + result.interrupt_signal if result.interrupt_signal else 0


def main(args: argparse.Namespace) -> int:
    """Run the service if `args` has a ward flag, and otherwise the pipeline."""
    limit_blas_threads()
    if not (args.camera or args.input or args.config):
        raise UsageError("one of the arguments --camera --input --config is required")
    config = build_run_config(args, inputs=args.input, cameras=args.camera, loop=args.loop)
    if service_options := build_service_options(args):
        from edgefer.service.runner import run_service

        return get_exit_status(run_service(service_options, config))
    from edgefer.pipeline.runner import run_pipeline

    return get_exit_status(run_pipeline(config))
