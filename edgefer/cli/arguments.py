"""The argument parser, and the argument types and flags that several commands share."""

from __future__ import annotations

import argparse
import logging
import re
from typing import Any, NoReturn

logger = logging.getLogger(__name__)

USAGE_EXIT_STATUS = 2


class UsageError(Exception):
    """Arguments that are valid individually, but conflict."""


class StoreOnceAction(argparse.Action):
    """Stores a flag's value, and rejects a repetition with another value. argparse's default keeps only the last."""

    last_namespace: argparse.Namespace | None = None

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        if namespace is self.last_namespace:
            previous_values = getattr(namespace, self.dest)
            if self.nargs in ("*", "+"):
                values = [*previous_values, *values]
            elif values != previous_values:
                parser.error(f"{flag} is specified more than once, with different values. Specify it once")
        self.last_namespace = namespace
        setattr(namespace, self.dest, values)


class CommandParser(argparse.ArgumentParser):
    """The parser of the program and of every subcommand. It accepts -v and -q, and logs errors on one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, StoreOnceAction)
        # A default would let a subcommand's parser overwrite a level that precedes the subcommand's name.
        level_options: dict[str, Any] = {"dest": "log_level", "action": "store_const", "default": argparse.SUPPRESS}
        group = self.add_argument_group("logging")
        group.add_argument(
            "-v", "--verbose", const=logging.DEBUG, help="add debug lines and tracebacks", **level_options
        )
        group.add_argument(
            "-q", "--quiet", const=logging.WARNING, help="log only alerts, warnings and errors", **level_options
        )

    def error(self, message: str) -> NoReturn:
        logger.error("%s. See `%s --help`.", message.rstrip("."), self.prog)
        self.exit(USAGE_EXIT_STATUS)


def add_repeatable_argument(parser: argparse._ActionsContainer, flag: str, **options: Any) -> None:
    """Add `flag`, whose values are collected in a list."""
    parser.add_argument(flag, action="append", default=[], **options)


def parse_positive_int(text: str) -> int:
    """Parse a decimal integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got '{text}'")
    return int(text)


def parse_positive_number(text: str) -> float:
    """Parse a decimal number above 0, without an exponent."""
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"expected a positive number such as 2.5, got '{text}'")
    return float(text)


def parse_names(text: str) -> tuple[str, ...]:
    """Parse a comma-separated list."""
    return tuple(name.strip() for name in text.split(","))


def parse_numbers(text: str) -> tuple[float, ...]:
    """Parse a comma-separated list of numbers."""
    try:
        return tuple(map(float, parse_names(text)))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected comma-separated numbers, got '{text}'") from None


def parse_pixel_size(text: str) -> tuple[int, int]:
    """Parse WIDTHxHEIGHT, or one number for a square."""
    match = re.fullmatch(r"(?P<width>[1-9]\d{0,4})(?:[xX](?P<height>[1-9]\d{0,4}))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 1280x720, got '{text}'")
    return int(match["width"]), int(match["height"] or match["width"])


def add_cropped_argument(parser: argparse.ArgumentParser) -> None:
    """Add --cropped."""
    parser.add_argument("--cropped", action="store_true", help="the images are face crops, framed like FER2013")


def add_provider_arguments(parser: argparse._ActionsContainer, default: str | None = "cpu") -> None:
    """Add --provider."""
    parser.add_argument("--provider", default=default, metavar="NAME", help="for ONNX files: cpu, cuda or tensorrt")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the positional `model`, and --provider."""
    parser.add_argument("model", help="an engine file or name, or a checkpoint such as nano.pt")
    add_provider_arguments(parser)


def add_power_sensor_argument(parser: argparse._ActionsContainer) -> None:
    """Add --power-sensor."""
    parser.add_argument("--power-sensor", metavar="NAME", help="nvml, rapl or a hwmon meter (default: the board's own)")


def add_overwrite_argument(parser: argparse._ActionsContainer) -> None:
    """Add --overwrite."""
    parser.add_argument("--overwrite", action="store_true", help="replace existing output files")
