import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefer.telemetry.latency import LatencyHistogram


def build_histogram(latencies_s):
    histogram = LatencyHistogram()
    for latency_s in latencies_s:
        histogram.add(latency_s)
    return histogram


@given(st.lists(st.floats(1e-5, 100), min_size=1, max_size=300), st.sampled_from([0.5, 0.95, 0.99]))
def test_quantiles_are_within_one_percent(latencies_s, fraction):
    expected_s = np.quantile(latencies_s, fraction, method="inverted_cdf")
    assert build_histogram(latencies_s).get_quantile_s(fraction) == pytest.approx(expected_s, rel=0.01)


def test_fraction_above_excludes_samples_at_the_threshold():
    assert build_histogram([0.001, 0.033, 0.033, 0.04]).get_fraction_above(0.033) == 0.25
