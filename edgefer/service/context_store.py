"""The context of each camera, stored in a file so that a privacy pause survives a restart."""

import fcntl
import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, List, Literal, Optional, Tuple

import msgspec
from msgspec.structs import replace

from edgefer.errors import InputError
from edgefer.messaging.schema import FULL_FRAME, Context
from edgefer.service.config import Settings
from edgefer.utils.files import write_atomically
from edgefer.utils.serialization import StrictStruct, check_format_version, decode_format_version

FORMAT_VERSION = 2
FIELDS = ("bed", "driving", "paused", "region")
SETTING_DEFAULTS = {"bed": "", "region": FULL_FRAME}
Key = Tuple[str, str]  # A camera's name and one of `FIELDS`.


class Entry(StrictStruct, frozen=True, omit_defaults=True):
    """The value that the newest command gave to one field of one camera."""

    camera: str
    field: Literal["bed", "driving", "paused", "region"]
    value: Any
    issued_at: Optional[float] = None  # Seconds since 1970. None if unknown.
    is_local: bool = False  # Set by `edgefer service context`, while older messages may still wait at the broker.
    configured: Any = None  # What the settings gave for this field at the time. None if unknown.

    @property
    def key(self) -> Key:
        return self.camera, self.field


class MessageHistory(StrictStruct, frozen=True):
    """Digests of received context messages, by which a repeated one is recognised."""

    retained: Optional[str] = None  # The broker's retained message, when it was last read.
    unclassified: Tuple[str, ...] = ()  # Received since then, so any of them may be the retained one by now.
    seen: Tuple[str, ...] = ()
    dequeued: Tuple[str, ...] = ()  # DIGEST:PACKET_ID of messages that came from the session's queue.


class StoredContextsV1(StrictStruct, frozen=True):
    """Format version 1 of the file, which is migrated on reading."""

    format_version: Literal[1]
    cameras: Dict[str, Context]


class StoredContexts(StrictStruct, frozen=True):
    """The current format version of the file."""

    format_version: Literal[2]
    entries: Tuple[Entry, ...] = ()
    history: MessageHistory = MessageHistory()


def get_specified_fields(update: Context) -> Dict[str, Any]:
    """Return the fields of `update` that are not None."""
    return {field: getattr(update, field) for field in FIELDS if getattr(update, field) is not None}


def validate_value(field: str, value: Any) -> Any:
    """Return `value` as the type of `field`, or raise `msgspec.ValidationError`."""
    return getattr(msgspec.convert({field: value}, Context), field)


def decode_contexts(path: Path) -> StoredContexts:
    """Read a file of any format version. Raise `InputError` if it is corrupt or newer."""
    try:
        content = path.read_bytes()
        version = decode_format_version(content)
        check_format_version(path, version, FORMAT_VERSION)
        if version == FORMAT_VERSION:
            stored = msgspec.json.decode(content, type=StoredContexts)
            entries = [
                replace(
                    entry,
                    value=validate_value(entry.field, entry.value),
                    configured=validate_value(entry.field, entry.configured),
                )
                for entry in stored.entries
            ]
            return replace(stored, entries=tuple(entries))
        # Version 1 has no history, so a retained message may be older than any of its values.
        entries = [
            Entry(camera=camera, field=field, value=value, is_local=True)  # type: ignore[arg-type]
            for camera, context in msgspec.json.decode(content, type=StoredContextsV1).cameras.items()
            for field, value in get_specified_fields(context).items()
        ]
        return StoredContexts(format_version=2, entries=tuple(entries))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is corrupt ({error}). Delete it, and set the context again.") from None


class ContextStore:
    """Commands, layered over the settings. One thread changes it, and any thread may call `get_context`.

    The service and `edgefer service context` both write the file. Each merges the other's changes, field by field.
    """

    def __init__(self, settings: Settings) -> None:
        self.path = settings.get_state_path("context.json")
        self.entries: Dict[Key, Entry] = {}  # Replaced, never mutated.
        self.history = MessageHistory()
        self._configured = {
            camera.name: Context(camera=camera.name, bed=camera.bed, driving=False, paused=False, region=camera.region)
            for camera in settings.cameras
        }
        self._is_bed_from_flag = False
        self._stored = StoredContexts(format_version=2)
        self._file_signature: Optional[Tuple[int, ...]] = None

    def get_context(self, camera: str) -> Context:
        """Return the settings of `camera`, overridden by the stored commands."""
        values = {entry.field: entry.value for entry in self.entries.values() if entry.camera == camera}
        return replace(self._configured[camera], **values)

    def create_entries(self, update: Context, issued_at: Optional[float], is_local: bool = False) -> List[Entry]:
        """Return an entry for each camera and field that `update` sets. Raise `InputError` for an unknown camera."""
        if update.camera is not None and update.camera not in self._configured:
            raise InputError(f"There is no camera '{update.camera}'. Choose from {', '.join(self._configured)}.")
        return [
            Entry(
                camera=camera,
                field=field,  # type: ignore[arg-type]
                value=value,
                issued_at=issued_at,
                is_local=is_local,
                configured=self._get_setting(camera, field),
            )
            for camera in ([update.camera] if update.camera else self._configured)
            for field, value in get_specified_fields(update).items()
        ]

    def set_entries(self, entries: Iterable[Entry]) -> None:
        """Apply `entries` in memory. `save` stores them."""
        self.entries = {**self.entries, **{entry.key: entry for entry in entries}}

    def update_context(self, update: Context) -> None:
        """Apply and store a command that was issued on this machine."""
        self.set_entries(self.create_entries(update, time.time(), is_local=True))
        self.save()

    def apply_settings(self, is_bed_from_flag: bool) -> None:
        """Delete each entry that `--bed`, or a later edit of the settings, supersedes. For the service's start."""
        self._is_bed_from_flag = is_bed_from_flag

        def is_superseded(entry: Entry) -> bool:
            if entry.field == "bed" and is_bed_from_flag:
                return True
            setting = self._get_setting(entry.camera, entry.field)
            is_edited = entry.configured is not None and setting != entry.configured
            return is_edited and setting != SETTING_DEFAULTS[entry.field]

        self.entries = {
            key: entry
            for key, entry in self.entries.items()
            if entry.camera not in self._configured or not is_superseded(entry)
        }

    def reload(self) -> None:
        """Merge what another process has written. Raise `InputError` if the file is corrupt."""
        try:
            signature = self._read_file_signature()
        except (FileNotFoundError, NotADirectoryError):
            return
        if signature == self._file_signature:
            return
        stored = decode_contexts(self.path)
        self.set_entries(entry for entry in stored.entries if entry not in self._stored.entries)
        if stored.history != self._stored.history:
            self.history = stored.history
        self._stored = stored
        self._file_signature = signature

    def save(self) -> None:
        """Store any change durably. Raise OSError if that fails; the change still holds in memory."""
        if self._get_snapshot() == self._stored:
            return
        with self._lock_directory() as directory:
            with suppress(InputError):  # Memory is then the only intact copy.
                self.reload()
            snapshot = self._get_snapshot()
            with write_atomically(self.path) as partial_path, partial_path.open("wb") as file:
                file.write(msgspec.json.encode(snapshot))
                file.flush()
                os.fchmod(file.fileno(), 0o644)  # Root may write it for the service's user. The directory is private.
                os.fsync(file.fileno())
            os.fsync(directory)
            self._stored = snapshot
            self._file_signature = self._read_file_signature()

    def _get_setting(self, camera: str, field: str) -> Any:
        if field not in SETTING_DEFAULTS or (field == "bed" and self._is_bed_from_flag):
            return None
        return getattr(self._configured[camera], field)

    def _get_snapshot(self) -> StoredContexts:
        return StoredContexts(format_version=2, entries=tuple(self.entries.values()), history=self.history)

    def _read_file_signature(self) -> Tuple[int, ...]:
        status = self.path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size

    @contextmanager
    def _lock_directory(self) -> Iterator[int]:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)
