"""A temporary PostgreSQL server, as a fixture for a conftest or a test module to import."""

import itertools
import os
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def postgres(find_program):
    """Yield a function that returns the URL of a new, empty database.

    Each is a schema selected by `search_path`, because `createdb` writes hundreds of files.
    The server listens only on a Unix socket in its own directory, so parallel test processes cannot collide.
    """
    user_options = {"user": "postgres"} if os.geteuid() == 0 else {}  # PostgreSQL does not run as root.
    schema_names = (f"hub_{index}" for index in itertools.count())
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o777)

        def run_command(program, *arguments):
            command = [find_program(program), *arguments]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=directory, **user_options)

        def create_database():
            name = next(schema_names)
            run_command("psql", "-X", "-h", directory, "-U", "postgres", "-c", f"CREATE SCHEMA {name}")
            return f"postgresql://postgres@/postgres?host={directory}&options=-csearch_path%3D{name}"

        run_command("initdb", "-D", "data", "-U", "postgres", "-E", "UTF8", "--auth=trust", "--no-sync")
        server_options = f"-k {directory} -c listen_addresses= -c fsync=off"
        run_command("pg_ctl", "start", "-D", "data", "-l", "log", "-o", server_options)
        yield create_database
        run_command("pg_ctl", "stop", "-D", "data", "-m", "immediate")
