"""Reads Airflow's serialized DAGs without the watchdog's code, so that a test can check that."""

import json

DAGS = "SELECT dag_id, data FROM serialized_dag ORDER BY last_updated"


def decode(value):
    """PostgreSQL's driver decodes JSON, and MySQL's does not."""
    return json.loads(value) if isinstance(value, str) else value


def newest_dags(database):
    with database.engine.connect() as connection:
        return {dag_id: decode(data)["dag"] for dag_id, data in connection.exec_driver_sql(DAGS)}


def tasks(dag):
    return {task["__var"]["task_id"]: task["__var"] for task in dag["tasks"]}


def type_of(task):
    return task.get("task_type") or task["_task_type"]
