"""Typed records and format versions, for stored and transmitted data."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

import msgspec

from edgefer.errors import EdgeferError, InputError


class StrictStruct(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable record whose decoding rejects unknown keys, so that a misspelt key is never ignored."""


class FormatHeader(msgspec.Struct):
    """The one key that every version of a JSON file has."""

    format_version: int


StructT = TypeVar("StructT", bound=StrictStruct)


def merge_overrides(defaults: StructT, overrides: StructT) -> StructT:
    """Return `defaults`, with each field replaced that is not None in `overrides`."""
    specified = {key: value for key, value in msgspec.structs.asdict(overrides).items() if value is not None}
    return msgspec.structs.replace(defaults, **specified)


def decode_format_version(content: bytes) -> int:
    """Return the `format_version` of the JSON object in `content`. Raise `msgspec.MsgspecError` if it has none."""
    return msgspec.json.decode(content, type=FormatHeader).format_version


def check_format_version(
    path: Path,
    version: object,
    newest_version: int,
    *,
    oldest_version: int = 1,
    error_type: type[EdgeferError] = InputError,
) -> None:
    """Raise `error_type` unless `version`, read from `path`, is from `oldest_version` to `newest_version`."""
    if version not in range(oldest_version, newest_version + 1):
        raise error_type(
            f"{path} has format version {version}, but this edgefer reads versions {oldest_version} to "
            f"{newest_version}. Upgrade edgefer."
        )
