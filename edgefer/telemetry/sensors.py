"""Power sensors and their discovery."""

from __future__ import annotations

import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple, Protocol

from edgefer.errors import InputError
from edgefer.utils import system_info

# A Jetson's rails overlap, so each module sums a different set. The first set whose rails all exist applies.
JETSON_RAIL_SETS = (
    ("VDD_IN",),  # Xavier NX, Orin NX and Orin Nano
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin; VIN_SYS_5V0 includes the memory rail
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),  # AGX Xavier
)


class Sensor(Protocol):
    """A source of power readings."""

    scope: str  # The components that a reading includes.
    remedy: str  # What to do if the sensor is unreadable.

    def read_power_w(self) -> float | None:
        """Return the power, or None if another sample is needed first. Raise `OSError` or `ValueError` on failure."""


def read_channel_power_w(directory: Path, channel: str) -> float:
    """Return the product of the voltage and current of `channel` in the hwmon `directory`."""
    millivolts = int((directory / f"in{channel}_input").read_text())
    milliamps = int((directory / f"curr{channel}_input").read_text())
    return millivolts * milliamps / 1e6


class JetsonSensor:
    """The INA3221 monitors of a Jetson module. `label_paths` are their hwmon `inN_label` files."""

    remedy = "run as root, or make the INA3221's files under /sys/bus/i2c/drivers/ina3221 readable"

    def __init__(self, label_paths: list[Path]) -> None:
        self.scope = "the Jetson module"
        self._label_paths = label_paths

    def read_power_w(self) -> float:
        path_by_rail = {path.read_text().strip(): path for path in self._label_paths}
        rails = next((rails for rails in JETSON_RAIL_SETS if path_by_rail.keys() >= set(rails)), None)
        if rails is None:
            self.remedy = "edgefer does not support this Jetson module's set of rails"
            raise ValueError(f"its rails are {', '.join(path_by_rail)}")
        self.scope = f"the Jetson module ({' + '.join(rails)}), without the carrier board"
        label_paths = (path_by_rail[rail] for rail in rails)
        return sum(read_channel_power_w(path.parent, channel=path.name[len("in")]) for path in label_paths)


def parse_pmic_values(output: str, unit: str) -> dict[str, float]:
    """Return each rail's value in `unit`, "A" or "V", from the `output` of `vcgencmd pmic_read_adc`."""
    return {rail: float(value) for rail, value in re.findall(rf"(\w+)_{unit} \w+\(\d+\)=([\d.]+){unit}", output)}


class PiPmicSensor:
    """The power management IC of a Raspberry Pi 5."""

    scope = "the Raspberry Pi 5's own rails, without USB devices (such as a Coral), HATs or NVMe"
    remedy = "join the video group, so that `vcgencmd pmic_read_adc` works"

    def read_power_w(self) -> float:
        command = ["vcgencmd", "pmic_read_adc"]
        try:
            output = subprocess.check_output(
                command, stderr=subprocess.STDOUT, text=True, timeout=system_info.COMMAND_TIMEOUT_S
            )
        except subprocess.SubprocessError as error:
            raise OSError(error) from None
        amps = parse_pmic_values(output, "A")
        volts = parse_pmic_values(output, "V")
        if not amps or not amps.keys() <= volts.keys():
            raise ValueError("vcgencmd did not list a current and a voltage for each rail")
        return sum(amps[rail] * volts[rail] for rail in amps)


class EnergySample(NamedTuple):
    """The energy counter of each RAPL zone at one monotonic time."""

    time_s: float
    counters_uj: list[int]


class RaplSensor:
    """The RAPL energy counters in the powercap `zone_directories`. A reading is the mean since the previous one."""

    scope = "the CPU packages (RAPL), not the whole machine"
    remedy = "run as root, or make /sys/class/powercap/intel-rapl:*/energy_uj readable"

    def __init__(self, zone_directories: list[Path]) -> None:
        self._zone_directories = zone_directories
        self._last_sample: EnergySample | None = None

    def read_power_w(self) -> float | None:
        previous = self._last_sample
        current = EnergySample(time_s=time.monotonic(), counters_uj=self._read_zone_values("energy_uj"))
        self._last_sample = current
        if previous is None:
            return None
        ranges_uj = self._read_zone_values("max_energy_range_uj")
        energy_uj = sum(
            (new_uj - old_uj) % range_uj  # The counter wraps.
            for old_uj, new_uj, range_uj in zip(previous.counters_uj, current.counters_uj, ranges_uj)
        )
        return energy_uj / 1e6 / (current.time_s - previous.time_s)

    def _read_zone_values(self, file_name: str) -> list[int]:
        return [int((directory / file_name).read_text()) for directory in self._zone_directories]


class NvmlSensor:
    """The first discrete NVIDIA GPU."""

    scope = "the first GPU's board (NVML), not the whole machine"
    remedy = "install nvidia-ml-py and NVIDIA's driver"

    def __init__(self) -> None:
        self._device = None

    def read_power_w(self) -> float:
        try:
            import pynvml
        except ImportError as error:
            raise OSError(error) from None
        try:
            if self._device is None:
                pynvml.nvmlInit()
                self._device = pynvml.nvmlDeviceGetHandleByIndex(0)
            return float(pynvml.nvmlDeviceGetPowerUsage(self._device)) / 1000
        except pynvml.NVMLError as error:
            raise OSError(error) from None


class HwmonSensor:
    """The first channel of the meter in the hwmon `directory`, such as an INA226 on the supply cable."""

    def __init__(self, directory: Path) -> None:
        self.scope = f"the load connected to the meter {(directory / 'name').read_text().strip()}"
        self.remedy = f"make the files in {directory} readable, or specify another meter"
        self._directory = directory

    def read_power_w(self) -> float:
        for file_name in ("power1_input", "power1_average"):
            if (self._directory / file_name).exists():
                return int((self._directory / file_name).read_text()) / 1e6
        return read_channel_power_w(self._directory, channel="1")


def find_rapl_sensor() -> Sensor | None:
    """Return a sensor for the CPU packages, or None if the kernel exposes no RAPL zone."""
    # Other zones would be counted twice: a package includes its sub-zones, and "psys" includes the packages.
    name_paths = sorted(system_info.ROOT.glob("sys/class/powercap/intel-rapl:*/name"))
    zone_directories = [path.parent for path in name_paths if path.read_text().startswith("package")]
    return RaplSensor(zone_directories) if zone_directories else None


def find_named_sensor(name: str) -> Sensor:
    """Return the sensor for `name`: "nvml", "rapl", or a hwmon meter's chip name, directory name or path."""
    name_paths = sorted(system_info.ROOT.glob("sys/class/hwmon/*/name"))
    chip_by_directory = {path.parent: path.read_text().strip() for path in name_paths}
    matches = [path for path, chip in chip_by_directory.items() if name in (chip, path.name, str(path))]
    if len(matches) > 1:
        choices = " or ".join(path.name for path in matches)
        raise InputError(f"The power sensor '{name}' is ambiguous. Specify {choices}.")
    if matches:
        return HwmonSensor(matches[0])
    built_in_sensors: dict[str, Sensor] = {"nvml": NvmlSensor()}
    if rapl_sensor := find_rapl_sensor():
        built_in_sensors["rapl"] = rapl_sensor
    if name not in built_in_sensors:
        choices = ", ".join([*built_in_sensors, *chip_by_directory.values()])
        raise InputError(f"There is no power sensor '{name}' on this machine. Choose from {choices}.")
    return built_in_sensors[name]


def find_sensor(name: str | None = None, uses_gpu: bool = False) -> Sensor | None:
    """Return the sensor called `name`, or by default the board's own, or None if there is none.

    Without a board sensor, `uses_gpu` selects NVML instead of RAPL.

    Raises:
        InputError: `name` is unknown or ambiguous.
    """
    if name:
        return find_named_sensor(name)
    label_paths = sorted(system_info.ROOT.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[123]_label"))
    if label_paths:
        return JetsonSensor(label_paths)
    if re.match("Raspberry Pi (Compute Module )?5", system_info.get_board_name()) and shutil.which("vcgencmd"):
        return PiPmicSensor()
    return NvmlSensor() if uses_gpu else find_rapl_sensor()
