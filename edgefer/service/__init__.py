"""The unattended ward service: reconnecting cameras, alerts, and their delivery."""

from pathlib import Path

CONFIG = Path("/etc/edgefer/edgefer.toml")
STATE_DIRECTORY_PATH = Path("/var/lib/edgefer")
