"""The script that shows the scheduler's fault to someone who has only MySQL."""

import os

import pytest

from tests.support.processes import attempt
from tests.support.programs import CHECKOUT, conda_prefix
from tests.support.servers import ADMIN_PASSWORD, HOST

SCRIPT = CHECKOUT / "scripts" / "reproduce_scheduler_loss.sh"


@pytest.mark.parametrize("flavor", ["mysql-8.0", "mysql-8.4", "mysql-9"])
def test_it_loses_the_row_and_leaves_nothing_behind(servers, flavor):
    server = servers(flavor)
    client = {"MYSQL": conda_prefix("mysql-client") / "bin" / "mysql", "MYSQL_PWD": ADMIN_PASSWORD}
    arguments = ["--no-defaults", "-h", HOST, "-P", server.port, "-u", "admin"]

    done = attempt("bash", SCRIPT, *arguments, env=os.environ | client)

    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[1:] == [
        "Plan for task_instance: MATERIALIZED",
        "The task after it deferred: deferred",
        "The task after the sweep: LOST",
    ]
    with server.engine.connect() as connection:
        assert not connection.exec_driver_sql("SHOW DATABASES LIKE 'lost_row%%'").all()
