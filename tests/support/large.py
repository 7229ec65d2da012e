"""Shapes that large sites have, at any size: the tests build them small, the benchmark in full."""

import copy
import time
from datetime import timedelta

from tests.support.airflow_db import operators

ROWS_PER_BATCH = 10_000
OF_RUN = "dag_id = :dag_id AND run_id = :run_id"
ROWS_READ = {
    "mysql": """SELECT variable_value FROM performance_schema.global_status
        WHERE variable_name = 'Innodb_rows_read'""",
    "mariadb": """SELECT variable_value FROM information_schema.global_status
        WHERE variable_name = 'Rows_read'""",
    "postgresql": """SELECT (SELECT SUM(seq_tup_read) FROM pg_stat_user_tables)
        + (SELECT SUM(idx_tup_read) FROM pg_stat_user_indexes)""",
}
REPORT_STATISTICS = "SELECT pg_stat_force_next_flush()"
# Before PostgreSQL 15 a session reports, and a collector takes the report, twice a second at most.
COLLECTOR_SECONDS = 0.6


def rows_read(airflow, watch=None):
    """By the server so far. PostgreSQL's sessions report theirs only when they are told to."""
    if airflow.tables.dialect == "postgresql":
        has_collector = airflow.database.server.major < 15
        report = "SELECT 1" if has_collector else REPORT_STATISTICS
        time.sleep(COLLECTOR_SECONDS * has_collector)
        airflow.sql(report)
        if watch:
            with watch.database.reading(airflow_schema=False) as source:
                source.rows(report)
        time.sleep(COLLECTOR_SECONDS * has_collector)
    return int(airflow.sql(ROWS_READ[airflow.database.server.flavor.partition("-")[0]])[0][0])


def rows_read_by(airflow, watch, work):
    before = rows_read(airflow, watch)
    work()
    return rows_read(airflow, watch) - before


def make_statistics_stale(airflow):
    """As on a MySQL whose tables have grown since they were last analysed."""
    for table in ("task_instance", "dag_run", "log", "trigger"):
        airflow.sql(f"ALTER TABLE `{table}` STATS_AUTO_RECALC = 0")
        airflow.sql(f"ANALYZE TABLE `{table}`")
        airflow.sql(
            "UPDATE mysql.innodb_table_stats SET n_rows = 100"
            " WHERE database_name = DATABASE() AND table_name = :table",
            table=table,
        )
        airflow.sql(f"FLUSH TABLES `{table}`")


def layered(airflow, layers, width):
    """A DAG in which each task has two children in the next layer."""
    document = airflow.sample("chain")
    plain = document["dag"]["tasks"][0]
    document["dag"]["tasks"] = [copy.deepcopy(plain) for _ in range(layers * width)]
    for number, task in enumerate(document["dag"]["tasks"]):
        layer, place = divmod(number, width)
        below = {task_in(layer + 1, each % width) for each in (place, place + 1)}
        task.get("__var", task).update(
            task_id=task_in(layer, place), downstream_task_ids=sorted(below) * (layer < layers - 1)
        )
    return document


def task_in(layer, place):
    return f"warehouse.layer_{layer:02}.build_table_{place:04}"


def spread_over_versions(run, versions):
    """Its DAG starts "now", and so has a new version at each parse. Each has some of its rows."""
    airflow, document = run.airflow, copy.deepcopy(run.version.document)
    tasks = operators(document)
    for number in range(1, versions):
        start = (run.logical_date - timedelta(days=1, seconds=-number)).timestamp()
        for fields in (document["dag"], *tasks.values()):
            fields["start_date"] = start
        version = airflow.publish(run.dag_id, document)
        for task in list(tasks)[number::versions]:
            where = run.name | {"task_id": task}
            airflow.tables.update("task_instance", where, dag_version_id=version.id)
    airflow.tables.commit()


def mapped_run(airflow, rows, run_id=None):
    """All its mapped rows have succeeded and have their events, but for one that is deferred."""
    run = airflow.start_run("mapped", run_id)
    run.produce("make", rows)
    for size in [*range(ROWS_PER_BATCH, rows, ROWS_PER_BATCH), rows]:
        run.expand("wait", size)
    index = "region_index" if airflow.has_regions else "map_index"
    for first in range(0, rows, ROWS_PER_BATCH):
        between = f"{index} BETWEEN {first} AND {first + ROWS_PER_BATCH - 1}"
        succeed_in_bulk(run, f"task_id = 'wait' AND {between} AND {index} <> {rows // 2}")
    run.defer("wait", rows // 2)
    return run


def succeed_in_bulk(run, condition):
    """The run's own record of its rows is left as it was."""
    airflow, rows = run.airflow, f"{OF_RUN} AND {condition}"
    values = run.name | {"now": airflow.now(), "date": run.logical_date}
    dates = "start_date = :now, end_date = :now, updated_at = :now"
    update = f"UPDATE task_instance SET state = 'success', try_number = 1, {dates} WHERE {rows}"
    airflow.tables.execute(update, **values)
    columns = {name: name for name in ("dag_id", "run_id", "task_id", "try_number")}
    columns |= {"dttm": "start_date", "execution_date": ":date"}
    columns["map_index"] = "region_index" if airflow.has_regions else "map_index"
    for event in ("running", "success"):
        logged = columns | {"event": f"'{event}'"}
        airflow.tables.insert_select("log", f"task_instance WHERE {rows}", logged, **values)
    airflow.tables.commit()


def run_of_layers(airflow, layers, width):
    """All but its last layer have run."""
    airflow.publish("layers", layered(airflow, layers, width))
    run = airflow.start_run("layers")
    succeed_in_bulk(run, f"task_id >= '{task_in(1, 0)}' AND task_id < '{task_in(layers - 1, 0)}'")
    return run


def lose_the_first_layer(run):
    delete = f"DELETE FROM task_instance WHERE {OF_RUN} AND task_id < :second"
    return run.airflow.sql(delete, **run.name, second=task_in(1, 0))


def fill_the_log(airflow, entries, oldest, newest, dag_id):
    """Events of other runs between two ages, in order. A quarter are this DAG's."""
    tables, batch = airflow.tables, min(entries, ROWS_PER_BATCH)
    airflow.sql("CREATE TABLE filler (place INT)")
    tables.insert_many("filler", [{"place": place} for place in range(batch)])
    event = {
        "dttm": ":at",
        "execution_date": ":at",
        "event": "'success'",
        "dag_id": "CASE WHEN place % 4 = 0 THEN :dag_id ELSE 'other' END",
        "task_id": "'wait'",
        "map_index": "-1",
    }
    for done in range(0, entries, batch):
        at = airflow.now() - oldest + (oldest - newest) * done / entries
        tables.insert_select("log", "filler", event, at=at, dag_id=dag_id)
        tables.commit()
    airflow.sql("DROP TABLE filler")


def old_run_in_a_long_log(airflow, entries):
    """It began 20 days ago, and has been deferred since. A third of the log is older."""
    began = timedelta(days=20)
    fill_the_log(airflow, entries // 3, timedelta(days=30), began + timedelta(hours=1), "chain")
    airflow.behind = began
    run = airflow.start_run("chain")
    run.succeed("extract")
    run.defer("wait")
    airflow.behind = timedelta(0)
    fill_the_log(airflow, entries - entries // 3, began, timedelta(0), "chain")
    return run
