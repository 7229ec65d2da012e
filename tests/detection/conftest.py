import contextlib
import itertools

import pytest

from tests.support.airflow_db import Airflow
from tests.support.watch import Watch


@pytest.fixture(scope="session")
def shared_databases(servers):
    """Loading a schema takes longer than most tests, so each is loaded once and emptied."""
    databases = {}

    def emptied(flavor, release):
        if (flavor, release) in databases:
            databases[flavor, release].reset()
        else:
            databases[flavor, release] = servers(flavor).create_database(release)
        return databases[flavor, release]

    return emptied


@pytest.fixture
def stage(shared_databases, tmp_path):
    """`stage(flavor, release, **settings)`: an empty Airflow and a watchdog that reads it."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def build(flavor="mysql-8.0", release="3.3.1", **settings):
            airflow = Airflow(shared_databases(flavor, release))
            stack.callback(airflow.tables.close)
            watch = Watch(airflow.database.reader_url, tmp_path / str(next(numbers)), **settings)
            stack.callback(watch.close)
            return airflow, watch

        yield build
