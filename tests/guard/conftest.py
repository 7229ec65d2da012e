import contextlib
from pathlib import Path

import pytest

from tests.support.airflow_release import BUILDS
from tests.support.cleanups import PROCESSES, CleanUps, with_guard
from tests.support.deferrals import Deferrals


def pytest_collection_modifyitems(items):
    """Starting an Airflow takes seconds, so each file takes one release after the other."""

    def file_and_release(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return item.path, parameters.get("release", "")

    places = [n for n, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    in_order = sorted((items[place] for place in places), key=file_and_release)
    for place, item in zip(places, in_order, strict=True):
        items[place] = item


@pytest.fixture(scope="module")
def lobby(servers):
    """An empty database, which an Airflow names until a test connects it to its own."""
    created = servers("mysql-8.0").create_database(release=None)
    yield created
    created.drop()


@pytest.fixture(scope="module")
def airflows(lobby, tmp_path_factory):
    """`airflows(release, is_guarded)`: a process that lasts until another release is asked for."""
    running = {}
    with contextlib.ExitStack() as stack:

        def airflow_of(release, is_guarded):
            if any(other != release for other, _ in running):
                running.clear()
                stack.close()
            if (release, is_guarded) not in running:
                airflow = CleanUps(release, with_guard(tmp_path_factory.mktemp("home")), lobby)
                running[release, is_guarded] = stack.enter_context(airflow)
                if is_guarded:
                    assert airflow.start_job() == list(PROCESSES[: 2 if release >= "3.1" else 1])
            running[release, is_guarded].guard_log()
            return running[release, is_guarded]

        yield airflow_of


@pytest.fixture
def unguarded(airflows, release):
    return airflows(release, False)


@pytest.fixture
def guarded(airflows, release):
    return airflows(release, True)


@pytest.fixture
def site(database, release):
    """`site(flavor)`: tasks and triggers in a new database with the release's schema."""
    with contextlib.ExitStack() as stack:

        def create(flavor="mysql-8.0"):
            deferrals = Deferrals(database(flavor, BUILDS[release].schema))
            return stack.enter_context(contextlib.closing(deferrals))

        yield create
