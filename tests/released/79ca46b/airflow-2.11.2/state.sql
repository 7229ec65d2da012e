PRAGMA auto_vacuum = 2;
PRAGMA journal_mode = wal;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE changes (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            incident_id TEXT NOT NULL,
            change TEXT NOT NULL,
            changed_at TEXT NOT NULL,
            body TEXT NOT NULL
        , plan INTEGER);
INSERT INTO "changes" VALUES(2,'v-2d1eeda787879d26a590','acknowledged','2026-12-30T07:40:09.729089Z','{"schema_version":1,"id":"v-2d1eeda787879d26a590","kind":"vanished_task_instance","status":"acknowledged","confidence":"confirmed","detected_at":"2026-12-30T07:40:08.306025Z","summary":"Task wait vanished from run holed of chain, and the run is still active.","dag_id":"chain","run_id":"holed","task_id":"wait","map_index":-1,"cause":"trigger_cascade","outcome":"run_active","group":"run:79526f047439a9d8bde6","resolution":null,"occurrence":1,"opened_at":"2026-12-30T07:40:08.306025Z","updated_at":"2026-12-30T07:40:09.729089Z","resolved_at":null,"acknowledgement":{"at":"2026-12-30T07:40:09.729089Z","by":"on-call","note":null},"evidence":{"witnesses":["memory","structure","residue"],"reasons":["The row was there at the last poll.","The log has events of this row.","The run''s DAG version has this task.","The trigger that it was deferred on is gone too."],"last_seen":{"at":"2026-12-30T07:40:08.177567Z","state":"deferred","state_read_at":"2026-12-30T07:40:08.177567Z","try_number":1},"trigger":{"id":1,"gone":true},"task_counts":{"before":{"deferred":1,"not_in_flight":2},"before_total":3,"after":{"none":1,"success":1},"after_total":2},"log_events":[{"at":"2026-12-30T07:40:06.576564Z","event":"running","try_number":1}],"jobs":[{"id":1,"component":"scheduler","hostname":"node-1","heartbeat_age_seconds":1.7},{"id":2,"component":"triggerer","hostname":"node-1","heartbeat_age_seconds":1.7}],"run":{"id":2,"state":"running","run_type":"manual","logical_date":"2026-12-30T07:40:06.574705Z","start_date":"2026-12-30T07:40:06.574710Z","end_date":null},"impact":{"ran_without_upstream":[],"ran_without_upstream_total":0,"stranded":["publish"],"stranded_total":1,"can_never_end":false,"holds_max_active_runs_slot":false,"max_active_runs":16},"recovery":null}}',1);
CREATE TABLE counters (
            metric TEXT NOT NULL,
            labels TEXT NOT NULL,
            value INTEGER NOT NULL,
            PRIMARY KEY (metric, labels)
        );
INSERT INTO "counters" VALUES('explained_removals_total','["expansion"]',0);
INSERT INTO "counters" VALUES('explained_removals_total','["db_clean"]',0);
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
        , shares_plan INTEGER NOT NULL DEFAULT 0, work TEXT, is_work_acknowledged INTEGER);
INSERT INTO "incidents" VALUES(1,'v-2d1eeda787879d26a590','vanished_task_instance','acknowledged','confirmed','trigger_cascade','run_active','chain','holed','run:79526f047439a9d8bde6','2026-12-30T07:40:08.306025Z','2026-12-30T07:40:08.306025Z','2026-12-30T07:40:09.729089Z','{"schema_version":1,"id":"v-2d1eeda787879d26a590","kind":"vanished_task_instance","status":"acknowledged","confidence":"confirmed","detected_at":"2026-12-30T07:40:08.306025Z","summary":"Task wait vanished from run holed of chain, and the run is still active.","dag_id":"chain","run_id":"holed","task_id":"wait","map_index":-1,"cause":"trigger_cascade","outcome":"run_active","group":"run:79526f047439a9d8bde6","resolution":null,"occurrence":1,"opened_at":"2026-12-30T07:40:08.306025Z","updated_at":"2026-12-30T07:40:09.729089Z","resolved_at":null,"acknowledgement":{"at":"2026-12-30T07:40:09.729089Z","by":"on-call","note":null},"evidence":{"witnesses":["memory","structure","residue"],"reasons":["The row was there at the last poll.","The log has events of this row.","The run''s DAG version has this task.","The trigger that it was deferred on is gone too."],"last_seen":{"at":"2026-12-30T07:40:08.177567Z","state":"deferred","state_read_at":"2026-12-30T07:40:08.177567Z","try_number":1},"trigger":{"id":1,"gone":true},"task_counts":{"before":{"deferred":1,"not_in_flight":2},"before_total":3,"after":{"none":1,"success":1},"after_total":2},"log_events":[{"at":"2026-12-30T07:40:06.576564Z","event":"running","try_number":1}],"jobs":[{"id":1,"component":"scheduler","hostname":"node-1","heartbeat_age_seconds":1.7},{"id":2,"component":"triggerer","hostname":"node-1","heartbeat_age_seconds":1.7}],"run":{"id":2,"state":"running","run_type":"manual","logical_date":"2026-12-30T07:40:06.574705Z","start_date":"2026-12-30T07:40:06.574710Z","end_date":null},"impact":{"ran_without_upstream":[],"ran_without_upstream_total":0,"stranded":["publish"],"stranded_total":1,"can_never_end":false,"holds_max_active_runs_slot":false,"max_active_runs":16},"recovery":null}}',1,NULL,NULL);
CREATE TABLE memory (
            check_name TEXT NOT NULL,
            key TEXT NOT NULL,
            value TEXT NOT NULL,
            PRIMARY KEY (check_name, key)
        );
INSERT INTO "memory" VALUES('vanished','rows/1','{"rows":"none\u001f0\u001f\u001f0\u001f-1\u001f0\u001fextract\u001e\u001cnone\u001f0\u001f\u001f0\u001f-1\u001f0\u001fwait","read_at":"2026-12-30T07:40:08.691747Z","newest_update":"2026-12-30T07:40:06.573706Z"}');
INSERT INTO "memory" VALUES('vanished','run/1','[[1,"chain","tidied"],"2026-12-30 07:40:06.572953","running","2:3443145245","","2026-12-30T07:40:08.691747Z","2026-12-30 07:40:06.572953",false,false]');
INSERT INTO "memory" VALUES('vanished','rows/2','{"rows":"success\u001f1\u001f\u001f0\u001f-1\u001f0\u001fextract\u001e\u001cnone\u001f0\u001f\u001f0\u001f-1\u001f0\u001fpublish","read_at":"2026-12-30T07:40:08.297601Z","newest_update":"2026-12-30T07:40:06.576238Z"}');
INSERT INTO "memory" VALUES('vanished','run/2','[[2,"chain","holed"],"2026-12-30 07:40:06.574710","running","2:3019509934","","2026-12-30T07:40:08.297601Z","2026-12-30 07:40:06.574710",true,false]');
INSERT INTO "memory" VALUES('vanished','rows/3','{"rows":"success\u001f1\u001f\u001f0\u001f-1\u001f0\u001fextract\u001e\u001cdeferred\u001f1\u001f\u001f2\u001f-1\u001f0\u001fwait\u001e\u001cnone\u001f0\u001f\u001f0\u001f-1\u001f0\u001fpublish","read_at":"2026-12-30T07:40:07.732652Z","newest_update":"2026-12-30T07:40:06.578030Z"}');
INSERT INTO "memory" VALUES('vanished','run/3','[[3,"chain","in_flight"],"2026-12-30 07:40:06.575121","running","3:4621534702","deferred\u001f1\u001f\u001f2\u001f-1\u001f0\u001fwait","2026-12-30T07:40:07.732652Z","2026-12-30 07:40:06.575121",false,false]');
INSERT INTO "memory" VALUES('vanished','bookmarks','{"run":3,"log":7,"gaps":[],"last_entry":[7,"2026-12-30T07:40:08.590900Z"],"heartbeat":[1,"2026-12-30T07:40:06.567822Z"],"polled_at":"2026-12-30T07:40:09.076679Z"}');
INSERT INTO "memory" VALUES('triggers','airflow_release','"2.10.3 or later, before 3.0.0"');
INSERT INTO "memory" VALUES('audit','cleaned','{}');
INSERT INTO "memory" VALUES('vanished','followed/2','{"missing":[["wait",-1,0,null,false]],"progress":"6f51c0f259e54a630b1df13b934b9ad124c7058bb32dbb6efd1ab9ce6684e86b","back":[],"unproven":[]}');
INSERT INTO "memory" VALUES('vanished','last_loss','1798616408.306025');
INSERT INTO "memory" VALUES('vanished','excused/run:62c4cdfcb30d028deea8','[["publish",-1,0]]');
CREATE TABLE plans (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            group_key TEXT NOT NULL,
            body TEXT NOT NULL
        );
INSERT INTO "plans" VALUES(1,'run:79526f047439a9d8bde6','{"airflow_release":"2.10.3 or later, before 3.0.0","steps":[{"text":"The command `ti-watchdog recover --apply` takes these steps for you, from a fresh look at the run, and checks each of them. To take them by hand, set AIRFLOW_URL to the web server''s address and AIRFLOW_TOKEN to base64 of USER:PASSWORD. Airflow 2 answers 403 unless [api] auth_backends lists airflow.api.auth.backend.basic_auth, which by default it does not.","command":null},{"text":"These steps have been run on Airflow 2.11.2. Yours may be another with the same schema.","command":null},{"text":"Ask for a dry run of marking extract. That leaves it as it is, but makes Airflow create the missing rows. Queue the run again.","command":"curl --fail-with-body -sS -X POST \"$AIRFLOW_URL\"/api/v1/dags/chain/updateTaskInstancesState -H \"Authorization: Basic $AIRFLOW_TOKEN\" -H ''Content-Type: application/json'' -d ''{\"dry_run\": true, \"dag_run_id\": \"holed\", \"task_id\": \"extract\", \"new_state\": \"success\", \"include_upstream\": false, \"include_downstream\": false, \"include_future\": false, \"include_past\": false}'' && curl --fail-with-body -sS -X PATCH \"$AIRFLOW_URL\"/api/v1/dags/chain/dagRuns/holed -H \"Authorization: Basic $AIRFLOW_TOKEN\" -H ''Content-Type: application/json'' -d ''{\"state\": \"queued\"}''"}],"reruns":[],"reruns_total":0}');
CREATE INDEX incidents_by_status ON incidents
            (kind, status, confidence, dag_id, outcome, cause, opened_at, group_key);
CREATE INDEX incidents_by_group ON incidents (group_key, status);
CREATE INDEX incidents_by_time ON incidents (opened_at);
CREATE INDEX plans_by_group ON plans (group_key);
CREATE INDEX changes_by_plan ON changes (plan) WHERE plan IS NOT NULL;
CREATE INDEX incidents_by_work ON incidents
            (work, group_key, is_work_acknowledged, confidence, dag_id, opened_at, id)
            WHERE work IS NOT NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('plans',1);
INSERT INTO "sqlite_sequence" VALUES('changes',2);
COMMIT;
