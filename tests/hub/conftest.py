import itertools

import pytest

from support.postgres import postgres  # noqa: F401


@pytest.fixture(params=["sqlite", "postgresql"])
def create_database_address(request):
    """Return a function that returns the address of a new, empty database."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgres")
    indexes = itertools.count()
    return lambda: f"hub-{next(indexes)}.sqlite"


@pytest.fixture
def database_address(create_database_address):
    return create_database_address()


@pytest.fixture
def database(database_address):
    from edgefer.hub.db.connection import use_database

    with use_database(database_address) as engine:
        yield engine
