"""A known report, however it is wrapped, gives the same deadlock or a refusal, and no other."""

import json
import random
import re
from collections import Counter

import pytest

from tests.deadlocks.saved import POSTGRESQL, STATUS, STDERR, TEXTS, TRACEBACKS, explained, run
from tests.deadlocks.wrappings import (
    EXPORTS,
    LAYOUTS,
    PASTES,
    as_csv,
    each_line,
    escaped,
    hard_wrapped,
    messages,
)
from ti_watchdog.deadlocks.pasted import decode, explain_text

MYSQL, PSYCOPG = TRACEBACKS.values()
PSYCOPG2 = PSYCOPG.replace("[SQL:", "\n[SQL:")  # Its message ends with a line break.
ERROR = "sqlalchemy.exc.OperationalError: "
KNOWN = {
    **TEXTS,
    **{name: text for name, text in POSTGRESQL.items() if name.startswith("16")},
    **{"mysql": MYSQL, "psycopg": PSYCOPG, "psycopg2": PSYCOPG2},
}


def pick(*names):
    return {name: (PASTES | LAYOUTS)[name] for name in names}


PREFIXES = pick("syslog", "journald", "kubectl") | {"compose": each_line("db-1  | ")}
CARRIERS = {
    **{f"{name} of lines": lambda t, to=to: to(t.splitlines()) for name, to in EXPORTS.items()},
    **{f"{name} of messages": lambda t, to=to: to(messages(t)) for name, to in EXPORTS.items()},
    **pick("batch mode", "python repr", "json", "indented json", "docker's json log"),
}
# On its way to us a text may meet one of each, in this order. An export is a file, and only what
# is read on a screen gets another layout.
WAYS = (
    (pick("last line first"), PREFIXES, CARRIERS),
    (PREFIXES, {name: each for name, each in LAYOUTS.items() if name != "last line first"}),
    (pick("docker's json log", "python repr"), PREFIXES, CARRIERS),
)
AT_LAST = (
    pick("indented", "tab-indented", "markdown", "quoted"),
    pick("crlf", "bom", "no-break spaces", "PowerShell", "big-endian", "gzip"),
)


def facts(text, warn=print):
    """A traceback has no time of its own, and white space in a statement does not count."""
    data = text if isinstance(text, bytes) else text.encode()
    return [
        [
            (found["victim"], found["parsed"], found["table"]),
            None if any("losing side" in gap for gap in found["gaps"]) else found["occurred_at"],
            *(
                side | {"statement": "".join((side["statement"] or "").split())}
                for side in found["transactions"]
            ),
        ]
        for found in (each.evidence for each in explain_text(decode(data, warn), warn))
    ]


def trials(seed, count):
    chance = random.Random(seed)
    originals = {name: facts(text) for name, text in KNOWN.items()}
    for _ in range(count):
        name, text = chance.choice(list(KNOWN.items()))
        steps, warnings = [name], []
        for choices in (*chance.choice(WAYS), *AT_LAST):
            if chance.random() < 0.5:
                steps.append(chance.choice(list(choices)))
                text = choices[steps[-1]](text)
        found, original = facts(text, warnings.append), originals[name]
        is_refused = not found or (warnings and all(each in original for each in found))
        yield steps, "same" if found == original else "refused" if is_refused else "another"


@pytest.mark.parametrize(
    ("seed", "count"), [(1, 300), pytest.param(2, 5000, marks=pytest.mark.full_size)]
)
def test_a_wrapped_report_gives_the_same_deadlock_or_a_refusal(seed, count):
    results = list(trials(seed, count))

    assert [steps for steps, outcome in results if outcome == "another"] == []
    assert Counter(outcome for _, outcome in results)["same"] > 0.9 * count


def test_what_cannot_be_unwrapped_for_sure_is_refused_with_its_cause():
    result = run(" ".join(as_csv(messages(STDERR)).split()), "--format", "json")

    assert (result.exit_code, result.stdout) == (0, "[]\n")
    assert "1 report could not be read. The lines were joined" in result.stderr


def sides(text):
    (incident,) = explained(text)
    return [(each["thread_id"], each["statement"]) for each in incident["evidence"]["transactions"]]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_wrapped_repr_before_a_prefixed_traceback_is_one_deadlock(prefix):
    detail = PSYCOPG[PSYCOPG.index("DETAIL") : PSYCOPG.index("\nThe above")]
    logged = f"Task failed: {ERROR[:-2]}({'deadlock detected' + chr(10) + detail!r})"
    drivers = PSYCOPG.partition("\nThe above")[0]  # It has no statement.

    for width in range(70, 200, 3):
        text = f"{hard_wrapped(PREFIXES[prefix](logged), width)}\n{PREFIXES[prefix](drivers)}"
        assert facts(text) == facts(drivers), width


def test_a_line_that_is_not_the_next_wait_adds_no_process():
    lines = STDERR.splitlines()
    lines[7] = "\tsince 2025, ShareLock has been waited for by 17"

    assert [pid for pid, _ in sides("\n".join(lines))] == [1629]


@pytest.mark.parametrize("text", [STDERR, STATUS], ids=["postgresql", "innodb"])
def test_a_piece_of_a_report_beside_the_whole_is_no_second_deadlock(text):
    piece = re.split(r"\tProcess 1628 waits|\*\*\* \(2\) TRANSACTION", text)[0]

    assert sides(piece + text) == sides(text)


def as_airflow_3_logs_it(time, error):
    cause = error.partition(") ")[2].partition("\n[SQL")[0]
    chain = [{"exc_type": "OperationalError", "exc_value": each} for each in (error, cause)]
    return json.dumps({"timestamp": time, "level": "error", "event": "Failed", "exception": chain})


DATINGS = {
    "json_logs": as_airflow_3_logs_it,
    "docker": lambda time, error: "\n".join(
        json.dumps({"log": f"{line}\n", "time": time}) for line in error.splitlines()
    ),
    "kubectl": lambda time, error: each_line(f"{time} ")(error),
    "Logs Insights": lambda time, error: json.dumps(
        [{"field": "@timestamp", "value": time}, {"field": "@message", "value": error}]
    ),
}
TIMES = [f"2026-04-0{day}T06:30:00.250000Z" for day in (1, 2, 3)]
WITHOUT_PARAMETERS = re.sub(r"\[parameters.*\n", "", MYSQL.rpartition(ERROR)[2])


@pytest.mark.parametrize("dating", DATINGS)
def test_like_errors_are_told_apart_and_dated_by_what_is_around_them(dating):
    found = explained("\n".join(DATINGS[dating](time, WITHOUT_PARAMETERS) for time in TIMES))

    assert [each["evidence"]["occurred_at"] for each in found] == TIMES
    assert all(each["evidence"]["transactions"][0]["statement"] for each in found)


def test_a_damaged_line_among_json_lines_is_not_passed_over_in_silence():
    first, *others = (as_airflow_3_logs_it(time, WITHOUT_PARAMETERS) for time in TIMES)
    result = run("\n".join([first.replace('"level":', "level:"), *others]))

    assert "damaged" in result.stderr


def test_a_csvs_times_count_too_and_syslogs_have_no_year_but_tell_errors_apart():
    rows = "".join(
        f'{1775025000250 + day * 86_400_000},"{WITHOUT_PARAMETERS}"\n' for day in range(3)
    )
    found = explained(f"Exported today\n\ntimestamp,message\n{rows}")
    assert [each["evidence"]["occurred_at"] for each in found] == TIMES

    days = (each_line(f"Apr  {day} 06:30:00 web app[7]: ")(WITHOUT_PARAMETERS) for day in (1, 2))
    assert [each["evidence"]["occurred_at"] for each in explained("".join(days))] == [None, None]


@pytest.mark.parametrize("change", [str, escaped, LAYOUTS["one line"]])
def test_a_proxys_words_between_the_number_and_the_message_do_not_hide_it(change):
    words = "target: shop.-.primary: vttablet: rpc error: code = Aborted desc = Deadlock found"
    text = MYSQL.replace("Deadlock found", words).replace(
        "transaction')", 'transaction (errno 1213) (sqlstate 40001): Sql: "s3cret-argument"\')'
    )

    assert sides(change(text)) == sides(MYSQL)


@pytest.mark.parametrize("start", [ERROR, "DETAIL", "Process 1626 waits"])
@pytest.mark.parametrize("above", ["", "RuntimeError: the flush failed: deadlock detected\n"])
def test_the_statement_after_a_blank_line_is_found_wherever_the_paste_starts(start, above):
    assert sides(above + PSYCOPG2[PSYCOPG2.rindex(start) :]) == sides(PSYCOPG)


def test_the_statement_of_the_next_error_is_not_the_victims():
    after = "OperationalError: (1305, 'SAVEPOINT a does not exist')\n[SQL: ROLLBACK TO SAVEPOINT a]"

    assert sides(f"{MYSQL.rpartition('[SQL')[0]}{after}") == [(None, None)]


@pytest.mark.parametrize("words", [("pid_A", "pid_B", "pid_C"), ("<a>", "<b>", "<c>"), ("X",) * 3])
@pytest.mark.parametrize("change", [str, escaped, PASTES["syslog"], LAYOUTS["one line"]])
def test_words_in_the_place_of_process_ids_leave_every_side_and_statement(words, change):
    text = STDERR.replace("transaction 10", "transaction txn_")
    for pid, word in zip(("1629", "1628", "1630"), words, strict=True):
        text = text.replace(pid, word)

    assert sides(change(text)) == [(None, statement) for _, statement in sides(STDERR)]
    (incident,) = explained(text)
    assert incident["evidence"]["parsed"] == "complete"
    assert len(explained(text + text.replace("04:02:48", "05:00:00"))) == 2


def test_no_process_id_is_made_up_for_a_word():
    (incident,) = explained(PSYCOPG.replace("1626", "A").replace("1634", "B"))

    both = [
        (each["thread_id"], each["blocked_by"]) for each in incident["evidence"]["transactions"]
    ]
    assert both == [(None, None)] * 2


def test_words_in_the_place_of_innodbs_ids_leave_every_side_and_statement():
    text = re.sub(r"(thread id|query id|thread handle|trx id|TRANSACTION) \d+", r"\1 xxx", STATUS)

    assert sides(text) == [(None, statement) for _, statement in sides(STATUS)]


def test_a_detail_that_cannot_be_read_is_not_blamed_on_the_servers_setting():
    result = run(re.sub(r"(?s)Process 1629 waits.*?(?=\n2026)", "[removed]", STDERR))

    assert "DETAIL has a form that is not known" in result.stdout
    assert "log_error_verbosity" not in result.stdout
