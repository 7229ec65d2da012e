"""Runs inside Airflow, and logs who sends each statement that writes or locks."""

import json
import os
import re
import sys
from pathlib import Path

import greenlet
from sqlalchemy import event
from sqlalchemy.engine import Engine

LOG = Path(os.environ["AIRFLOW_HOME"]) / "statements.jsonl"
# SELECT ... FOR NO KEY UPDATE OF dag_run SKIP LOCKED
WRITES_OR_LOCKS = re.compile(
    r"\b(INSERT|UPDATE|DELETE|REPLACE INTO|MERGE|CREATE|DROP|ALTER|TRUNCATE|LOCK|SHARE)\b"
    r"|(?i:^\s*(insert|update|delete|create|drop|alter|lock)\b|advisory|(get|release)_lock)"
)
# 2026-01-05, 0198c2f4a7b07c31
VARIES = re.compile(r"[0-9a-f-]{32,36}|\d+")
SERVICES = ("scheduler", "triggerer", "dag-processor", "api-server", "webserver")
# Airflow 2's scheduler forks these two, so only the stack tells them from it.
FORKED = {"task_run": "worker", "_run_processor_manager": "dag-processor"}

# A child process inherits it, whatever its own arguments are.
_command = next((word for word in sys.argv[1:2] if word in SERVICES), "cli")
COMMAND = os.environ.setdefault("STATEMENTS_SENT_BY", _command)
_seen = set()


def _frames():
    """Innermost first. An asynchronous session runs its statements in a greenlet of their own."""
    frame, runner = sys._getframe(), greenlet.getcurrent()
    while frame:
        yield frame
        frame = frame.f_back
        if frame is None and (runner := runner.parent):
            frame = runner.gr_frame


def _calls():
    """Airflow's functions on the stack, and `retry` for each loop that would repeat them."""
    for frame in _frames():
        if frame.f_globals.get("__name__", "").startswith(("airflow", "unusual_prefix")):
            attempt = getattr(frame.f_locals.get("attempt"), "retry_state", None)
            if attempt and attempt.outcome is None:
                yield "retry"
            name = frame.f_code.co_name
            # The wrapper that provides a session commits it after its function has returned.
            if name.startswith("wrap") and "func" in frame.f_locals:
                name = getattr(frame.f_locals["func"], "__name__", name)
            yield f"{frame.f_globals['__name__']}:{name}:{frame.f_lineno}"


def sender():
    """The component that is running, and its calls."""
    calls = list(_calls())
    forked = (FORKED.get(call.split(":")[1]) for call in calls if ":" in call)
    return next(filter(None, forked), COMMAND), calls


def _as_received(cursor, statement):
    """Most drivers put the values into the text. With asyncpg the server sees none."""
    cursor = getattr(cursor, "_cursor", cursor)
    text = getattr(cursor, "query", None) or getattr(cursor, "_executed", None) or statement
    return text if isinstance(text, str) else bytes(text).decode(errors="replace")


@event.listens_for(Engine, "after_cursor_execute")
def _log(_connection, cursor, statement, *_):
    if statement.startswith("SHOW") or not WRITES_OR_LOCKS.search(statement):
        return
    received, (component, calls) = _as_received(cursor, statement), sender()
    key = hash((VARIES.sub("", received), *calls))
    if key not in _seen:
        _seen.add(key)
        entry = {"component": component, "calls": calls, "sent": statement, "received": received}
        with LOG.open("ab", buffering=0) as log:
            log.write(json.dumps(entry).encode() + b"\n")
