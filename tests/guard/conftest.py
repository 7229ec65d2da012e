import contextlib

import pytest

from tests.support.airflow_release import BUILDS
from tests.support.cleanups import CleanUps, with_guard
from tests.support.deferrals import Deferrals


@pytest.fixture(scope="module", params=BUILDS)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def lobby(servers):
    """An empty database, which an Airflow names until a test connects it to its own."""
    created = servers("mysql-8.0").create_database(release=None)
    yield created
    created.drop()


@pytest.fixture(scope="module")
def unguarded(release, lobby, tmp_path_factory):
    with CleanUps(release, tmp_path_factory.mktemp("unguarded"), lobby) as airflow:
        yield airflow


@pytest.fixture(scope="module")
def guarded(release, lobby, tmp_path_factory):
    with CleanUps(release, with_guard(tmp_path_factory.mktemp("guarded")), lobby) as airflow:
        assert airflow.start_job() == ["triggerer", "scheduler"][: 2 if release >= "3.1" else 1]
        assert len(airflow.guard_log()) == 1
        yield airflow


@pytest.fixture
def site(database, release):
    """`site(flavor)`: tasks and triggers in a new database with the release's schema."""
    with contextlib.ExitStack() as stack:

        def create(flavor="mysql-8.0"):
            deferrals = Deferrals(database(flavor, BUILDS[release].schema))
            return stack.enter_context(contextlib.closing(deferrals))

        yield create
