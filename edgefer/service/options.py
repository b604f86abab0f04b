"""The service's options, besides its `RunConfig`. Every `edgefer run` imports this module, so it imports little."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from edgefer.pipeline.config import convert_sequence_fields


@dataclass(frozen=True)
class ServiceOptions:
    """A settings file, and values that override it. None keeps the file's value.

    Attributes:
        settings_path: The TOML file. None selects the default settings.
        mqtt_url: The broker: mqtt://HOST:PORT or mqtts://HOST:PORT.
        webhook_url: The URL to which each alert is posted.
        robot: The robot's name. The host name is the default.
        beds: One bed for all cameras, or one per camera. They also replace the beds of a stored context.
        serve_address: The live page's [HOST:]PORT.
        token_file: The path of the live page's token.
    """

    settings_path: Path | None = None
    mqtt_url: str | None = None
    webhook_url: str | None = None
    robot: str | None = None
    beds: Sequence[str] = ()
    serve_address: str | None = None
    token_file: str | None = None

    def __post_init__(self) -> None:
        convert_sequence_fields(self, str, "beds")
        if self.settings_path is not None:
            object.__setattr__(self, "settings_path", Path(self.settings_path))
