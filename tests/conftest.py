"""Fixtures that the tests of several packages share.

Two of them import late, so that tests/released runs whatever becomes of the source's modules.
"""

import contextlib
import itertools
import shutil
import ssl
from types import SimpleNamespace

import pytest

from tests.support.airflow_db import Airflow
from tests.support.daemon import ForkedDaemon, in_process
from tests.support.servers import Servers, start_server

# These run Airflow itself, or containers: `make e2e` and `make test-pod`.
collect_ignore = ["e2e", "pod"]


@pytest.fixture(scope="session", autouse=True)
def _no_public_authorities():
    """As `environment()` does for a daemon: PyMySQL would read them all for each connection."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ssl.SSLContext, "load_default_certs", lambda *_: None)
        yield


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def servers():
    with contextlib.ExitStack() as stack:
        yield Servers(stack)


@pytest.fixture(autouse=True)
def _rest_after_the_test(servers):
    yield
    servers.pause_the_rarely_used()


@pytest.fixture
def database(servers, usual_flavor, cleanup):
    """`database(flavor, release)`: an empty Airflow database for this test alone."""

    def create(flavor=usual_flavor, release="3.3.1"):
        return cleanup.enter_context(servers(flavor).lend_database(release))

    return create


@pytest.fixture
def mysql_db(database):
    return database("mysql-8.0", "3.3.1")


@pytest.fixture
def airflow_on(database, usual_flavor, cleanup):
    def build(flavor=usual_flavor, release="3.3.1", options=None):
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
def start(cleanup, tmp_path):
    """`start(airflow or URL, settings)`: the daemon, on a read-only account."""

    def build(target, settings=(), kind=ForkedDaemon, **variables):
        url = target.database.reader_url if isinstance(target, Airflow) else target
        daemon = kind(url, tmp_path / "state", settings, **variables)
        cleanup.callback(lambda: print(*daemon.lines[-15:], daemon.stderr))
        return cleanup.enter_context(daemon)

    return build


@pytest.fixture(scope="session")
def shared_databases(servers):
    """For tests that change only rows. Emptying a database is the quickest way to a new one."""
    databases = {}

    def emptied(flavor, release):
        server = servers(flavor)
        if (flavor, release) in databases:
            databases[flavor, release].reset()
        else:
            databases[flavor, release] = server.create_database(release)
        return databases[flavor, release]

    return emptied


@pytest.fixture
def watch_of(cleanup, tmp_path):
    """`watch_of(url, **settings)`: a watchdog that the test polls itself."""
    from tests.support.watch import Watch

    numbers = itertools.count()

    def build(url, **settings):
        watch = Watch(url, tmp_path / str(next(numbers)), **settings)
        cleanup.callback(watch.close)
        return watch

    return build


@pytest.fixture
def stage(shared_databases, usual_flavor, cleanup, watch_of):
    """`stage(flavor, release, **settings)`: an empty Airflow and a watchdog that reads it."""

    def build(flavor=usual_flavor, release="3.3.1", **settings):
        airflow = Airflow(shared_databases(flavor, release))
        cleanup.callback(airflow.tables.close)
        return airflow, watch_of(airflow.database.reader_url, **settings)

    return build


@pytest.fixture(scope="session")
def scene(servers, tmp_path_factory):
    """Stored incidents of every kind. A test that changes them takes `scene_copy`."""
    from tests.support.scene import build_scene

    database, directory = servers("sqlite").create_database(), tmp_path_factory.mktemp("scene")
    incidents = build_scene(database, directory)
    return SimpleNamespace(url=database.reader_url, directory=directory, all=incidents, **incidents)


@pytest.fixture
def scene_copy(scene, tmp_path):
    return shutil.copytree(scene.directory, tmp_path / "state")


@pytest.fixture
def incidents(scene_copy):
    """`incidents(*arguments)`: that command, on a copy of the scene."""

    def run(*arguments, exit_code=0):
        result = in_process("incidents", *arguments, "--state-dir", scene_copy)
        assert result.exit_code == exit_code, result.output
        return result

    return run
