"""The hub's configuration."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from edgefer.errors import InputError
from edgefer.messaging.config import BrokerConfig
from edgefer.utils.urls import LOOPBACK

MAX_PORT = 65_535


@dataclass(frozen=True)
class HubConfig:
    """The argument of `run_hub`. A number that is out of range raises `InputError`.

    Attributes:
        broker: The MQTT broker and its credentials.
        database_address: An SQLite path or a PostgreSQL URL.
        host: The address that the web server listens on.
        port: The web server's port.
        public_url: The URL at which a reverse proxy publishes the hub. With https, the session cookie is Secure.
        share_as: This hub's unique name in a shared subscription. None for a single hub.
        webhook_url: Where escalations are posted. None disables escalation.
        escalate_after_s: How long an alert or reminder may stay unacknowledged before it is posted.
        remind_after_s: How long after its acknowledgement an uncleared alert sounds again.
        keep_days: How long history is retained.
    """

    broker: BrokerConfig = field(repr=False)  # Any of the three URLs may contain a secret.
    database_address: str = field(repr=False)
    host: str = LOOPBACK
    port: int = 8000
    public_url: str | None = None
    share_as: str | None = None
    webhook_url: str | None = field(default=None, repr=False)
    escalate_after_s: float = 120.0
    remind_after_s: float = 300.0
    keep_days: float = 30.0

    def __post_init__(self) -> None:
        if not 1 <= self.port <= MAX_PORT:
            raise InputError(f"port must be from 1 to {MAX_PORT}, got {self.port}.")
        for name in ("escalate_after_s", "remind_after_s", "keep_days"):
            value = getattr(self, name)
            if not 0 < value < math.inf:
                raise InputError(f"{name} must be a positive, finite number, got {value}.")
