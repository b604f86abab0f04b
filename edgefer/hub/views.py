"""The hub's HTTP routes: pages, the fragments that they poll, and the JSON API."""

from __future__ import annotations

import logging
import time
from contextlib import suppress
from datetime import date, timedelta
from http import HTTPStatus
from typing import Any, Callable

import flask
import sqlalchemy as sa
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from edgefer.hub.auth import render_session_page
from edgefer.hub.db import dashboard, history
from edgefer.hub.db.alerts import load_newest_alerts, serialize_alert
from edgefer.hub.db.connection import get_error_cause
from edgefer.hub.db.rejections import count_rejections, load_rejections
from edgefer.messaging.schema import DISPLAY_NAMES

logger = logging.getLogger(__name__)

LONG_POLL_TIMEOUT_S = 2.0
DATABASE_POLL_INTERVAL_S = 0.04
MAX_DAY_COUNT = 366
VALID_YEARS = range(1972, 3000)  # The longest period then has positive timestamps.
API_PAGE_SIZE = 1000
MAX_ALERT_NUMBER = 2**31 - 1  # PostgreSQL's INTEGER.
MAX_LISTED_REJECTIONS = 20
PLAIN_TEXT_ERROR_PATHS = ("/api/", "/healthz")


def _parse_period() -> history.Period:
    """Return the period in the query parameters `day` (the last one), `days` and `bed`, or abort with 400."""
    query = flask.request.args
    with suppress(ValueError):
        last_day = date.fromisoformat(query["day"]) if query.get("day") else history.get_current_day()
        day_count = int(query.get("days") or 1)
        # The value is ":NAME", so that an empty bed name differs from the empty value that selects all beds.
        bed_parameter = query.get("bed", "")
        if 1 <= day_count <= MAX_DAY_COUNT and last_day.year in VALID_YEARS and "\0" not in bed_parameter:
            return history.Period(
                first_day=last_day - timedelta(days=day_count - 1),
                day_count=day_count,
                bed=bed_parameter[1:] if bed_parameter else None,
            )
    flask.abort(HTTPStatus.BAD_REQUEST, f"Choose a day such as 2027-01-31, and from 1 to {MAX_DAY_COUNT} days.")


def _render_view(name: str, **context: Any) -> str:
    return render_session_page(
        f"hub/{name}.html",
        display_names=DISPLAY_NAMES,
        max_note_length=dashboard.MAX_NOTE_LENGTH,
        now=time.time(),
        **context,
    )


def _render_error(heading: str, message: str, status: int) -> ResponseReturnValue:
    """Return an error response. An HTML one runs the same script as every page, which loads its alert banner."""
    if flask.request.path.startswith(PLAIN_TEXT_ERROR_PATHS):
        return message, status
    return _render_view("error", heading=heading, message=message), status


def _handle_database_error(error: Exception) -> ResponseReturnValue:
    logger.error("A database query failed: %s", get_error_cause(error))
    message = "The hub cannot use its database. Its log says why."
    return _render_error("Database error", message, HTTPStatus.SERVICE_UNAVAILABLE)


def _handle_http_error(error: HTTPException) -> ResponseReturnValue:
    if error.code == HTTPStatus.FORBIDDEN:  # A request with a rejected Host header gets no page and no cookie.
        return error
    return _render_error(error.name, error.description or "", error.code or HTTPStatus.INTERNAL_SERVER_ERROR)


def register_views(
    app: flask.Flask, database: sa.Engine, get_errors: Callable[[], list[str]], remind_after_s: float
) -> None:
    """Add the routes and error handlers to `app`.

    Every page's banner shows `get_errors()`, and the alerts that are open or were acknowledged. An uncleared alert
    sounds again `remind_after_s` after its acknowledgement.
    """
    app.register_error_handler(sa.exc.SQLAlchemyError, _handle_database_error)
    app.register_error_handler(HTTPException, _handle_http_error)

    def render_with_banner(name: str, **context: Any) -> str:
        with database.connect() as connection:
            alert_lists = dashboard.load_alert_lists(connection, remind_after_s)
        return _render_view(name, alert_lists=alert_lists, errors=get_errors(), **context)

    def load_tiles() -> list[dashboard.Tile]:
        with database.connect() as connection:
            return dashboard.load_tiles(connection)

    def load_fleet_context() -> dict[str, Any]:
        with database.connect() as connection:
            return {
                "tiles": dashboard.load_tiles(connection),
                "rejections": load_rejections(connection, MAX_LISTED_REJECTIONS),
                "rejection_count": count_rejections(connection),
            }

    @app.get("/healthz")
    def get_health() -> str:
        with database.connect() as connection:
            load_newest_alerts(connection, MAX_ALERT_NUMBER, limit=1)  # Raises if the database is unreadable.
        return "degraded\n" if get_errors() else "ok\n"

    @app.get("/")
    def show_dashboard() -> str:
        return render_with_banner("dashboard", tiles=load_tiles())

    @app.get("/api/board/alerts")
    def poll_alerts() -> str:
        """Long-poll until the revision differs from `seen`. Polling the database also detects other hubs' changes."""
        seen_revision = flask.request.args.get("seen")
        deadline = time.monotonic() + LONG_POLL_TIMEOUT_S
        while time.monotonic() < deadline:
            with database.connect() as connection:
                if dashboard.count_alerts(connection, remind_after_s).revision != seen_revision:
                    break
            time.sleep(DATABASE_POLL_INTERVAL_S)
        return render_with_banner("updates")

    @app.get("/api/board/tiles")
    def poll_tiles() -> str:
        return _render_view("tiles", tiles=load_tiles())

    @app.get("/api/board/fleet")
    def poll_fleet() -> str:
        return _render_view("fleet", **load_fleet_context())

    @app.get("/api/alerts")
    def list_alerts() -> ResponseReturnValue:
        requested_number = flask.request.args.get("before", MAX_ALERT_NUMBER, type=int)
        before_number = min(max(requested_number, 0), MAX_ALERT_NUMBER)
        with database.connect() as connection:
            return [serialize_alert(row) for row in load_newest_alerts(connection, before_number, API_PAGE_SIZE)]

    @app.post(f"/alerts/<int(max={MAX_ALERT_NUMBER}):alert_number>/acknowledge")
    def acknowledge_alert(alert_number: int) -> ResponseReturnValue:
        note = flask.request.form.get("note", "")
        if len(note) > dashboard.MAX_NOTE_LENGTH:
            message = f"The note is over {dashboard.MAX_NOTE_LENGTH} characters. Go back, and shorten it."
            flask.abort(HTTPStatus.BAD_REQUEST, message)
        with database.begin() as connection:
            if not dashboard.acknowledge_alert(connection, alert_number, flask.g.user, note):
                flask.abort(HTTPStatus.NOT_FOUND)
        if flask.request.headers.get("Sec-Fetch-Dest") == "empty":  # Sent by fetch(), not by a form navigation.
            return "", HTTPStatus.NO_CONTENT
        return flask.redirect("/", HTTPStatus.SEE_OTHER)

    @app.get("/history")
    def show_history() -> str:
        period = _parse_period()
        with database.connect() as connection:
            context = {
                "beds": history.load_bed_names(connection),
                "statistics": history.load_alert_statistics(connection, period),
                "alerts": history.load_alerts(connection, period),
                "timeline": None if period.bed is None else history.load_timeline(connection, period),
            }
        return render_with_banner(
            "history",
            period=period,
            max_day_count=MAX_DAY_COUNT,
            query_string=flask.request.query_string.decode("latin-1"),
            **context,
        )

    @app.get("/history.csv")
    def export_history() -> flask.Response:
        headers = {"Content-Disposition": "attachment; filename=alerts.csv"}
        return flask.Response(history.generate_csv(database, _parse_period()), mimetype="text/csv", headers=headers)

    @app.get("/fleet")
    def show_fleet() -> str:
        return render_with_banner("fleet", **load_fleet_context())
