"""Random values that persist across restarts, and that all hubs on one database share."""

from __future__ import annotations

from secrets import token_hex

import sqlalchemy as sa

from edgefer.hub.db.connection import insert_or_ignore
from edgefer.hub.db.schema import secrets


def get_or_create_secret(database: sa.Engine, name: str) -> str:
    """Return the secret `name` as 64 hexadecimal digits, generating it on first use."""
    with database.begin() as connection:
        insert_or_ignore(connection, secrets, [{"name": name, "value": token_hex(32)}])
        return str(connection.scalar(sa.select(secrets.c.value).where(secrets.c.name == name)))
