"""Which tests `--fast` runs, and in what order the workers take the tests."""

import gc

import pytest

from tests.support import programs
from tests.support.servers import RARELY_USED

SLOW_FIXTURES = {"mysql_db", "lobby", "collider_on", "oldest"}


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="no server, no download and no Airflow")


def pytest_configure(config):
    programs.are_forbidden = config.getoption("fast")


@pytest.fixture(scope="session")
def usual_flavor(pytestconfig):
    """The database of a test that names none."""
    return "sqlite" if pytestconfig.getoption("fast") else "mysql-8.0"


# Before xdist reads the groups.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("fast"):
        config.hook.pytest_deselected(items=[item for item in items if _is_slow(item)])
        items[:] = [item for item in items if not _is_slow(item)]
    for item in items:
        if group := _group(item):
            item.add_marker(pytest.mark.xdist_group(group))
    # Groups take longest, so they start first.
    items.sort(key=lambda item: (not _group(item), _group(item)))


def pytest_collection_finish():
    """Else each full garbage collection walks every module and test again."""
    gc.freeze()


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_slow(item):
    return (
        any(map(item.get_closest_marker, ("slow", "full_size", "system")))
        or _parameters(item).get("flavor", "sqlite") != "sqlite"
        or not SLOW_FIXTURES.isdisjoint(item.fixturenames)
    )


def _group(item):
    """Tests that share something which is costly to start stay on one worker."""
    parameters = _parameters(item)
    if "airflows" in item.fixturenames:
        return f"airflow-{parameters.get('release', '3.3.1')}"
    if parameters.get("flavor") in RARELY_USED:
        return parameters["flavor"]
    # A module's own fixtures may also carry one story through its tests.
    definitions = item._fixtureinfo.name2fixturedefs.values()
    if any(each[-1].scope == "module" for each in definitions):
        return item.path.stem
    return ""
