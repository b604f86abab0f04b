"""The service keeps frames out of swap."""

import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from support.helpers import CHECKOUT

CAP_IPC_LOCK = 14
# Prints the locked size after a run. The capability replaces the unit's limit, which few processes may raise.
RUN_SERVICE = """
import pathlib, resource, sys
from edgefer.cli.main import main
resource.getrlimit = lambda _: (int(sys.argv[2]),) * 2
assert main(["run", "--input", sys.argv[1], "--bed", "1"]) == 0
print(pathlib.Path("/proc/self/status").read_text())
"""


def test_unit_sets_an_unlimited_memory_lock_limit():
    assert "\nLimitMEMLOCK=infinity\n" in (CHECKOUT / "deploy/edgefer.service").read_text()


@pytest.mark.parametrize(("limit", "expects_lock"), [(resource.RLIM_INFINITY, True), (1 << 23, False)])
def test_memory_is_locked_only_without_a_limit(video_path, limit, expects_lock):
    capabilities = int(re.search(r"CapEff:\s+(\w+)", Path("/proc/self/status").read_text())[1], 16)
    if not capabilities >> CAP_IPC_LOCK & 1:
        pytest.skip("needs CAP_IPC_LOCK")
    status = subprocess.check_output([sys.executable, "-c", RUN_SERVICE, video_path, str(limit)], text=True)
    assert (int(re.search(r"VmLck:\s+(\d+)", status)[1]) > 0) == expects_lock
