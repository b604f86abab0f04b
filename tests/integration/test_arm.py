"""The pipeline and the kernels on 64-bit Arm under qemu. Emulation verifies correctness, not speed."""

import numpy as np
import pytest

from support.arm_emulation import COMPILER, CPUS, EMULATOR, build_arm_package, run_arm_python
from support.helpers import CHECKOUT, read_json_lines

pytestmark = pytest.mark.workstation


@pytest.fixture(scope="module")
def arm_package(get_prepared_directory, find_program, tmp_path_factory):
    find_program(COMPILER)
    directory = tmp_path_factory.mktemp("arm")
    build_arm_package(get_prepared_directory("EDGEFER_ARM"), directory)
    return directory


@pytest.fixture
def run_on_arm(get_prepared_directory, find_program, arm_package):
    find_program(EMULATOR)

    def run(cpu, *arguments):
        result = run_arm_python(get_prepared_directory("EDGEFER_ARM"), arm_package, cpu, arguments)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]

    return run


@pytest.mark.parametrize("cpu", CPUS)
def test_video_results_on_arm_match_the_host(run_on_arm, edgefer, video_path, cpu):
    run_on_arm(cpu, "-m", "edgefer", "run", "--input", video_path, "--output", "arm.jsonl")
    edgefer.assert_success("run", "--input", video_path, "--output", "host.jsonl")
    assert len(read_json_lines("arm.jsonl")) == len(read_json_lines("host.jsonl")) == 30
    for arm_record, host_record in zip(read_json_lines("arm.jsonl"), read_json_lines("host.jsonl")):
        (arm_face,) = arm_record["faces"]
        (host_face,) = host_record["faces"]
        assert (arm_face["id"], arm_face["label"]) == (host_face["id"], host_face["label"])
        assert arm_face["probabilities"] == pytest.approx(host_face["probabilities"], abs=0.03)
        assert arm_face["action_units"] == pytest.approx(host_face["action_units"], abs=0.08)
        # One int8 step is 1% of the face's size.
        np.testing.assert_allclose(arm_face["box"], host_face["box"], atol=0.04 * host_face["box"][2])


def test_neon_kernels_match_reference(run_on_arm):
    run_on_arm(
        "cortex-a72",
        "-m",
        "pytest",
        "-q",
        CHECKOUT / "tests" / "kernels" / "test_kernels.py",
        "-k",
        "matches_reference",
    )
