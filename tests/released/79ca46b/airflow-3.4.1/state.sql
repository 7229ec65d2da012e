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
INSERT INTO "changes" VALUES(3,'v-85ce548b288b3ac42ca7','acknowledged','2026-12-30T07:41:06.325035Z','{"schema_version":1,"id":"v-85ce548b288b3ac42ca7","kind":"vanished_task_instance","status":"acknowledged","confidence":"confirmed","detected_at":"2026-12-30T07:41:05.226027Z","summary":"Task body.second[1] (pass 2) vanished from run looping of looped, and the run is still active.","dag_id":"looped","run_id":"looping","task_id":"body.second","map_index":1,"cause":"unknown","outcome":"run_active","group":"run:0f8fa73591b0642476a0","resolution":null,"occurrence":1,"opened_at":"2026-12-30T07:41:05.226027Z","updated_at":"2026-12-30T07:41:06.325035Z","resolved_at":null,"acknowledgement":{"at":"2026-12-30T07:41:06.325035Z","by":"on-call","note":null},"evidence":{"iteration":2,"witnesses":["memory","structure"],"reasons":["The row was there at the last poll.","The task expands to 2 rows."],"last_seen":{"at":"2026-12-30T07:41:05.104507Z","state":"none","state_read_at":"2026-12-30T07:41:04.660358Z","try_number":1},"trigger":null,"task_counts":{"before":{"not_in_flight":10},"before_total":10,"after":{"none":8},"after_total":8},"log_events":[],"jobs":[{"id":1,"component":"scheduler","hostname":"node-1","heartbeat_age_seconds":1.3}],"run":{"id":1,"state":"running","run_type":"manual","logical_date":"2026-12-30T07:41:03.906597Z","start_date":"2026-12-30T07:41:03.906604Z","end_date":null},"impact":{"ran_without_upstream":[],"ran_without_upstream_total":0,"stranded":[],"stranded_total":0,"can_never_end":false,"holds_max_active_runs_slot":false,"max_active_runs":16},"recovery":null,"had_finished":null}}',1);
INSERT INTO "changes" VALUES(4,'v-ae10e9281b5676ab5f4c','acknowledged','2026-12-30T07:41:06.325883Z','{"schema_version":1,"id":"v-ae10e9281b5676ab5f4c","kind":"vanished_task_instance","status":"acknowledged","confidence":"confirmed","detected_at":"2026-12-30T07:41:05.226027Z","summary":"Task body.second[1] (pass 1) vanished from run looping of looped, and the run is still active.","dag_id":"looped","run_id":"looping","task_id":"body.second","map_index":1,"cause":"unknown","outcome":"run_active","group":"run:0f8fa73591b0642476a0","resolution":null,"occurrence":1,"opened_at":"2026-12-30T07:41:05.226027Z","updated_at":"2026-12-30T07:41:06.325883Z","resolved_at":null,"acknowledgement":{"at":"2026-12-30T07:41:06.325883Z","by":"on-call","note":null},"evidence":{"iteration":1,"witnesses":["memory","structure"],"reasons":["The row was there at the last poll.","The task expands to 2 rows."],"last_seen":{"at":"2026-12-30T07:41:05.104507Z","state":"none","state_read_at":"2026-12-30T07:41:04.660358Z","try_number":1},"trigger":null,"task_counts":{"before":{"not_in_flight":10},"before_total":10,"after":{"none":8},"after_total":8},"log_events":[],"jobs":[{"id":1,"component":"scheduler","hostname":"node-1","heartbeat_age_seconds":1.3}],"run":{"id":1,"state":"running","run_type":"manual","logical_date":"2026-12-30T07:41:03.906597Z","start_date":"2026-12-30T07:41:03.906604Z","end_date":null},"impact":{"ran_without_upstream":[],"ran_without_upstream_total":0,"stranded":[],"stranded_total":0,"can_never_end":false,"holds_max_active_runs_slot":false,"max_active_runs":16},"recovery":null,"had_finished":null}}',1);
CREATE TABLE counters (
            metric TEXT NOT NULL,
            labels TEXT NOT NULL,
            value INTEGER NOT NULL,
            PRIMARY KEY (metric, labels)
        );
INSERT INTO "counters" VALUES('explained_removals_total','["expansion"]',0);
INSERT INTO "counters" VALUES('explained_removals_total','["db_clean"]',0);
INSERT INTO "counters" VALUES('vanished_task_instances_total','["unknown"]',2);
CREATE TABLE cursors (sink TEXT PRIMARY KEY, seq INTEGER NOT NULL);
INSERT INTO "cursors" VALUES('stdout',2);
INSERT INTO "cursors" VALUES('webhook',2);
CREATE TABLE graphs (group_key TEXT PRIMARY KEY, body TEXT NOT NULL);
INSERT INTO "graphs" VALUES('run:0f8fa73591b0642476a0','{"tasks":[{"task_id":"body.__loop_gate","downstream":["publish"],"states":{"none":2},"lost":[],"mapped":false,"ran_without_upstream":false,"stranded":false},{"task_id":"body.first","downstream":["body.second"],"states":{"none":2},"lost":[],"mapped":false,"ran_without_upstream":false,"stranded":false},{"task_id":"body.second","downstream":["body.__loop_gate"],"states":{"none":2},"lost":[1,1],"mapped":true,"ran_without_upstream":false,"stranded":false},{"task_id":"extract","downstream":["body.first"],"states":{"none":1},"lost":[],"mapped":false,"ran_without_upstream":false,"stranded":false},{"task_id":"publish","downstream":[],"states":{"none":1},"lost":[],"mapped":false,"ran_without_upstream":false,"stranded":false}]}');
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
INSERT INTO "incidents" VALUES(1,'v-ae10e9281b5676ab5f4c','vanished_task_instance','acknowledged','confirmed','unknown','run_active','looped','looping','run:0f8fa73591b0642476a0','2026-12-30T07:41:05.226027Z','2026-12-30T07:41:05.226027Z','2026-12-30T07:41:06.325883Z','{"schema_version":1,"id":"v-ae10e9281b5676ab5f4c","kind":"vanished_task_instance","status":"acknowledged","confidence":"confirmed","detected_at":"2026-12-30T07:41:05.226027Z","summary":"Task body.second[1] (pass 1) vanished from run looping of looped, and the run is still active.","dag_id":"looped","run_id":"looping","task_id":"body.second","map_index":1,"cause":"unknown","outcome":"run_active","group":"run:0f8fa73591b0642476a0","resolution":null,"occurrence":1,"opened_at":"2026-12-30T07:41:05.226027Z","updated_at":"2026-12-30T07:41:06.325883Z","resolved_at":null,"acknowledgement":{"at":"2026-12-30T07:41:06.325883Z","by":"on-call","note":null},"evidence":{"iteration":1,"witnesses":["memory","structure"],"reasons":["The row was there at the last poll.","The task expands to 2 rows."],"last_seen":{"at":"2026-12-30T07:41:05.104507Z","state":"none","state_read_at":"2026-12-30T07:41:04.660358Z","try_number":1},"trigger":null,"task_counts":{"before":{"not_in_flight":10},"before_total":10,"after":{"none":8},"after_total":8},"log_events":[],"jobs":[{"id":1,"component":"scheduler","hostname":"node-1","heartbeat_age_seconds":1.3}],"run":{"id":1,"state":"running","run_type":"manual","logical_date":"2026-12-30T07:41:03.906597Z","start_date":"2026-12-30T07:41:03.906604Z","end_date":null},"impact":{"ran_without_upstream":[],"ran_without_upstream_total":0,"stranded":[],"stranded_total":0,"can_never_end":false,"holds_max_active_runs_slot":false,"max_active_runs":16},"recovery":null,"had_finished":null}}',1,NULL,NULL);
INSERT INTO "incidents" VALUES(2,'v-85ce548b288b3ac42ca7','vanished_task_instance','acknowledged','confirmed','unknown','run_active','looped','looping','run:0f8fa73591b0642476a0','2026-12-30T07:41:05.226027Z','2026-12-30T07:41:05.226027Z','2026-12-30T07:41:06.325035Z','{"schema_version":1,"id":"v-85ce548b288b3ac42ca7","kind":"vanished_task_instance","status":"acknowledged","confidence":"confirmed","detected_at":"2026-12-30T07:41:05.226027Z","summary":"Task body.second[1] (pass 2) vanished from run looping of looped, and the run is still active.","dag_id":"looped","run_id":"looping","task_id":"body.second","map_index":1,"cause":"unknown","outcome":"run_active","group":"run:0f8fa73591b0642476a0","resolution":null,"occurrence":1,"opened_at":"2026-12-30T07:41:05.226027Z","updated_at":"2026-12-30T07:41:06.325035Z","resolved_at":null,"acknowledgement":{"at":"2026-12-30T07:41:06.325035Z","by":"on-call","note":null},"evidence":{"iteration":2,"witnesses":["memory","structure"],"reasons":["The row was there at the last poll.","The task expands to 2 rows."],"last_seen":{"at":"2026-12-30T07:41:05.104507Z","state":"none","state_read_at":"2026-12-30T07:41:04.660358Z","try_number":1},"trigger":null,"task_counts":{"before":{"not_in_flight":10},"before_total":10,"after":{"none":8},"after_total":8},"log_events":[],"jobs":[{"id":1,"component":"scheduler","hostname":"node-1","heartbeat_age_seconds":1.3}],"run":{"id":1,"state":"running","run_type":"manual","logical_date":"2026-12-30T07:41:03.906597Z","start_date":"2026-12-30T07:41:03.906604Z","end_date":null},"impact":{"ran_without_upstream":[],"ran_without_upstream_total":0,"stranded":[],"stranded_total":0,"can_never_end":false,"holds_max_active_runs_slot":false,"max_active_runs":16},"recovery":null,"had_finished":null}}',1,NULL,NULL);
CREATE TABLE memory (
            check_name TEXT NOT NULL,
            key TEXT NOT NULL,
            value TEXT NOT NULL,
            PRIMARY KEY (check_name, key)
        );
INSERT INTO "memory" VALUES('triggers','airflow_release','"3.4.0 or later"');
INSERT INTO "memory" VALUES('vanished','rows/1','{"rows":"none\u001f0\u001f727b3d13\u001f0\u001f-1\u001f0\u001fextract\u001e\u001cnone\u001f0\u001f27583cdc\u001f0\u001f-1\u001f0\u001fpublish\u001e\u001cnone\u001f1\u001fc30fe58a\u001f0\u001f-1\u001f1\u001fbody.first\u001e\u001cnone\u001f1\u001f8d21a313\u001f0\u001f-1\u001f1\u001fbody.__loop_gate\u001e\u001cnone\u001f1\u001fef353c3a\u001f0\u001f0\u001f1\u001fbody.second\u001e\u001cnone\u001f1\u001f73e0c0a0\u001f0\u001f-1\u001f2\u001fbody.first\u001e\u001cnone\u001f1\u001f95d38139\u001f0\u001f-1\u001f2\u001fbody.__loop_gate\u001e\u001cnone\u001f1\u001ff2893888\u001f0\u001f0\u001f2\u001fbody.second","read_at":"2026-12-30T07:41:05.218149Z","newest_update":"2026-12-30T07:41:03.907634Z"}');
INSERT INTO "memory" VALUES('vanished','run/1','[[1,"looped","looping"],"2026-12-30 07:41:03.906604","running","8:17320977354","","2026-12-30T07:41:05.218149Z","2026-12-30 07:41:03.906604",true,false]');
INSERT INTO "memory" VALUES('vanished','bookmarks','{"run":1,"log":0,"gaps":[],"last_entry":null,"heartbeat":[1,"2026-12-30T07:41:03.898174Z"],"polled_at":"2026-12-30T07:41:05.606155Z"}');
INSERT INTO "memory" VALUES('audit','cleaned','{}');
INSERT INTO "memory" VALUES('vanished','followed/1','{"missing":[["body.second",1,1,null,false],["body.second",1,2,null,false]],"progress":"76b16d1cecf8a802921c8086a3bed84024454d5f1f85804b8273f70157d211b3","back":[],"unproven":[]}');
INSERT INTO "memory" VALUES('vanished','last_loss','1798616465.226027');
CREATE TABLE plans (
            seq INTEGER PRIMARY KEY AUTOINCREMENT,
            group_key TEXT NOT NULL,
            body TEXT NOT NULL
        );
INSERT INTO "plans" VALUES(1,'run:0f8fa73591b0642476a0','{"airflow_release":"3.4.0 or later","steps":[{"text":"No steps are known for a task in a loop: body.second. Start a new run of the DAG, or mend this one by hand.","command":null}],"reruns":[],"reruns_total":0}');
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
INSERT INTO "sqlite_sequence" VALUES('changes',4);
COMMIT;
