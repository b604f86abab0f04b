"""Utilities shared by the benchmarks: the data directory, process statistics and Markdown tables.

It imports edgefer only inside functions, so that speed.py and footprint.py also run against other versions.
"""

from __future__ import annotations

import importlib
import itertools
import os
import re
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator, Tuple

import av
import msgspec
import numpy as np
import PIL.Image

if TYPE_CHECKING:
    from edgefer.datasets.fer2013 import FerSplit

EDGEFER = str(Path(sys.executable).with_name("edgefer"))
CHECKOUT = Path(__file__).resolve().parent.parent
SECTION_PREFIX = "measure_"
os.environ["PATH"] += ":/usr/sbin"  # Debian installs mosquitto there.

Rows = Iterator[Tuple[str, str]]  # A description and a result for each row of a table.


@contextmanager
def enter_temporary_directory() -> Iterator[ExitStack]:
    """Use a temporary directory as the working and state directory. Yield a stack that closes before its deletion."""
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ["XDG_STATE_HOME"] = directory
        stack.callback(os.chdir, os.getcwd())
        os.chdir(directory)
        yield stack


def read_memory_mb(pid: int, field: str = "VmRSS") -> float:
    """Return `field` from the status of process `pid`: VmRSS is the resident memory, and VmHWM its peak."""
    kibibytes = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    return int(kibibytes) * 1024 / 1e6


def read_cpu_time_s(pid: int) -> float:
    """Return the user and system CPU time of process `pid`."""
    fields_after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, fields_after_name[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


def get_shared_directory() -> Path:
    """Return the directory that EDGEFER_SHARED names. If it is not set, exit with status 0."""
    if not os.environ.get("EDGEFER_SHARED"):
        print("Skipped: set EDGEFER_SHARED to the directory that contains peers/ and data/.")
        sys.exit(0)
    return CHECKOUT / os.environ["EDGEFER_SHARED"]


def get_video_path(name: str) -> Path:
    """Return the path of the test video `name`."""
    return get_shared_directory() / "data" / "videos" / name


def import_peers() -> Any:
    """Import the module of competing pipelines, with OpenVINO's telemetry disabled."""
    sys.path.insert(0, str(get_shared_directory() / "peers"))
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return importlib.import_module("peers")


def read_video(name: str, max_frame_count: int = 10_000) -> tuple[list[np.ndarray], float]:
    """Return the BGR frames and the frame rate of the test video `name`."""
    with av.open(str(get_video_path(name))) as container:
        video_frames = itertools.islice(container.decode(video=0), max_frame_count)
        frames = [video_frame.to_ndarray(format="bgr24") for video_frame in video_frames]
        return frames, float(container.streams.video[0].guessed_rate or 30)


def write_class_directories(
    root: Path, faces: FerSplit, directory_by_label: dict[str, str], limit: int | None = None
) -> None:
    """Write the first `limit` of `faces` in each FER+ class to that class's directory under `root`."""
    from edgefer.datasets.fer2013 import LABELS

    majority_labels = faces.get_majority_labels()
    for label, directory_name in directory_by_label.items():
        directory = root / directory_name
        directory.mkdir(parents=True)
        for index in np.flatnonzero(majority_labels == LABELS.index(label))[:limit]:
            PIL.Image.fromarray(faces.images[index]).save(directory / f"{index}.png")


def train_variant(name: str, overrides: dict[str, dict[str, object]], checkpoint: str, *options: str) -> None:
    """Train the bundled recipe `name` to `checkpoint` on one thread. `overrides` holds new values by table and key."""
    from edgefer.cli.main import main
    from edgefer.metadata.recipe import list_bundled_recipes

    recipe = msgspec.toml.decode(list_bundled_recipes()[name].read_bytes())
    for table, values in overrides.items():
        recipe.setdefault(table, {}).update(values)
    checkpoint_path = Path(checkpoint)
    recipe_path = Path(f"{checkpoint_path.stem}.toml")
    recipe_path.write_bytes(msgspec.toml.encode(recipe))
    status = main(["train", str(recipe_path), *options, "--threads", "1", "--output", str(checkpoint_path.parent)])
    assert status == 0


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    """Print a Markdown table."""
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print(flush=True)


def run_sections(selected_names: list[str], *sections: Callable[[ExitStack], Rows]) -> None:
    """Run the `sections` in `selected_names`, or all, each in a temporary directory, and print a table for each.

    A section's name is its function's name without `SECTION_PREFIX`.
    """
    section_by_name = {section.__name__.replace(SECTION_PREFIX, "", 1): section for section in sections}
    for name in selected_names or section_by_name:
        with enter_temporary_directory() as stack:
            print_table([name.title(), "Result"], [list(row) for row in section_by_name[name](stack)])
