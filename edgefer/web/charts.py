"""Colors, number formats and axis scaling for the charts in templates/charts.html."""

from __future__ import annotations

import math
from typing import Iterable

# The Okabe-Ito palette, which is distinguishable with color vision deficiencies.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#56b4e9", "#d55e00", "#cc79a7", "#444444", "#b8ac1e")
MAX_TICK_INTERVALS = 5


def get_series_color(series_index: int) -> str:
    """Return the color of the series at `series_index`. The palette repeats."""
    return PALETTE[series_index % len(PALETTE)]


def format_value(value: float | None, format_spec: str) -> str:
    """Format `value` with `format_spec`, or return "n/a" for None."""
    return "n/a" if value is None else format(value, format_spec)


class Axis:
    """A linear axis from 0 at `start_px` to a round upper bound of `values` at `end_px`."""

    def __init__(self, values: Iterable[float | None], start_px: float, end_px: float) -> None:
        maximum = max((value for value in values if value), default=1.0)
        magnitude = 10 ** math.floor(math.log10(maximum / MAX_TICK_INTERVALS))
        steps = (magnitude * factor for factor in (1, 2, 5, 10))
        # Both tolerances absorb floating-point error when `maximum` lies on a tick.
        step = next(step for step in steps if maximum <= (MAX_TICK_INTERVALS + 1e-3) * step)
        interval_count = math.ceil(maximum / step - 1e-9)
        self.ticks = [round(step * index, 9) for index in range(interval_count + 1)]
        self._start_px = start_px
        self._length_px = end_px - start_px

    def to_pixels(self, value: float) -> float:
        """Return the position of `value`, rounded to 0.1 px."""
        return round(float(self._start_px + self._length_px * value / self.ticks[-1]), 1)
