"""Writes tests/deadlocks/recordings/: each statement that a real Airflow writes or locks with."""

import argparse
import json
import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.deadlocks import recorded
from tests.e2e.chores import CHORES
from tests.e2e.examples import Examples, airflow_with_examples
from tests.e2e.stack import DAGS
from tests.support.servers import start_server
from ti_watchdog.deadlocks.sql.masking import STATES, tokenize

SETTINGS = {
    # Airflow 2's default, with which its workers schedule too.
    "scheduler__schedule_after_task_execution": None,
    "scheduler__scheduler_idle_sleep_time": 1,
    "scheduler__dag_dir_list_interval": 5,
    "scheduler__parsing_cleanup_interval": 10,
    "scheduler__trigger_timeout_check_interval": 5,
    "scheduler__min_file_process_interval": 600,
    "dag_processor__min_file_process_interval": 600,
}
# Values that tell one operation from another.
TELLING = STATES | {"__fail__"}
PLUMBING = {"create_session", "wrapped_function", "commit", "_get_session", "<genexpr>"}
# ('x', 1), ('x', 1), ('x', 1)
REPEATS = re.compile(r"(\([^()]*\)|[^ ()]+)(?:, ?\1){2,}(?=[ ,)]|$)")
# %(dag_id_1_12)s, $12, _airflow_deleted__log__20260105100000
NUMBERED = {r"%\(\w+\)s": "%(p)s", r"\$\d+": "$1", r"__\d{14}": "__20260105100000"}


def run_airflow(release, flavor, home):
    """The examples run with the guard, and the chores after a restart without it."""
    with start_server(flavor) as server:
        database = server.create_database(release=None)
        airflow = airflow_with_examples(release, home, database, **SETTINGS)
        shutil.copy(DAGS / "statement_log.py", home / "config")
        with (home / "config" / "airflow_local_settings.py").open("a") as settings:
            settings.write("import statement_log\n")
        with airflow:
            Examples(airflow).run()
            shutil.rmtree(home / "plugins")
            for chore in CHORES:
                print(chore.__name__, flush=True)
                chore(airflow)


def without_values(sql, engine):
    tokens = tokenize(sql, engine)
    assert tokens[-1].kind != "doubtful", f"it cannot be read: {sql[:300]}"
    parts = []
    for token in tokens:
        text = token.text
        if token.kind == "number":
            text = text if text == "0" else "1"
        elif token.kind == "string" and text[1:-1] not in TELLING:
            text = "'x'"
        parts.append(" " * token.spaced + text)
    text = "".join(parts).strip()
    for numbered, plain in NUMBERED.items():
        text = re.sub(numbered, plain, text)
    # Two of a batch, or of a list's equal items, stand for any number.
    return REPEATS.sub(r"\1, \1", ";".join(text.split(";")[:2]))


def condense(log, engine):
    functions = defaultdict(set)
    for entry in map(json.loads, log.read_text().splitlines()):
        names = [call.split(":")[1] for call in entry["calls"] if ":" in call]
        if "migratedb" in names:
            continue
        retried = "retried" if "retry" in entry["calls"] else "once"
        for form, sql in (("client", entry["sent"]), ("server", entry["received"])):
            key = form, entry["component"], retried, without_values(sql, engine)
            functions[key].add(next((name for name in names if name not in PLUMBING), "commit"))
    return [
        recorded.Recorded(form, component, retried, " ".join(sorted(names)), sql)
        for (form, component, retried, sql), names in functions.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", choices=recorded.RELEASES, help="default: each")
    parser.add_argument("--flavor", choices=recorded.ENGINES, help="default: each")
    chosen = parser.parse_args()
    for release in [chosen.release] if chosen.release else recorded.RELEASES:
        for flavor in [chosen.flavor] if chosen.flavor else recorded.ENGINES:
            home = Path(tempfile.mkdtemp(prefix="airflow-"))
            print(f"Airflow {release} on {flavor}. If it fails, its logs stay in {home}")
            run_airflow(release, flavor, home)
            statements = condense(home / "statements.jsonl", recorded.ENGINES[flavor])
            recorded.write(release, flavor, statements)
            shutil.rmtree(home)
            print(f"{len(statements)} statements")


if __name__ == "__main__":
    main()
