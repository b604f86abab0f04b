"""Administering users and robots. `address` is an SQLite path or a PostgreSQL URL, and the hub may be running."""

from __future__ import annotations

from edgefer.errors import InputError
from edgefer.hub.accounts import Accounts
from edgefer.hub.db.connection import use_database
from edgefer.hub.db.robots import delete_robot


def add_user(address: str, name: str, password: str) -> None:
    """Create the account `name`, or change its password. Raise `InputError` for an invalid `name` or `password`."""
    with use_database(address) as database:
        Accounts(database).set_password(name, password)


def remove_user(address: str, name: str) -> None:
    """Delete the account `name` and its sessions. Raise `InputError` if it does not exist."""
    with use_database(address) as database:
        if not Accounts(database).delete_user(name):
            raise InputError(f"The database has no user '{name}'. Check the name and --db.")


def remove_robot(address: str, name: str) -> None:
    """Remove the robot `name` from the dashboard, and clear its alerts. Raise `InputError` if it does not exist."""
    with use_database(address) as database, database.begin() as connection:
        if not delete_robot(connection, name):
            raise InputError(f"The database has no robot '{name}'. Check the name and --db.")
