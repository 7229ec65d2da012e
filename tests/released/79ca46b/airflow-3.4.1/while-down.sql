DELETE FROM task_instance WHERE run_id = 'looping' AND task_id = 'body.first' AND region_index = 2;
