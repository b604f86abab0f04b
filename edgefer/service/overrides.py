"""Merging the settings file with the values that override it."""

from __future__ import annotations

import itertools
import socket
from typing import Any

import msgspec

from edgefer.errors import InputError
from edgefer.pipeline.config import RunConfig
from edgefer.service.config import Settings, convert_settings, load_settings
from edgefer.service.options import ServiceOptions


def resolve_settings(options: ServiceOptions, config: RunConfig) -> Settings:
    """Return the settings of `options.settings_path`, overridden by the values that `options` and `config` specify.

    Raises `InputError` if the file or an override is invalid, or if there is no camera.
    """
    file_settings = load_settings(options.settings_path) if options.settings_path else Settings()
    values: dict[str, Any] = msgspec.to_builtins(file_settings)
    analyzer = config.analyzer
    values["robot"] = options.robot or values["robot"] or socket.gethostname()
    override_values(values, power_sensor=config.power_sensor)
    override_values(
        values["models"],
        engine=analyzer.engine,
        finder=analyzer.finder,
        follower=analyzer.follower,
        checker=analyzer.checker,
        threads=analyzer.threads,
        min_face=analyzer.min_face_px,
        provider=analyzer.provider,
        allow_cpu_fallback=analyzer.allow_cpu_fallback or None,
    )
    override_values(values["mqtt"], url=options.mqtt_url)
    override_values(values["serve"], address=options.serve_address, token_file=options.token_file)
    if options.webhook_url is not None:
        values["webhook"] = {"url": options.webhook_url}  # This also discards the file's url_file.
    values["cameras"] = override_cameras(list(values["cameras"]), options, config)
    return convert_settings(values, Settings, "A flag")


def override_values(table: dict[str, Any], **overrides: object) -> None:
    """Store each of `overrides` that is not None in `table`."""
    table.update({key: value for key, value in overrides.items() if value is not None})


def override_cameras(cameras: list[dict[str, Any]], options: ServiceOptions, config: RunConfig) -> list[dict[str, Any]]:
    """Return the camera tables to use. The Nth source of `config` replaces the source of the Nth of `cameras`."""
    if sources := config.cameras or config.inputs:
        for index in range(len(cameras), len(sources)):
            cameras.append({"name": f"camera-{index + 1}"} if index else {})  # The first has the default name.
        cameras = [{**camera, "source": str(source), "source_file": None} for camera, source in zip(cameras, sources)]
    if not cameras:
        raise InputError("No camera is configured. Specify --camera or --input, or [[cameras]] in the settings.")
    bed_count = len(options.beds)
    if bed_count not in (0, 1, len(cameras)):
        raise InputError(f"Got {bed_count} --bed flags for {len(cameras)} cameras. Specify one, or one per camera.")
    for camera, bed in zip(cameras, itertools.cycle(options.beds)):
        camera["bed"] = bed
    for camera in cameras:
        override_values(camera, size=config.camera_size)
    return cameras
