import contextlib

import pytest

from tests.support.airflow_db import Airflow
from tests.support.daemon import Daemon
from tests.support.servers import start_server


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def airflow_on(database, cleanup):
    def build(flavor="mysql-8.0", release="3.3.1", options=None):
        """With `options` it gets a server of its own, which the test may break."""
        if options is None:
            airflow = Airflow(database(flavor, release))
        else:
            server = cleanup.enter_context(start_server(flavor, options))
            airflow = Airflow(server.create_database(release))
        cleanup.callback(airflow.tables.close)
        return airflow

    return build


@pytest.fixture
def airflow(airflow_on):
    return airflow_on()


@pytest.fixture
def start(airflow_on, cleanup, tmp_path):
    """`start(airflow or URL, settings)`: the daemon, on a read-only account."""

    def build(target, settings=(), **variables):
        url = target.database.reader_url if isinstance(target, Airflow) else target
        daemon = Daemon(url, tmp_path / "state", settings, **variables)
        cleanup.callback(lambda: print(*daemon.lines[-15:], daemon.stderr))
        cleanup.callback(daemon.kill)
        return daemon

    return build
