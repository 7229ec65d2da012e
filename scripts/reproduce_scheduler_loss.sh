#!/usr/bin/env bash
# Shows how the scheduler of Airflow 3.2.2 to 3.4.1 deletes a task instance that is deferring.
# It needs only MySQL 8 or 9 and its client, and passes its arguments to that:
#
#   MYSQL_PWD=... bash reproduce_scheduler_loss.sh -h 127.0.0.1 -u root
#
# It makes a database of its own and drops it. It exits with 0 if the row was lost, else with 1.
set -euo pipefail

database="lost_row_demo_$$"
client=("${MYSQL:-mysql}" "$@" --batch --skip-column-names)
sql() { # A session of its own, at the isolation level that Airflow sets
    "${client[@]}" "$database" -e "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; $1"
}

"${client[@]}" -e "CREATE DATABASE $database"
trap 'wait; "${client[@]}" -e "DROP DATABASE $database"' EXIT

# Airflow's tables, cut down to what matters: 1,000 deferred tasks, and one that is running.
sql "
CREATE TABLE \`trigger\` (id INT AUTO_INCREMENT PRIMARY KEY);
CREATE TABLE asset_watcher (trigger_id INT NOT NULL, KEY (trigger_id));
CREATE TABLE callback (trigger_id INT, KEY (trigger_id));
CREATE TABLE task_instance (
    id INT PRIMARY KEY, state VARCHAR(20), trigger_id INT, KEY ti_trigger_id (trigger_id),
    FOREIGN KEY (trigger_id) REFERENCES \`trigger\` (id) ON DELETE CASCADE);
INSERT INTO \`trigger\`
    WITH RECURSIVE n (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 1000)
    SELECT id FROM n;
INSERT INTO task_instance SELECT id, 'deferred', id FROM \`trigger\`;
INSERT INTO task_instance VALUES (0, 'running', NULL);
ANALYZE TABLE \`trigger\`, task_instance" >/dev/null

# SchedulerJobRunner._remove_unreferenced_triggers
sweep="DELETE FROM \`trigger\`
WHERE NOT EXISTS (SELECT 1 FROM asset_watcher WHERE asset_watcher.trigger_id = \`trigger\`.id)
  AND NOT EXISTS (SELECT 1 FROM callback WHERE callback.trigger_id = \`trigger\`.id)
  AND NOT EXISTS (SELECT 1 FROM task_instance WHERE task_instance.trigger_id = \`trigger\`.id)"
echo "Server: $(sql 'SELECT VERSION()')"
echo "Plan for task_instance: $(sql "EXPLAIN FORMAT=TRADITIONAL $sweep" | grep -w task_instance | cut -f 2)"

# At 0 s a session locks one trigger for 4 s. That only stretches the sweep, so no luck is needed.
sql "BEGIN; SELECT 1 FROM \`trigger\` WHERE id = 500 FOR UPDATE; DO SLEEP(4); COMMIT" >/dev/null &
sleep 1
# At 1 s the sweep starts. It reads every trigger_id of task_instance once, and scans the triggers.
sql "$sweep" &
sleep 1
# At 2 s the running task defers, in one transaction. The scan has yet to reach its new trigger.
sql "BEGIN; INSERT INTO \`trigger\` VALUES ();
     UPDATE task_instance SET state = 'deferred', trigger_id = LAST_INSERT_ID() WHERE id = 0; COMMIT"
echo "The task after it deferred: $(sql 'SELECT state FROM task_instance WHERE id = 0')"
wait

state=$(sql 'SELECT state FROM task_instance WHERE id = 0')
echo "The task after the sweep: ${state:-LOST}"
[ -z "$state" ]
