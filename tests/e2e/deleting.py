"""Deletes one task instance at a time, with all that cascades from it, and puts it back."""

import contextlib
from collections import Counter
from typing import NamedTuple

import sqlalchemy as sa

ROWS = """
SELECT dag_id, run_id, task_id, map_index, 0 AS iteration, map_index AS place
FROM task_instance
"""
# A mapped task has a region of its own. Any other region is a loop's.
ROWS_IN_REGIONS = """
SELECT ti.dag_id, ti.run_id, ti.task_id,
       CASE WHEN passes.id IS NULL THEN ti.region_index ELSE -1 END AS map_index,
       CASE WHEN passes.id IS NULL THEN COALESCE(own.parent_region_index, 0)
            ELSE ti.region_index END AS iteration,
       ti.id AS place
FROM task_instance ti
LEFT JOIN dynamic_region own ON own.id = ti.region_id AND own.node_id = ti.task_id
LEFT JOIN dynamic_region passes ON passes.id = ti.region_id AND passes.node_id <> ti.task_id
WHERE ti.working_set
"""
DELETE = """
DELETE FROM task_instance
WHERE dag_id = :dag_id AND run_id = :run_id AND task_id = :task_id AND {column} = :place
"""
KEEP = "CREATE TABLE kept_{table} AS SELECT * FROM {table}"
PUT_BACK = """
INSERT INTO {table} SELECT * FROM kept_{table} kept
WHERE NOT EXISTS (SELECT 1 FROM {table} live WHERE {same_key})
"""


class Key(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    iteration: int
    """0 outside a loop."""


class Deleter:
    def __init__(self, database):
        self._engine = database.engine
        schema = sa.MetaData()
        schema.reflect(self._engine)
        has_regions = "dynamic_region" in schema.tables
        self._delete = sa.text(DELETE.format(column="id" if has_regions else "map_index"))
        self._tables = _with_dependants(schema.tables["task_instance"])
        with self._engine.begin() as connection:
            rows = connection.exec_driver_sql(ROWS_IN_REGIONS if has_regions else ROWS).all()
            for table in self._tables:
                connection.exec_driver_sql(KEEP.format(table=table.name))
        self.rows = {Key(*row[:5]): row for row in sorted(rows, key=lambda row: row[:5])}
        assert len(self.rows) == len(rows)

    @contextlib.contextmanager
    def without(self, key):
        with self._engine.begin() as connection:
            assert connection.execute(self._delete, self.rows[key]._asdict()).rowcount == 1
        yield
        with self._engine.begin() as connection:
            for table in self._tables:
                connection.exec_driver_sql(self._put_back(table))

    def has_put_all_back(self):
        with self._engine.connect() as connection:

            def rows_of(name):
                return Counter(
                    repr(tuple(row)) for row in connection.exec_driver_sql(f"SELECT * FROM {name}")
                )

            return all(rows_of(each.name) == rows_of(f"kept_{each.name}") for each in self._tables)

    def _put_back(self, table):
        quote = self._engine.dialect.identifier_preparer.quote
        names = [quote(column.name) for column in table.primary_key]
        same_key = " AND ".join(f"live.{name} = kept.{name}" for name in names)
        return PUT_BACK.format(table=table.name, same_key=same_key)


def _with_dependants(table):
    """The table and all that refer to it, however indirectly. Each comes after its parents."""
    found = [table]
    for parent in found:
        found += [
            child
            for child in table.metadata.tables.values()
            if child not in found and any(key.references(parent) for key in child.foreign_keys)
        ]
    return sa.schema.sort_tables(found)
