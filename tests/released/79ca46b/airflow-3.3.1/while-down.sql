DELETE FROM "trigger" WHERE id IN ( SELECT trigger_id FROM task_instance WHERE run_id = 'in_flight' AND task_id = 'wait');
DELETE FROM task_instance WHERE run_id = 'quiet' AND task_id = 'publish';
UPDATE task_instance SET state = 'failed' WHERE run_id = 'back_at_work' AND task_id = 'wait';
UPDATE dag_run SET state = 'failed', end_date = updated_at WHERE run_id = 'active';
DELETE FROM dag_run WHERE run_id = 'stranded';
DELETE FROM "trigger" WHERE classpath = 'acme.triggers.Forgotten';
UPDATE "trigger" SET triggerer_id = NULL WHERE classpath = 'acme.triggers.Rates';
