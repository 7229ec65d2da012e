import pytest

MARIADB = pytest.param("mariadb-10.11", marks=pytest.mark.system)


def only(*releases):
    """In place of every release."""
    return pytest.mark.parametrize("release", releases, indirect=True, scope="module")
