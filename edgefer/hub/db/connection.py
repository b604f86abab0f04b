"""Opening and migrating an SQLite or PostgreSQL database, and the inserts that both dialects support."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

import sqlalchemy as sa
from alembic import command, config, util
from sqlalchemy.dialects import postgresql, sqlite

from edgefer.errors import InputError
from edgefer.utils.urls import redact_url

URL_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg", "sqlite")
MIGRATION_LOCK_ID = 0xED6EFE
SQLITE_BUSY_TIMEOUT_S = 10
SQLITE_MAX_OVERFLOW = 80  # Enough pooled connections for every web thread and background task.
POSTGRESQL_CONNECT_TIMEOUT_S = 5


def get_error_cause(error: Exception) -> str:
    """Return the first line of the driver's message. It omits the SQL statement, whose values may be private."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]


def get_sqlite_path(address: str) -> Path | None:
    """Return the file that `address` names, or None if it is not an SQLite database."""
    scheme, separator, location = address.partition("://")
    if not separator:
        return Path(address)
    return Path(location[1:]) if scheme == "sqlite" else None


def _create_sqlite_engine(path: Path) -> sa.Engine:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.touch(0o600)
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args={"timeout": SQLITE_BUSY_TIMEOUT_S},
        max_overflow=SQLITE_MAX_OVERFLOW,
    )

    @sa.event.listens_for(engine, "connect")
    def set_pragmas(connection: Any, _: object) -> None:
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")

    return engine


def _create_engine(address: str) -> sa.Engine:
    if path := get_sqlite_path(address):
        return _create_sqlite_engine(path)
    location = address.partition("://")[2]
    return sa.create_engine(
        f"postgresql+psycopg://{location}",
        pool_pre_ping=True,
        connect_args={"connect_timeout": POSTGRESQL_CONNECT_TIMEOUT_S},
    )


def _migrate_database(engine: sa.Engine, revision: str) -> None:
    """Upgrade to `revision` atomically, under a lock that excludes other hubs."""
    with engine.begin() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK_ID})")
        alembic_config = config.Config(attributes={"connection": connection})
        alembic_config.set_main_option("script_location", "edgefer.hub.db:migrations")
        command.upgrade(alembic_config, revision)


def open_database(address: str, revision: str | None = "head") -> sa.Engine:
    """Return an engine for `address`, an SQLite path or a PostgreSQL URL. The caller disposes of it.

    The schema is migrated to `revision`, unless that is None. Raise `InputError` if `address` is invalid or
    unreachable, or if its schema is newer than this version's.
    """
    name = redact_url(address)
    scheme, separator, _ = address.partition("://")
    if separator and scheme not in URL_SCHEMES:
        raise InputError(f"Unsupported database URL {name}. Set --db to a file path or postgresql://USER@HOST/NAME.")
    try:
        engine = _create_engine(address)
        if revision is not None:
            _migrate_database(engine, revision)
    except util.CommandError:
        raise InputError(f"The database {name} was migrated by a newer edgefer. Upgrade edgefer.") from None
    except (sa.exc.SQLAlchemyError, ValueError) as error:
        raise InputError(f"Cannot open the database {name}: {get_error_cause(error)}. Check --db.") from None
    return engine


@contextmanager
def use_database(address: str, revision: str | None = "head") -> Iterator[sa.Engine]:
    """Yield `open_database(address, revision)`, and close its connections on exit."""
    engine = open_database(address, revision)
    try:
        yield engine
    finally:
        engine.dispose()


def build_insert(connection: sa.Connection, table: sa.Table) -> Any:
    """Return an INSERT into `table` in the dialect of `connection`, which supports ON CONFLICT."""
    dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
    return dialect.insert(table)


def insert_or_ignore(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
    """Insert `rows` into `table`, skipping those that violate a unique constraint."""
    if rows:
        connection.execute(build_insert(connection, table).on_conflict_do_nothing(), rows)
