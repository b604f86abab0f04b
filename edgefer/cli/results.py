"""Writing a command's results as JSON, or as one HTML page."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any, Callable, Sequence

from edgefer.cli.arguments import add_overwrite_argument, add_repeatable_argument
from edgefer.utils.files import write_atomically


def parse_result_path(text: str) -> Path:
    """Parse a path with the suffix .json or .html."""
    if not text.lower().endswith((".json", ".html")):
        raise argparse.ArgumentTypeError(f"expected the suffix .json or .html, got '{text}'")
    return Path(text)


def add_result_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --output and --overwrite."""
    add_repeatable_argument(
        parser, "--output", type=parse_result_path, metavar="FILE", help=".json or .html; repeat for both"
    )
    add_overwrite_argument(parser)


def write_results(paths: Sequence[Path], results: dict[str, Any], render_page: Callable[[], str]) -> None:
    """Write each of `paths` atomically: the text from `render_page` for .html, and otherwise `results` as JSON."""
    for path in paths:
        text = render_page() if path.suffix.lower() == ".html" else json.dumps(results, indent=2) + "\n"
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")
