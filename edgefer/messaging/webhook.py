"""Posting JSON to a paging system."""

from __future__ import annotations

import base64
import http.client
import socket
import threading
from contextlib import closing, suppress
from urllib.parse import unquote

from edgefer.errors import DeliveryError
from edgefer.messaging.delivery_worker import UnreachableError
from edgefer.utils.urls import split_url

TIMEOUT_S = 5
RETRY_TIMEOUT_S = 30  # Longer, so that a receiver which is always slow is not sent each message indefinitely.
NETWORK_ERRORS = (OSError, UnicodeError, http.client.HTTPException)


def describe_error(error: Exception) -> str:
    """Return the cause of a network `error`, without the URL that its message may contain."""
    return str(getattr(error, "strerror", None) or type(error).__name__)


class WebhookClient:
    """Posts to `url`. Its path is often a secret, so errors name only the host. Redirects are not followed."""

    def __init__(self, url: str) -> None:
        self.url = split_url(url, ("http", "https"))
        self.sent_bytes = 0
        self.headers = {"Content-Type": "application/json"}
        if self.url.username:
            credentials = f"{unquote(self.url.username)}:{unquote(self.url.password or '')}"
            self.headers["Authorization"] = "Basic " + base64.b64encode(credentials.encode()).decode()

    def post(self, body: bytes, is_retry: bool = False) -> None:
        """Post `body`. Raise `UnreachableError` if no connection is made, and `DeliveryError` unless it gets 2xx."""
        host = self.url.hostname or ""
        connection_type = http.client.HTTPSConnection if self.url.scheme == "https" else http.client.HTTPConnection
        try:
            connection = connection_type(host, self.url.port, timeout=TIMEOUT_S)
            connection.connect()
        except NETWORK_ERRORS as error:
            raise UnreachableError(
                f"The webhook at {host} cannot be reached: {describe_error(error)}. Check its URL."
            ) from None
        with closing(connection):
            status = self._request(connection, body, RETRY_TIMEOUT_S if is_retry else TIMEOUT_S)
        if not 200 <= status < 300:
            raise DeliveryError(f"The webhook at {host} answers {status}. Check its URL and its log.")

    def _request(self, connection: http.client.HTTPConnection, body: bytes, timeout_s: float) -> int:
        """Return the HTTP status. `timeout_s` bounds the whole exchange; a socket timeout bounds only one read."""
        connected_socket = connection.sock
        timed_out = threading.Event()

        def abort_request() -> None:
            timed_out.set()
            with suppress(OSError):
                connected_socket.shutdown(socket.SHUT_RDWR)

        connected_socket.settimeout(None)
        timer = threading.Timer(timeout_s, abort_request)
        timer.daemon = True
        timer.start()
        self.sent_bytes += len(body)
        try:
            target = (self.url.path or "/") + (self.url.query and f"?{self.url.query}")
            connection.request("POST", target, body, self.headers)
            return connection.getresponse().status
        except NETWORK_ERRORS as error:
            cause = f"within {timeout_s} s" if timed_out.is_set() else f"({describe_error(error)})"
            raise DeliveryError(f"The webhook at {self.url.hostname} did not answer {cause}. Check its log.") from None
        finally:
            timer.cancel()
