"""A demonstration ward on one machine: a broker, and robot processes that read video files."""

from __future__ import annotations

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from edgefer.errors import InputError
from edgefer.hub.admin import add_user
from edgefer.utils.concurrency import build_module_command
from edgefer.utils.urls import LOOPBACK

USER_NAME = "demo"
DEFAULT_VIDEO_ROBOT_COUNT = 2


class DemoWard(NamedTuple):
    """What a hub and its user need to connect to the demonstration."""

    broker_url: str
    database_address: str
    user_name: str
    password: str


def _find_free_port() -> int:
    """Return a TCP port that is currently unused on loopback."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def _start_process(stack: ExitStack, command: list[str], state_directory: Path) -> None:
    environment = {**os.environ, "STATE_DIRECTORY": str(state_directory)}
    process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
    stack.callback(process.terminate)


def _start_broker(stack: ExitStack, directory: Path) -> str:
    """Start Mosquitto on loopback, and return its URL."""
    executable = shutil.which("mosquitto", path=os.environ.get("PATH", "") + ":/usr/sbin")
    if not executable:
        raise InputError("--demo needs the mosquitto broker. Run: sudo apt install mosquitto")
    port = _find_free_port()
    config_path = directory / "broker.conf"
    config_path.write_text(f"listener {port} {LOOPBACK}\nallow_anonymous true\nlog_dest none\n")
    _start_process(stack, [executable, "-c", str(config_path)], directory)
    return f"mqtt://{LOOPBACK}:{port}"


@contextmanager
def run_demo_ward(video_paths: Sequence[Path] = ()) -> Iterator[DemoWard]:
    """Run a broker and a robot for each of `video_paths`, with a temporary database that has one account.

    Without `video_paths`, a generated video is used. One more robot has a missing camera, so that there is an alert.
    Raise `InputError` if a video or Mosquitto is missing.
    """
    for path in video_paths:
        if not path.is_file():
            raise InputError(f"The video {path} does not exist. Check the path.")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker_url = _start_broker(stack, directory)
        if not video_paths:
            from edgefer.datasets.astronaut import write_video

            video_paths = [directory / "astronaut.mp4"] * DEFAULT_VIDEO_ROBOT_COUNT
            write_video(video_paths[0])
        source_flags = [[f"--input={path}", "--loop"] for path in video_paths]
        source_flags.append(["--camera=/dev/unplugged"])
        for bed, flags in enumerate(source_flags, 1):
            robot_flags = [f"--mqtt={broker_url}", f"--robot=robot-{bed}", f"--bed={bed}"]
            _start_process(stack, [*build_module_command("edgefer"), "run", *flags, *robot_flags], directory)
        ward = DemoWard(
            broker_url=broker_url,
            database_address=str(directory / "hub.sqlite"),
            user_name=USER_NAME,
            password=secrets.token_urlsafe(9),
        )
        add_user(ward.database_address, ward.user_name, ward.password)
        yield ward
