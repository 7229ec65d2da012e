PRAGMA auto_vacuum = 2;
PRAGMA journal_mode = wal;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE changes (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            incident_id TEXT NOT NULL,
            change TEXT NOT NULL,
            changed_at TEXT NOT NULL,
            body TEXT NOT NULL
        );
INSERT INTO "changes" VALUES(2,'v-2d1eeda787879d26a590','acknowledged','2026-12-25T16:16:52.654722Z','{"schema_version":1,"id":"v-2d1eeda787879d26a590","kind":"vanished_task_instance","status":"acknowledged","confidence":"confirmed","detected_at":"2026-12-25T16:16:51.288529Z","summary":"Task wait vanished from run holed of chain, and the run is still active.","dag_id":"chain","run_id":"holed","task_id":"wait","map_index":-1,"cause":"trigger_cascade","outcome":"run_active","group":"run:79526f047439a9d8bde6","resolution":null,"occurrence":1,"opened_at":"2026-12-25T16:16:51.288529Z","updated_at":"2026-12-25T16:16:52.654722Z","resolved_at":null,"acknowledgement":{"at":"2026-12-25T16:16:52.654722Z","by":"on-call","note":null},"evidence":{"witnesses":["memory","structure","residue"],"reasons":["The row was there at the last poll.","The log has events of this row.","The run''s DAG version has this task.","The trigger that it was deferred on is gone too."],"last_seen":{"at":"2026-12-25T16:16:51.170117Z","state":"deferred","state_read_at":"2026-12-25T16:16:51.170117Z","try_number":1},"trigger":{"id":1,"gone":true},"task_counts":{"before":{"deferred":1,"not_in_flight":2},"before_total":3,"after":{"none":1,"success":1},"after_total":2},"log_events":[{"at":"2026-12-25T16:16:49.515350Z","event":"running","try_number":1}],"jobs":[{"id":1,"component":"scheduler","hostname":"node-1","heartbeat_age_seconds":1.8},{"id":2,"component":"triggerer","hostname":"node-1","heartbeat_age_seconds":1.8}],"run":{"id":2,"state":"running","run_type":"manual","logical_date":"2026-12-25T16:16:49.505655Z","start_date":"2026-12-25T16:16:49.505662Z","end_date":null},"impact":{"ran_without_upstream":[],"ran_without_upstream_total":0,"stranded":["publish"],"stranded_total":1,"can_never_end":false,"holds_max_active_runs_slot":false,"max_active_runs":16},"recovery":{"airflow_release":"2.10.3 or later, before 3.0.0","steps":[{"text":"Set AIRFLOW_URL to the web server''s address and AIRFLOW_TOKEN to base64 of USER:PASSWORD.","command":null},{"text":"Mark extract as successful once more. That creates the missing row.","command":"curl --fail-with-body -sS -X POST \"$AIRFLOW_URL\"/api/v1/dags/chain/updateTaskInstancesState -H \"Authorization: Basic $AIRFLOW_TOKEN\" -H ''Content-Type: application/json'' -d ''{\"dry_run\": false, \"dag_run_id\": \"holed\", \"task_id\": \"extract\", \"new_state\": \"success\", \"include_upstream\": false, \"include_downstream\": false, \"include_future\": false, \"include_past\": false}''"},{"text":"Queue the run again.","command":"curl --fail-with-body -sS -X PATCH \"$AIRFLOW_URL\"/api/v1/dags/chain/dagRuns/holed -H \"Authorization: Basic $AIRFLOW_TOKEN\" -H ''Content-Type: application/json'' -d ''{\"state\": \"queued\"}''"}],"reruns":[],"reruns_total":0}}}');
CREATE TABLE counters (
            metric TEXT NOT NULL,
            labels TEXT NOT NULL,
            value INTEGER NOT NULL,
            PRIMARY KEY (metric, labels)
        );
INSERT INTO "counters" VALUES('explained_removals_total','["db_clean"]',0);
INSERT INTO "counters" VALUES('explained_removals_total','["expansion"]',0);
INSERT INTO "counters" VALUES('vanished_task_instances_total','["trigger_cascade"]',1);
INSERT INTO "counters" VALUES('explained_removals_total','["ui_delete"]',1);
CREATE TABLE cursors (sink TEXT PRIMARY KEY, seq INTEGER NOT NULL);
INSERT INTO "cursors" VALUES('stdout',1);
INSERT INTO "cursors" VALUES('webhook',1);
CREATE TABLE graphs (group_key TEXT PRIMARY KEY, body TEXT NOT NULL);
INSERT INTO "graphs" VALUES('run:79526f047439a9d8bde6','{"tasks":[{"task_id":"extract","downstream":["wait"],"states":{"success":1},"lost":[],"mapped":false,"ran_without_upstream":false,"stranded":false},{"task_id":"publish","downstream":[],"states":{"none":1},"lost":[],"mapped":false,"ran_without_upstream":false,"stranded":true},{"task_id":"wait","downstream":["publish"],"states":{},"lost":[-1],"mapped":false,"ran_without_upstream":false,"stranded":false}]}');
CREATE TABLE incidents (
            seq INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            kind TEXT NOT NULL,
            status TEXT NOT NULL,
            confidence TEXT NOT NULL,
            cause TEXT,
            outcome TEXT,
            dag_id TEXT,
            run_id TEXT,
            group_key TEXT,
            detected_at TEXT NOT NULL,
            opened_at TEXT NOT NULL,
            updated_at TEXT NOT NULL,
            body TEXT NOT NULL
        );
INSERT INTO "incidents" VALUES(1,'v-2d1eeda787879d26a590','vanished_task_instance','acknowledged','confirmed','trigger_cascade','run_active','chain','holed','run:79526f047439a9d8bde6','2026-12-25T16:16:51.288529Z','2026-12-25T16:16:51.288529Z','2026-12-25T16:16:52.654722Z','{"schema_version":1,"id":"v-2d1eeda787879d26a590","kind":"vanished_task_instance","status":"acknowledged","confidence":"confirmed","detected_at":"2026-12-25T16:16:51.288529Z","summary":"Task wait vanished from run holed of chain, and the run is still active.","dag_id":"chain","run_id":"holed","task_id":"wait","map_index":-1,"cause":"trigger_cascade","outcome":"run_active","group":"run:79526f047439a9d8bde6","resolution":null,"occurrence":1,"opened_at":"2026-12-25T16:16:51.288529Z","updated_at":"2026-12-25T16:16:52.654722Z","resolved_at":null,"acknowledgement":{"at":"2026-12-25T16:16:52.654722Z","by":"on-call","note":null},"evidence":{"witnesses":["memory","structure","residue"],"reasons":["The row was there at the last poll.","The log has events of this row.","The run''s DAG version has this task.","The trigger that it was deferred on is gone too."],"last_seen":{"at":"2026-12-25T16:16:51.170117Z","state":"deferred","state_read_at":"2026-12-25T16:16:51.170117Z","try_number":1},"trigger":{"id":1,"gone":true},"task_counts":{"before":{"deferred":1,"not_in_flight":2},"before_total":3,"after":{"none":1,"success":1},"after_total":2},"log_events":[{"at":"2026-12-25T16:16:49.515350Z","event":"running","try_number":1}],"jobs":[{"id":1,"component":"scheduler","hostname":"node-1","heartbeat_age_seconds":1.8},{"id":2,"component":"triggerer","hostname":"node-1","heartbeat_age_seconds":1.8}],"run":{"id":2,"state":"running","run_type":"manual","logical_date":"2026-12-25T16:16:49.505655Z","start_date":"2026-12-25T16:16:49.505662Z","end_date":null},"impact":{"ran_without_upstream":[],"ran_without_upstream_total":0,"stranded":["publish"],"stranded_total":1,"can_never_end":false,"holds_max_active_runs_slot":false,"max_active_runs":16},"recovery":{"airflow_release":"2.10.3 or later, before 3.0.0","steps":[{"text":"Set AIRFLOW_URL to the web server''s address and AIRFLOW_TOKEN to base64 of USER:PASSWORD.","command":null},{"text":"Mark extract as successful once more. That creates the missing row.","command":"curl --fail-with-body -sS -X POST \"$AIRFLOW_URL\"/api/v1/dags/chain/updateTaskInstancesState -H \"Authorization: Basic $AIRFLOW_TOKEN\" -H ''Content-Type: application/json'' -d ''{\"dry_run\": false, \"dag_run_id\": \"holed\", \"task_id\": \"extract\", \"new_state\": \"success\", \"include_upstream\": false, \"include_downstream\": false, \"include_future\": false, \"include_past\": false}''"},{"text":"Queue the run again.","command":"curl --fail-with-body -sS -X PATCH \"$AIRFLOW_URL\"/api/v1/dags/chain/dagRuns/holed -H \"Authorization: Basic $AIRFLOW_TOKEN\" -H ''Content-Type: application/json'' -d ''{\"state\": \"queued\"}''"}],"reruns":[],"reruns_total":0}}}');
CREATE TABLE memory (
            check_name TEXT NOT NULL,
            key TEXT NOT NULL,
            value TEXT NOT NULL,
            PRIMARY KEY (check_name, key)
        );
INSERT INTO "memory" VALUES('audit','cleaned','{}');
INSERT INTO "memory" VALUES('vanished','rows/2','{"rows":"success\u001f1\u001f\u001f0\u001f-1\u001f0\u001fextract\u001e\u001cnone\u001f0\u001f\u001f0\u001f-1\u001f0\u001fpublish","read_at":"2026-12-25T16:16:52.079756Z","newest_update":"2026-12-25T16:16:49.514125Z"}');
INSERT INTO "memory" VALUES('vanished','run/2','[[2,"chain","holed"],"2026-12-25 16:16:49.505662","running","2:3019509934","","2026-12-25T16:16:52.079756Z","2026-12-25 16:16:49.505662",true,false]');
INSERT INTO "memory" VALUES('vanished','rows/3','{"rows":"success\u001f1\u001f\u001f0\u001f-1\u001f0\u001fextract\u001e\u001cdeferred\u001f1\u001f\u001f2\u001f-1\u001f0\u001fwait\u001e\u001cnone\u001f0\u001f\u001f0\u001f-1\u001f0\u001fpublish","read_at":"2026-12-25T16:16:50.790553Z","newest_update":"2026-12-25T16:16:49.520243Z"}');
INSERT INTO "memory" VALUES('vanished','run/3','[[3,"chain","in_flight"],"2026-12-25 16:16:49.507129","running","3:4621534702","deferred\u001f1\u001f\u001f2\u001f-1\u001f0\u001fwait","2026-12-25T16:16:50.790553Z","2026-12-25 16:16:49.507129",false,false]');
INSERT INTO "memory" VALUES('vanished','rows/1','{"rows":"none\u001f0\u001f\u001f0\u001f-1\u001f0\u001fextract\u001e\u001cnone\u001f0\u001f\u001f0\u001f-1\u001f0\u001fwait","read_at":"2026-12-25T16:16:51.682573Z","newest_update":"2026-12-25T16:16:49.503531Z"}');
INSERT INTO "memory" VALUES('vanished','run/1','[[1,"chain","tidied"],"2026-12-25 16:16:49.501700","running","2:3443145245","","2026-12-25T16:16:51.682573Z","2026-12-25 16:16:49.501700",false,false]');
INSERT INTO "memory" VALUES('vanished','bookmarks','{"run":3,"log":7,"gaps":[],"last_entry":[7,"2026-12-25T16:16:51.597142Z"],"heartbeat":[1,"2026-12-25T16:16:49.490382Z"],"polled_at":"2026-12-25T16:16:52.070504Z"}');
INSERT INTO "memory" VALUES('vanished','followed/2','{"missing":[["wait",-1,0,null,false]],"progress":"3bc4a7f922667bf7e09c8b1ee4b9cc87ce8fb08526aecb7ce8a3e5b60e3f02a1"}');
INSERT INTO "memory" VALUES('vanished','last_loss','1798215411.288529');
INSERT INTO "memory" VALUES('vanished','excused/run:62c4cdfcb30d028deea8','[["publish",-1,0]]');
CREATE INDEX incidents_by_status ON incidents
            (kind, status, confidence, dag_id, outcome, cause, opened_at, group_key);
CREATE INDEX incidents_by_group ON incidents (group_key, status);
CREATE INDEX incidents_by_time ON incidents (opened_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('changes',2);
COMMIT;
