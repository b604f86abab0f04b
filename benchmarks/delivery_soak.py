"""The delivery simulation of the tests, for longer.

usage: delivery_soak.py [FAULT_COUNT [SEED]]. The defaults are 2000 and 1. It exits with 1 if an alert is lost.
"""

from __future__ import annotations

import sys
import time

from common import enter_temporary_directory, print_table

from support.delivery_simulation import run_simulation


def main(fault_count: int = 2000, seed: int = 1) -> int:
    started_at = time.monotonic()
    with enter_temporary_directory() as stack:
        result = run_simulation(stack, seed, fault_count)
    rows = [[f"Faults: {role}, {fault}", count] for (role, fault), count in sorted(result.fault_counts.items())]
    rows += [
        ["Alerts that robots logged", result.logged_count],
        ["Messages replayed at the hub's request, at least", result.replayed_count],
        ["Alerts missing from the hub", len(result.missing_ids)],
        ["Alerts stored twice", len(result.duplicate_ids)],
        ["Alerts without their clearing", len(result.uncleared_ids)],
    ]
    print_table([f"{fault_count:,} faults in {time.monotonic() - started_at:.0f} s, seed {seed}", "Count"], rows)
    return int(bool(result.missing_ids or result.duplicate_ids or result.uncleared_ids))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
