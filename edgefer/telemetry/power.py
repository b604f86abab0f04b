"""Background sampling of a power sensor. An unknown value is None, never zero watts."""

from __future__ import annotations

from edgefer.telemetry.sensors import Sensor
from edgefer.utils.concurrency import BackgroundLoop

SAMPLE_INTERVAL_S = 0.25


class PowerMeter:
    """A context manager that samples `sensor` every `SAMPLE_INTERVAL_S`, and at least once. `sensor` may be None."""

    def __init__(self, sensor: Sensor | None) -> None:
        self.sensor = sensor
        self.latest_w: float | None = None
        self._total_w = 0.0
        self._sample_count = 0
        self._has_sampled = False
        self._unknown_reason = "the run was too short to measure"
        if sensor is None:
            self._unknown_reason = "no power sensor was found; specify a hwmon meter with --power-sensor"
        self._loop = BackgroundLoop("power", self.take_sample, SAMPLE_INTERVAL_S)

    def __enter__(self) -> PowerMeter:
        if self.sensor:
            self._loop.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.stop()
        if not self._has_sampled:  # The block ended before the thread was scheduled.
            self.take_sample()

    @property
    def mean_w(self) -> float | None:
        """The mean of the valid samples, or None if there is none."""
        return self._total_w / self._sample_count if self._sample_count else None

    @property
    def note(self) -> str:
        """The scope of `mean_w`, or the reason why it is None."""
        return self.sensor.scope if self.sensor and self._sample_count else self._unknown_reason

    def take_sample(self) -> None:
        """Read the sensor once. A failed or non-positive reading sets `latest_w` to None."""
        self._has_sampled = True
        power_w = self._read_power_w()
        self.latest_w = power_w
        if power_w is not None:
            self._total_w += power_w
            self._sample_count += 1

    def _read_power_w(self) -> float | None:
        if self.sensor is None:
            return None
        try:
            power_w = self.sensor.read_power_w()
        except (OSError, ValueError) as error:
            self._unknown_reason = f"the sensor cannot be read ({error}): {self.sensor.remedy}"
            return None
        if power_w is not None and power_w <= 0:
            self._unknown_reason = "the sensor reads zero, as it does in a virtual machine"
            return None
        return power_w
