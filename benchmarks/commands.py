"""End-to-end time and memory of each command, at a typical input size and at ten times that; and the texture kernels.

usage: commands.py DATA [SECTION...]. The sections are files, live, others and texture. It needs ffmpeg and mediamtx.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import time
import timeit
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Callable, NamedTuple

import numpy as np
from common import EDGEFER, Rows, get_video_path, read_cpu_time_s, read_memory_mb, run_sections

from support.servers import Camera, Process

DATA_DIRECTORY = Path(sys.argv[1]).resolve()
FFMPEG = ("ffmpeg", "-v", "error", "-y")
VIDEO_FRAME_COUNT = 6000
LIVE_WARM_UP_S = 4
LIVE_DURATION_S = 10


class ResourceUsage(NamedTuple):
    """The cost of one command, including its child processes."""

    elapsed_s: float
    cpu_s: float
    peak_memory_mb: float


def run_command(*command: object) -> ResourceUsage:
    """Run `command`, which must succeed, and return its resource usage."""
    started_at = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peaks_mb = [0.0]

    def poll_peak_memory() -> None:
        """Poll until the process exits. Its rusage would include the peak of this process, from which it forked."""
        with suppress(OSError, IndexError):
            while True:
                time.sleep(0.01 if len(peaks_mb) < 50 else 0.1)
                child_pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
                peaks_mb.append(sum(read_memory_mb(int(pid), "VmHWM") for pid in (process.pid, *child_pids)))

    threading.Thread(target=poll_peak_memory).start()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return ResourceUsage(
        elapsed_s=time.perf_counter() - started_at,
        cpu_s=usage.ru_utime + usage.ru_stime,
        peak_memory_mb=max(peaks_mb[-2:]),
    )


def profile_command(*command: object) -> str:
    """Run `command`, and return its formatted resource usage."""
    usage = run_command(*command)
    return f"{usage.elapsed_s:.2f} s, {usage.cpu_s / usage.elapsed_s:.0%} CPU, {usage.peak_memory_mb:.0f} MB"


def write_looped_video(name: str, frame_count: int, *codec_options: str) -> str:
    """Write `frame_count` frames of a repeated 720p video to `name`, and return `name`."""
    run_command(*FFMPEG, "-i", get_video_path("webcam_720p.mp4"), "-r", 30, *codec_options, f"once-{name}")
    run_command(*FFMPEG, "-stream_loop", -1, "-i", f"once-{name}", "-c", "copy", "-frames:v", frame_count, name)
    return name


def create_image_directory(image_count: int) -> Path:
    """Return a new directory with symbolic links to `image_count` random images."""
    directory = Path(f"images-{image_count}")
    directory.mkdir()
    paths = sorted((DATA_DIRECTORY / "photos" / "images").glob("*/*.jpg"))
    for index in np.random.default_rng(0).permutation(len(paths))[:image_count]:
        (directory / f"{index}.jpg").symlink_to(paths[index])
    return directory


def measure_cpu_fraction(*command: str) -> float:
    """Return the fraction of one core that the long-running `command` uses after its warm-up."""
    with ExitStack() as stack:
        pid = Process(stack, *command).process.pid
        time.sleep(LIVE_WARM_UP_S)
        initial_cpu_s = read_cpu_time_s(pid)
        time.sleep(LIVE_DURATION_S)
        return (read_cpu_time_s(pid) - initial_cpu_s) / LIVE_DURATION_S


def time_call_s(function: Callable[[], object]) -> float:
    """Return the time of one call of `function`, in the fastest of five batches of ten."""
    return min(timeit.repeat(function, number=10, repeat=5)) / 10


def measure_files(_: ExitStack) -> Rows:
    """Videos, compared with decoding by ffmpeg alone, and image directories."""
    for codec, options in {"H.264": ("-b:v", "4M"), "MJPEG": ("-c:v", "mjpeg", "-q:v", "4")}.items():
        video = write_looped_video(f"{codec}.mkv", VIDEO_FRAME_COUNT, *options)
        ffmpeg_times_s = []
        edgefer_times_s = []
        for _repeat in range(2):
            ffmpeg_times_s.append(run_command(*FFMPEG, "-i", video, "-f", "null", "-").elapsed_s)
            edgefer_times_s.append(run_command(EDGEFER, "run", "--input", video).elapsed_s)
        ffmpeg_fps = VIDEO_FRAME_COUNT / min(ffmpeg_times_s)
        edgefer_fps = VIDEO_FRAME_COUNT / min(edgefer_times_s)
        result = f"{edgefer_fps:,.0f} FPS, {edgefer_fps / ffmpeg_fps:.0%} of ffmpeg's {ffmpeg_fps:,.0f}"
        yield f"{VIDEO_FRAME_COUNT:,} frames of 720p {codec}", result
    for image_count in (1000, 10_000):
        directory = create_image_directory(image_count)
        result = profile_command(EDGEFER, "run", "--input", directory, "--output", f"{image_count}.csv")
        yield f"A directory of {image_count:,} images", result


def measure_live(stack: ExitStack) -> Rows:
    """An RTSP stream, compared with decoding by PyAV alone."""
    url = Camera(stack, write_looped_video("live.mp4", 600, "-b:v", "2M", "-bf", "0", "-g", "30")).url
    script = f"import av\nfor _ in av.open('{url}', options=dict(rtsp_transport='tcp')).decode(video=0): pass"
    edgefer_fraction = measure_cpu_fraction(EDGEFER, "run", "--camera", url)
    decoding_fraction = measure_cpu_fraction(sys.executable, "-c", script)
    result = f"{edgefer_fraction:.1%} of one core; decoding alone, {decoding_fraction:.1%}"
    yield "RTSP, 720p H.264 at 30 FPS and 2 Mbit/s", result


def measure_others(_: ExitStack) -> Rows:
    """Start-up, large images, outputs and the other commands."""
    profile_edgefer = partial(profile_command, EDGEFER)
    portraits = DATA_DIRECTORY / "portraits"
    fer2013 = DATA_DIRECTORY / "fer2013"
    yield "`import edgefer`", profile_command(sys.executable, "-c", "import edgefer")
    yield "`--help`", profile_edgefer("--help")
    for size in (1300, 4100):
        run_command(*FFMPEG, "-i", next(portraits.glob("*/*.jpg")), "-s", f"{size}x{size}", "image.jpg")
        yield f"An image of {size**2 / 1e6:.1f} megapixels", profile_edgefer("run", "--input", "image.jpg")
    for frame_count in (100, 1000):
        video = write_looped_video(f"{frame_count}.mp4", frame_count)
        profile_run = partial(profile_edgefer, "run", "--input", video)
        yield f"`--output` CSV, {frame_count} frames", profile_run("--output", f"{frame_count}.csv")
        yield f"`--annotate`, {frame_count} frames", profile_run("--annotate", f"annotated-{video}")
    yield "`eval`, 50 images", profile_edgefer("eval", "nano", "--data", portraits, "--output", "portraits.html")
    yield "`eval`, FER+", profile_edgefer("eval", "nano", "--data", fer2013, "--output", "fer2013.html")
    yield "`explain`", profile_edgefer("explain", "nano", "--input", "image.jpg", "--output", "explanation.png")
    yield "`export nano`, int8 ONNX", profile_edgefer("export", "nano", "--precision", "int8", "--output", "int8.onnx")
    for step_count in (5, 50):
        recipe = f'model="nano"\n[training]\nsteps={step_count}\nbatch_size=128\nlearning_rate=1e-3\nweight_decay=0'
        Path("recipe.toml").write_text(recipe)
        result = profile_edgefer("train", "recipe.toml", "--data", fer2013, "--output", step_count)
        yield f"`train` on FER+, {step_count} steps", result


def measure_texture(_: ExitStack) -> Rows:
    """The LBP and HOG kernels, compared with scikit-image."""
    from skimage import data, feature

    from edgefer.kernels.texture import compute_hog_maps, compute_lbp_maps

    for size in (48, 224):
        batch = np.ascontiguousarray(data.camera()[None, 100 : 100 + size, 180 : 180 + size])
        kernels = {"LBP": partial(compute_lbp_maps, batch, circular=True), "HOG": partial(compute_hog_maps, batch)}
        references = {
            "LBP": partial(feature.local_binary_pattern, batch[0], 8, 1),
            "HOG": partial(feature.hog, batch[0], 9, (8, 8), (1, 1), "L2"),
        }
        for name, kernel in kernels.items():
            kernel_s = time_call_s(kernel)
            reference_s = time_call_s(references[name])
            yield f"{name}, {size}x{size}", f"{1e6 * kernel_s:.0f} µs, {reference_s / kernel_s:.0f}x scikit-image"


if __name__ == "__main__":
    run_sections(sys.argv[2:], measure_files, measure_live, measure_others, measure_texture)
