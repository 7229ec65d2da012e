"""Parameters that several folders of tests share."""

import pytest

MARIADB = pytest.param("mariadb-10.11", marks=pytest.mark.system)
