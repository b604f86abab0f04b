"""`edgefer explain`."""

from __future__ import annotations

import argparse
from pathlib import Path

from edgefer.cli.arguments import add_cropped_argument, add_model_arguments, add_overwrite_argument
from edgefer.cli.console import print_table
from edgefer.errors import OutputError
from edgefer.evaluation.explain.methods import METHOD_TITLES
from edgefer.utils.files import reserve_output_paths, write_atomically

HELP = "draw heat maps of the face regions that determine a label"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_model_arguments(parser)
    parser.add_argument("--input", type=Path, required=True, metavar="IMAGE", help="its largest face is explained")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="a .png or .jpg image")
    parser.add_argument("--method", choices=METHOD_TITLES, action="append", help="default: all that the model supports")
    parser.add_argument("--label", help="a label, or another output such as AU04; default: the predicted label")
    add_cropped_argument(parser)
    add_overwrite_argument(parser)


def main(args: argparse.Namespace) -> int:
    """Write the explanation's figure, print its region fractions, and return the exit status."""
    import cv2

    from edgefer.engines.tensorrt.plan_cache import resolve_model
    from edgefer.evaluation.explain.explainer import ExplanationConfig, explain_image
    from edgefer.evaluation.explain.figure import draw_explanation
    from edgefer.evaluation.explain.regions import REGIONS

    if args.output.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise OutputError(f"--output must end in .png or .jpg, got {args.output}.")
    model_path = resolve_model(args.model)
    config = ExplanationConfig(
        model=model_path,
        image=args.input,
        methods=args.method or (),
        label=args.label,
        cropped=args.cropped,
        provider=args.provider,
    )
    with reserve_output_paths([args.output], [args.input, model_path], args.overwrite):
        explanation = explain_image(config)
        _, encoded = cv2.imencode(args.output.suffix, draw_explanation(explanation))
        with write_atomically(args.output) as temporary_path:
            temporary_path.write_bytes(encoded.tobytes())
    heat_maps = explanation.heat_maps.values()
    rows = [[region, *(f"{heat_map.region_fractions[region]:.0%}" for heat_map in heat_maps)] for region in REGIONS]
    print_table([explanation.title, *(heat_map.title for heat_map in heat_maps)], rows)
    return 0
