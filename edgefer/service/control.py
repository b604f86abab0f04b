"""Validating the service's settings and updating its context, from outside the running service."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Sequence

from msgspec.structs import replace

from edgefer.messaging.schema import Context
from edgefer.pipeline.config import RunConfig
from edgefer.service import CONFIG, STATE_DIRECTORY_PATH
from edgefer.service.config import convert_settings
from edgefer.service.context_store import ContextStore
from edgefer.service.options import ServiceOptions
from edgefer.service.overrides import resolve_settings
from edgefer.service.runner import create_jobs
from edgefer.service.supervisor import Supervisor
from edgefer.telemetry.sensors import find_sensor


class CheckResult(NamedTuple):
    """A summary of valid settings."""

    camera_names: list[str]
    alert_destinations: list[str]  # "broker" and "webhook", if configured.


def is_installed_settings(path: Path) -> bool:
    """Return whether `path` is the file that the systemd unit reads."""
    return path.resolve() == CONFIG


def check_service(settings_path: Path) -> CheckResult:
    """Validate the settings, secrets and models without opening a camera, a port or the outbox.

    Raises `EdgeferError` or `OSError` for the first error. The installed settings are validated in the systemd unit's
    working directory, so the process's working directory then changes during the call.
    """
    config = RunConfig()
    settings = resolve_settings(ServiceOptions(settings_path=settings_path.absolute()), config)
    find_sensor(settings.power_sensor)
    with ExitStack() as stack:
        if is_installed_settings(settings_path):  # The unit resolves engine names in its own working directory.
            stack.callback(os.chdir, Path.cwd())
            os.chdir(STATE_DIRECTORY_PATH if os.access(STATE_DIRECTORY_PATH, os.X_OK) else "/")
        supervisor = Supervisor(settings)
        create_jobs(settings, config, supervisor, stack)
    clients = {"broker": supervisor.publisher.mqtt, "webhook": supervisor.publisher.webhook}
    return CheckResult(
        camera_names=[camera.name for camera in settings.cameras],
        alert_destinations=[name for name, client in clients.items() if client],
    )


def update_contexts(
    settings_path: Path,
    *,
    camera: str | None = None,
    bed: str | None = None,
    region: Sequence[float] | None = None,
    driving: bool | None = None,
    paused: bool | None = None,
) -> list[Context]:
    """Store the fields that are not None for `camera`, or for all cameras, and return every camera's context.

    A running service with the same settings applies the update. Raises `InputError` if a value is invalid.
    """
    settings = resolve_settings(ServiceOptions(settings_path=settings_path), RunConfig())
    if is_installed_settings(settings_path) and not settings.state_folder:
        settings = replace(settings, state_folder=str(STATE_DIRECTORY_PATH))
    store = ContextStore(settings)
    store.reload()
    update = {"camera": camera, "bed": bed, "region": region, "driving": driving, "paused": paused}
    if any(value is not None for value in update.values()):
        store.update_context(convert_settings(update, Context, "The context"))
    return [store.get_context(configured.name) for configured in settings.cameras]
