"""Which tables and columns this Airflow has. Queries follow the columns, not a release number."""

from collections.abc import Mapping
from dataclasses import dataclass

from ti_watchdog.errors import UnpermittedError

REQUIRED_COLUMNS = {
    "task_instance": {"dag_id", "run_id", "task_id", "state", "trigger_id", "trigger_timeout"},
    "dag_run": {"id", "dag_id", "run_id", "state", "start_date", "end_date"},
}

# From 3.4 an index is a map index in the task's own region, and an iteration in a loop's.
REGION_MAP_INDEX = """
CASE WHEN r.id IS NULL OR r.node_id = ti.task_id THEN ti.region_index ELSE -1 END
"""
REGION_ITERATION = """
CASE WHEN r.id IS NULL THEN 0 WHEN r.node_id = ti.task_id THEN COALESCE(r.parent_region_index, 0)
     ELSE ti.region_index END
"""


@dataclass(frozen=True, slots=True)
class Schema:
    revision: str | None
    """The Alembic head."""
    columns: Mapping[str, frozenset[str]]
    """By table, without what the account may not read."""
    indexes: frozenset[str] = frozenset()
    """Names of the indexes that a query can insist on. Only MySQL has any."""

    def has(self, table: str, column: str | None = None) -> bool:
        return table in self.columns and (column is None or column in self.columns[table])

    def column_or_null(self, table: str, column: str, alias: str = "") -> str:
        """SQL for a column that some releases lack."""
        if not self.has(table, column):
            return "NULL"
        return f"{alias}.{column}" if alias else column

    def using(self, index: str) -> str:
        """SQL that keeps MySQL on an index when its statistics are stale."""
        return f"FORCE INDEX ({index})" if index in self.indexes else ""

    @property
    def using_primary_key(self) -> str:
        return self.using("PRIMARY")

    @property
    def using_state_index(self) -> str:
        return self.using("ti_current_state" if self.has_regions else "ti_state")

    @property
    def using_key_index(self) -> str:
        """By DAG, task, run and map index."""
        if self.has_regions:
            return self.using("task_instance_current_key")
        return self.using("task_instance_composite_key" if self.has_versions else "PRIMARY")

    @property
    def using_run_index(self) -> str:
        """It holds the primary key, so MySQL can count a run's rows without reading one."""
        return self.using("ti_current_dag_run" if self.has_regions else "ti_dag_run")

    def require(self, *tables: str) -> None:
        """A table that we cannot see must not read as an empty one."""
        if hidden := [table for table in tables if not self.has(table)]:
            raise UnpermittedError(f"the account lacks SELECT on {', '.join(hidden)}")

    @property
    def has_versions(self) -> bool:
        """Airflow 3 keeps each version of a DAG; Airflow 2 only the current one."""
        return self.has("task_instance", "dag_version_id")

    @property
    def has_regions(self) -> bool:
        """From 3.4 every try is a row, keyed by region and index."""
        return self.has("task_instance", "region_index")

    @property
    def logical_date(self) -> str:
        """The column of `dag_run`."""
        return "logical_date" if self.has("dag_run", "logical_date") else "execution_date"

    @property
    def region_join(self) -> str:
        """SQL that `map_index` and `iteration` need after `task_instance ti`."""
        return "LEFT JOIN dynamic_region r ON r.id = ti.region_id" if self.has_regions else ""

    @property
    def index_column(self) -> str:
        """What tells the rows of one task apart."""
        return "region_index" if self.has_regions else "map_index"

    @property
    def map_index(self) -> str:
        return REGION_MAP_INDEX if self.has_regions else "ti.map_index"

    @property
    def iteration(self) -> str:
        return REGION_ITERATION if self.has_regions else "0"

    def live(self, alias: str = "ti") -> str:
        """SQL that leaves out archived tries."""
        return (
            f"{alias}.working_set = TRUE" if self.has("task_instance", "working_set") else "1 = 1"
        )
