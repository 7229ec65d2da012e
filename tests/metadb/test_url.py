"""Database URLs as Airflow writes them."""

import pytest

from ti_watchdog.metadb.url import parse_url


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        *[(f"mysql{d}", "mysql+pymysql") for d in ("", "+mysqldb", "+mysqlconnector", "+aiomysql")],
        *[
            (d, "postgresql+psycopg")
            for d in ("postgres", "postgresql+psycopg2", "postgresql+asyncpg")
        ],
    ],
)
def test_airflows_driver_names_map_to_ours(theirs, ours):
    assert parse_url(f"{theirs}://user:p%40ss@db/airflow").drivername == ours
