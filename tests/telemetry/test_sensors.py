"""Power and thermal sensors, on a fake sysfs tree and fake vendor tools."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgefer.errors import InputError
from edgefer.telemetry import sensors, thermal
from edgefer.telemetry.power import PowerMeter
from edgefer.telemetry.sensors import find_sensor
from edgefer.utils import system_info
from support.helpers import write_program, write_tree


@pytest.fixture(autouse=True)
def system_root(tmp_path, monkeypatch):
    monkeypatch.setattr(system_info, "ROOT", tmp_path)
    return tmp_path


def write_jetson_rails(system_root, rails_by_chip):
    """Write an INA3221 directory for each chip. The nth rail, counted across all chips, draws n watts."""
    power_w = 0
    for chip_index, rails in enumerate(rails_by_chip):
        directory = system_root / f"sys/bus/i2c/drivers/ina3221/1-004{chip_index}/hwmon/hwmon{3 + chip_index}"
        for channel, rail in enumerate(rails, 1):
            power_w += 1
            files = {f"in{channel}_label": rail, f"in{channel}_input": 5000, f"curr{channel}_input": 200 * power_w}
            write_tree(directory, files)


def write_rapl_zones(system_root, energy_uj):
    for zone, name in {"0": "package-0", "0:0": "core", "1": "psys"}.items():
        files = {"name": name, "energy_uj": energy_uj, "max_energy_range_uj": 100_000_000}
        write_tree(system_root / f"sys/class/powercap/intel-rapl:{zone}", files)


def measure_power(uses_gpu=False):
    with PowerMeter(find_sensor(uses_gpu=uses_gpu)) as meter:
        return meter


@pytest.mark.parametrize(
    ("rails_by_chip", "expected_w"),
    [
        ([("GPU", "CPU", "SOC"), ("CV", "VDDRQ", "SYS5V")], 21),
        ([("VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC")], 1),
        ([("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"), ("NC", "VDDQ_VDD2_1V8AO", "NC")], 6),
    ],
    ids=["AGX Xavier", "NX and Nano", "AGX Orin"],
)
def test_jetson_power_sums_only_non_overlapping_rails(system_root, rails_by_chip, expected_w):
    write_jetson_rails(system_root, rails_by_chip)
    meter = measure_power()
    assert meter.mean_w == pytest.approx(expected_w)
    assert rails_by_chip[0][0] in meter.note


def test_jetson_power_is_unknown_if_a_rail_is_missing_or_unreadable(system_root):
    write_jetson_rails(system_root, [("GPU", "CPU", "SOC")])
    assert measure_power().mean_w is None
    write_jetson_rails(system_root, [("VDD_IN",)])
    next(system_root.glob("**/curr1_input")).unlink()
    meter = measure_power()
    assert meter.mean_w is None
    assert "run as root" in meter.note


def test_pi_5_currents_and_voltages_are_paired_by_rail_name(system_root, monkeypatch):
    write_tree(system_root, {"sys/firmware/devicetree/base/model": "Raspberry Pi 5 Model B Rev 1.0\0"})
    output = (
        "3V3_SYS_A current(1)=0.5A\nVDD_CORE_A current(7)=2.0A\n"
        "VDD_CORE_V volt(15)=0.9V\n3V3_SYS_V volt(9)=3.3V\nEXT5V_V volt(24)=5.06V"
    )
    write_program(system_root / "bin", "vcgencmd", f"#!/bin/sh\necho '{output}'\n")
    monkeypatch.setenv("PATH", str(system_root / "bin"), os.pathsep)
    meter = measure_power()
    assert meter.mean_w == pytest.approx(0.5 * 3.3 + 2.0 * 0.9)
    assert "USB" in meter.note


def test_rapl_counts_each_package_once_and_handles_counter_wraparound(system_root, monkeypatch):
    monkeypatch.setattr(sensors, "time", SimpleNamespace(monotonic=iter([10.0, 12.0, 14.0]).__next__))
    write_rapl_zones(system_root, 95_000_000)
    meter = PowerMeter(find_sensor())
    readings_w = []
    for energy_uj in (95_000_000, 15_000_000, 15_000_000):
        write_rapl_zones(system_root, energy_uj)
        meter.take_sample()
        readings_w.append(meter.latest_w)
    assert readings_w == [None, 10.0, None]


def test_hwmon_meter_name_must_be_known_and_unambiguous(system_root):
    for index in (1, 2):
        files = {"name": "ina219", "in1_input": 5000, "curr1_input": 400 * index}
        write_tree(system_root / f"sys/class/hwmon/hwmon{index}", files)
    assert find_sensor("hwmon2").read_power_w() == 4
    with pytest.raises(InputError, match="hwmon1 or hwmon2"):
        find_sensor("ina219")
    with pytest.raises(InputError, match="Choose from nvml, ina219"):
        find_sensor("rapl")


def test_missing_nvml_package_gives_a_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    meter = measure_power(uses_gpu=True)
    assert meter.mean_w is None
    assert "nvidia-ml-py" in meter.note


def test_nvml_milliwatts_are_converted_to_watts(monkeypatch):
    milliwatts_by_handle = {"gpu0": 71_500}
    fake_nvml = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=lambda index: f"gpu{index}",
        nvmlDeviceGetPowerUsage=milliwatts_by_handle.get,
    )
    monkeypatch.setitem(sys.modules, "pynvml", fake_nvml)
    meter = measure_power(uses_gpu=True)
    assert meter.mean_w == 71.5
    assert "GPU" in meter.note


def test_run_report_includes_power(edgefer, system_root, video_path):
    write_jetson_rails(system_root, [("VDD_IN",)])
    assert "1.00 W" in edgefer.assert_success("run", "--input", video_path, "--report", "report.json").stdout
    assert json.loads(Path("report.json").read_text())["power_w"] == 1.0


def test_active_fan_is_not_throttling(system_root, monkeypatch):
    monkeypatch.setenv("PATH", str(system_root / "bin"))
    directory = system_root / "sys/devices/virtual/thermal"
    write_tree(directory / "cooling_device0", {"type": "pwm-fan", "cur_state": 3})
    write_tree(directory / "cooling_device1", {"type": "cpufreq-cpu0", "cur_state": 0})
    assert thermal.is_throttled() is False
    write_tree(directory / "cooling_device1", {"cur_state": 1})
    assert thermal.is_throttled() is True


@pytest.mark.parametrize(("flags", "expected"), [("0x50005", True), ("0x50000", False)])
def test_pi_throttling_ignores_past_events(system_root, monkeypatch, flags, expected):
    monkeypatch.setenv("PATH", str(system_root / "bin"))
    write_program(system_root / "bin", "vcgencmd", f"#!/bin/sh\necho throttled={flags}")
    assert thermal.is_throttled() is expected


def test_power_mode_is_read_from_nvpmodel(system_root, monkeypatch):
    monkeypatch.setenv("PATH", str(system_root / "bin"))
    assert thermal.read_power_mode() is None
    write_program(system_root / "bin", "nvpmodel", "#!/bin/sh\necho 'NV Power Mode: MODE_15W'; echo 2")
    assert thermal.read_power_mode() == "MODE_15W"
