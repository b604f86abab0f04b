"""A logarithmic histogram that gives latency percentiles in constant memory."""

from __future__ import annotations

import itertools
import math

MIN_LATENCY_S = 1e-6
BUCKETS_PER_LOG_UNIT = 100  # Each bucket is 1% wide.
BUCKET_COUNT = 2400  # Covers about seven hours.
REPORTED_PERCENTILES = (50, 95, 99)


def get_bucket_index(latency_s: float) -> int:
    """Return the index of the bucket that contains `latency_s`, clamped to the histogram's range."""
    return min(int(math.log(max(latency_s / MIN_LATENCY_S, 1.0)) * BUCKETS_PER_LOG_UNIT), BUCKET_COUNT - 1)


class LatencyHistogram:
    """A latency histogram. Its quantiles are accurate to 1%; its count, mean and maximum are exact."""

    def __init__(self) -> None:
        self.bucket_counts = [0] * BUCKET_COUNT
        self.count = 0
        self.total_s = 0.0
        self.max_s = 0.0

    def add(self, latency_s: float) -> None:
        """Add one sample."""
        self.bucket_counts[get_bucket_index(latency_s)] += 1
        self.count += 1
        self.total_s += latency_s
        self.max_s = max(self.max_s, latency_s)

    def update(self, other: LatencyHistogram) -> None:
        """Add every sample of `other`."""
        self.bucket_counts = [own + added for own, added in zip(self.bucket_counts, other.bucket_counts)]
        self.count += other.count
        self.total_s += other.total_s
        self.max_s = max(self.max_s, other.max_s)

    def get_quantile_s(self, fraction: float) -> float:
        """Return the latency that `fraction` of the samples, from 0 to 1, do not exceed."""
        rank = fraction * self.count
        cumulative_counts = itertools.accumulate(self.bucket_counts)
        bucket_index = next(index for index, count in enumerate(cumulative_counts) if count >= rank)
        bucket_center_s = MIN_LATENCY_S * math.exp((bucket_index + 0.5) / BUCKETS_PER_LOG_UNIT)
        return min(bucket_center_s, self.max_s)

    def get_fraction_above(self, latency_s: float) -> float:
        """Return the fraction of samples that exceed `latency_s`. There must be at least one sample."""
        return sum(self.bucket_counts[get_bucket_index(latency_s) + 1 :]) / self.count

    def get_percentiles_ms(self) -> dict[str, float] | None:
        """Return p50, p95, p99, max and mean in milliseconds, or None if there is no sample."""
        if not self.count:
            return None
        values_s = {f"p{percent}": self.get_quantile_s(percent / 100) for percent in REPORTED_PERCENTILES}
        values_s["max"] = self.max_s
        values_s["mean"] = self.total_s / self.count
        return {name: round(value_s * 1000, 4) for name, value_s in values_s.items()}
