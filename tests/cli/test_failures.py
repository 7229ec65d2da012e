"""A command that fails says why, and shows no password."""

import pytest

from tests.support.daemon import invoke
from tests.support.servers import READER_PASSWORD


@pytest.mark.parametrize("command", ["audit", "doctor"])
@pytest.mark.parametrize("flavor", ["mysql-8.0", "postgresql"])
def test_a_command_that_cannot_do_its_job_says_why_in_one_line(database, command, flavor):
    empty = database(flavor, None)
    wrong_password = empty.reader_url.replace(READER_PASSWORD, "wrong-Passw0rd")
    for url, cause in [(wrong_password, "password"), (empty.reader_url, "not an Airflow")]:
        result = invoke(command, url)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert cause in result.stderr
        assert "Passw0rd" not in result.stderr
