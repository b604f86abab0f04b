"""The perception simulation of the tests, with more and longer timelines. It exits with 1 if any has an error.

usage: perception.py [TIMELINE_COUNT [EPISODE_COUNT]]
"""

from __future__ import annotations

import sys

from common import print_table

from support.perception_simulation import STATE_DELAYS_S, simulate_timeline

FIRST_SEED = 1_000_000  # Past those of the tests.


def main() -> int:
    timeline_count = int(sys.argv[1]) if len(sys.argv) > 1 else 3000
    episode_count = int(sys.argv[2]) if len(sys.argv) > 2 else 10
    seeds = range(FIRST_SEED, FIRST_SEED + timeline_count)
    results = {seed: simulate_timeline(seed, episode_count) for seed in seeds}
    rows = []
    for rate in sorted({result.rate for result in results.values()}):
        selected = [result for result in results.values() if result.rate == rate]
        hours = sum(result.duration_s for result in selected) / 3600
        delays_s = [max(result.max_state_delays_s.get(cause, 0) for result in selected) for cause in STATE_DELAYS_S]
        error_count = sum(bool(result.errors) for result in selected)
        rows.append([rate, len(selected), f"{hours:.1f}", *(f"{delay_s:.1f}" for delay_s in delays_s), error_count])
    print("Under each cause: the longest time in `watching` without the patient in view, in seconds, less one frame.\n")
    print_table(["FPS", "Timelines", "Hours", *STATE_DELAYS_S, "With errors"], rows)
    errors = [f"Seed {seed}: {result.errors[0]}" for seed, result in results.items() if result.errors]
    print(*errors, sep="\n")
    return int(bool(errors))


if __name__ == "__main__":
    sys.exit(main())
