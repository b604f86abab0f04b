"""The Flask application factory and the HTTP server that the robot's live page and the hub share."""

from __future__ import annotations

import logging
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, Iterator, Sequence
from urllib.parse import urlsplit

import flask
from waitress import wasyncore
from waitress.server import create_server

from edgefer.errors import OutputError
from edgefer.utils.concurrency import BackgroundLoop
from edgefer.utils.urls import is_loopback

MAX_REQUEST_BYTES = 64_000
MAX_CONNECTIONS = 500
POLL_TIMEOUT_S = 0.2
SHUTDOWN_TIMEOUT_S = 2
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'unsafe-inline'; img-src 'self' data: blob:; "
    "frame-ancestors 'none'; form-action 'self'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _get_request_hostname() -> str:
    try:
        return urlsplit(f"//{flask.request.headers.get('Host', '')}").hostname or ""
    except ValueError:
        return ""


def create_app(host: str, allowed_hostnames: Sequence[str] = ()) -> flask.Flask:
    """Return a Flask application that limits request size and sets `SECURITY_HEADERS`.

    If the listening address `host` is loopback, a request gets 403 unless its Host header is loopback or one of
    `allowed_hostnames`. That prevents DNS rebinding.
    """
    app = flask.Flask(__name__, static_folder=Path(__file__).parent / "static")
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES

    @app.before_request
    def check_host_header() -> None:
        hostname = _get_request_hostname()
        if is_loopback(host) and not is_loopback(hostname) and hostname not in allowed_hostnames:
            flask.abort(HTTPStatus.FORBIDDEN, "The Host header is not allowed. Open this server as localhost.")

    @app.after_request
    def add_security_headers(response: flask.Response) -> flask.Response:
        response.headers.update(SECURITY_HEADERS)
        return response

    return app


@contextmanager
def serve_app(app: flask.Flask, host: str, port: int, thread_count: int) -> Iterator[None]:
    """Serve `app` in the background with `thread_count` request threads, and close every connection on exit.

    Raise `OutputError` if `host` and `port` cannot be bound.
    """
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns whenever a request has to wait.
    socket_map: dict[int, Any] = {}
    try:
        server = create_server(
            app,
            socket_map,
            host=host,
            port=port,
            threads=thread_count,
            max_request_body_size=MAX_REQUEST_BYTES,
            connection_limit=MAX_CONNECTIONS,
        )
    except (OSError, ValueError) as error:
        wasyncore.close_all(socket_map)
        raise OutputError(f"Cannot listen on {host}:{port}: {error}. Choose another address or port.") from None

    # `server.run()` cannot be stopped from another thread: after `server.close()` it serves on until every
    # keep-alive client disconnects, which a polling page never does. So run its event loop one iteration at a time.
    def poll_sockets() -> None:
        wasyncore.loop(timeout=POLL_TIMEOUT_S, use_poll=True, map=socket_map, count=1)

    try:
        with BackgroundLoop("web", poll_sockets):
            yield
    finally:
        server.task_dispatcher.shutdown(timeout=SHUTDOWN_TIMEOUT_S)
        wasyncore.close_all(socket_map)
