"""`edgefer hub --backup` and `--restore`, on SQLite and on PostgreSQL."""

import itertools
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

pytestmark = pytest.mark.workstation

pytest.importorskip("sqlalchemy")

from edgefer.hub.accounts import Accounts
from edgefer.hub.db import schema
from edgefer.hub.db.connection import use_database
from edgefer.utils.concurrency import BackgroundLoop
from support.hub_database import load_rows, write_version_1_database
from support.servers import Hub, build_alert, build_status, build_summary, wait_until


def read_table(address, table):
    with use_database(address) as database:
        return load_rows(database, table)


def test_backup_of_a_running_hub_restores_every_table_except_sessions(stack, broker, edgefer, create_database_address):
    original_address = create_database_address()
    restored_address = create_database_address()
    hub = Hub(stack, broker, db=original_address)
    robot = broker.connect_client()
    robot.send("edgefer/r/status", build_status("r"))
    robot.send("edgefer/r/summary", build_summary("r", 1))
    robot.send("edgefer/r/alerts", build_alert("r", 1, face="patient", expressions={"sad": 0.8}))
    (alert,) = wait_until(hub.browser.get_alerts)
    hub.browser.submit(f"/alerts/{alert['number']}/acknowledge", note="Türned")
    assert "1 alerts" in edgefer.assert_success("hub", "--db", original_address, "--backup", "backup.sqlite").stdout
    assert [(path.name, path.stat().st_mode & 0o777) for path in Path().glob("*backup*")] == [("backup.sqlite", 0o600)]
    hub.kill()

    edgefer.assert_success("hub", "--db", restored_address, "--restore", "backup.sqlite")
    for table in (schema.alerts, schema.summaries, schema.robots, schema.users, schema.secrets, schema.beds):
        assert read_table(restored_address, table) == read_table(original_address, table) != []
    assert read_table(restored_address, schema.sessions) == []
    hub = Hub(stack, broker, db=restored_address)
    robot.send("edgefer/r/alerts", build_alert("r", 2))
    wait_until(lambda: [row["alert_id"] for row in hub.browser.get_alerts()] == ["2", "1"])


def test_backup_is_consistent_during_concurrent_writes(stack, edgefer, database, database_address):
    indexes = itertools.count()

    def insert_bed_and_user():
        name = str(next(indexes))
        with database.begin() as connection:
            connection.execute(schema.beds.insert().values(name=name))
            connection.execute(schema.users.insert().values(name=name, password_hash=""))

    stack.enter_context(BackgroundLoop("writer", insert_bed_and_user))
    wait_until(Accounts(database).has_users)
    for _ in range(5):
        edgefer.assert_success("hub", "--db", database_address, "--backup", "backup.sqlite", "--overwrite")
        with closing(sqlite3.connect("backup.sqlite")) as backup:
            bed_names, user_names = (set(backup.execute(f"SELECT name FROM {table}")) for table in ("beds", "users"))
        assert bed_names == user_names != set()


def test_version_1_database_is_migrated_on_restore_but_not_on_backup(edgefer, database_address):
    write_version_1_database("old.sqlite")
    edgefer.assert_success("hub", "--db", "old.sqlite", "--backup", "backup.sqlite")
    with closing(sqlite3.connect("old.sqlite")) as original:
        assert "face" not in [column[1] for column in original.execute("PRAGMA table_info(alerts)")]
    content = Path("backup.sqlite").read_bytes()
    edgefer.assert_success("hub", "--db", database_address, "--restore", "backup.sqlite")
    assert Path("backup.sqlite").read_bytes() == content
    assert read_table(database_address, schema.alerts) == read_table("old.sqlite", schema.alerts) != []


def test_invalid_backup_and_restore_arguments_change_no_data(stack, edgefer):
    assert "no database" in edgefer.assert_error("hub", "--backup", "backup.sqlite")
    assert list(Path().iterdir()) == []
    database = stack.enter_context(use_database("hub.sqlite"))
    Accounts(database).set_password("first", "a long password")
    edgefer.assert_success("hub", "--backup", "backup.sqlite")
    Accounts(database).set_password("second", "a long password")
    content = Path("backup.sqlite").read_bytes()
    Path("truncated.sqlite").write_bytes(content[: len(content) // 2])
    Path("empty.sqlite").touch()
    Path("notes.txt").write_text("This is not a database.")

    assert "--overwrite" in edgefer.assert_error("hub", "--backup", "backup.sqlite")
    assert "--overwrite" in edgefer.assert_error("hub", "--restore", "backup.sqlite")
    for name in ("hub.sqlite", "hub.sqlite-wal", "missing/backup.sqlite"):
        assert name in edgefer.assert_error("hub", "--backup", name, "--overwrite")
    for name in ("hub.sqlite", "truncated.sqlite", "empty.sqlite", "notes.txt", "missing.sqlite"):
        assert name in edgefer.assert_error("hub", "--restore", name, "--overwrite")
    assert len(read_table("hub.sqlite", schema.users)) == 2
    edgefer.assert_success("hub", "--restore", "backup.sqlite", "--overwrite")
    assert [row.name for row in read_table("hub.sqlite", schema.users)] == ["first"]
