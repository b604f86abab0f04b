"""Reads CSV files as spreadsheets save them: with any common delimiter, a byte order mark, or title lines."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence, TypeVar

from edgefer.errors import InputError

DELIMITERS = ",;\t|"
MAX_HEADER_LINE_NUMBER = 20

RowT = TypeVar("RowT")


class Header(NamedTuple):
    """The position and format of a CSV file's header row."""

    line_number: int
    delimiter: str
    columns: list[str]  # In lower case.


def find_header(path: Path, lines: Iterator[str], required_columns: Sequence[str]) -> Header:
    """Consume `lines` up to the first that has all `required_columns`. Raise `InputError` if there is none."""
    for line_number, line in zip(range(1, MAX_HEADER_LINE_NUMBER + 1), lines):
        for delimiter in DELIMITERS:
            columns = [name.strip().strip('"').lower() for name in line.split(delimiter)]
            if set(required_columns) <= set(columns):
                return Header(line_number=line_number, delimiter=delimiter, columns=columns)
    raise InputError(f"{path} has no header with the columns {', '.join(required_columns)}. Add one.")


def read_table(
    path: Path,
    columns: Sequence[str],
    parse_row: Callable[[list[str]], RowT],
    optional_columns: Sequence[str] = (),
    keep_empty_rows: bool = False,
) -> dict[int, RowT]:
    """Return, by line number, `parse_row` of each row's cells in `columns` and in any `optional_columns` present.

    Column names are in lower case. A row of empty cells is skipped unless `keep_empty_rows`. Raise `InputError` if
    the file is unreadable or malformed, or if `parse_row` raises `ValueError`.
    """
    rows = {}
    try:
        with path.open(encoding="utf-8-sig", newline="") as lines:
            header = find_header(path, lines, columns)
            column_count = len(header.columns)
            indices = [header.columns.index(name) for name in (*columns, *optional_columns) if name in header.columns]
            reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
            for cells in reader:
                if not any(map(str.strip, cells)) and not (keep_empty_rows and len(cells) > 1):
                    continue
                if len(cells) <= max(indices) or any(cells[column_count:]):
                    raise ValueError(f"expected {column_count} cells, got {len(cells)}")
                rows[header.line_number + reader.line_num] = parse_row([cells[index].strip() for index in indices])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except InputError:
        raise
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path}, line {header.line_number + reader.line_num}: {error}. Correct that row.") from None
    return rows
