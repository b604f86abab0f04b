"""Parsing and redaction of URLs and listen addresses."""

from __future__ import annotations

import ipaddress
import re
from urllib.parse import SplitResult, urlsplit

from edgefer.errors import InputError

LOOPBACK = "127.0.0.1"
MAX_PORT = 65535


def redact_url(url: str) -> str:
    """Return `url` without credentials, which cameras accept in the user info, the query or the path."""
    url = re.sub(r"//.*@", "//", url, flags=re.DOTALL).partition("?")[0]
    return re.sub(r"(?i)(pass(word)?|pwd)=.*", r"\1=***", url)


def split_url(url: str, schemes: tuple[str, ...]) -> SplitResult:
    """Parse `url`. Raise `InputError` unless it has one of `schemes`, a valid host, and a valid port or none."""
    try:
        parts = urlsplit(url)
        if parts.scheme in schemes and parts.hostname and parts.port != 0 and parts.hostname.encode("idna"):
            return parts
    except ValueError:
        pass
    forms = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes)
    # The message omits `url`, which may contain a password.
    raise InputError(f"A URL is not of the form {forms}. Correct it, and encode / or # in a password as %2F or %23.")


def parse_listen_address(address: str) -> tuple[str, int]:
    """Parse PORT or HOST:PORT into a host, loopback by default, and a port. Raise `InputError` if it is invalid."""
    host, _, port = address.rpartition(":")
    if not (port.isdecimal() and 1 <= int(port) <= MAX_PORT):
        raise InputError(f"Cannot listen on '{address}'. Expected PORT or HOST:PORT, such as 8080.")
    return host.strip("[]") or LOOPBACK, int(port)


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
