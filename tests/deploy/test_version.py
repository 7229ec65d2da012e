"""Every part has the package's version, so that a cluster pulls a new image for a new release."""

import re
import shutil

import pytest

from scripts import version
from tests.support.programs import CHECKOUT
from ti_watchdog import __version__

PLACES = ("Dockerfile", "README.md", "docs/*.md", "guard/*.*", "deploy/**/*.*ml", "deploy/**/*.txt")
# ti-watchdog:1.2.3, ti-guard 1.2.3, __version__ = "1.2.3", appVersion: "1.2.3", version: 1.2.3
COPY = re.compile(
    r'(?:ti-(?:watchdog|guard)[: ]|__version__ = "|^appVersion: "|^version: )(\d+\.[\w.]*\w)',
    re.MULTILINE,
)


def copies(checkout):
    """Found without the script's own list, so that a copy which it misses shows."""
    paths = (path for place in PLACES for path in checkout.glob(place) if path.is_file())
    found = {str(path.relative_to(checkout)): COPY.findall(path.read_text()) for path in paths}
    return {name: set(versions) for name, versions in found.items() if versions}


@pytest.fixture
def checkout(tmp_path):
    for name in copies(CHECKOUT):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, tmp_path / name)
    return tmp_path


def test_every_copy_is_the_packages_version():
    found = copies(CHECKOUT)

    assert found.keys() >= {name for name, _ in version.COPIES}
    assert found == {name: {__version__} for name in found}, "run: make version"


def test_the_changelog_begins_with_this_version():
    headings = re.findall("^## (.*)", (CHECKOUT / "CHANGELOG.md").read_text(), re.MULTILINE)

    assert headings[0] == __version__


def test_the_script_reaches_every_copy_and_changes_nothing_else(checkout):
    version.write("98.76.5", checkout)

    missed = [name for name, found in copies(checkout).items() if found != {"98.76.5"}]
    assert missed == ["deploy/guard/values.yaml"]  # `make version` then generates it.
    version.write(__version__, checkout)
    for name in copies(CHECKOUT):
        assert (checkout / name).read_text() == (CHECKOUT / name).read_text()


def test_the_script_names_a_file_that_has_lost_its_copy(checkout):
    (checkout / "deploy/sidecar/values.yaml").write_text("image: ti-watchdog:latest\n")

    with pytest.raises(SystemExit, match=r"deploy/sidecar/values\.yaml has no version"):
        version.write(__version__, checkout)
