"""Fixtures that give tests real database servers and empty Airflow schemas."""

import contextlib

import pytest

from tests.support.servers import start_server

# These install and run Airflow itself: `make e2e`.
collect_ignore = ["e2e"]


@pytest.fixture(scope="session")
def servers():
    """`servers(flavor)`: the session's one server of that flavor, started on first use."""
    running = {}
    with contextlib.ExitStack() as stack:

        def server_of(flavor):
            if flavor not in running:
                running[flavor] = stack.enter_context(start_server(flavor))
            return running[flavor]

        yield server_of


@pytest.fixture
def database(servers):
    """`database(flavor, release)`: a new, empty Airflow database, dropped after the test."""
    with contextlib.ExitStack() as stack:

        def create(flavor="mysql-8.0", release="3.3.1"):
            created = servers(flavor).create_database(release)
            stack.callback(created.drop)
            return created

        yield create


@pytest.fixture
def mysql_db(database):
    return database("mysql-8.0", "3.3.1")
