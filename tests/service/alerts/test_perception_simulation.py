"""1,000 generated timelines. benchmarks/perception.py plays longer ones."""

import pytest

from support.perception_simulation import simulate_timeline

pytestmark = pytest.mark.workstation


@pytest.mark.parametrize("first_seed", range(0, 1000, 250))
def test_state_and_alerts_follow_the_ground_truth(first_seed):
    results = {seed: simulate_timeline(seed, episode_count=2) for seed in range(first_seed, first_seed + 250)}
    assert {seed: result.errors[0] for seed, result in results.items() if result.errors} == {}
    assert 80 < sum(result.is_calm for result in results.values()) < 170
