-- The tables and columns of Airflow 3.3 that the watchdog reads, with Airflow's foreign keys.
PRAGMA journal_mode = WAL;
CREATE TABLE alembic_version (version_num TEXT);
INSERT INTO alembic_version VALUES ('d2f4e1b3c5a7');
CREATE TABLE dag (
    dag_id TEXT PRIMARY KEY, max_active_runs INTEGER, is_paused BOOLEAN, is_stale BOOLEAN,
    has_import_errors BOOLEAN, last_parsed_time TEXT
);
CREATE TABLE dag_version (id TEXT PRIMARY KEY, dag_id TEXT, version_number INTEGER);
CREATE TABLE serialized_dag (
    dag_version_id TEXT PRIMARY KEY, dag_id TEXT, dag_hash TEXT, data TEXT, data_compressed BLOB,
    created_at TEXT, last_updated TEXT
);
CREATE TABLE dag_run (
    id INTEGER PRIMARY KEY AUTOINCREMENT, dag_id TEXT, run_id TEXT, state TEXT, run_type TEXT,
    logical_date TEXT, queued_at TEXT, start_date TEXT, end_date TEXT, created_at TEXT,
    updated_at TEXT, created_dag_version_id TEXT, triggering_user_name TEXT,
    data_interval_end TEXT, last_scheduling_decision TEXT, run_after TEXT, bundle_version TEXT,
    triggered_by TEXT, clear_number INTEGER,
    UNIQUE (dag_id, run_id)
);
CREATE TABLE "trigger" (
    id INTEGER PRIMARY KEY AUTOINCREMENT, classpath TEXT, created_date TEXT, triggerer_id INTEGER,
    queue TEXT, team_name TEXT
);
CREATE TABLE task_instance (
    id TEXT PRIMARY KEY, dag_id TEXT, run_id TEXT, task_id TEXT, map_index INTEGER, state TEXT,
    try_number INTEGER DEFAULT 0, start_date TEXT, end_date TEXT, updated_at TEXT,
    dag_version_id TEXT, trigger_timeout TEXT, max_tries INTEGER DEFAULT 0,
    operator TEXT, next_method TEXT, queued_dttm TEXT,
    trigger_id INTEGER REFERENCES "trigger" (id) ON DELETE CASCADE,
    UNIQUE (dag_id, run_id, task_id, map_index),
    FOREIGN KEY (dag_id, run_id) REFERENCES dag_run (dag_id, run_id) ON DELETE CASCADE
);
CREATE TABLE task_instance_history (
    dag_id TEXT, run_id TEXT, task_id TEXT, map_index INTEGER, try_number INTEGER,
    dag_version_id TEXT, state TEXT, start_date TEXT
);
CREATE TABLE log (
    id INTEGER PRIMARY KEY AUTOINCREMENT, dttm TEXT, event TEXT, dag_id TEXT, run_id TEXT,
    task_id TEXT, map_index INTEGER, try_number INTEGER
);
CREATE TABLE job (
    id INTEGER PRIMARY KEY, job_type TEXT, hostname TEXT, latest_heartbeat TEXT, end_date TEXT,
    start_date TEXT, state TEXT
);
CREATE TABLE task_map (dag_id TEXT, run_id TEXT, task_id TEXT, map_index INTEGER, length INTEGER);
CREATE TABLE xcom (dag_run_id INTEGER, task_id TEXT, map_index INTEGER, "key" TEXT);
CREATE TABLE task_state_store (dag_run_id INTEGER, task_id TEXT, map_index INTEGER);
CREATE TABLE asset (id INTEGER PRIMARY KEY, name TEXT, uri TEXT);
CREATE TABLE asset_active (name TEXT, uri TEXT);
CREATE TABLE dag_schedule_asset_reference (asset_id INTEGER, dag_id TEXT);
CREATE TABLE asset_watcher (trigger_id INTEGER REFERENCES "trigger" (id) ON DELETE CASCADE);
CREATE TABLE callback (trigger_id INTEGER REFERENCES "trigger" (id));
CREATE TABLE task_outlet_asset_reference (asset_id INTEGER, dag_id TEXT, task_id TEXT);
CREATE TABLE asset_alias_asset (asset_id INTEGER);
CREATE TABLE asset_event (
    id INTEGER PRIMARY KEY, asset_id INTEGER, source_dag_id TEXT, source_run_id TEXT,
    source_task_id TEXT, timestamp TEXT
);
CREATE TABLE dagrun_asset_event (dag_run_id INTEGER, event_id INTEGER);
