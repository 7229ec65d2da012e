"""The generated schemas load, and behave as the rest of the suite assumes."""

import pytest
import sqlalchemy as sa

from tests.support.airflow_release import RELEASES
from tests.support.marks import MARIADB


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("flavor", ["mysql-8.0", "postgresql", "sqlite", MARIADB])
def test_deleting_a_trigger_cascades_to_task_instances(database, flavor, release):
    keys = sa.inspect(database(flavor, release).engine).get_foreign_keys("task_instance")

    [key] = [key for key in keys if key["referred_table"] == "trigger"]
    assert key["options"]["ondelete"] == "CASCADE"


@pytest.mark.parametrize("flavor", ["mysql-8.0", "postgresql", MARIADB])
def test_the_reader_account_reads_and_cannot_write(database, flavor):
    engine = sa.create_engine(database(flavor).reader_url, poolclass=sa.NullPool)

    with engine.connect() as connection:
        assert connection.scalar(sa.text("SELECT COUNT(*) FROM alembic_version")) == 1
        with pytest.raises(sa.exc.DBAPIError, match="denied"):
            connection.execute(sa.text("DELETE FROM task_instance"))
