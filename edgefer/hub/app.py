"""Assembling and running a hub: message ingestion, periodic tasks and the web server."""

from __future__ import annotations

import logging
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Callable, Iterator

import flask
import sqlalchemy as sa

from edgefer.hub.accounts import Accounts
from edgefer.hub.auth import NO_USERS_MESSAGE, register_auth
from edgefer.hub.config import HubConfig
from edgefer.hub.db.connection import use_database
from edgefer.hub.db.retention import delete_expired_rows
from edgefer.hub.db.secrets import get_or_create_secret
from edgefer.hub.escalation import Escalator
from edgefer.hub.ingest import MessageIngestor
from edgefer.hub.periodic_tasks import ErrorLogger, PeriodicTasks, RobotMonitor
from edgefer.hub.views import register_views
from edgefer.messaging.webhook import WebhookClient
from edgefer.utils.urls import split_url
from edgefer.web.server import create_app, serve_app

logger = logging.getLogger(__name__)

WEB_THREAD_COUNT = 64  # Each open page occupies one thread with its long poll.
TASK_INTERVAL_S = 0.5
RETENTION_INTERVAL_S = 5.0


def _create_web_app(config: HubConfig, database: sa.Engine, get_errors: Callable[[], list[str]]) -> flask.Flask:
    allowed_hostnames = []
    is_behind_tls = False
    if config.public_url:
        public_url = split_url(config.public_url, ("https", "http"))
        allowed_hostnames.append(public_url.hostname or "")
        is_behind_tls = public_url.scheme == "https"
    app = create_app(config.host, allowed_hostnames)
    register_auth(app, Accounts(database), get_or_create_secret(database, "cookies"), is_behind_tls)
    register_views(app, database, get_errors, config.remind_after_s)
    return app


def _collect_errors(ingestor: MessageIngestor, escalator: Escalator | None, tasks: PeriodicTasks) -> list[str]:
    """Return the current errors, which every page displays."""
    errors = []
    if ingest_error := ingestor.get_error():
        errors.append(f"New alerts cannot reach this page. {ingest_error}")
    errors += ingestor.get_gap_errors()
    if escalator:
        errors += escalator.get_errors()
    return errors + tasks.get_errors()


@contextmanager
def run_hub(config: HubConfig) -> Iterator[None]:
    """Run a hub on background threads until the `with` block exits.

    Raise `InputError` for an unusable database, URL or credential file, and `OutputError` if the port cannot be bound.
    An unreachable broker raises nothing: the hub reports it on every page, and reconnects.
    """
    with ExitStack() as stack:
        database = stack.enter_context(use_database(config.database_address))
        # The default name is per database, so that a test hub cannot take over this hub's queue at the broker.
        hub_name = config.share_as or get_or_create_secret(database, "client")[:12]
        ingestor = MessageIngestor(database, config.broker, hub_name, is_shared=config.share_as is not None)
        escalator = None
        if config.webhook_url:
            webhook = WebhookClient(config.webhook_url)
            escalator = Escalator(database, webhook, config.escalate_after_s, config.remind_after_s)
            stack.callback(escalator.close)
        tasks = PeriodicTasks()
        get_errors = partial(_collect_errors, ingestor, escalator, tasks)

        app = _create_web_app(config, database, get_errors)
        stack.enter_context(serve_app(app, config.host, config.port, WEB_THREAD_COUNT))
        stack.enter_context(closing(ingestor)).start()
        stack.callback(tasks.close)
        tasks.start_task("Logging", ErrorLogger(get_errors).log_new_errors, TASK_INTERVAL_S)
        tasks.start_task("Checking robots", RobotMonitor(database, ingestor).check_robots, TASK_INTERVAL_S)
        delete_history = partial(delete_expired_rows, database, config.keep_days)
        tasks.start_task("Deleting old history", delete_history, RETENTION_INTERVAL_S)
        if escalator:
            tasks.start_task("Escalation", escalator.submit_due_escalations, TASK_INTERVAL_S)

        logger.info("The ward board is at http://%s:%s/", config.host, config.port)
        if not Accounts(database).has_users():
            logger.warning(NO_USERS_MESSAGE)
        yield
