"""Writes tests/schemas/ from real Airflow releases.

Each release's own `airflow db migrate` makes the tables, and its own `airflow dags reserialize`
stores the DAGs of scripts/sample_dags/. From the checkout:

    python -m scripts.generate_schemas [RELEASE ...] [--flavor FLAVOR]
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import sqlalchemy as sa

from tests.support import airflow_release
from tests.support.servers import SCHEMAS, start_server

FLAVORS = ("mysql-8.0", "postgresql", "sqlite", "mariadb-10.11")
SAMPLE_DAGS = Path(__file__).with_name("sample_dags")
PUBLISHED_HOME = "/opt/airflow"

ALEMBIC_VERSION = "SELECT version_num FROM alembic_version"
SERIALIZED_DAGS = "SELECT dag_id, data FROM serialized_dag ORDER BY dag_id"
IMPORT_ERRORS = "SELECT stacktrace FROM import_error"
MYSQL_TRIGGERS = "SHOW TRIGGERS"
SQLITE_OBJECTS = """
SELECT sql FROM sqlite_master
WHERE sql IS NOT NULL AND name NOT LIKE 'sqlite_%'
ORDER BY type <> 'table', name
"""


def mysql_statements(database, connection):
    for table in sorted(sa.inspect(connection).get_table_names()):
        definition = connection.exec_driver_sql(f"SHOW CREATE TABLE `{table}`").one()[1]
        yield re.sub(r" AUTO_INCREMENT=\d+", "", definition)
    for row in connection.exec_driver_sql(MYSQL_TRIGGERS):
        yield (
            f"CREATE TRIGGER `{row.Trigger}` {row.Timing} {row.Event} ON `{row.Table}` "
            f"FOR EACH ROW {row.Statement}"
        )


def postgresql_statements(database, connection):
    url = database.admin_url.replace("+psycopg", "")
    options = ["--schema-only", "--no-owner", "--no-privileges", "--no-comments"]
    dump = subprocess.check_output(
        [database.server.prefix / "bin/pg_dump", *options, url], text=True
    )
    # pg_dump puts a comment such as "-- Name: log; Type: TABLE; …" above each object.
    for section in re.split(r"^-- Name: .*$", dump, flags=re.MULTILINE)[1:]:
        yield re.sub(r"^(--|\\|SET ).*$", "", section, flags=re.MULTILINE).strip().rstrip(";")


def sqlite_statements(database, connection):
    return connection.scalars(sa.text(SQLITE_OBJECTS))


def schema_of(database):
    """The schema and its Alembic revision, one statement a line."""
    read = {
        "mysql": mysql_statements,
        "postgresql": postgresql_statements,
        "sqlite": sqlite_statements,
    }[database.server.dialect]
    with database.engine.connect() as connection:
        statements = [" ".join(statement.split()) for statement in read(database, connection)]
        revision = connection.scalar(sa.text(ALEMBIC_VERSION))
    statements.append(f"INSERT INTO alembic_version (version_num) VALUES ('{revision}')")
    return "".join(f"{statement};\n" for statement in statements)


def serialized_dags(airflow, database, home):
    """`{dag_id: serialized_dag.data}` as JSON, one DAG a line."""
    airflow.run("airflow", "dags", "reserialize")
    with database.engine.connect() as connection:
        if errors := connection.scalars(sa.text(IMPORT_ERRORS)).all():
            raise RuntimeError("\n".join(errors))
        dags = connection.execute(sa.text(SERIALIZED_DAGS)).all()
    if not dags:
        raise RuntimeError("Airflow stored no DAG")
    lines = [
        f'"{dag_id}":{json.dumps(json.loads(data), separators=(",", ":"))}' for dag_id, data in dags
    ]
    return "{\n" + ",\n".join(lines).replace(str(home), PUBLISHED_HOME) + "\n}\n"


def generate(release, server):
    target = SCHEMAS / release
    target.mkdir(parents=True, exist_ok=True)
    database = server.create_database(release=None)
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory)
        shutil.copytree(SAMPLE_DAGS, home / "dags")
        airflow = airflow_release.configure(release, home, database)
        airflow.run("airflow", "db", "migrate")
        header = f"-- Airflow {release}, `airflow db migrate` on {server.flavor}. Generated.\n"
        (target / server.schema_file).write_text(header + schema_of(database))
        if server.dialect == "sqlite":
            (target / "dags.json").write_text(serialized_dags(airflow, database, home))
    database.drop()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("releases", nargs="*", metavar="RELEASE", default=airflow_release.RELEASES)
    parser.add_argument("--flavor", action="append", choices=FLAVORS)
    arguments = parser.parse_args()
    if unknown := set(arguments.releases) - set(airflow_release.RELEASES):
        parser.error(f"add {', '.join(sorted(unknown))} to tests/support/airflow_release.py first")
    for flavor in arguments.flavor or FLAVORS:
        with start_server(flavor) as server:
            for release in arguments.releases:
                print(f"Airflow {release} on {flavor}", flush=True)
                generate(release, server)


if __name__ == "__main__":
    main()
