"""Without a token, the live page answers only the user who runs it."""

import os
import socket
import subprocess
from contextlib import closing

import pytest

from support.helpers import EDGEFER
from support.servers import Browser, Process, find_free_port, wait_until

pytest.importorskip("flask")

from edgefer.web.peers import find_peer_uid

NOBODY_UID = 65534


@pytest.mark.parametrize(
    ("server_host", "client_host"),
    [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")],
)
def test_peer_uid_is_found_only_while_the_client_is_connected(server_host, client_host):
    family = socket.AF_INET6 if ":" in server_host else socket.AF_INET
    try:
        server = socket.create_server((server_host, 0), family=family)
        client = socket.create_connection((client_host, server.getsockname()[1]))
    except OSError:
        pytest.skip("IPv6 is not available")
    connection, peer = server.accept()
    with server, connection:
        environ = {"REMOTE_ADDR": peer[0], "REMOTE_PORT": str(peer[1]), "SERVER_PORT": str(server.getsockname()[1])}
        with closing(client):
            assert find_peer_uid(environ) == os.geteuid()
        assert find_peer_uid(environ) is None


def request_status_as_nobody(port, path):
    """Return the HTTP status that another local user gets."""
    script = f'exec 3<>/dev/tcp/127.0.0.1/{port}; printf "GET {path} HTTP/1.0\\r\\nHost: localhost\\r\\n\\r\\n" >&3; '
    script += 'read -r line <&3; echo "$line"'
    output = subprocess.check_output(["bash", "-c", script], preexec_fn=lambda: os.setuid(NOBODY_UID), cwd="/")
    return int(output.split()[1])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")
def test_other_local_users_are_denied_the_image_and_status(stack, video_path):
    port = find_free_port()
    Process(stack, *EDGEFER, "run", "--input", video_path, "--loop", "--serve", port, port=port)
    owner = Browser(port)
    wait_until(lambda: "JFIF" in owner.open("/picture/0")[1] and owner.open("/healthz")[0] == 200)
    for path in ("/picture/0", "/", "/status", "/metrics"):
        assert (owner.open(path)[0], request_status_as_nobody(port, path)) == (200, 403)
    assert request_status_as_nobody(port, "/healthz") == 200
