"""`edgefer service`: installing, checking and controlling the ward monitor."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from edgefer.cli.arguments import parse_numbers
from edgefer.service import CONFIG

HELP = "install the ward monitor under systemd, validate its settings, or update the robot's context"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the actions of `edgefer service`, and their flags."""
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    install = actions.add_parser("install", help="install and start the service; requires root")
    install.set_defaults(run_action=run_install)
    install.add_argument("--root", type=Path, metavar="DIRECTORY", help="only write the files, under this directory")

    check = actions.add_parser("check", help="validate the settings, secrets and models without starting")
    check.set_defaults(run_action=run_check)
    add_config_argument(check)

    context = actions.add_parser("context", help="set the bed, driving, pause or region; print every camera's context")
    context.set_defaults(run_action=run_context)
    add_config_argument(context)
    context.add_argument("--camera", metavar="NAME", help="default: all")
    context.add_argument("--bed", metavar="NAME", help="the bed that the camera monitors")
    context.add_argument(
        "--region", type=parse_numbers, metavar="X,Y,W,H", help="the patient's region, as fractions of the frame"
    )
    add_boolean_flags(context, "driving", true_flag="--driving", false_flag="--parked")
    add_boolean_flags(context, "paused", true_flag="--pause", false_flag="--resume")


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    """Add --config, which defaults to the installed service's file."""
    parser.add_argument("--config", type=Path, default=CONFIG, metavar="FILE", help=f"default: {CONFIG}")


def add_boolean_flags(parser: argparse.ArgumentParser, dest: str, true_flag: str, false_flag: str) -> None:
    """Add two mutually exclusive flags that set `dest`, which is None without either."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(true_flag, dest=dest, action="store_const", const=True, help=f"set {dest} to true")
    group.add_argument(false_flag, dest=dest, action="store_const", const=False, help=f"set {dest} to false")


def run_install(args: argparse.Namespace) -> None:
    """Install the service, and print each file written."""
    from edgefer.service import install

    written_paths = install.write_files(args.root) if args.root else install.install()
    for path in written_paths:
        print(f"Wrote {path}")
    if not args.root:
        print(f"The service is starting. Edit {CONFIG} to send its alerts; `journalctl -fu edgefer` shows its log.")


def run_check(args: argparse.Namespace) -> None:
    """Validate the settings, and print their cameras and alert destinations."""
    from edgefer.service.control import check_service

    result = check_service(args.config)
    destinations = " and ".join(f"the {name}" for name in result.alert_destinations) or "the log only"
    print(f"{args.config} is valid. Cameras: {', '.join(result.camera_names)}. Alerts go to {destinations}.")


def run_context(args: argparse.Namespace) -> None:
    """Apply the specified context fields, and print each camera's context as JSON."""
    import msgspec

    from edgefer.service.control import update_contexts

    contexts = update_contexts(
        args.config, camera=args.camera, bed=args.bed, region=args.region, driving=args.driving, paused=args.paused
    )
    for context in contexts:
        print(json.dumps(msgspec.to_builtins(context)))


def main(args: argparse.Namespace) -> int:
    """Run the selected action."""
    args.run_action(args)
    return 0
