"""The outbox's SQLite file: checksummed rows, migration, and recovery from corruption."""

from __future__ import annotations

import sqlite3
import time
import uuid
import zlib
from contextlib import closing, suppress
from dataclasses import dataclass, field
from glob import escape
from pathlib import Path
from typing import Any, Iterable, Iterator

import msgspec

from edgefer.errors import OutputError
from edgefer.messaging.schema import Alert, Name, SequenceNumber, Summary
from edgefer.utils import system_info
from edgefer.utils.files import write_atomically
from edgefer.utils.serialization import check_format_version

FORMAT_VERSION = 2
BOOT_ID = system_info.read_system_file("proc/sys/kernel/random/boot_id")
ALERT_QUEUE = "alerts"
WEBHOOK_QUEUE = "webhook"
SUMMARY_QUEUE = "summary"
OPEN_ALERT_QUEUE = "open"  # Never sent: the `raised` message of each alert that has not cleared.
QUEUES = (ALERT_QUEUE, WEBHOOK_QUEUE, SUMMARY_QUEUE, OPEN_ALERT_QUEUE)
MIGRATIONS = (
    (
        "CREATE TABLE IF NOT EXISTS letters (number INTEGER PRIMARY KEY, queue TEXT NOT NULL, body BLOB NOT NULL, "
        "boot TEXT NOT NULL, uptime_s REAL NOT NULL)",
    ),
    (
        "ALTER TABLE letters ADD COLUMN sequence INTEGER",
        "ALTER TABLE letters ADD COLUMN sent_at_s REAL",
        "ALTER TABLE letters ADD COLUMN checksum INTEGER",
        "CREATE TABLE state (number INTEGER PRIMARY KEY, body BLOB NOT NULL)",
    ),
)
# Python 3.8's sqlite3 exposes no error codes.
TRANSIENT_ERRORS = ("disk is full", "disk I/O", "unable to open", "readonly", "out of memory", "locked")
MAX_SALVAGED_ROWS = 200_000
DEFAULT_SALVAGED_ROWS = 1000  # If the last row ID is unreadable.


class OutboxLockedError(OutputError):
    """Another process holds the outbox."""


@dataclass(eq=False)
class OutboxMessage:
    """One row of the outbox."""

    row_id: int
    queue: str
    content: Alert | Summary
    boot_id: str = BOOT_ID
    uptime_s: float = field(default_factory=time.monotonic)
    sequence: int = 0  # Only in `ALERT_QUEUE`.
    sent_at_s: float | None = None  # On the clock of `OutboxState.running_time_s`.

    @property
    def age_s(self) -> float | None:
        """Seconds since it was added, by the monotonic clock. None after a reboot."""
        return max(time.monotonic() - self.uptime_s, 0) if self.boot_id == BOOT_ID else None


def generate_id() -> str:
    """Return 16 random hexadecimal digits."""
    return uuid.uuid4().hex[:16]


class OutboxState(msgspec.Struct):
    """What the outbox stores besides its messages."""

    instance_token: Name = msgspec.field(default_factory=generate_id)
    outbox_id: Name = msgspec.field(default_factory=generate_id)
    last_sequence: SequenceNumber = 0
    confirmed_sequence: SequenceNumber = 0
    running_time_s: float = 0.0  # Summed over all runs. Retention uses it, because a board's wall clock steps.
    receipt_at_s: float = -1.0  # The running time at the last receipt from a hub; negative before the first.


def is_corruption(error: Exception) -> bool:
    """Return whether `error` is caused by the file's content, and not by a transient condition such as a full disk."""
    is_sqlite_error = isinstance(error, (sqlite3.DatabaseError, UnicodeError))
    return is_sqlite_error and not any(text in str(error) for text in TRANSIENT_ERRORS)


def compute_checksum(values: Iterable[Any]) -> int:
    """Return the CRC-32 of a row's `values`."""
    return zlib.crc32(msgspec.msgpack.encode(list(values)))


def encode_row(message: OutboxMessage) -> tuple[Any, ...]:
    """Return the column values of `message` in the current format version."""
    body = msgspec.json.encode(message.content)
    values = message.queue, body, message.boot_id, message.uptime_s, message.sequence, message.sent_at_s
    return message.row_id, *values, compute_checksum(values)


def decode_row(row: tuple[Any, ...]) -> OutboxMessage | None:
    """Return the message in a row of format 1 or 2, or None if the row is corrupt."""
    row_id, queue, body, boot_id, uptime_s, *version_2_values = row
    try:
        content: Alert | Summary = msgspec.json.decode(body, type=Summary if queue == SUMMARY_QUEUE else Alert)
        message = OutboxMessage(row_id=row_id, queue=queue, content=content, boot_id=boot_id, uptime_s=float(uptime_s))
        if version_2_values:
            message.sequence, message.sent_at_s, checksum = version_2_values
            if checksum != compute_checksum(row[1:-1]):
                return None
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
        return None
    return message if queue in QUEUES and isinstance(boot_id, str) else None


def migrate_schema(connection: sqlite3.Connection, version: int) -> None:
    """Upgrade the tables from `version` to `FORMAT_VERSION`, within the caller's transaction."""
    for statements in MIGRATIONS[version:]:
        for statement in statements:
            connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def salvage_rows(connection: sqlite3.Connection) -> Iterator[tuple[Any, ...]]:
    """Yield the rows that can still be read: a scan from each end, then a lookup of each row ID between them."""
    row_ids: set[int] = set()
    bounds = []
    for order in ("ASC", "DESC"):
        row_id = None
        with suppress(sqlite3.DatabaseError, UnicodeError):
            for row in connection.execute(f"SELECT * FROM letters ORDER BY number {order}"):
                row_id = row[0]
                if row_id not in row_ids:
                    row_ids.add(row_id)
                    yield row
        bounds.append(row_id)
    first_id = bounds[0] or 1
    last_id = min(bounds[1] or first_id + DEFAULT_SALVAGED_ROWS, first_id + MAX_SALVAGED_ROWS)
    for row_id in range(first_id, last_id + 1):
        if row_id not in row_ids:
            with suppress(sqlite3.DatabaseError, UnicodeError):
                yield from connection.execute("SELECT * FROM letters WHERE number = ?", (row_id,)).fetchall()


class OutboxFile:
    """The SQLite file at `path`, for one thread at a time. It holds an exclusive lock from `load` until `close`.

    Corrupt data is moved to files named `NAME.corrupt-*`, which are never deleted automatically.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.needs_rewrite = False  # Whether the next `write` must be given every message.
        self._connection: sqlite3.Connection | None = None
        self._version = FORMAT_VERSION
        self._corrupt_rows: list[tuple[Any, ...]] = []

    def load(self) -> tuple[OutboxState | None, list[OutboxMessage]]:
        """Open the file and return what is intact. Raise OSError or sqlite3.Error if it cannot be opened."""
        if self.path.exists() and not self.path.stat().st_size:  # `_open` never leaves an empty file.
            self._quarantine_file()
        try:
            connection = self._open()
            if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("quick_check failed")
            columns = "number, queue, body, boot, uptime_s"
            if self._version > 1:
                columns += ", sequence, sent_at_s, checksum"
            rows = connection.execute(f"SELECT {columns} FROM letters").fetchall() if self._version else []
            state = self._read_state(connection) if self._version > 1 else None
        except (sqlite3.Error, UnicodeError) as error:
            self.close()
            if not is_corruption(error):
                raise
            state, rows = self._salvage()
            self._quarantine_file()
        messages = []
        for row in sorted(rows, key=lambda row: row[0]):
            if message := decode_row(row):
                messages.append(message)
            else:
                self._corrupt_rows.append(row)
        self.needs_rewrite |= bool(self._corrupt_rows) or self._version < FORMAT_VERSION
        return state, messages

    def write(self, state: OutboxState, messages: list[OutboxMessage], deleted_row_ids: list[int]) -> None:
        """Commit the changes in one transaction, or raise OSError or sqlite3.Error."""
        if self._corrupt_rows:
            with write_atomically(self._create_quarantine_path()) as partial_path:
                partial_path.touch(0o600)
                partial_path.write_text("".join(f"{row!a}\n" for row in self._corrupt_rows))
            self._corrupt_rows = []
        try:
            connection = self._connection or self._open()
            with connection:
                connection.execute("BEGIN")
                if self._version < FORMAT_VERSION:
                    migrate_schema(connection, self._version)
                if self.needs_rewrite:
                    connection.execute("DELETE FROM letters")
                connection.executemany("DELETE FROM letters WHERE number = ?", zip(deleted_row_ids))
                connection.executemany(
                    "REPLACE INTO letters VALUES (?, ?, ?, ?, ?, ?, ?, ?)", map(encode_row, messages)
                )
                connection.execute("REPLACE INTO state VALUES (1, ?)", (msgspec.json.encode(state),))
        except (sqlite3.Error, UnicodeError) as error:
            if is_corruption(error):
                self.close()
                self._quarantine_file()
            raise
        self._version = FORMAT_VERSION
        self.needs_rewrite = False

    def check_path(self) -> None:
        """Request a rewrite if the file was deleted, since SQLite would keep writing to the unlinked one."""
        if self._connection and not self.path.exists():
            self.close()
            self.needs_rewrite = True

    def list_quarantined(self) -> list[Path]:
        """Return the paths of the quarantined files, oldest first_id."""
        return sorted(self.path.parent.glob(f"{escape(self.path.name)}.corrupt-*"))

    def close(self) -> None:
        """Close the connection, which releases the lock."""
        if self._connection:
            self._connection.close()
            self._connection = None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, timeout=0.2, check_same_thread=False, isolation_level=None)
        connection.text_factory = lambda text: text.decode(errors="replace")
        return connection

    def _open(self) -> sqlite3.Connection:
        if not self.path.exists():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with write_atomically(self.path) as partial_path:
                partial_path.touch(0o600)
                with closing(sqlite3.connect(partial_path, isolation_level=None)) as connection:
                    connection.execute("BEGIN")
                    migrate_schema(connection, 0)
                    connection.execute("COMMIT")
        connection = self._connection = self._connect()
        try:
            connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            (self._version,) = connection.execute("PRAGMA user_version").fetchone()
            # Version 0 is a database without tables.
            check_format_version(self.path, self._version, FORMAT_VERSION, oldest_version=0, error_type=OutputError)
            # With a rollback journal the file alone holds every commit. A truncated WAL would lose some undetected.
            connection.executescript(
                "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
                "BEGIN EXCLUSIVE; COMMIT"
            )
        except BaseException as error:
            self.close()
            if isinstance(error, sqlite3.Error) and "locked" in str(error):
                raise OutboxLockedError(
                    f"Another edgefer is using {self.path}. Stop it, or choose another --robot."
                ) from None
            raise
        return connection

    @staticmethod
    def _read_state(connection: sqlite3.Connection) -> OutboxState | None:
        row = connection.execute("SELECT body FROM state").fetchone()
        try:
            return msgspec.json.decode(row[0], type=OutboxState) if row else None
        except (msgspec.DecodeError, TypeError, UnicodeError):
            return None  # A new `outbox_id` makes each hub request every message again.

    def _salvage(self) -> tuple[OutboxState | None, list[tuple[Any, ...]]]:
        state = None
        with closing(self._connect()) as connection:
            with suppress(sqlite3.DatabaseError, UnicodeError):
                connection.execute("PRAGMA writable_schema = ON")  # Makes SQLite read a truncated file.
                state = self._read_state(connection)
            return state, [row for row in salvage_rows(connection) if len(row) in (5, 8) and type(row[0]) is int]

    def _create_quarantine_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}.corrupt-{time.time_ns()}")

    def _quarantine_file(self) -> None:
        self.needs_rewrite = True
        target = self._create_quarantine_path()
        for suffix in ("-journal", "-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                Path(f"{self.path}{suffix}").rename(f"{target}{suffix}")
