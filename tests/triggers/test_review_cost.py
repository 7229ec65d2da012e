"""The dearest review follows the active rows, and not the history."""

import pytest

from tests.support import large
from tests.support.history import History
from tests.support.waits import HOUR, audited

HAS_WAITED = "UPDATE task_instance SET queued_dttm = :queued WHERE end_date IS NOT NULL"


@pytest.mark.slow
def test_finding_a_stall_reads_no_more_rows_in_a_longer_history(airflow_on, watch_of):
    airflow = airflow_on("mysql-8.0")
    history, watch = History(airflow, dags=1), watch_of(airflow.database.reader_url)
    history.add_runs(1000, "running", days_old=1)
    airflow.sql('UPDATE "trigger" SET created_date = :at', at=airflow.now() - 5 * HOUR)

    def rows_of_a_review():
        airflow.sql(HAS_WAITED, queued=airflow.now() - 24 * HOUR)
        airflow.heartbeat(history.jobs[1])
        before = large.rows_read(airflow, watch)
        assert audited(watch) == ["stalled_triggerer"]
        return large.rows_read(airflow, watch) - before

    history.add_runs(6000, "success", days_old=3)
    usual = rows_of_a_review()
    history.add_runs(12_000, "success", days_old=30)
    # The newest runs are looked at, up to a limit that this history does not reach.
    assert 1000 < rows_of_a_review() <= usual * 1.3
    large.make_statistics_stale(airflow)
    assert rows_of_a_review() <= usual * 1.3
