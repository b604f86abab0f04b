"""Opening the analyzer, file sources and power meter that a configuration specifies."""

from __future__ import annotations

import logging
from pathlib import Path

from edgefer.capture.base import Source
from edgefer.capture.factory import open_file_source
from edgefer.capture.replay import LoopingSource, RateLimitedSource
from edgefer.pipeline.config import AnalyzerConfig
from edgefer.telemetry.power import PowerMeter
from edgefer.telemetry.sensors import find_sensor
from edgefer.vision.analyzer import Analyzer

logger = logging.getLogger(__name__)


def open_analyzer(config: AnalyzerConfig) -> Analyzer:
    """Load the models of `config`. The caller closes the result."""
    analyzer = Analyzer(
        engine=config.engine,
        threads=1 if config.threads is None else config.threads,
        finder=config.finder,
        follower=config.follower,
        checker=config.checker,
        min_face_px=config.min_face_px,
        provider=config.provider or "cpu",
        allow_cpu_fallback=config.allow_cpu_fallback,
    )
    if logger.isEnabledFor(logging.DEBUG):
        for network in analyzer.networks:
            logger.debug("Loaded model %(name)s: %(precision)s on %(backend)s", network.get_summary())
    return analyzer


def open_input_source(path: Path, loop: bool, needs_colour: bool) -> Source:
    """Return the source for `path`. With `loop`, it is a live source that replays the video indefinitely."""
    if loop:
        return RateLimitedSource(LoopingSource(path))
    return open_file_source(path, needs_colour)


def open_power_meter(sensor_name: str | None, analyzer: Analyzer) -> PowerMeter:
    """Return a meter for `sensor_name` or, if that is None, for the sensor that covers the devices of `analyzer`."""
    return PowerMeter(find_sensor(sensor_name, analyzer.uses_gpu))
