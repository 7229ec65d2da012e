DELETE FROM "trigger" WHERE id IN ( SELECT trigger_id FROM task_instance WHERE run_id = 'in_flight' AND task_id = 'wait');
