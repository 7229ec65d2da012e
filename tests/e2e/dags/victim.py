"""Runs inside Airflow, and has the server answer one chosen statement as it does in a deadlock."""

import json
import os
import re
from pathlib import Path

from sqlalchemy import event
from sqlalchemy.engine import Engine
from statement_log import sender

KNOB = Path(os.environ["AIRFLOW_HOME"]) / "knobs" / "victim"
FAILURES = {
    # InnoDB rolls the whole transaction back, with its savepoints.
    "mysql": ("ROLLBACK", "SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213"),
    "postgresql": ("DO $$ BEGIN RAISE deadlock_detected; END $$",),
}


@event.listens_for(Engine, "do_execute")
@event.listens_for(Engine, "do_executemany")
def _fail_once(cursor, statement, _parameters, context):
    try:
        component, pattern = json.loads(KNOB.read_text())
        if not re.search(pattern, statement, re.DOTALL) or sender()[0] != component:
            return
        KNOB.unlink()
    except FileNotFoundError:
        return
    draft = KNOB.with_name("draft")
    draft.write_text(json.dumps(statement))
    draft.replace(KNOB.with_name("struck"))
    for each in FAILURES[context.dialect.name]:
        cursor.execute(each)
