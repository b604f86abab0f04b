"""Printing tables on the terminal."""

from __future__ import annotations

from typing import Sequence

from edgefer.utils.stdio import escape_control_characters


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print `header` and `rows` on stdout, with the first column left-aligned and the others right-aligned."""
    formatted_rows = [[escape_control_characters(str(cell)) for cell in row] for row in (header, *rows)]
    first_width, *other_widths = [max(map(len, column)) for column in zip(*formatted_rows)]
    for first_cell, *other_cells in formatted_rows:
        cells = [first_cell.ljust(first_width), *map(str.rjust, other_cells, other_widths)]
        print("  ".join(cells).rstrip())
