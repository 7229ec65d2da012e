"""`db_up` has one answer, whichever check has polled last."""

from datetime import timedelta

import pytest

from ti_watchdog.checks import StatusBoard
from ti_watchdog.config.settings import Settings
from ti_watchdog.daemon.checks import build_runners
from ti_watchdog.delivery.log import json_logger
from ti_watchdog.errors import UnreachableError
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.store.directory import StateDirectory


@pytest.fixture
def checks_of(cleanup, tmp_path):
    """`checks_of(url)`: the board, and the four checks with a connection each."""

    def build(url):
        settings = Settings.model_validate({"database": {"url": url}, "poll": {"interval": "1h"}})
        board, log = StatusBoard(settings.poll.interval), json_logger(lambda line: None)
        state = StateDirectory(tmp_path / "state", log)
        cleanup.callback(state.close)
        runners = build_runners(
            settings, lambda: MetadataDatabase(settings.database), state, board, log, lambda: None
        )
        for runner in runners:
            cleanup.callback(runner.join, 1)
        return board, runners

    return build


@pytest.mark.slow
def test_it_stays_up_for_an_account_with_three_connections(airflow_on, checks_of):
    airflow = airflow_on("postgresql")
    airflow.sql(f"ALTER ROLE {airflow.database.reader} CONNECTION LIMIT 3")
    board, runners = checks_of(airflow.database.reader_url)
    seen = [
        (isinstance(each.run(), UnreachableError), board.is_database_up) for each in runners * 2
    ]

    assert seen == ([(False, True)] * 3 + [(True, True)] * 2) * 2


def test_a_check_that_reads_nothing_has_no_say(checks_of, tmp_path):
    (tmp_path / "airflow.db").write_text("Not a database. " * 100)
    board, runners = checks_of(f"sqlite:///{tmp_path}/airflow.db")
    for runner in runners:
        runner.run()

    assert not board.is_database_up


def test_a_check_that_hangs_has_no_say_while_another_reports():
    now = 0
    board = StatusBoard(timedelta(seconds=5), lambda: now)
    board.record_answer("hung", True)
    board.record_answer("refused", False)
    assert board.is_database_up

    now = 60
    board.record_answer("refused", False)
    assert not board.is_database_up
