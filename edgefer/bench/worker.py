"""Measurement of one case. It runs in a separate process, so that start-up time and memory exclude other cases."""

from __future__ import annotations

import re
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Iterator

import msgspec

from edgefer.bench.config import CaseConfig
from edgefer.bench.results import Run, Window
from edgefer.bench.scenes import SceneSource
from edgefer.capture.base import Source
from edgefer.capture.factory import open_camera_source
from edgefer.capture.reader import ThreadedFrameReader
from edgefer.capture.replay import LoopingSource, RateLimitedSource
from edgefer.errors import EdgeferError
from edgefer.pipeline.loop import analyze_frames, run_loop
from edgefer.pipeline.statistics import Statistics
from edgefer.telemetry import thermal
from edgefer.telemetry.power import PowerMeter
from edgefer.telemetry.sensors import find_sensor
from edgefer.utils.concurrency import Item
from edgefer.vision.analyzer import Analyzer

FRAME_BUDGET_S = 0.033
WARM_UP_S = 0.3
IDLE_MEASUREMENT_S = 1.5


def open_source(config: CaseConfig, colour: bool) -> Source:
    """Return the source of `config`, limited to its case's rate."""
    if config.source.kind == "camera":
        return open_camera_source(config.source.address, config.source.camera_size, colour)
    path = Path(config.source.address)
    source = SceneSource(path) if config.source.kind == "scene" else LoopingSource(path)
    return RateLimitedSource(source, config.case.rate) if config.case.rate else source


def limit_duration(items: Iterator[Item], duration_s: float) -> Iterator[Item]:
    """Yield from the infinite iterator `items` for `duration_s`, and at least once."""
    deadline = time.perf_counter() + duration_s
    while True:
        yield next(items)
        if time.perf_counter() >= deadline:
            return


def read_peak_memory_mb() -> float:
    """Return this process's peak resident memory."""
    (peak_kib,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(peak_kib) * 1024 / 1e6


def measure_case(config: CaseConfig) -> Run:
    """Measure one case in this process. Raise `EdgeferError` if its engine, source or sensor fails."""
    case = config.case
    with ExitStack() as stack:
        analyzer = stack.enter_context(Analyzer(case.engine, case.threads, provider=case.provider))
        source = open_source(config, analyzer.needs_colour)
        sensor = find_sensor(config.power_sensor, analyzer.uses_gpu)
        reader = ThreadedFrameReader(source)
        # The unthrottled scene needs no decoding, so a reader thread would only add context switches.
        frames = source.read_frames() if isinstance(source, SceneSource) else stack.enter_context(reader)
        results = analyze_frames(frames, analyzer)
        next(results)
        startup_s = time.monotonic() - config.launched_at
        run_loop(limit_duration(results, WARM_UP_S), [], Statistics())

        statistics = Statistics()
        windows = []
        cpu_s = 0.0
        initial_dropped_count = reader.dropped
        for window_number in range(1, config.window_count + 1):
            with PowerMeter(sensor) as meter:
                initial_frame_count = statistics.frame_count
                started_at = time.perf_counter()
                initial_cpu_s = time.process_time()
                run_loop(limit_duration(results, config.window_s), [], statistics)
                window_fps = (statistics.frame_count - initial_frame_count) / (time.perf_counter() - started_at)
                cpu_s += time.process_time() - initial_cpu_s
            window = Window(
                end_s=window_number * config.window_s,
                fps=round(window_fps, 2),
                watts=meter.mean_w,
                temperature_c=thermal.read_temperature_c(),
                throttled=thermal.is_throttled(),
            )
            windows.append(window)
        dropped_count = reader.dropped - initial_dropped_count
        models = [network.get_summary() for network in analyzer.networks]

    with PowerMeter(sensor) as idle_meter:
        time.sleep(IDLE_MEASUREMENT_S if meter.mean_w else 0)
    fps_values = [window.fps for window in windows]
    fps = sum(fps_values) / len(fps_values)
    power_values_w = [window.watts for window in windows if window.watts]
    power_w = sum(power_values_w) / len(power_values_w) if power_values_w else None
    temperatures_c = [window.temperature_c for window in windows if window.temperature_c is not None]
    throttled_states = [window.throttled for window in windows if window.throttled is not None]
    summary = statistics.get_summary()
    return Run(
        case=case,
        models=models,
        startup_s=round(startup_s, 3),
        frames=statistics.frame_count,
        faces_per_frame=round(sum(statistics.labels.values()) / statistics.frame_count, 2),
        fps=round(fps, 2),
        fps_range=(min(fps_values), max(fps_values)),
        latency_ms=summary["latency_ms"],
        stage_ms=summary["stage_ms"],
        dropped_frames=dropped_count,
        share_over_33_ms=statistics.latencies.get_fraction_above(FRAME_BUDGET_S),
        cpu_percent=round(100 * cpu_s * fps / statistics.frame_count, 1),
        peak_memory_mb=round(read_peak_memory_mb(), 1),
        idle_w=idle_meter.mean_w if power_w else None,
        power_w=power_w,
        millijoules_per_frame=1000 * power_w / fps if power_w else None,
        power_note=meter.note,
        temperature_c=max(temperatures_c, default=None),
        throttled=any(throttled_states) if throttled_states else None,
        windows=windows,
    )


def run_worker() -> None:
    """Read a `CaseConfig` from stdin, since argv would expose a camera's password, and print its `Run` as JSON."""
    config = msgspec.json.decode(sys.stdin.read(), type=CaseConfig)
    try:
        run = measure_case(config)
    except EdgeferError as error:
        sys.exit(str(error))
    print(msgspec.json.encode(run).decode())


if __name__ == "__main__":
    run_worker()
