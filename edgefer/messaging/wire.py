"""Encoding messages so that readers which know only the first six alert kinds still accept them.

Such a reader rejects a whole message that holds another kind. So a newer kind is sent as the nearest of the six, with
the true value under an `exact_` key, which `decode_message` restores.
"""

from __future__ import annotations

from typing import Any, TypeVar, get_args

import msgspec

from edgefer.messaging.schema import MAX_MESSAGE_BYTES, Kind, Status

FALLBACK_KINDS = {"pain_expression": "distress", "unwatched": "cannot_assess"}
KINDS = get_args(Kind)
Decoded = TypeVar("Decoded")


def encode_fallback_alert(fields: dict[str, Any]) -> bytes | None:
    """Return a copy of the alert `fields` under its fallback kind, or None if its own kind needs none."""
    kind = fields["kind"]
    if kind not in FALLBACK_KINDS:
        return None
    return msgspec.json.encode({**fields, "kind": FALLBACK_KINDS[kind], "exact_kind": kind})


def encode_status(status: Status) -> bytes:
    """Encode `status` with fallback kinds. `open_alerts` is omitted if the message would be too large."""
    fields = msgspec.to_builtins(status)
    for camera in fields["cameras"]:
        if camera["state"] in FALLBACK_KINDS:
            camera["exact_state"] = camera["state"]
            camera["state"] = FALLBACK_KINDS[camera["state"]]
        if any(kind in FALLBACK_KINDS for kind in camera["alerts"]):
            camera["exact_alerts"] = camera["alerts"]
            camera["alerts"] = list(dict.fromkeys(FALLBACK_KINDS.get(kind, kind) for kind in camera["alerts"]))
    payload = msgspec.json.encode(fields)
    return payload if len(payload) <= MAX_MESSAGE_BYTES else msgspec.json.encode({**fields, "open_alerts": None})


def restore_exact_kinds(fields: Any) -> None:
    """Replace fallback kinds in a decoded message, except where the exact kind is unknown to this version too."""
    if not isinstance(fields, dict):
        return
    for key in ("kind", "state"):
        if fields.get(f"exact_{key}") in KINDS:
            fields[key] = fields[f"exact_{key}"]
    exact_alerts = fields.get("exact_alerts")
    if isinstance(exact_alerts, list) and all(kind in KINDS for kind in exact_alerts):
        fields["alerts"] = exact_alerts
    if isinstance(fields.get("cameras"), list):
        for camera in fields["cameras"]:
            restore_exact_kinds(camera)


def decode_message(payload: bytes, message_type: type[Decoded]) -> Decoded:
    """Decode and validate `payload`. Raise ValueError with the reason if it is invalid."""
    if len(payload) > MAX_MESSAGE_BYTES:
        raise ValueError(f"it is over {MAX_MESSAGE_BYTES} bytes")
    try:
        text = payload.decode()  # msgspec does not validate the UTF-8 of keys that it skips.
        if '"exact_' not in text:
            return msgspec.json.decode(text, type=message_type)
        fields = msgspec.json.decode(text)
        restore_exact_kinds(fields)
        return msgspec.convert(fields, message_type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
