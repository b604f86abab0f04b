"""Backing up and restoring the hub's database. A backup is one SQLite file, for either kind of database."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Iterator, Sequence

import sqlalchemy as sa

from edgefer.errors import InputError, OutputError
from edgefer.hub.db import schema
from edgefer.hub.db.connection import get_error_cause, get_sqlite_path, use_database
from edgefer.utils.files import check_replaceable, is_same_file, write_atomically
from edgefer.utils.urls import redact_url

COPY_BATCH_SIZE = 2000
VERSION_TABLE = "alembic_version"
# Not restored: that would reactivate ended sessions, on pages whose alert numbers are newer than the backup.
SESSION_TABLES = (schema.sessions, schema.sign_in_attempts)


@contextmanager
def _connect_database(address: str, revision: str | None) -> Iterator[sa.Connection]:
    """Connect to `address` after migrating it to `revision`, and close every connection afterwards."""
    with use_database(address, revision) as engine, engine.connect() as connection:
        yield connection


def _read_revision(connection: sa.Connection, name: str) -> str:
    """Return the schema's revision, or raise `InputError` if the database `name` is not a hub's."""
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        raise InputError(f"{name} is not a hub database: it has no {VERSION_TABLE} table. Check the path.")
    return str(connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar_one())


def _check_integrity(connection: sa.Connection, name: str) -> None:
    """Raise `InputError` if the SQLite database `name` is corrupt."""
    result = connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar_one()
    if result != "ok":
        raise InputError(f"{name} is corrupt: {result}. Use an earlier backup.")


def _count_rows(connection: sa.Connection, table: sa.Table) -> int:
    return connection.execute(sa.select(sa.func.count()).select_from(table)).scalar_one()


def _copy_tables(source: sa.Connection, target: sa.Connection, tables: Sequence[sa.Table]) -> None:
    """Copy every row of `tables` from `source` to `target`, in batches."""
    for table in tables:
        rows = source.execute(sa.select(table).execution_options(yield_per=COPY_BATCH_SIZE)).mappings()
        for batch in rows.partitions():
            target.execute(table.insert(), [dict(row) for row in batch])


def _write_snapshot(address: str, path: Path) -> None:
    """Write a consistent snapshot of `address` to the empty file `path`, without blocking writers or migrating."""
    with _connect_database(address, revision=None) as source:
        if source.dialect.name == "sqlite":
            _read_revision(source, address)
            source.exec_driver_sql("VACUUM INTO ?", (str(path.absolute()),))
            return
        source.execution_options(isolation_level="REPEATABLE READ")
        with _connect_database(str(path), _read_revision(source, redact_url(address))) as target:
            metadata = sa.MetaData()
            metadata.reflect(target, only=lambda name, _: name != VERSION_TABLE)
            _copy_tables(source, target, metadata.sorted_tables)
            target.commit()


def back_up_database(address: str, path: Path, overwrite: bool = False) -> int:
    """Write a verified backup of `address` to `path`, readable only by its owner. Return its number of alerts.

    Raise `InputError` if the database is missing or corrupt, and `OutputError` if `path` cannot be written, or exists
    and `overwrite` is false.
    """
    source_path = get_sqlite_path(address)
    if source_path and not source_path.is_file():
        raise InputError(f"There is no database {source_path}. Check --db.")
    source_files = [Path(f"{source_path}{suffix}") for suffix in ("", "-wal", "-shm")] if source_path else []
    check_replaceable([path], source_files, overwrite)
    if path.exists() and not path.is_file():
        raise OutputError(f"{path} is not a regular file. Set --backup to a file path.")
    try:
        with write_atomically(path) as partial_path:
            partial_path.touch(0o600, exist_ok=False)
            _write_snapshot(address, partial_path)
            with _connect_database(str(partial_path), revision=None) as backup:
                _check_integrity(backup, f"The copy of {redact_url(address)}")
                alert_count = _count_rows(backup, schema.alerts)
            with partial_path.open("rb") as file:
                os.fsync(file.fileno())
    except sa.exc.SQLAlchemyError as error:
        raise OutputError(f"Cannot back up to {path}: {get_error_cause(error)}. Check --db and disk space.") from None
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror}. Choose another directory.") from None
    return alert_count


def _reset_sequences(connection: sa.Connection) -> None:
    """Advance PostgreSQL's sequences, which inserts with explicit primary keys leave unchanged."""
    for table in schema.METADATA.sorted_tables:
        if (column := table.autoincrement_column) is not None:
            sequence = sa.func.pg_get_serial_sequence(table.name, column.name)
            connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(column))))


def restore_database(path: Path, address: str, overwrite: bool = False) -> int:
    """Replace the contents of `address` with the backup at `path`, in one transaction. Return the number of alerts.

    Raise `InputError` if the backup is missing, corrupt or in use, or if `address` has data and `overwrite` is false.
    """
    if not path.is_file():
        raise InputError(f"There is no backup {path}. Check the path.")
    if (target_path := get_sqlite_path(address)) and is_same_file(path, target_path):
        raise InputError(f"--restore and --db both name {path}. Set --db to the destination database.")
    if Path(f"{path}-wal").exists():
        raise InputError(f"{path} has a write-ahead log, so it may be in use. Restore a --backup of it instead.")
    try:
        with ExitStack() as stack:
            # Migrate a copy, so that a backup from an earlier version stays unchanged.
            temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            copy_path = shutil.copyfile(path, temporary_directory / "backup.sqlite")
            with _connect_database(str(copy_path), revision=None) as backup:
                _read_revision(backup, str(path))
                _check_integrity(backup, str(path))
            backup = stack.enter_context(_connect_database(str(copy_path), "head"))
            target = stack.enter_context(_connect_database(address, "head"))
            has_data = any(_count_rows(target, table) for table in (schema.alerts, schema.summaries, schema.users))
            if has_data and not overwrite:
                raise InputError(f"{redact_url(address)} is not empty. Pass --overwrite to replace its contents.")
            for table in schema.METADATA.sorted_tables:
                target.execute(table.delete())
            restored_tables = [table for table in schema.METADATA.sorted_tables if table not in SESSION_TABLES]
            _copy_tables(backup, target, restored_tables)
            if target.dialect.name == "postgresql":
                _reset_sequences(target)
            target.commit()
            return _count_rows(target, schema.alerts)
    except sa.exc.SQLAlchemyError as error:
        raise InputError(f"Cannot restore {path}: {get_error_cause(error)}. Nothing was replaced.") from None
