"""Template filters and axis scaling."""

import pytest

pytest.importorskip("jinja2")

from edgefer.web.charts import Axis
from edgefer.web.rendering import format_duration


@pytest.mark.parametrize(
    ("duration_s", "expected"),
    [(None, ""), (-3, "0 s"), (119.9, "119 s"), (120, "2 min"), (7199, "119 min"), (7200, "2 h"), (172_800, "2 days")],
)
def test_duration_uses_the_largest_unit_with_a_count_of_two(duration_s, expected):
    assert format_duration(duration_s) == expected


@pytest.mark.parametrize(
    ("values", "expected_ticks"),
    [([7, None], [0, 2, 4, 6, 8]), ([0.1 + 0.2], [0, 0.1, 0.2, 0.3]), ([0], [0, 0.2, 0.4, 0.6, 0.8, 1])],
)
def test_axis_ends_at_the_first_round_tick_that_covers_the_values(values, expected_ticks):
    axis = Axis(values, start_px=270, end_px=10)
    assert axis.ticks == expected_ticks
    assert axis.to_pixels(expected_ticks[-1] / 2) == 140
