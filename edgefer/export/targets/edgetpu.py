"""Running Google's Edge TPU compiler, and parsing its operation table."""

from __future__ import annotations

import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from edgefer.errors import ExportError

COMPILER = "edgetpu_compiler"
TIMEOUT_S = 900
MAPPED_STATUS = "Mapped to Edge TPU"


class OperationRow(NamedTuple):
    """A row of the compiler's table. One operator can have a row for each of several statuses."""

    operator: str
    operation_count: int
    status: str


class CompiledModel(NamedTuple):
    """The compiler's output file, and one line with its version and the number of mapped operations."""

    path: Path
    summary: str


def is_compiler_installed() -> bool:
    """Return whether the compiler is on PATH."""
    return shutil.which(COMPILER) is not None


def parse_operation_table(log: str) -> list[OperationRow]:
    """Return the rows that `--show_operations` printed in `log`."""
    matches = re.findall(r"^([A-Z][A-Z0-9_]+) +(\d+) +(\S.*?)\s*$", log, re.MULTILINE)
    return [OperationRow(operator, int(count), status) for operator, count, status in matches]


def compile_model(int8_path: Path, min_mapped_fraction: float) -> CompiledModel:
    """Compile `int8_path` into its own directory.

    Raise `ExportError` if the compiler fails, or maps less than `min_mapped_fraction` of the operations: it exits
    with status 0 even if it maps none.
    """
    directory = int8_path.parent
    command = [COMPILER, "--show_operations", "--out_dir", str(directory), str(int8_path)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise ExportError(f"{COMPILER} timed out after {TIMEOUT_S} s. Use a smaller model or input.") from None
    compiled_path = directory / f"{int8_path.stem}_edgetpu.tflite"
    rows = parse_operation_table(result.stdout)
    if result.returncode or not compiled_path.exists() or not rows:
        output_tail = " ".join((result.stdout + result.stderr).split())[-400:]
        raise ExportError(f"{COMPILER} failed: {output_tail} Use version 16, on x86-64.")

    total_count = sum(row.operation_count for row in rows)
    mapped_count = sum(row.operation_count for row in rows if row.status == MAPPED_STATUS)
    unmapped = "; ".join(
        f"{row.operation_count} {row.operator}: {row.status}" for row in rows if row.status != MAPPED_STATUS
    )
    if mapped_count < min_mapped_fraction * total_count:
        raise ExportError(
            f"Only {mapped_count} of {total_count} operations were mapped to the Edge TPU ({unmapped}). "
            "Replace those layers, run the int8 file on the CPU, or lower --min-tpu-share."
        )
    version_match = re.search(r"Compiler version (\S+)", result.stdout)
    version = version_match[1] if version_match else "of unknown version"
    summary = f"{version}: {mapped_count} of {total_count} operations mapped"
    if unmapped:
        summary += f" ({unmapped})"
    return CompiledModel(compiled_path, summary)
