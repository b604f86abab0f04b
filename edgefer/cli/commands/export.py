"""`edgefer export`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from edgefer.cli.arguments import (
    add_overwrite_argument,
    parse_names,
    parse_numbers,
    parse_pixel_size,
    parse_positive_number,
)

if TYPE_CHECKING:
    from edgefer.export.config import ExportConfig, ExportJob
    from edgefer.metadata.manifest import Manifest

HELP = "convert a model to ONNX, TensorRT, TFLite or Edge TPU TFLite, and verify it against its source"


def parse_colour(text: str) -> str:
    """Return `text` in lower case, with "gray" spelled as manifests store it."""
    colour = text.lower()
    return "grey" if colour == "gray" else colour


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "model", help="a bundled name, a checkpoint, a TOML recipe, an .onnx or .pt2 file, timm:NAME or MODULE:FACTORY"
    )
    parser.add_argument(
        "--output", type=Path, required=True, metavar="FILE", help=".onnx, .plan, .tflite or _edgetpu.tflite"
    )
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=("fp32", "fp16", "int8"),
        help="default: fp32 for ONNX, fp16 for plans, int8 for TFLite",
    )
    parser.add_argument("--calibration", metavar="DIRECTORY", help="face images, or the FER2013 files")
    parser.add_argument("--weights", metavar="FILE", help="a state dict, for timm:NAME or MODULE:FACTORY")
    parser.add_argument("--dla", type=int, metavar="CORE", help="build the plan for a Jetson's DLA")
    parser.add_argument(
        "--min-tpu-share",
        type=float,
        metavar="FRACTION",
        help="minimum fraction of operations mapped to the Edge TPU (default: 0.8)",
    )
    add_overwrite_argument(parser)

    external = parser.add_argument_group("description of an external model")
    external.add_argument("--labels", type=parse_names, metavar="A,B,...", help="class names, in output order")
    external.add_argument("--size", type=parse_pixel_size, metavar="WxH", help="input size in pixels")
    external.add_argument(
        "--colour", "--color", type=parse_colour, choices=("grey", "gray", "rgb", "bgr"), help="input channels"
    )
    external.add_argument("--mean", type=parse_numbers, metavar="M[,M,M]", help="input mean, for pixels from 0 to 1")
    external.add_argument(
        "--std", type=parse_numbers, metavar="S[,S,S]", help="input standard deviation, for pixels from 0 to 1"
    )
    external.add_argument("--scores", choices=("logits", "probabilities"), help="output type (default: logits)")
    external.add_argument(
        "--crop-scale", type=parse_positive_number, metavar="K", help="crop height over face size (default: 1.1)"
    )


def build_config(args: argparse.Namespace) -> ExportConfig:
    """Return the export settings in the parsed `args`."""
    from edgefer.export.config import ExportConfig
    from edgefer.metadata.recipe import ModelDescription

    return ExportConfig(
        model=args.model,
        output=args.output,
        precision=args.precision,
        calibration=Path(args.calibration) if args.calibration else None,
        weights=Path(args.weights) if args.weights else None,
        description=ModelDescription(
            labels=args.labels,
            size=args.size,
            colour=args.colour,
            mean=args.mean,
            std=args.std,
            scores=args.scores,
            crop_scale=args.crop_scale,
        ),
        dla_core=args.dla,
        min_tpu_fraction=args.min_tpu_share,
        overwrite=args.overwrite,
    )


def print_result(job: ExportJob, manifest: Manifest) -> None:
    """Print the output's size and verification, and any opset that a Xavier may not parse."""
    from edgefer.export.loaders.base import XAVIER_OPSET

    print(f"Wrote {job.output} ({manifest.precision}, {job.output.stat().st_size / 1e6:.2f} MB) and its manifest.")
    verification = manifest.verification
    if verification.status == "verified":
        agreement = "" if verification.agreement is None else f", same label on {verification.agreement:.1%}"
        print(
            f"Verified on {verification.samples} crops: error {verification.relative_error:.3%}{agreement}. "
            f"It {verification.detail}."
        )
    else:
        print(f"Unverified: {verification.detail}")
    if job.target == "onnx" and (opset := int(manifest.built_with["opset"])) > XAVIER_OPSET:
        print(f"It keeps its source's opset {opset}. A Xavier fully supports only opset {XAVIER_OPSET} or lower.")


def main(args: argparse.Namespace) -> int:
    """Run the export, print its reports and result, and return the exit status."""
    from edgefer.export.exporter import Exporter

    exporter = Exporter(build_config(args))
    try:
        manifest = exporter.run()
    finally:  # The reports also explain why an export was rejected.
        for report in exporter.reports:
            print(report, flush=True)
    print_result(exporter.job, manifest)
    return 0
