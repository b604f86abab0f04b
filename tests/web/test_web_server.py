"""The shared HTTP server's lifecycle and Host check."""

import http.client
import socket
from contextlib import closing

import pytest

pytest.importorskip("flask")
pytest.importorskip("waitress")

from edgefer.errors import OutputError
from edgefer.web.server import create_app, serve_app
from support.servers import find_free_port, is_listening

LOOPBACK = "127.0.0.1"


def test_shutdown_closes_the_listener_and_keep_alive_connections():
    app = create_app(LOOPBACK)
    app.add_url_rule("/", "index", lambda: "body")
    port = find_free_port()
    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=30)) as connection:
        with serve_app(app, LOOPBACK, port, thread_count=1):
            connection.request("GET", "/")
            assert connection.getresponse().read() == b"body"
        assert connection.sock.recv(1) == b""
    assert not is_listening(port)


def test_port_in_use_raises_output_error():
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
        server = serve_app(create_app(LOOPBACK), LOOPBACK, port, thread_count=1)
        with pytest.raises(OutputError, match=f"Cannot listen on {LOOPBACK}:{port}"), server:
            pass


@pytest.mark.parametrize(
    ("host", "expected_status"), [("localhost", 200), ("ward.example", 200), ("other.example", 403)]
)
def test_loopback_server_accepts_only_allowed_host_headers(host, expected_status):
    app = create_app(LOOPBACK, allowed_hostnames=["ward.example"])
    app.add_url_rule("/", "index", lambda: "body")
    assert app.test_client().get("/", headers={"Host": host}).status_code == expected_status
