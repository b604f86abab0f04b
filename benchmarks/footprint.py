"""Start-up time and memory of `edgefer run` on 720p H.264. It needs ffmpeg.

usage: footprint.py [FRAMES]. To measure another version, set PYTHONPATH to its checkout, with its kernels built.
"""

from __future__ import annotations

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import get_video_path, print_table, read_memory_mb

import edgefer

PACKAGE_DIRECTORY = Path(edgefer.__file__).resolve().parent
FFMPEG = ("ffmpeg", "-v", "error")
STARTUP_COUNT = 9
DEFAULT_FRAME_COUNT = 100_000
EXTRA_FRAME_COUNT = 2000  # Keeps the process alive for the last memory reading.


def start_run(video_path: Path) -> subprocess.Popen[bytes]:
    """Start `edgefer run` on `video_path`, with JSON Lines on its stdout."""
    # The script's entry point differs between versions. `cwd` keeps `-m` from importing another checkout.
    command = [sys.executable, "-m", "edgefer", "run", "--input", str(video_path), "--output", "-"]
    environment = {**os.environ, "PYTHONPATH": str(PACKAGE_DIRECTORY.parent)}
    return subprocess.Popen(
        command, cwd=video_path.parent, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )


def measure_startup_s(video_path: Path) -> float:
    """Return the time from launching the command to its first result."""
    started_at = time.perf_counter()
    with start_run(video_path) as process:
        assert process.stdout
        json.loads(process.stdout.readline())
        return time.perf_counter() - started_at


def measure_long_run(video_path: Path, frame_count: int) -> list[list[str]]:
    """Return table rows for the memory and throughput over `frame_count` frames of `video_path`."""
    sampled_counts = {frame_count // divisor for divisor in (100, 10, 2, 1)}
    rows = []
    with start_run(video_path) as process:
        assert process.stdout
        started_at = time.perf_counter()
        for count, _ in enumerate(itertools.islice(process.stdout, frame_count), 1):
            if count in sampled_counts:
                rows.append([f"Resident after {count:,} frames", f"{read_memory_mb(process.pid, 'VmRSS'):.1f} MB"])
        rows.append(["Peak resident", f"{read_memory_mb(process.pid, 'VmHWM'):.1f} MB"])
        fps = frame_count / (time.perf_counter() - started_at)
        rows.append(["Rate, with decoding and JSON Lines", f"{fps:.0f} FPS"])
    return rows


def main() -> None:
    frame_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_FRAME_COUNT
    source_path = get_video_path("face_then_noface.mov")  # When looped, it repeatedly starts and ends tracks.
    with tempfile.TemporaryDirectory() as directory:
        video_path = Path(directory, "video.mp4")
        encode_options = ["-an", "-s", "1280x720", "-r", "30", "-crf", "28"]
        subprocess.run([*FFMPEG, "-i", source_path, *encode_options, video_path], check=True)
        looped_path = Path(directory, "looped.mkv")
        copy_options = ["-c", "copy", "-frames:v", str(frame_count + EXTRA_FRAME_COUNT)]
        subprocess.run([*FFMPEG, "-stream_loop", "-1", "-i", video_path, *copy_options, looped_path], check=True)

        median_s = statistics.median(measure_startup_s(video_path) for _ in range(STARTUP_COUNT))
        rows = [[f"First result, median of {STARTUP_COUNT} starts", f"{median_s:.3f} s"]]
        rows += measure_long_run(looped_path, frame_count)
    print(f"Package: {PACKAGE_DIRECTORY}\n")
    print_table(["`edgefer run` on 720p H.264", "Result"], rows)


if __name__ == "__main__":
    main()
