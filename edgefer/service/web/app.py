"""The routes of the opt-in live page."""

from __future__ import annotations

import hmac
import os
from typing import Any

import cv2
import flask
import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from edgefer.errors import InputError
from edgefer.messaging.schema import DISPLAY_NAMES
from edgefer.pipeline.sinks.drawing import annotate_image
from edgefer.service.config import Serve
from edgefer.service.supervisor import Supervisor
from edgefer.service.web.metrics import MetricsCollector
from edgefer.service.web.view import LiveView
from edgefer.utils.files import read_secret
from edgefer.utils.urls import is_loopback, parse_listen_address
from edgefer.web.peers import find_peer_uid
from edgefer.web.rendering import render_page
from edgefer.web.server import create_app

MAX_IMAGE_WIDTH = 960
MIN_TOKEN_LENGTH = 16
UNHEALTHY_STATES = ("starting", "camera_down", "camera_blind")


def read_token(settings: Serve) -> str | None:
    """Return the page's token, or None. Raise `InputError` if it is too short, or missing for a non-loopback host."""
    host, _ = parse_listen_address(settings.address or "")
    token = read_secret(settings.token_file) if settings.token_file else None
    if (token or not is_loopback(host)) and len(token or "") < MIN_TOKEN_LENGTH:
        raise InputError(
            f"The page on {host} needs a token of at least {MIN_TOKEN_LENGTH} characters. Set --token-file."
        )
    return token


def create_live_app(settings: Serve, supervisor: Supervisor, views: list[LiveView]) -> flask.Flask:
    """Return the WSGI application of the page. `views` has one entry for each of the supervisor's cameras."""
    host, _ = parse_listen_address(settings.address or "")
    app = create_app(host)
    token = read_token(settings)
    registry = CollectorRegistry()
    registry.register(MetricsCollector(supervisor, views))
    ProcessCollector(registry=registry)

    @app.before_request
    def authorize_request() -> Any:
        request = flask.request
        if request.path == "/healthz":
            return None
        if token is None:
            if find_peer_uid(request.environ) != os.geteuid():
                flask.abort(403, "Only the user who runs edgefer may open this page. For others, set --token-file.")
            return None
        bearer = request.authorization.token if request.authorization else None
        supplied_token = request.args.get("token") or bearer or request.cookies.get("edgefer_token") or ""
        if not hmac.compare_digest(supplied_token.encode(), token.encode()):
            flask.abort(401, "Open /?token=TOKEN once, or send the token as a bearer.")
        if request.path == "/" and "token" in request.args:  # Remove the token from the address bar.
            response = flask.redirect("/")
            response.set_cookie("edgefer_token", token, httponly=True, samesite="Lax")
            return response
        return None

    @app.get("/")
    def get_page() -> str:
        return render_page("live.html", status=supervisor.status, views=views, display_names=DISPLAY_NAMES)

    @app.get("/picture/<int:camera_index>")
    def get_image(camera_index: int) -> flask.Response:
        newest = views[camera_index].get_newest_frame() if camera_index < len(views) else None
        if newest is None:
            return flask.Response(status=204)
        pixels = annotate_image(newest.frame.image, newest.faces)
        if (scale := MAX_IMAGE_WIDTH / pixels.shape[1]) < 1:
            pixels = cv2.resize(pixels, None, fx=scale, fy=scale)
        return flask.Response(cv2.imencode(".jpg", pixels)[1].tobytes(), mimetype="image/jpeg")

    @app.get("/healthz")
    def get_health() -> tuple[str, int]:
        cameras = supervisor.status.cameras
        is_watching = cameras and not any(camera.state in UNHEALTHY_STATES for camera in cameras)
        if not is_watching:
            return "not watching\n", 503
        return ("not delivering\n", 503) if supervisor.delivery_errors else ("ok\n", 200)

    @app.get("/status")
    def get_status() -> flask.Response:
        return flask.Response(msgspec.json.encode(supervisor.status), mimetype="application/json")

    @app.get("/metrics")
    def get_metrics() -> flask.Response:
        return flask.Response(generate_latest(registry), content_type=CONTENT_TYPE_LATEST)

    return app
