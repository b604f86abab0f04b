"""Authentication and CSRF protection. Every endpoint except `PUBLIC_ENDPOINTS` requires a session."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

import flask
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import CSRFProtect, generate_csrf

from edgefer.hub.accounts import ATTEMPT_WINDOW_S, Accounts, TooManyAttemptsError
from edgefer.web.rendering import render_page

PUBLIC_ENDPOINTS = ("sign_in", "get_health", "static")
NO_USERS_MESSAGE = "There is no account yet. Create one on the hub's machine: edgefer hub --db DATABASE --add-user NAME"


def render_session_page(template_name: str, **context: Any) -> str:
    """Render a template with the request's `user`, `has_session` and `csrf_token` added to `context`.

    `has_session` stays true after the session expires, so that the page plays its alarm.
    """
    return render_page(
        template_name,
        user=flask.g.get("user"),
        has_session="token" in flask.session,
        csrf_token=generate_csrf(),
        **context,
    )


def _render_sign_in_page(message: str = "", status: HTTPStatus = HTTPStatus.OK) -> ResponseReturnValue:
    return render_session_page("hub/sign_in.html", message=message), status


def register_auth(app: flask.Flask, accounts: Accounts, secret_key: str, is_behind_tls: bool) -> None:
    """Add the session check, /sign-in and /sign-out to `app`.

    `secret_key` signs the session cookie, which is marked Secure if `is_behind_tls`.
    """
    app.secret_key = secret_key
    app.config.update(
        SESSION_COOKIE_NAME="edgefer_hub",
        SESSION_COOKIE_SAMESITE="Lax",
        SESSION_COOKIE_SECURE=is_behind_tls,
        WTF_CSRF_TIME_LIMIT=None,
    )

    @app.before_request
    def require_user() -> ResponseReturnValue | None:
        if flask.request.endpoint in PUBLIC_ENDPOINTS:
            return None
        flask.g.user = accounts.authenticate_token(flask.session.get("token", ""))
        if flask.g.user:
            return None
        if flask.request.path.startswith("/api/"):
            return {"error": "Sign in first."}, HTTPStatus.UNAUTHORIZED
        return flask.redirect("/sign-in")

    CSRFProtect(app)

    @app.route("/sign-in", methods=["GET", "POST"])
    def sign_in() -> ResponseReturnValue:
        request = flask.request
        if not accounts.has_users():
            return _render_sign_in_page(NO_USERS_MESSAGE)
        if request.method != "POST":
            return _render_sign_in_page()
        try:
            token = accounts.sign_in(request.form["name"], request.form["password"], request.remote_addr or "")
        except TooManyAttemptsError:
            message = f"Too many attempts. Try again in {ATTEMPT_WINDOW_S // 60} minutes."
            return _render_sign_in_page(message, HTTPStatus.TOO_MANY_REQUESTS)
        if token is None:
            return _render_sign_in_page("That name or password is wrong.", HTTPStatus.UNAUTHORIZED)
        flask.session.clear()
        flask.session["token"] = token
        return flask.redirect("/", HTTPStatus.SEE_OTHER)

    @app.post("/sign-out")
    def sign_out() -> ResponseReturnValue:
        accounts.sign_out(flask.session.pop("token"))
        return flask.redirect("/sign-in", HTTPStatus.SEE_OTHER)
