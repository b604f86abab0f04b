import pytest

pytestmark = pytest.mark.workstation
pytest.importorskip("sqlalchemy")

from support.delivery_simulation import run_simulation


def test_every_logged_alert_is_in_the_hub_once_with_its_clearing_after_200_faults(stack, find_program):
    find_program("mosquitto")
    result = run_simulation(stack, seed=0, fault_count=200)
    print(result)
    assert (result.missing_ids, result.duplicate_ids, result.uncleared_ids) == ([], [], [])
    assert sum(result.fault_counts.values()) == 200
    assert all(result.fault_counts[role, "kill"] for role in ("robot", "broker", "hub"))
    assert result.logged_count >= 40
