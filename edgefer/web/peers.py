"""Identifying the local user that owns the client side of a loopback connection."""

from __future__ import annotations

import ipaddress
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping, NamedTuple

# Under /proc/self, because the systemd unit may hide the rest of /proc.
SOCKET_TABLES = (Path("/proc/self/net/tcp"), Path("/proc/self/net/tcp6"))
LOCAL_ENDPOINT_COLUMN = 1
REMOTE_ENDPOINT_COLUMN = 2
UID_COLUMN = 7
INODE_COLUMN = 9


class Endpoint(NamedTuple):
    """One side of a TCP connection."""

    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int


def parse_endpoint(text: str) -> Endpoint:
    """Parse the kernel's hexadecimal ADDRESS:PORT, in which the address is 32-bit words in host byte order."""
    address_hex, _, port_hex = text.partition(":")
    words = [int(address_hex[start : start + 8], 16) for start in range(0, len(address_hex), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return Endpoint(address=getattr(address, "ipv4_mapped", None) or address, port=int(port_hex, 16))


def find_peer_uid(environ: Mapping[str, Any]) -> int | None:
    """Return the user ID that owns the client's socket for the WSGI `environ`, or None if it is unknown."""
    client = Endpoint(address=ipaddress.ip_address(environ["REMOTE_ADDR"]), port=int(environ["REMOTE_PORT"]))
    server_port_suffix = f":{int(environ['SERVER_PORT']):04X}"
    owner_uids = set()
    for table_path in SOCKET_TABLES:
        with suppress(OSError):
            for line in table_path.read_text().splitlines()[1:]:
                columns = line.split()
                is_open = columns[INODE_COLUMN] != "0"  # A closed socket has inode 0, and is listed with UID 0.
                is_to_server = columns[REMOTE_ENDPOINT_COLUMN].endswith(server_port_suffix)
                if is_open and is_to_server and parse_endpoint(columns[LOCAL_ENDPOINT_COLUMN]) == client:
                    owner_uids.add(int(columns[UID_COLUMN]))
    return owner_uids.pop() if len(owner_uids) == 1 else None
