"""A signature never stands without plain words, and a deadlock is told in the past."""

import html
import re
from dataclasses import replace
from itertools import combinations_with_replacement

import pytest

from tests.deadlocks.saved import STATUS, run
from tests.support.programs import CHECKOUT
from tests.support.scene import commit
from tests.support.tenses import in_the_present
from ti_watchdog.deadlocks.pasted import explain_text
from ti_watchdog.deadlocks.signatures import NO_DETAIL, UNPARSED, in_words, signature_of
from ti_watchdog.deadlocks.sql.operations import ORDER, UNKNOWN
from ti_watchdog.delivery.messages import Digest, Topic, generic_message, slack_message
from ti_watchdog.errors import UnsupportedError
from ti_watchdog.render.kinds import view_of

SIGNATURE = "trigger_cleanup_vs_timeout_sweep"
WORDS = "triggerer's trigger clean-up against the scheduler's time-out sweep"
EVENT = "UPDATE task_instance SET state='scheduled', trigger_id=NULL, next_kwargs='' WHERE id = 1"
GUARD = "UPDATE task_instance AS ti_guard FORCE INDEX (PRIMARY) SET trigger_id = NULL WHERE id = 1"


def against_the_sweep(statement):
    (deadlock,) = explain_text(re.sub(r"UPDATE .*trigger_id IS NOT NULL", statement, STATUS))
    return deadlock


def text_of(page):
    return html.unescape(re.sub("<.*?>", " ", page.partition("<main")[2].partition("</main")[0]))


def test_every_signature_has_words_of_its_own():
    sides = (each for count in (1, 2, 3) for each in combinations_with_replacement(ORDER, count))
    signatures = {NO_DETAIL, UNPARSED, *(signature_of(list(each)) for each in sides)}

    in_plain_words = set(map(in_words, signatures))
    assert len(in_plain_words) == len(signatures)
    assert [each for each in in_plain_words if "_" in each] == []


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        (SIGNATURE, f"the {WORDS}"),
        ("queueing_vs_queueing", "the scheduler's queueing, on both sides"),
        ("task_state_vs_unknown", "a task reporting its state against an unrecognised statement"),
        (
            "trigger_event_vs_deferral_vs_task_start",
            "a trigger's event against a task deferring and a task starting",
        ),
    ],
)
def test_the_words_name_each_side(signature, expected):
    assert in_words(signature) == expected


def test_the_manual_explains_every_name_in_a_signature():
    manual = (CHECKOUT / "docs" / "deadlocks.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \| (.+?) \|$", manual, re.MULTILINE))

    for name in {each.name for each in ORDER} - {UNKNOWN.name}:
        assert rows[name].lower() == in_words(name).lower()


def test_wherever_a_person_meets_a_signature_its_words_are_on_that_line(stage):
    _, watch = stage("sqlite")
    (deadlock,) = explain_text(STATUS)
    commit(watch.store, [deadlock])
    topic = Topic("deadlock", SIGNATURE, 1, "resolved", "confirmed", None, "", None)
    storm = Digest(topic, "opened", 1, 0, 0, None, seqs={deadlock.id: 1, "d-other": 2})

    for text in (
        text_of(watch.page()),
        text_of(watch.page(f"/incidents/{deadlock.id}")),
        text_of(watch.cli("export", "--format", "html")),
        watch.cli("export", "--format", "markdown"),
        watch.cli("list"),
        watch.cli("show", deadlock.id),
        run(STATUS).stdout,
        slack_message(storm, [deadlock], None)["text"],
    ):
        assert {WORDS in line for line in text.splitlines() if SIGNATURE in line} == {True}


def test_the_sweep_against_an_event_is_not_laid_to_the_guard_even_if_it_was_stored_so(stage):
    _, watch = stage("sqlite")
    deadlock = against_the_sweep(EVENT)
    older = deadlock.evidence | {"advice": ["If it recurs, report it to Airflow."]}
    commit(watch.store, [replace(deadlock, evidence=older)])

    assert deadlock.group == "timeout_sweep_vs_trigger_event"
    for text in (
        " ".join(deadlock.evidence["advice"]),
        watch.cli("show", deadlock.id),
        text_of(watch.page(f"/incidents/{deadlock.id}")),
    ):
        assert "Installing it does not prevent this deadlock" in text
        assert "may have failed although what it waited for had happened" in text
        assert "report it" not in text


def test_a_deadlock_of_the_guard_is_neither_unknown_nor_airflows_to_mend():
    shown = run(re.sub(r"UPDATE .*trigger_id IS NOT NULL", GUARD, STATUS)).stdout

    assert "guard_vs_timeout_sweep (the guard's trigger clean-up against" in shown
    assert re.search("Issued by +triggerer: airflow_ti_guard\\s+Or by +scheduler", shown)
    assert "report it to ti-watchdog, and not to Airflow" in shown


FANOUT = (
    "INSERT INTO asset_dag_run_queue (asset_id, target_dag_id, created_at) VALUES (1, 'a', 'x')"
)
NEXT_RUN = "UPDATE dag SET next_dagrun='x', next_dagrun_create_after='x' WHERE dag.dag_id = 'etl'"
FAILS_THE_TASK = "sets the task to failed, even if it was successful"


def on_both_sides(statement):
    return re.sub(r"(?m)^UPDATE task_instance .*", statement, STATUS)


def advice_of(text):
    (deadlock,) = explain_text(text)
    return " ".join(deadlock.evidence["advice"])


def test_the_names_that_were_released_keep_their_order():
    released = """
        guard trigger_cleanup trigger_delete timeout_sweep trigger_failure trigger_event
        trigger_assignment trigger_sweep queueing requeueing scheduling version_update adoption
        expansion input_sweep executor_events trigger_rule run_creation run_start run_selection
        run_update deferral task_start task_heartbeat task_skip task_state xcom_write fields_write
        run_lock dag_sync dag_write fields_cleanup state_reset
    """

    assert signature_of(list(ORDER[::-1])).startswith("_vs_".join(released.split()))


def test_each_operation_can_be_found_again_by_its_stored_description():
    assert len({each.description for each in ORDER}) == len(ORDER)


def test_what_becomes_of_the_task_is_told_wherever_a_deadlock_is(stage):
    _, watch = stage("sqlite")
    (deadlock,) = explain_text(on_both_sides(FANOUT))
    commit(watch.store, [deadlock])
    topic = Topic("deadlock", deadlock.group, 1, "resolved", "confirmed", None, "", None)
    digest = Digest(topic, "opened", 1, 0, 0, None, seqs={deadlock.id: 1})
    traceback = f"MySQLdb.OperationalError: (1213, 'Deadlock found')\n[SQL: {FANOUT}]\n"

    assert deadlock.group == "asset_fanout_vs_asset_fanout"
    assert FAILS_THE_TASK in slack_message(digest, [deadlock], None)["text"]
    for text in (
        run(on_both_sides(FANOUT)).stdout,
        run(traceback).stdout,
        watch.cli("show", deadlock.id),
        text_of(watch.page(f"/incidents/{deadlock.id}")),
        str(generic_message(digest, [deadlock], None)),
    ):
        assert FAILS_THE_TASK in text
        assert "If it came from the triggerer, for an asset watcher" in text
        assert ("apache/airflow#69938" in text, "plugins" in text) == (True, False)


def test_the_fate_is_the_victims_and_says_whether_it_was_run():
    assert against_the_sweep(NEXT_RUN).group == "timeout_sweep_vs_next_run"
    either = {
        advice_of(re.sub(r"TRANSACTION \(\d\)\n", f"TRANSACTION ({victim})\n", text))[:500]
        for victim in (1, 2)
        for text in [re.sub(r"UPDATE .*trigger_id IS NOT NULL", GUARD, STATUS)]
    }

    assert {
        ("The victim was the guard" in each, "not run" in each, "Run on Airflow" in each)
        for each in either
    } == {(True, True, False), (False, False, True)}


def test_without_a_victim_the_fate_of_each_side_is_told():
    advice = advice_of(re.sub(r".*WE ROLL BACK.*", "", STATUS))

    assert "If the victim was the triggerer's trigger clean-up: " in advice
    assert "If the victim was the scheduler's time-out sweep: " in advice


@pytest.mark.parametrize(
    ("statement", "is_anothers"),
    [
        ("DELETE FROM task_instance WHERE start_date < '2026-01-05'", True),
        (NEXT_RUN, False),
        ("UPDATE task_instance SET next_kwargs='cut o", False),
        (f"SELECT {'task_instance.pool AS task_instance_pool, ' * 71}task_ins", False),
    ],
    ids=lambda each: str(each)[:40],
)
def test_plugins_are_suspected_only_for_a_whole_statement_that_is_not_airflows(
    statement, is_anothers
):
    advice = " ".join(against_the_sweep(statement).evidence["advice"])

    assert ("look for plugins" in advice) is is_anothers


def test_a_statement_that_was_stored_as_unknown_gets_todays_advice():
    (deadlock,) = explain_text(on_both_sides(FANOUT))
    deadlock.evidence["signature"] = "unknown"
    for side in deadlock.evidence["transactions"]:
        del side["other_components"]
        side.update(component="unknown", operation="unknown", description=UNKNOWN.description)

    advice = " ".join(view_of(deadlock).advice())
    assert (FAILS_THE_TASK in advice, "plugins" in advice) == (True, False)


def test_its_locks_and_the_waits_before_it_are_told_in_the_past_with_their_time(stage):
    _, watch = stage("sqlite")
    (deadlock,) = explain_text(STATUS)
    side = deadlock.evidence["transactions"][0] | {"active_seconds": -1}
    blocker = side | {"idle": False, "guessed": False, "active_seconds": 0}
    wait = {"seen_at": "2026-01-05T10:00:00.000000Z", "waited_seconds": 7, "table": None}
    deadlock.evidence["lock_waits"] = [wait | {"waiter": side, "blocker": blocker}]
    commit(watch.store, [deadlock])
    timeless = (*deadlock.evidence["advice"], "zone is not known", "Long lock waits shortly before")

    for shown in (watch.cli("show", deadlock.id), text_of(watch.page(f"/incidents/{deadlock.id}"))):
        text = shown.replace("`", "")
        for each in (*timeless, side["statement"]):
            text = re.sub(" *".join(map(re.escape, re.split("[` ]+", each))), "", text)
        assert in_the_present(text) == []
        assert "waited 7 s at 2026-01-05 10:00:00 UTC" in text
        assert ("had been active for under a second" in text, " 0 s" in text) == (True, False)


def test_one_with_no_time_of_its_own_came_before_it_was_seen():
    (deadlock,) = explain_text(STATUS)
    deadlock.evidence.update(occurred_at=None, source="error_log_file")

    occurred = dict(view_of(deadlock).facts())["Occurred"]
    assert occurred == f"before {deadlock.detected_at:%Y-%m-%d %H:%M:%S} UTC"


def test_its_page_is_never_stale_but_the_count_is_in_doubt_while_the_check_is_off(stage):
    _, watch = stage("sqlite", deadlocks={"enabled": False})
    (deadlock,) = explain_text(STATUS)
    commit(watch.store, [deadlock])

    assert "may be stale" not in watch.page(f"/incidents/{deadlock.id}")
    assert "deadlocks: the check is switched off" in watch.page()


def test_on_sqlite_none_can_be_missed_so_their_count_is_known(stage):
    _, watch = stage("sqlite")
    with pytest.raises(UnsupportedError):
        watch.poll("deadlocks")

    assert "<b>0</b> deadlocks seen in 24 hours" in watch.page()
