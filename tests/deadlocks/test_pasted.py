"""Whatever way a text came by, `ti-watchdog deadlocks` reads it whole, or says why not."""

import gzip
import json
import lzma
import re

import pytest

from tests.deadlocks.saved import POSTGRESQL, STATUS, STDERR, TEXTS, TRACEBACKS, explained, run
from tests.deadlocks.wrappings import EXPORTS, LAYOUTS, OF_INNODB, PASTES, messages, soft_wrapped
from ti_watchdog.deadlocks.pasted import MAX_INPUT_BYTES

LOG = TEXTS["mysql-8.0-log"]
IN_ENGLISH = {name: text for name, text in POSTGRESQL.items() if name.startswith("16")}
TIMES = {"kubectl": "2026-01-05T10:00:00.123456Z", "journald": "2026-01-05T10:00:00.000000Z"}
LOST_SAVEPOINT = "MySQLdb.OperationalError: (1305, 'SAVEPOINT sa_savepoint_1 does not exist')"
TIMED_OUT = """(psycopg.errors.QueryCanceled) canceling statement due to statement timeout
CONTEXT:  while deleting tuple (3,9) in relation "trigger"

[SQL: DELETE FROM trigger WHERE trigger.id IN (%(id_1)s, %(id_2)s)]
[parameters: {'id_1': 's3cret'}]
"""


def assert_reads_alike(text, changed, **but_for):
    original = [each["evidence"] | but_for for each in explained(text)]
    assert original
    assert [each["evidence"] for each in explained(changed)] == original


@pytest.mark.parametrize("paste", PASTES)
def test_a_paste_reads_as_the_original(paste):
    for text in (*TEXTS.values(), *IN_ENGLISH.values(), *TRACEBACKS.values()):
        is_dated_by_it = paste in TIMES and text in TRACEBACKS.values()
        time = {"occurred_at": TIMES[paste]} if is_dated_by_it else {}
        if (paste, text) != ("python repr", POSTGRESQL["16-jsonlog"]):
            assert_reads_alike(text, PASTES[paste](text), **time)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("change", OF_INNODB | LAYOUTS)
def test_innodbs_report_is_read_without_its_stars_and_in_any_layout(change, name):
    if (name, change) == ("mysql-5.7-status", "no stars, rules or backticks"):
        text = TEXTS[name].replace("by sku", "by_sku")  # Else the name's end would be a guess.
    else:
        text = TEXTS[name]
    assert_reads_alike(text, (OF_INNODB | LAYOUTS)[change](text))


@pytest.mark.parametrize("name", IN_ENGLISH | TRACEBACKS)
@pytest.mark.parametrize("change", LAYOUTS)
def test_postgresqls_log_and_a_traceback_are_read_in_any_layout(change, name):
    text = (IN_ENGLISH | TRACEBACKS)[name]
    assert_reads_alike(text, LAYOUTS[change](text))


@pytest.mark.parametrize("step", [1, -1], ids=["oldest first", "newest first"])
@pytest.mark.parametrize("split", [messages, str.splitlines])
@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_reads_as_the_log(export, split, step):
    for text in (LOG, TEXTS["mariadb-10.11-log"], STDERR):
        assert_reads_alike(text, EXPORTS[export](split(text)[::step]))


def test_a_wrapped_report_with_no_lock_in_it_keeps_its_client_and_statement_apart():
    half = LOG[: LOG.index("\n", LOG.index("UPDATE task_instance"))]
    assert_reads_alike(half, soft_wrapped(half))


def test_syslogs_numbered_lines_and_tabs_are_read():
    lines = enumerate(STDERR.replace("\t", "#011").splitlines(), 1)
    text = "".join(f"Jan  5 10:00:03 db postgres[9]: [7-{n}] {line}\n" for n, line in lines)
    assert_reads_alike(STDERR, text)


def test_jsonlog_is_read_indented_and_as_cloudnativepg_writes_it():
    entries = [json.loads(line) for line in POSTGRESQL["16-jsonlog"].splitlines()]
    assert_reads_alike(POSTGRESQL["16-jsonlog"], json.dumps(entries, indent=2))
    names = {"state_code": "sql_state_code", "timestamp": "log_time", "statement": "query"}
    names |= {"user": "user_name", "remote_host": "connection_from", "pid": "process_id"}
    records = ({names.get(key, key): str(value) for key, value in e.items()} for e in entries)
    text = "\n".join(json.dumps({"logger": "postgres", "record": each}) for each in records)
    assert_reads_alike(POSTGRESQL["16-jsonlog"], text)


def test_a_traceback_is_read_from_airflow_3s_json_log():
    for text in TRACEBACKS.values():
        value = text.rpartition("sqlalchemy.exc.OperationalError: ")[2]
        entry = {"event": "Task failed", "error_detail": [{"exc_value": value}]}
        assert_reads_alike(text, json.dumps(entry))


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (gzip.compress((LOG + "x" * 99).encode())[:-9], "gzip file is cut off"),
        (EXPORTS["CloudWatch"]([*messages(LOG), "more"])[:-20], "JSON is cut off"),
        (EXPORTS["Logs Insights"]([*messages(LOG), "more"])[:-8], "JSON is cut off"),
    ],
    ids=["gzip", "indented JSON", "JSON on one line"],
)
def test_what_is_left_of_a_cut_file_is_read_and_the_cut_is_named(damaged, cause):
    assert_reads_alike(LOG, damaged)
    assert cause in run(damaged).stderr


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"x" * (MAX_INPUT_BYTES + 1), "input is larger than 32 MiB"),
        (lambda: gzip.compress(bytes(MAX_INPUT_BYTES + 1), 1), "unpacked, the input is larger"),
        (lambda: b"\x1f\x8bnonsense that is long", "gzip file is damaged"),
        (lambda: lzma.compress(STATUS.encode()), "not text: unpack an archive"),
        (lambda: b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
        (lambda: STATUS.encode("utf-16-le"), "save the report as text in UTF-8"),
        (lambda: STATUS.encode("utf-32"), "save the report as text in UTF-8"),
    ],
)
def test_input_that_cannot_be_read_is_refused(make, cause):
    result = run(make())
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "It is empty"),
        (
            re.sub(r"(?s)LATEST DETECTED DEADLOCK.*TRANSACTION \(\d\)\n", "", STATUS),
            "no deadlock since it started",
        ),
        (STDERR.partition("ERROR")[0], "the line that log_lock_waits adds"),
        ("(1205, 'Lock wait timeout exceeded; try restarting transaction')", "a long wait"),
        ("ERROR - Task deadlock (no runnable tasks); marking run failed", "ti-watchdog audit"),
        (POSTGRESQL["16-csvlog"].replace(",", ";"), "a spreadsheet"),
        (f"{LOST_SAVEPOINT}\n[SQL: ROLLBACK TO SAVEPOINT sa_savepoint_1]", "error 1213 higher"),
        (TIMED_OUT, "row lock that statement_timeout ended, in the triggerer's delete of unused"),
        (json.dumps({"message": TIMED_OUT}), "(triggerer: clean_unused). The server keeps no"),
        (TIMED_OUT.replace("CONTEXT", "").replace("tuple", ""), "was slow or waited for a lock"),
        ("LockNotAvailable: could not obtain lock on row in relation", "would not wait"),
        ("InFailedSqlTransaction: current transaction is aborted, commands", "the first error"),
        ("We had a deadlock.", "in another form. Expected"),
        ("hello", "Expected the output of SHOW ENGINE"),
    ],
    ids=range(14),
)
def test_a_text_without_a_report_gives_none_and_says_what_it_is(text, cause):
    result = run(text, "--format", "json")
    assert (result.exit_code, result.stdout) == (0, "[]\n")
    assert "no deadlock report in this text" in result.stderr
    assert "s3cret" not in result.stderr
    assert cause in result.stderr
