"""User accounts, sessions and the rate limit on sign-in attempts."""

from __future__ import annotations

import hashlib
import secrets
import time
from functools import lru_cache

import sqlalchemy as sa
from werkzeug.security import check_password_hash, generate_password_hash

from edgefer.errors import InputError
from edgefer.hub.db.schema import sessions, sign_in_attempts, users

MIN_PASSWORD_LENGTH = 10
MAX_NAME_LENGTH = 64
MAX_ATTEMPTS_PER_NAME = 5
MAX_ATTEMPTS_PER_ADDRESS = 50
ATTEMPT_WINDOW_S = 300
SESSION_IDLE_TIMEOUT_S = 12 * 3600  # An open page polls, so its session is never idle.
SESSION_UPDATE_INTERVAL_S = 600  # Limits how often polling writes `used_at`.


class TooManyAttemptsError(Exception):
    """A user name or client address exceeded its limit of sign-in attempts within `ATTEMPT_WINDOW_S`."""


def _normalize_name(name: str) -> str:
    """Casefold `name` and drop unprintable characters. A name that is too long is truncated but stays invalid."""
    return "".join(filter(str.isprintable, name.strip().casefold()))[: MAX_NAME_LENGTH + 1]


def _validate_name(name: str) -> str:
    """Return `name` normalized, or raise `InputError` if it is empty or too long."""
    normalized_name = _normalize_name(name)
    if not 0 < len(normalized_name) <= MAX_NAME_LENGTH:
        raise InputError(f"A user name must have 1 to {MAX_NAME_LENGTH} printable characters, got '{normalized_name}'.")
    return normalized_name


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


@lru_cache(maxsize=1)
def _get_dummy_hash() -> str:
    """Return the hash that is checked for an unknown name, so that response time does not reveal which names exist."""
    return generate_password_hash(secrets.token_hex())


def _delete_user_rows(connection: sa.Connection, name: str) -> bool:
    """Delete the account, sessions and attempts of `name`. Return whether the account existed."""
    deleted_count = connection.execute(users.delete().where(users.c.name == name)).rowcount
    for table in (sessions, sign_in_attempts):
        connection.execute(table.delete().where(table.c.user_name == name))
    return deleted_count > 0


def _record_attempt(connection: sa.Connection, name: str, client_address: str, now: float) -> None:
    """Record a sign-in attempt, or raise `TooManyAttemptsError`. A rejected attempt does not extend the lockout."""
    attempts = sign_in_attempts
    # Committed before counting, so that concurrent attempts count each other.
    insert = attempts.insert().values(user_name=name, address=client_address, at=now)
    attempt_number = connection.scalar(insert.returning(attempts.c.number))
    connection.commit()
    recent_count = sa.select(sa.func.count()).where(attempts.c.at > now - ATTEMPT_WINDOW_S)
    name_count = connection.execute(recent_count.where(attempts.c.user_name == name)).scalar_one()
    address_count = connection.execute(recent_count.where(attempts.c.address == client_address)).scalar_one()
    if name_count > MAX_ATTEMPTS_PER_NAME or address_count > MAX_ATTEMPTS_PER_ADDRESS:
        connection.execute(attempts.delete().where(attempts.c.number == attempt_number))
        connection.commit()
        raise TooManyAttemptsError


class Accounts:
    """The accounts and sessions in `database`. User names are case-insensitive."""

    def __init__(self, database: sa.Engine) -> None:
        self._database = database

    def has_users(self) -> bool:
        """Return whether any account exists."""
        with self._database.connect() as connection:
            return connection.execute(sa.select(users.c.name).limit(1)).first() is not None

    def set_password(self, name: str, password: str) -> None:
        """Create or update the account `name`, and end its sessions. Raise `InputError` for an invalid length."""
        name = _validate_name(name)
        if len(password) < MIN_PASSWORD_LENGTH:
            raise InputError(f"The password must have at least {MIN_PASSWORD_LENGTH} characters. Use a longer one.")
        password_hash = generate_password_hash(password)
        with self._database.begin() as connection:
            _delete_user_rows(connection, name)
            connection.execute(users.insert().values(name=name, password_hash=password_hash))

    def delete_user(self, name: str) -> bool:
        """Delete the account `name`, and end its sessions. Return whether it existed."""
        with self._database.begin() as connection:
            return _delete_user_rows(connection, _validate_name(name))

    def sign_in(self, name: str, password: str, client_address: str) -> str | None:
        """Return a new session token, or None if `name` or `password` is wrong.

        Raise `TooManyAttemptsError` if `name` or `client_address` is over its rate limit.
        """
        name = _normalize_name(name)
        now = time.time()
        with self._database.connect() as connection:
            _record_attempt(connection, name, client_address, now)
            password_hash = connection.scalar(sa.select(users.c.password_hash).where(users.c.name == name))
            if not check_password_hash(password_hash or _get_dummy_hash(), password):
                return None
            token = secrets.token_urlsafe(32)
            connection.execute(sign_in_attempts.delete().where(sign_in_attempts.c.user_name == name))
            connection.execute(sessions.insert().values(token_hash=_hash_token(token), user_name=name, used_at=now))
            connection.commit()
        return token

    def authenticate_token(self, token: str) -> str | None:
        """Return the user name of the session `token` and renew the session, or None if it is unknown or expired."""
        now = time.time()
        has_token = sessions.c.token_hash == _hash_token(token)
        query = sa.select(sessions).where(has_token, sessions.c.used_at > now - SESSION_IDLE_TIMEOUT_S)
        with self._database.begin() as connection:
            session = connection.execute(query).first()
            if session and now - session.used_at > SESSION_UPDATE_INTERVAL_S:
                connection.execute(sessions.update().where(has_token).values(used_at=now))
        return session.user_name if session else None

    def sign_out(self, token: str) -> None:
        """End the session `token`."""
        with self._database.begin() as connection:
            connection.execute(sessions.delete().where(sessions.c.token_hash == _hash_token(token)))
