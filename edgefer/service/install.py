"""Installing the systemd unit, the udev rules and an initial settings file."""

from __future__ import annotations

import grp
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

from edgefer.errors import OutputError
from edgefer.service import CONFIG, STATE_DIRECTORY_PATH
from edgefer.utils.files import write_atomically

TEMPLATE_DIRECTORY = Path(__file__).parent / "files"
USER = "edgefer"
UNIT_PATH = Path("/etc/systemd/system/edgefer.service")
RULES_PATH = Path("/etc/udev/rules.d/70-edgefer.rules")
# The user joins those that exist. In SupplementaryGroups=, a missing group would fail the unit.
DEVICE_GROUPS = ("video", "render", "plugdev", "apex")
HIDDEN_DIRECTORIES = ("/home/", "/root/", "/tmp/", "/var/tmp/", "/run/user/")  # By ProtectHome and PrivateTmp.


def render_unit(python: str) -> str:
    """Return the unit's text for the interpreter `python`. Raise `OutputError` if systemd cannot quote that path."""
    if any(character in python for character in "\"'\\$") or not python.isprintable():
        raise OutputError(
            f"systemd cannot start {python!r}: the path has a special character. Install edgefer in /opt/edgefer."
        )
    command = f'"{python.replace("%", "%%")}" -I -m edgefer'
    return (TEMPLATE_DIRECTORY / UNIT_PATH.name).read_text().replace("/usr/bin/env edgefer", command)


def write_files(root: Path) -> list[Path]:
    """Write the files under `root`, and return their paths. An existing settings file is kept."""
    contents = {UNIT_PATH: render_unit(sys.executable), RULES_PATH: (TEMPLATE_DIRECTORY / RULES_PATH.name).read_text()}
    if not (root / CONFIG.relative_to("/")).exists():
        contents[CONFIG] = (TEMPLATE_DIRECTORY / CONFIG.name).read_text()
    paths = [root / path.relative_to("/") for path in contents]
    for path, text in zip(paths, contents.values()):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as partial_path:
            partial_path.write_text(text)
            partial_path.chmod(0o640 if path.name == CONFIG.name else 0o644)
    return paths


def run_command(*command: str) -> None:
    """Run `command`. Raise `OutputError` with its stderr if it fails."""
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise OutputError(f"`{' '.join(command)}` failed: {result.stderr.strip()} Fix that, and install again.")


def install() -> list[Path]:
    """Create the user, write the files, and enable and restart the unit.

    Return the written paths. Raise `OutputError` without systemd or root, or if a command fails.
    """
    if not Path("/run/systemd/system").is_dir():
        raise OutputError("This machine is not running systemd. To only write the files, pass --root DIRECTORY.")
    if os.geteuid():
        raise OutputError("Installing the service needs root. Run it with sudo.")
    if any(
        path.startswith(HIDDEN_DIRECTORIES) for path in (sys.executable, os.path.realpath(sys.executable), __file__)
    ):
        raise OutputError("The service cannot access home or temporary directories. Install with a script in deploy/.")
    if USER not in {user.pw_name for user in pwd.getpwall()}:
        run_command(
            "useradd",
            "--system",
            "--user-group",
            "--home-dir",
            str(STATE_DIRECTORY_PATH),
            "--shell",
            "/usr/sbin/nologin",
            USER,
        )
    groups = [group.gr_name for group in grp.getgrall() if group.gr_name in DEVICE_GROUPS]
    run_command("usermod", "--append", "--groups", ",".join(groups), USER)
    paths = write_files(Path("/"))
    shutil.chown(CONFIG, group=USER)
    run_command("udevadm", "control", "--reload")
    run_command("udevadm", "trigger", "--subsystem-match=usb", "--subsystem-match=apex")
    run_command("systemctl", "daemon-reload")
    run_command("systemctl", "enable", UNIT_PATH.name)
    run_command("systemctl", "restart", "--no-block", UNIT_PATH.name)  # Readiness waits for a frame.
    return paths
