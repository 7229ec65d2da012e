"""Saved and pasted texts, through `ti-watchdog deadlocks` and the function behind it."""

import json
import lzma
import re
import textwrap
from importlib.resources import files

import jsonschema
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.deadlocks.saved import STATUS, TEXTS
from tests.support.collisions import SECRET
from ti_watchdog.cli import main
from ti_watchdog.deadlocks.offline import explain_text
from ti_watchdog.deadlocks.pasted.decoding import MAX_INPUT_BYTES

UPSTREAM = "trigger_cleanup_vs_timeout_sweep"


def run(data, *arguments):
    return CliRunner().invoke(main, ["deadlocks", "-", *arguments], input=data)


def explained(data):
    result = run(data, "--format", "json")
    assert result.exit_code == 0, result.output
    assert_no_secret(result.output)
    return json.loads(result.stdout)


def assert_no_secret(output):
    assert SECRET[:6] not in output
    assert SECRET.encode().hex()[:12] not in output


def each_line(prefix):
    return lambda text: "".join(f"{prefix}{line}\n" for line in text.splitlines())


def escaped(text):
    return text.replace("\\", "\\\\").replace("\n", "\\n")


PASTES = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "utf-16": lambda text: text.encode("utf-16"),
    "indented": lambda text: textwrap.indent(text, "    "),
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "backslash G": lambda text: (
        f"{'*' * 27} 1. row {'*' * 27}\n  Type: InnoDB\n  Name: \nStatus: \n{text}\n1 row in set"
    ),
    "batch mode": lambda text: f"Type\tName\tStatus\nInnoDB\t\t{escaped(text)}\n",
    "python repr": lambda text: repr([("InnoDB", "", text)]),
    "json": lambda text: json.dumps({"Type": "InnoDB", "Status": text}),
    "indented json": lambda text: json.dumps([{"Type": "InnoDB", "Status": text}], indent=2),
    "docker's json log": lambda text: "".join(
        json.dumps({"log": f"{line}\n", "stream": "stderr"}) + "\n" for line in text.splitlines()
    ),
    "markdown": lambda text: f"We see this twice a day:\n\n```\n{text}\n```\n",
    "quoted": each_line("> "),
    "syslog": each_line("Mar  2 09:15:07 db-1 mysqld[812]: "),
    "compose": each_line("\x1b[36mmysql-1  |\x1b[0m "),
    "kubectl": each_line("2026-01-05T10:00:00.123456789Z "),
}


@pytest.mark.parametrize("paste", PASTES)
def test_a_paste_reads_as_the_original(paste):
    for name, text in TEXTS.items():
        original, pasted = explained(text), explained(PASTES[paste](text))
        assert original, name
        assert [each["evidence"] for each in pasted] == [each["evidence"] for each in original], (
            name
        )


def test_an_old_report_with_a_table_lock_and_multi_line_and_cut_statements():
    (incident,) = explained(TEXTS["mysql-5.7-status"])
    first, second = incident["evidence"]["transactions"]
    assert first == {
        "trx_id": "90011",
        "thread_id": 4100200300,
        "statement": "UPDATE stock SET note = ? WHERE sku = ?",
        "component": "unknown",
        "operation": "unknown",
        "description": "an unrecognised statement",
        "host": "app-1.internal",
        "user": "shop",
        "active_seconds": 2,
        "row_locks": 2,
        "holds": [],
        "waits_for": {
            "schema": "web-shop",
            "table": "stock",
            "index": "by sku",
            "mode": "X",
            "scope": "insert_intention",
            "rows": [],
        },
        "blocked_by": 2,
    }
    assert second["statement"] == "INSERT INTO orders (sku, card) VALUES (?, …"
    assert (second["waits_for"]["index"], second["waits_for"]["mode"]) == (None, "AUTO-INC")
    assert incident["evidence"]["victim"] == 1
    assert incident["evidence"]["occurred_at"] == "2024-03-02T09:15:07.000000Z"
    assert incident["evidence"]["time_zone_assumed"]


def test_a_search_that_went_too_deep_names_its_one_transaction_as_victim():
    (incident,) = explained(TEXTS["mysql-5.7-too-deep"])
    assert (len(incident["evidence"]["transactions"]), incident["evidence"]["victim"]) == (1, 1)


def test_a_log_without_headings_is_split_where_each_cycle_closes():
    found = [each["evidence"] for each in explained(TEXTS["mysql-8.0-log-bare"])]
    assert [(len(each["transactions"]), each["victim"]) for each in found] == [(3, None), (2, None)]


@pytest.mark.parametrize(
    ("log", "status", "count"),
    [
        ("mysql-8.0-log-bare", "mysql-8.0-status", 2),
        ("mariadb-10.11-log", "mariadb-10.11-status", 1),
    ],
)
def test_a_deadlock_in_two_sources_is_one_incident_with_the_fuller_report(log, status, count):
    found = explained(TEXTS[log] + TEXTS[status])
    assert len(found) == count
    assert found[-1]["id"] == explained(TEXTS[status])[0]["id"]
    assert (found[-1]["group"], bool(found[-1]["evidence"]["victim"])) == (UPSTREAM, True)


def test_half_a_report_gives_what_it_has():
    (incident,) = explained(STATUS.partition("*** (1) WAITING")[0])
    (only,) = incident["evidence"]["transactions"]
    assert (only["operation"], only["waits_for"]) == ("clean_unused", None)
    assert (incident["evidence"]["parsed"], incident["evidence"]["victim"]) == ("partial", None)


def test_a_report_in_an_unknown_form_is_kept_redacted_and_marked():
    (incident,) = explained(f"LATEST DETECTED DEADLOCK\nwaiting on task_instance for {SECRET} 42\n")
    assert (incident["group"], incident["evidence"]["parsed"]) == ("unparsed", "failed")
    assert incident["evidence"]["unparsed_lines"] == ["waiting ? task_instance for ?"]


def test_a_status_text_without_a_deadlock_gives_none_and_says_so():
    quiet = re.sub(r"LATEST DETECTED DEADLOCK.*TRANSACTION \(\d\)\n", "", STATUS, flags=re.DOTALL)
    result = run(quiet, "--format", "json")
    assert (result.exit_code, result.stdout) == (0, "[]\n")
    assert "no deadlock report" in result.stderr


def test_the_text_form_says_who_lost_and_what_to_do():
    output = run(STATUS.replace(" admin ", " ad\x1b[2Jmin ")).stdout
    assert_no_secret(output)
    assert "\x1b" not in output
    for expected in (UPSTREAM, "rolled back", "triggerer: clean_unused", "etl / nightly / wait"):
        assert expected in output
    assert "trigger_timeout_check_interval" in output


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"x" * (MAX_INPUT_BYTES + 1), "larger than 32 MiB"),
        (lambda: lzma.compress(STATUS.encode()), "compressed with xz"),
    ],
)
def test_input_that_cannot_be_read_is_refused(make, cause):
    result = run(make())
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_a_text_cut_at_any_line_or_inside_a_statement_shows_no_secret():
    for text in TEXTS.values():
        ends = [line.end() for line in re.finditer(r"^(?! ?\d+:).+\n", text, re.MULTILINE)]
        inside = range(text.index(SECRET) - 5, text.index(SECRET) + 25)
        for cut in (*ends, *inside):
            for part in (text[:cut], text[cut:]):
                assert_no_secret(json.dumps([each.to_json() for each in explain_text(part)]))


LINES = sorted({line for text in TEXTS.values() for line in text.splitlines()})
KEY_LINES = [line for line in LINES if re.search(r"\*\*\*|TRANSACTION|LOCKS|thread id|SET ", line)]


@st.composite
def damaged_lines(draw):
    line = draw(st.sampled_from(KEY_LINES) | st.sampled_from(LINES))
    cut = draw(st.integers(0, len(line)))
    return draw(st.sampled_from([line, line, line[:cut], line[:cut] + draw(st.text(max_size=5))]))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(damaged_lines(), max_size=30))
def test_shuffled_and_damaged_lines_give_sound_incidents(lines):
    for incident in explained("\n".join(lines).encode()):
        evidence = incident["evidence"]
        assert evidence["victim"] in (None, *range(1, len(evidence["transactions"]) + 1))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=200))
def test_any_bytes_inside_a_report_are_survived(noise):
    head, heading, tail = STATUS.encode().partition(b"*** (2) TRANSACTION")
    assert explained(head + noise + b"\n" + heading + tail)


def test_every_kind_of_report_fits_the_published_schema():
    schema = json.loads((files("ti_watchdog") / "incident.schema.json").read_text())
    odd = ("LATEST DETECTED DEADLOCK\nnew", "*** (1) TRANSACTION:", "TRANSACTION 5, ACTIVE 1 sec")
    for text in (*TEXTS.values(), *odd):
        jsonschema.validate(explained(text)[0], schema)
