"""`Analyzer.process` compared with the peers: one process, one thread, the same decoded BGR frames.

Every round runs each pipeline, so that drift affects all equally. Only edgefer's public API is used: to measure
another version, set PYTHONPATH to its checkout, with its kernels built.
"""

from __future__ import annotations

import argparse
import itertools
import platform
import re
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sized
from unittest import mock

import cv2
import numpy as np
from common import import_peers, print_table, read_video

import edgefer

FPS = 30
SCENE_FRAME_COUNT = 24
ROUND_COUNT = 5
FRAMES_PER_ROUND = 210
CELL_OFFSET_FRAMES = 3
SIZES = {"480p": (854, 480), "720p": (1280, 720), "1080p": (1920, 1080), "4K": (3840, 2160)}

Pipeline = Callable[[np.ndarray], Sized]  # From a BGR frame to its faces.


class Scene(NamedTuple):
    """A square grid of one video, in which each cell is `CELL_OFFSET_FRAMES` ahead of the previous one."""

    video: str
    size: str = "720p"
    column_count: int = 1
    first_frame: int = 0


class Measurement(NamedTuple):
    """One pipeline's time and face count for each frame. Both arrays have the shape (round, frame)."""

    times_ms: np.ndarray
    face_counts: np.ndarray

    @property
    def frame_time_ms(self) -> float:
        """The median over rounds of the mean time per frame."""
        return float(np.median(self.times_ms.mean(axis=1)))


SCENES = {
    "720p, 1 face": Scene("webcam_720p.mp4"),
    "720p, expressive": Scene("emoting_woman.mp4", first_frame=72),  # Crying, with closed eyes.
    "720p, ambiguous": Scene("emoting_woman.mp4", first_frame=204),  # From sad through neutral to happy.
    "720p, no face": Scene("people_enter_leave.mp4"),
    "720p, 4 faces": Scene("neutral_to_smile.mp4", column_count=2),
    "720p, 16 faces": Scene("neutral_to_smile.mp4", column_count=4),
    "480p, 1 face": Scene("webcam_720p.mp4", size="480p"),
    "1080p, 1 face": Scene("webcam_720p.mp4", size="1080p"),
    "4K, 1 face": Scene("webcam_720p.mp4", size="4K"),
}


def build_scene(scene: Scene) -> list[np.ndarray]:
    """Return up to `SCENE_FRAME_COUNT` decoded BGR frames of `scene`."""
    column_count = scene.column_count
    end_index = scene.first_frame + SCENE_FRAME_COUNT + CELL_OFFSET_FRAMES * column_count**2
    video_frames, _ = read_video(scene.video, end_index)
    video_frames = video_frames[scene.first_frame :]
    width, height = SIZES[scene.size]
    cell_size = (width // column_count, height // column_count)
    frames = []
    for frame_index in range(min(SCENE_FRAME_COUNT, len(video_frames))):
        cells = [
            cv2.resize(video_frames[frame_index + CELL_OFFSET_FRAMES * cell_index], cell_size)
            for cell_index in range(column_count**2)
        ]
        rows = [np.hstack(cells[start : start + column_count]) for start in range(0, len(cells), column_count)]
        frames.append(np.vstack(rows))
    return frames


def append_reversed(frames: list[np.ndarray]) -> list[np.ndarray]:
    """Return `frames` forwards and then backwards, which loops without a discontinuity."""
    return frames + frames[-2:0:-1]


def time_pipelines(pipelines: dict[str, Pipeline], frames: list[np.ndarray]) -> dict[str, Measurement]:
    """Measure each of `pipelines` on `frames` for `ROUND_COUNT` rounds, after one warm-up round."""
    frame_iterators = {name: itertools.cycle(append_reversed(frames)) for name in pipelines}
    times_ms = {name: np.zeros((ROUND_COUNT + 1, FRAMES_PER_ROUND)) for name in pipelines}
    face_counts = {name: np.zeros_like(times_ms[name]) for name in pipelines}
    for round_index, (name, process_frame) in itertools.product(range(ROUND_COUNT + 1), pipelines.items()):
        for frame_index, frame in enumerate(itertools.islice(frame_iterators[name], FRAMES_PER_ROUND)):
            started_at = time.perf_counter()
            faces = process_frame(frame)
            times_ms[name][round_index, frame_index] = 1000 * (time.perf_counter() - started_at)
            face_counts[name][round_index, frame_index] = len(faces)
    return {name: Measurement(times_ms=times_ms[name][1:], face_counts=face_counts[name][1:]) for name in pipelines}


def create_pipeline(analyzer: edgefer.Analyzer) -> Pipeline:
    """Return a function that passes frames to `analyzer` with simulated timestamps, at `FPS`."""
    timestamps_s = (index / FPS for index in itertools.count())
    return lambda frame: analyzer.process(frame, next(timestamps_s))


def import_interpreter_class() -> Any:
    """Return LiteRT's `Interpreter`, from the package that edgefer prefers."""
    try:
        from tflite_runtime.interpreter import Interpreter
    except ImportError:
        from ai_edge_litert.interpreter import Interpreter
    return Interpreter


def measure_overhead_ms(engine: str | None, frames: list[np.ndarray]) -> float | None:
    """Return the time per frame outside LiteRT's `invoke`, or None if `engine` runs on another back end."""
    if engine and Path(engine).suffix.lower() not in ("", ".tflite"):
        return None
    interpreter_class = import_interpreter_class()
    original_invoke = interpreter_class.invoke
    inference_s = 0.0

    def time_invoke(interpreter: object) -> None:
        nonlocal inference_s
        started_at = time.perf_counter()
        original_invoke(interpreter)
        inference_s += time.perf_counter() - started_at

    overheads_s = []
    with mock.patch.object(interpreter_class, "invoke", time_invoke), edgefer.Analyzer(engine) as analyzer:
        process_frame = create_pipeline(analyzer)
        frame_iterator = itertools.cycle(append_reversed(frames))
        for _ in range(ROUND_COUNT):
            inference_s = 0.0
            started_at = time.perf_counter()
            for frame in itertools.islice(frame_iterator, FRAMES_PER_ROUND):
                process_frame(frame)
            overheads_s.append((time.perf_counter() - started_at - inference_s) / FRAMES_PER_ROUND)
            assert inference_s, "edgefer did not call Interpreter.invoke, so its overhead cannot be measured."
    return 1000 * float(np.median(overheads_s))


def describe_processor() -> str:
    """Return the CPU's model and its int8 dot-product features, on which the ratios depend."""
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^(?:model name|Model)\s*: (.+)", cpuinfo, re.MULTILINE)
    features = sorted(set(re.findall(r"\b(?:asimddp|avx_vnni|avx512_vnni)\b", cpuinfo)))
    return f"{model[1] if model else platform.machine()}. Int8 dot products: {', '.join(features) or 'none'}."


def measure_scene(scene_name: str, engines: list[str | None], peers: dict[str, Pipeline]) -> list[list[str]]:
    """Return a table row for each of `engines` on the scene `scene_name`."""
    frames = build_scene(SCENES[scene_name])
    engine_by_name = {engine or "default": engine for engine in engines}
    with ExitStack() as stack:
        pipelines = {
            name: create_pipeline(stack.enter_context(edgefer.Analyzer(engine)))
            for name, engine in engine_by_name.items()
        }
        measurements = time_pipelines({**pipelines, **peers}, frames)
    times_ms = {name: measurement.frame_time_ms for name, measurement in measurements.items()}
    rows = []
    for name, engine in engine_by_name.items():
        overhead_ms = measure_overhead_ms(engine, frames)
        rows.append(
            [
                scene_name,
                name,
                f"{times_ms[name]:.3f}",
                "n/a" if overhead_ms is None else f"{overhead_ms:.3f}",
                f"{np.percentile(measurements[name].times_ms, 99):.2f}",
                *(f"{times_ms[peer]:.2f}" for peer in peers),
                f"{min(times_ms['opencv'], times_ms['openvino']) / times_ms[name]:.1f}x",
                f"{times_ms['tuned'] / times_ms[name]:.1f}x",
                " / ".join(f"{measurements[pipeline].face_counts.mean():.1f}" for pipeline in (name, *peers)),
            ]
        )
    return rows


def parse_arguments(description: str | None) -> argparse.Namespace:
    """Parse the scenes and engines to measure from the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=f"any of {'; '.join(SCENES)}")
    parser.add_argument("--engine", action="append", help="a classifier's name or file; may be repeated")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments(__doc__)
    peers = {name: peer_class(threads=1).process for name, peer_class in import_peers().PEERS.items()}
    rows = []
    for scene_name in args.scenes or SCENES:
        rows += measure_scene(scene_name, args.engine or [None], peers)
    print(f"Package: {Path(edgefer.__file__).parent}")
    print(describe_processor())
    print(f"Mean milliseconds per frame; the median of {ROUND_COUNT} rounds of {FRAMES_PER_ROUND} frames.\n")
    ratios = ("Against the faster stock peer", "Against tuned")
    print_table(["Scene", "Classifier", "edgefer", "Outside the networks", "p99", *peers, *ratios, "Faces found"], rows)


if __name__ == "__main__":
    main()
