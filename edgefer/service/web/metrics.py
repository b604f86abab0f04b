"""The service's Prometheus metrics."""

from __future__ import annotations

from typing import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from edgefer.service.supervisor import Supervisor
from edgefer.service.web.view import LiveView


class MetricsCollector:
    """A Prometheus collector of the supervisor's last status. `views` has one entry for each camera."""

    def __init__(self, supervisor: Supervisor, views: list[LiveView]) -> None:
        self.supervisor = supervisor
        self.views = views

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics. One without a value is omitted."""
        status = self.supervisor.status
        frames = CounterMetricFamily("edgefer_frames", "Frames analysed", labels=["camera"])
        fps = GaugeMetricFamily("edgefer_fps", "Frames a second", labels=["camera"])
        latency = GaugeMetricFamily("edgefer_latency_seconds", "Capture to result, smoothed", labels=["camera"])
        states = GaugeMetricFamily("edgefer_state", "1 for each camera's current state", labels=["camera", "state"])
        for camera, view in zip(status.cameras, self.views):
            frames.add_metric([camera.camera], view.monitor.frame_count)
            fps.add_metric([camera.camera], camera.fps)
            states.add_metric([camera.camera, camera.state], 1)
            if view.get_newest_frame():
                latency.add_metric([camera.camera], view.latency_s)
        yield from (frames, fps, latency, states)
        for name, description, value in (
            ("power_watts", "Power, if there is a sensor", status.power_w),
            ("temperature_celsius", "Maximum over the thermal zones", status.temperature_c),
            ("unsent_alerts", "Alerts in the outbox", status.unsent),
            ("uplink_bytes_per_second", "Mean since the start", status.uplink_bytes_per_s),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"edgefer_{name}", description, value)
