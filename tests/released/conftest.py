import pytest

from tests.released.pinned import RELEASES, RICHEST, SITES, Site


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def pinned(request):
    return request.param


@pytest.fixture
def bring_back(database, tmp_path):
    def build(folder):
        airflow = database("sqlite", folder.name.removeprefix("airflow-"))
        return Site(folder, airflow, tmp_path / "state")

    return build


@pytest.fixture(params=SITES, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def site(request, bring_back):
    """Airflow's rows. The state directory is still empty."""
    return bring_back(request.param)


@pytest.fixture
def richest_site(pinned, bring_back):
    """With its state directory."""
    site = bring_back(pinned / f"airflow-{RICHEST}")
    site.restore_state()
    return site
