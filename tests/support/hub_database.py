"""Writing to and reading from a hub's database directly, without a broker."""

import json
import lzma
import time
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from edgefer.hub.db import schema
from edgefer.hub.db.messages import store_messages
from edgefer.messaging.mqtt import IncomingMessage
from support.helpers import CHECKOUT
from support.servers import build_alert, build_status


class RobotMessage(NamedTuple):
    subject: str
    body: dict


def build_alert_message(alert_id, ago_s=0, **fields):
    return RobotMessage("alerts", build_alert("r", alert_id, ago_s, **fields))


def build_status_message(*alert_kinds, bed="4", **fields):
    """Return a status with the current time, whose camera lists `alert_kinds`."""
    body = {**build_status("r", bed), "at": build_alert("r", 0)["at"], **fields}
    body["cameras"][0]["alerts"] = list(alert_kinds)
    return RobotMessage("status", body)


def ingest_messages(database, *messages, retained=False, ago_s=0):
    """Store each of `messages` as a batch that was received `ago_s` ago. Return the last one's cursor comparisons."""
    with database.begin() as connection:
        for subject, body in messages:
            incoming = IncomingMessage(
                topic=f"edgefer/{body['robot']}/{subject}",
                payload=json.dumps(body).encode(),
                retained=retained,
                received_at=time.time() - ago_s,
            )
            comparisons = store_messages(connection, [incoming])
    return comparisons


def load_rows(database, table=schema.alerts):
    """Return every row of `table`, in primary key order."""
    with database.connect() as connection:
        return connection.execute(sa.select(table).order_by(*table.primary_key)).all()


def update_alerts(database, alert_id=None, **values):
    """Set `values` on the alert `alert_id`, or on every alert."""
    update = schema.alerts.update().values(**values)
    if alert_id is not None:
        update = update.where(schema.alerts.c.alert_id == alert_id)
    with database.begin() as connection:
        connection.execute(update)


def write_version_1_database(path):
    Path(path).write_bytes(lzma.decompress((CHECKOUT / "tests/stored/v1/hub.sqlite.xz").read_bytes()))
