"""The entry point: parsing the arguments, running a command, and converting its errors to exit statuses."""

from __future__ import annotations

import argparse
import logging
import os
import re
import signal
import sys
import time
from typing import Callable, Sequence

from edgefer import __version__
from edgefer.cli.arguments import USAGE_EXIT_STATUS, CommandParser, UsageError
from edgefer.cli.commands import bench, demo, doctor, evaluate, explain, export, hub, models, run, service, train
from edgefer.errors import EdgeferError
from edgefer.utils.logs import configure_logging

logger = logging.getLogger(__name__)

# Each module has HELP, add_arguments(parser), and main(args), which returns the exit status.
COMMANDS = {
    "run": run,
    "demo": demo,
    "export": export,
    "models": models,
    "train": train,
    "eval": evaluate,
    "explain": explain,
    "bench": bench,
    "service": service,
    "hub": hub,
    "doctor": doctor,
}


def build_parser() -> CommandParser:
    """Return the parser of the program and its commands."""
    parser = CommandParser(prog="edgefer", description="Facial-expression recognition for Jetson and Raspberry Pi.")
    version = f"edgefer {__version__}"
    parser.add_argument("--version", action="version", version=version)
    # These abbreviations of --version are also prefixes of --verbose, so argparse would reject them as ambiguous.
    parser.add_argument("--v", "--ve", "--ver", action="version", version=version, help=argparse.SUPPRESS)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        command_parser = subparsers.add_parser(name, help=command.HELP, description=command.HELP)
        command_parser.set_defaults(command_parser=command_parser)
        command.add_arguments(command_parser)
    return parser


def redact_argument(argument: str) -> str:
    """Return `argument` without any URL or GStreamer pipeline that may contain a password."""
    if re.search(r"//.*[@?=]|https?://", argument):
        return argument.partition("//")[0] + "//***"
    if "gst:" in argument:
        return "gst:***"
    return argument


def redact_process_title(argv: list[str]) -> None:
    """Remove passwords from the process's command line, which every local user can read."""
    redacted_argv = [redact_argument(argument) for argument in argv]
    if redacted_argv != argv:
        os.environ.setdefault("SPT_NOENV", "1")  # Otherwise setproctitle overwrites /proc/PID/environ.
        from setproctitle import setproctitle

        setproctitle(" ".join(["edgefer", *redacted_argv]))


def run_command(command_main: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    """Return the exit status of `command_main(args)`. An expected error is logged on one line."""
    try:
        exit_status = command_main(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again as it exits.
        return 128 + signal.SIGPIPE
    except UsageError as error:
        command_parser: CommandParser = args.command_parser
        command_parser.error(str(error))
    except EdgeferError as error:
        logger.error("%s", error, exc_info=True)
        return 1
    except OSError as error:
        subject = error.filename or "I/O error"
        reason = error.strerror or error
        logger.error("%s: %s. Check the path, its permissions and the free disk space.", subject, reason, exc_info=True)
        return 1
    except KeyboardInterrupt:
        logger.debug("Interrupted", exc_info=True)
        return 128 + signal.SIGINT
    return exit_status


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, which defaults to the process's arguments, and return its exit status.

    Besides its own flags, a command's namespace has `argv`, `log_level`, and `started_at` on `time.perf_counter`'s
    clock. Invalid arguments raise `SystemExit`.
    """
    configure_logging()  # For usage errors, until the level is known.
    parser = build_parser()
    if argv is None:
        argv = sys.argv[1:]
        redact_process_title(argv)
    defaults = argparse.Namespace(argv=list(argv), log_level=logging.INFO, started_at=time.perf_counter())
    args = parser.parse_args(argv, defaults)
    if args.command is None:
        parser.print_help()
        return USAGE_EXIT_STATUS
    configure_logging(args.log_level)
    logger.debug("edgefer %s on Python %d.%d.%d: %s", __version__, *sys.version_info[:3], args.command)
    return run_command(COMMANDS[args.command].main, args)
