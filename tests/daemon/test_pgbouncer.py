"""Behind PgBouncer, Airflow gets the very session that the watchdog has just used."""

import os

import pytest
import sqlalchemy as sa

from tests.daemon.faults import Ledger
from tests.support.processes import Process
from tests.support.programs import system_program
from tests.support.servers import READER_PASSWORD, free_port

CONFIGURATION = """
[databases]
* = host=127.0.0.1 port={server_port} user={user} password={password}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 1
"""
LEFT_BEHIND = """
SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'
   AND setting <> reset_val
UNION ALL SELECT name FROM pg_prepared_statements
"""


@pytest.mark.system
def test_it_works_in_transaction_mode_and_leaves_nothing_in_the_session(
    airflow_on, start, cleanup, tmp_path
):
    airflow = airflow_on("postgresql")
    database, port = airflow.database, free_port()
    file = tmp_path / "pgbouncer.ini"
    file.write_text(
        CONFIGURATION.format(
            server_port=database.server.port,
            port=port,
            user=database.reader,
            password=READER_PASSWORD,
        )
    )
    as_user = ["--user", "nobody"] if os.geteuid() == 0 else []
    command = [system_program("pgbouncer", "pgbouncer"), *as_user, file]
    cleanup.enter_context(Process(command, tmp_path / "pgbouncer.log"))
    url = database.reader_url.replace(f":{database.server.port}/", f":{port}/")
    ledger = Ledger(airflow)
    daemon = start(url)
    daemon.settle()
    ledger.lose()
    ledger.check(daemon)

    engine = sa.create_engine(url)
    cleanup.callback(engine.dispose)
    with engine.connect() as same_session:
        assert same_session.exec_driver_sql(LEFT_BEHIND).all() == []
