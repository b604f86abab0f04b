"""`edgefer demo`: `edgefer run` on the first camera, or on a generated video."""

from __future__ import annotations

import argparse
import logging
import math
import tempfile
from pathlib import Path

from edgefer.cli.commands.run import add_pipeline_arguments, build_run_config, get_exit_status, limit_blas_threads
from edgefer.errors import SourceError

logger = logging.getLogger(__name__)

HELP = "run on camera 0 for ten seconds or, without one, on a video generated from a public-domain image"
CAMERA_PATH = Path("/dev/video0")
CAMERA_DURATION_S = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `edgefer demo`."""
    add_pipeline_arguments(parser)


def main(args: argparse.Namespace) -> int:
    """Run the pipeline on `CAMERA_PATH`. If that is missing or fails, run it on a generated video."""
    limit_blas_threads()
    from dataclasses import replace

    from edgefer.pipeline.runner import run_pipeline

    config = build_run_config(args)
    if CAMERA_PATH.exists():
        duration_s = config.duration_s if math.isfinite(config.duration_s) else CAMERA_DURATION_S
        try:
            return get_exit_status(run_pipeline(replace(config, cameras=[str(CAMERA_PATH)], duration_s=duration_s)))
        except SourceError as error:
            logger.warning("%s", error, exc_info=True)
    logger.warning("No camera is available. Using a video generated from NASA's portrait of Eileen Collins.")
    from edgefer.datasets.astronaut import write_video

    with tempfile.TemporaryDirectory() as directory:
        video_path = Path(directory, "astronaut.mp4")
        write_video(video_path)
        # Reset `started_at`, so that the report's start-up time excludes generating the video.
        return get_exit_status(run_pipeline(replace(config, inputs=[video_path], started_at=None)))
