"""The board's temperature, throttling state and power mode. An unknown value is None."""

from __future__ import annotations

import re
from typing import NamedTuple

from edgefer.utils import system_info

MIN_VALID_TEMPERATURE_C = -100  # A Jetson reports a powered-down zone as -256.
PI_CURRENTLY_THROTTLED_MASK = 0xF  # Higher bits record past events.
THROTTLING_DEVICE_PATTERN = re.compile(r"cpufreq|devfreq|-balanced|throttle|^Processor$")  # Excludes fans.


class ThermalReading(NamedTuple):
    """One value of a thermal zone or cooling device."""

    device_type: str
    value: int


def read_thermal_devices(directory_pattern: str, file_name: str) -> list[ThermalReading]:
    """Read the integer in `file_name` of each device that matches `directory_pattern`. Skip unreadable devices."""
    readings = []
    for path in system_info.ROOT.glob(f"sys/devices/virtual/thermal/{directory_pattern}"):
        directory = path.relative_to(system_info.ROOT)
        text = system_info.read_system_file(f"{directory}/{file_name}")
        if text.lstrip("-").isdecimal():
            device_type = system_info.read_system_file(f"{directory}/type")
            readings.append(ThermalReading(device_type=device_type, value=int(text)))
    return readings


def read_temperature_c() -> float | None:
    """Return the highest temperature of any thermal zone."""
    zones = read_thermal_devices("thermal_zone*", "temp")
    # A Xavier's PMIC zone reports a constant 100.
    temperatures_c = [zone.value / 1000 for zone in zones if "PMIC" not in zone.device_type]
    return max((value for value in temperatures_c if value > MIN_VALID_TEMPERATURE_C), default=None)


def is_throttled() -> bool | None:
    """Return whether the firmware or kernel is currently limiting a clock frequency."""
    if flags := re.search(r"throttled=(0x[0-9a-f]+)", system_info.read_command_output("vcgencmd", "get_throttled")):
        return bool(int(flags[1], 16) & PI_CURRENTLY_THROTTLED_MASK)
    devices = read_thermal_devices("cooling_device*", "cur_state")
    states = [device.value for device in devices if THROTTLING_DEVICE_PATTERN.search(device.device_type)]
    return any(states) if states else None


def read_power_mode() -> str | None:
    """Return a Jetson's nvpmodel mode, or else the CPU frequency governor."""
    if mode := re.search(r"NV Power Mode: *(.+)", system_info.read_command_output("nvpmodel", "-q")):
        return mode[1]
    return system_info.read_system_file("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor") or None
