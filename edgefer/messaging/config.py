"""The settings of a connection to an MQTT broker."""

from typing import Optional

from edgefer.utils.serialization import StrictStruct


class BrokerConfig(StrictStruct, frozen=True):
    """The `[mqtt]` table: an mqtt:// or mqtts:// `url`, credentials, and the paths of PEM files for TLS."""

    url: Optional[str] = None
    username: Optional[str] = None
    password_file: Optional[str] = None
    ca_file: Optional[str] = None
    cert_file: Optional[str] = None
    key_file: Optional[str] = None
