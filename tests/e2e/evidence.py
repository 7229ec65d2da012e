"""Predicts, from a row's own facts, when no witness can show that it existed, or none for sure."""

NO_EVIDENCE = (
    "its DAG has changed and Airflow 2 keeps no older structure, "
    "no worker ran it so the log has no event, and it leaves no gap in the map indexes"
)
YOUNG_SUBDAG = "a SubDAG's run has no hash, so at first it may stem from an edit that is not stored"

# A SubDAG is stored inside its parent, and only dates can tie its run to that.
RUNS_OF_CHANGED_DAGS = """
SELECT dag_id, run_id FROM dag_run JOIN serialized_dag stored USING (dag_id)
WHERE dag_run.dag_hash <> stored.dag_hash
UNION
SELECT dag.dag_id, run_id FROM dag_run JOIN dag USING (dag_id)
JOIN serialized_dag parent ON parent.dag_id = dag.root_dag_id
WHERE is_subdag AND parent.last_updated > dag_run.start_date
"""
RUNS_OF_SUBDAGS = "SELECT dag_id, run_id FROM dag_run JOIN dag USING (dag_id) WHERE is_subdag"
LOGGED = "SELECT DISTINCT dag_id, run_id, task_id, map_index, 0 FROM log"


class Evidence:
    """Airflow 3 keeps each run's DAG version, so there every row must be confirmed."""

    def __init__(self, database, is_airflow_2, keys):
        def ask(query):
            with database.engine.connect() as connection:
                return set(map(tuple, connection.exec_driver_sql(query))) if is_airflow_2 else set()

        self._keys = set(keys)
        self._runs_of_changed_dags = ask(RUNS_OF_CHANGED_DAGS)
        self._runs_of_subdags = ask(RUNS_OF_SUBDAGS)
        self._logged = ask(LOGGED)

    def why_invisible(self, key):
        leaves_a_gap = key._replace(map_index=key.map_index + 1) in self._keys
        has_residue = leaves_a_gap or key in self._logged
        is_changed = (key.dag_id, key.run_id) in self._runs_of_changed_dags
        return NO_EVIDENCE if is_changed and not has_residue else None

    def why_doubtful(self, key):
        is_of_subdag = (key.dag_id, key.run_id) in self._runs_of_subdags
        return YOUNG_SUBDAG if is_of_subdag and key not in self._logged else None
