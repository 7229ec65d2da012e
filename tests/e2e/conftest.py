"""Each module gets an Airflow of its own with the module's DAG_FILES, and a watchdog on it."""

import contextlib

import pytest

from tests.e2e.stack import Stack
from tests.e2e.watcher import Watcher
from tests.support.servers import start_server

RELEASE = "3.3.1"


def pytest_collection_modifyitems(items):
    """One parametrized fixture keeps a release's tests together, though not all apply to it."""
    items[:] = [
        item
        for item in items
        if all(
            mark.kwargs["where"](**item.callspec.params) for mark in item.iter_markers("applies")
        )
    ]


@pytest.fixture(scope="module")
def airflow(request, tmp_path_factory):
    with start_server("mysql-8.0") as server:
        database = server.create_database(release=None)
        server.administer(f"REVOKE SELECT ON performance_schema.* FROM {database.reader}")
        home = tmp_path_factory.mktemp("airflow")
        with Stack(RELEASE, home, database, request.module.DAG_FILES) as stack:
            yield stack


@pytest.fixture(scope="module")
def watchdog(request, airflow):
    with contextlib.closing(Watcher(airflow, request.module.POLL_INTERVAL)) as watcher:
        watcher.catch_up()
        yield watcher
