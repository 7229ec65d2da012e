from types import SimpleNamespace

import pytest

from tests.web.scene import build_scene


@pytest.fixture(scope="package")
def scene(servers, tmp_path_factory):
    """Not to be changed: copy `directory` first."""
    database, directory = servers("sqlite").create_database(), tmp_path_factory.mktemp("scene")
    incidents = build_scene(database, directory)
    yield SimpleNamespace(url=database.reader_url, directory=directory, all=incidents, **incidents)
    database.drop()
