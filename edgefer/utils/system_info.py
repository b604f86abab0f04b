"""Detection of the board, its CPU and its operating system release."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from pathlib import Path

ROOT = Path("/")
CAMERA_SIZE = (1280, 720)  # The default resolution requested from a camera.
COMMAND_TIMEOUT_S = 2


def read_system_file(relative_path: str) -> str:
    """Return the stripped text of `relative_path` under `ROOT`, or "" if it is unreadable."""
    try:
        return (ROOT / relative_path).read_text(errors="replace").strip("\0\n ")
    except OSError:
        return ""


def read_command_output(*command: str) -> str:
    """Return the stdout of `command`, or "" if it is missing, fails or exceeds `COMMAND_TIMEOUT_S`."""
    # systemd accepts notifications from the service's main process only.
    environment = {key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"}
    try:
        return subprocess.check_output(
            command, env=environment, stderr=subprocess.DEVNULL, text=True, timeout=COMMAND_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def is_jetson() -> bool:
    """Return whether this machine is an NVIDIA Jetson."""
    return "nvidia,tegra" in read_system_file("sys/firmware/devicetree/base/compatible") or bool(get_l4t_version())


def get_l4t_version() -> str:
    """Return a Jetson's Linux for Tegra release, such as "R35.4.1", or "" on any other machine."""
    release = re.search(r"(R\d+).*?REVISION: ([\d.]+)", read_system_file("etc/nv_tegra_release"))
    return f"{release[1]}.{release[2]}" if release else ""


def get_cpu_features() -> set[str]:
    """Return the CPU's feature flags from /proc/cpuinfo."""
    match = re.search(r"^(?:flags|Features)\s*:(.*)", read_system_file("proc/cpuinfo"), re.MULTILINE)
    return set(match[1].split()) if match else set()


def get_board_name() -> str:
    """Return the device tree's model name, or else the CPU's model name, or else its architecture."""
    if board_name := read_system_file("sys/firmware/devicetree/base/model"):
        return board_name
    match = re.search(r"model name\s*: (.+)", read_system_file("proc/cpuinfo"))
    return match[1] if match else platform.machine()
