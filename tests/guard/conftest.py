import contextlib
import functools

import pytest

from tests.support.airflow_release import BUILDS
from tests.support.cleanups import PROCESSES, CleanUps, with_guard
from tests.support.deferrals import Deferrals


class Processes:
    """One release, imported once. The guard is in its plugins folder, and not yet loaded."""

    def __init__(self, release, home, lobby, stack):
        self._release = release
        self._stack = stack
        self.imported = stack.enter_context(CleanUps(release, with_guard(home), lobby))

    @functools.cached_property
    def unguarded(self):
        return self._stack.enter_context(self.imported.fork())

    @functools.cached_property
    def guarded(self):
        airflow = self._stack.enter_context(self.imported.fork())
        assert airflow.start_job() == list(PROCESSES[: 2 if self._release >= "3.1" else 1])
        return airflow


@pytest.fixture(scope="session")
def lobby(servers):
    """An empty database, which an Airflow names until a test connects it to its own."""
    return servers("mysql-8.0").create_database(release=None)


@pytest.fixture(scope="session")
def airflows(lobby, tmp_path_factory):
    """`airflows(release)`: processes that last until another release is asked for."""
    with contextlib.ExitStack() as stack:

        @functools.lru_cache(maxsize=1)
        def processes_of(release):
            stack.close()
            return Processes(release, tmp_path_factory.mktemp("home"), lobby, stack)

        yield processes_of


@pytest.fixture
def unguarded(airflows, release):
    airflow = airflows(release).unguarded
    yield airflow
    assert not airflow.evaluate("result = 'airflow_ti_guard' in sys.modules")


@pytest.fixture
def guarded(airflows, release):
    airflow = airflows(release).guarded
    airflow.guard_log()
    return airflow


@pytest.fixture
def site(database, release):
    """`site(flavor)`: tasks and triggers in a new database with the release's schema."""
    with contextlib.ExitStack() as stack:

        def create(flavor="mysql-8.0"):
            deferrals = Deferrals(database(flavor, BUILDS[release].schema))
            return stack.enter_context(contextlib.closing(deferrals))

        yield create
