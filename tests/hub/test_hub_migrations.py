"""Opening and migrating the hub's database."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.workstation

sa = pytest.importorskip("sqlalchemy")

from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from edgefer.errors import InputError
from edgefer.hub.db import schema
from edgefer.hub.db.connection import open_database, use_database
from support.hub_database import load_rows, write_version_1_database
from support.servers import find_free_port


def test_migrations_produce_the_declared_schema(database):
    with database.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.METADATA) == []


def test_unknown_schema_revision_is_rejected(database, database_address):
    with database.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'later'")
    with pytest.raises(InputError, match="newer edgefer"):
        open_database(database_address)


def test_migration_of_version_1_postgresql_database_keeps_every_row(stack, postgres):
    write_version_1_database("v1.sqlite")
    url = postgres()
    source = stack.enter_context(use_database("v1.sqlite", revision=None))
    target = stack.enter_context(use_database(url, revision="1"))
    version_1_metadata = sa.MetaData()
    version_1_metadata.reflect(source, only=lambda name, _: name != "alembic_version")
    expected_rows = {table: load_rows(source, table) for table in version_1_metadata.sorted_tables}
    with target.begin() as connection:
        for table, rows in expected_rows.items():
            for row in rows:
                connection.execute(table.insert().values(row._asdict()))

    open_database(url).dispose()

    assert {table: load_rows(target, table) for table in expected_rows} == expected_rows
    assert [(row.note, row.face) for row in load_rows(target)] == [("Turned", None)]


def test_database_error_is_one_line_without_the_password(edgefer):
    Path("notes.txt").write_text("This text file is long enough for SQLite to check its header.")
    assert "not a database" in edgefer.assert_error("hub", "--db", "notes.txt", "--remove-user", "x")
    url = f"postgresql://hub:s3cret@127.0.0.1:{find_free_port()}/x"
    error_line = edgefer.assert_error("hub", "--db", url, "--remove-user", "x")
    assert "Cannot open the database" in error_line
    assert "s3cret" not in error_line
