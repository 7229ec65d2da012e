"""What holds for the plan of any DAG: the run ends as its undamaged twin, and repeats no more."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.model.scheduler import LENGTH, RUN, Instance, Simulation
from ti_watchdog.metadb.structure import DagToday, descendants
from ti_watchdog.metadb.versions import DagParser
from ti_watchdog.recovery.damaged_run import RunToRecover
from ti_watchdog.recovery.notes import UnderWay
from ti_watchdog.recovery.progress import has_failed_since
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan import steps
from ti_watchdog.vanished.plan.steps import Decision, Decisions
from ti_watchdog.vanished.reconcile import Missing, Reported
from ti_watchdog.vanished.report.incidents import recovery_for

RELEASES = ["2.11.2", "3.0.6", "3.1.0", "3.1.7", "3.3.2", "3.4.1"]
EXPANDED = {"expand_input": {"type": "list-of-dicts", "value": [{}] * LENGTH}}
RULES = [
    *["all_success"] * 12,
    *("all_done", "all_failed", "all_skipped", "all_done_min_one_success", "always"),
    *("none_failed", "none_failed", "none_failed_min_one_success", "none_skipped"),
    *("one_done", "one_failed", "one_success"),
]
HABITS = [*["work"] * 6, *["return"] * 3, "fail", "skip", "branch", "branch", "short_circuit"]
STATES = ["success"] * 6 + ["none"] * 3 + ["failed", "skipped", "deferred", "removed"]


def any_dag(dice):
    names = [f"t{number}" for number in range(dice.randint(1, 7))]
    first = dice.randrange(len(names))
    grouped = names[first : first + dice.choice([0, 0, 0, 2, 3])]
    habits = {name: "work" if name in grouped else dice.choice(HABITS) for name in names}
    tasks = {}
    for place, name in enumerate(names):
        can_skip = habits[name] in ("branch", "short_circuit")
        is_mapped = not can_skip and name not in grouped and dice.random() < 0.25
        tasks[name] = {
            "downstream_task_ids": [later for later in names[place + 1 :] if dice.random() < 0.4],
            "trigger_rule": dice.choice(RULES),
            "_can_skip_downstream": can_skip,
            "depends_on_past": dice.random() < 0.15,
            **({"_is_mapped": True, **EXPANDED} if is_mapped else {}),
        }
    if dice.random() < 0.3:
        users = dice.sample(names, dice.randint(1, min(2, len(names))))
        teardown = ["down"] if dice.random() < 0.8 else []
        tasks["up"] = {"is_setup": True, "downstream_task_ids": [*users, *teardown]}
        habits["up"] = dice.choice(["work", "return"])
        for name in teardown:
            tasks[name] = {"is_teardown": True, "trigger_rule": "all_done"}
            for user in users:
                tasks[user]["downstream_task_ids"].append(name)
    members = {name: ["operator", name] for name in grouped}
    dag = {
        "tasks": [{"task_id": name, **fields} for name, fields in tasks.items()],
        "task_group": {
            "children": {
                "g": [
                    "taskgroup",
                    {"_group_id": "g", "is_mapped": 1, "children": members} | EXPANDED,
                ]
            }
        },
        "timetable": {"__type": "AssetTriggeredTimetable" if dice.random() < 0.2 else "Null"},
    }
    return DagParser().parse(json.dumps({"dag": dag}), None), habits


def undamaged(release, dag, dice, slow=()):
    twin = Simulation(release, *dag, dice)
    twin.held = set(slow)
    twin.settle()
    twin.finish_held()
    twin.settle()
    return twin


def outcomes(run):
    """Below a skipped and a failed parent, the one that ends first decides which a task becomes."""
    return {key: state.replace("upstream_failed", "skipped") for key, state in run.states().items()}


def any_loss(release, dice):
    """A run that has lost rows as they deferred, and its twin. None if chance decides that."""
    dag = any_dag(dice)
    twin = undamaged(release, dag, dice)
    succeeded = sorted(key for key, state in twin.states().items() if state == "success")
    held = dice.sample(succeeded, min(len(succeeded), dice.choice([1, 1, 2])))
    twins = [twin, *(undamaged(release, dag, dice, slow) for slow in (held, held, *[()] * 4))]
    is_sound = not any(
        each.harm or each.is_racy or any(row.is_tainted for row in each.rows.values())
        for each in twins
    )
    is_sound = is_sound and not twin.has_a_toss_up
    if not (held and is_sound and all(each.states() == twin.states() for each in twins)):
        return None
    run, lost = Simulation(release, *dag, dice), set()
    run.held = set(held)
    run.settle()
    while deferred := [key for key, state in run.states().items() if state == "deferred"]:
        lost.add(key := dice.choice(sorted(deferred)))
        del run.rows[key]
        run.settle()
    run.held = set()
    return (run, twin, lost) if lost and not (run.harm or run.is_racy) else None


def decided(damaged, run, dice):
    """With every question answered, and the plan for those answers."""
    for _ in range(20):
        plan = damaged.look_at(run.case()).plan
        if not plan.needs_choice:
            return damaged, plan
        task_id = plan.needs_choice[0].key.task_id
        asked = [each for each in plan.choices if each.key.task_id == task_id]
        options = [each for each in Decision if all(each in choice.options for choice in asked)]
        # To leave a task that has used the results of one that runs again is a choice of its own.
        answer = Decision.RERUN if "has used" in asked[0].reason else dice.choice(options)
        decisions = damaged.decisions.with_answers({(RUN.dag_id, task_id): answer})
        damaged = replace(damaged, decisions=decisions)
    raise AssertionError("the questions never end")


def carry_out(damaged, run, dice):
    """As `recover` does, with the scheduler at work between any two steps, and with kills.

    Also returns whether it has stopped halfway, with a reason.
    """
    seen_at = run.now
    for _ in range(30):
        look = damaged.look_at(run.case())
        if look.plan.refused or look.plan.needs_choice:
            return damaged, True
        if has_failed_since(look, seen_at):
            run.settle()
            return damaged, look.damage.is_under_way
        if not look.plan.steps:
            run.settle()
            if damaged.look_at(run.case()).plan.steps:
                continue
            return damaged, False
        under_way = damaged.under_way or UnderWay({}, {})
        marks = {mark.key: mark.state for mark in look.plan.owed_marks}
        under_way = under_way._replace(marks={**under_way.marks, **marks})
        for step in look.plan.steps:
            if isinstance(step, steps.Pause | steps.Unpause):
                under_way = under_way._replace(has_paused=isinstance(step, steps.Pause))
            is_marked = damaged.is_marked_successful or step == steps.MarkRun("success")
            damaged = replace(damaged, under_way=under_way, is_marked_successful=is_marked)
            run.take(step)
            if isinstance(step, steps.AwaitEnd):
                run.settle()
                break
            while isinstance(step, steps.AwaitRows) and not run.rows.keys() >= set(step.keys):
                if not run.tick():
                    return damaged, True
            # Airflow 2 takes two requests to clear an index, and they follow at once.
            if getattr(step, "why", None) is not steps.Why.TO_CLEAR_AN_INDEX:
                run.settle()
            if dice.random() < 0.2:
                break
        else:
            damaged = replace(damaged, under_way=None, is_marked_successful=False)
    raise AssertionError("the plans never end")


def let_go(damaged, run):
    """As `recover` does when it stops with the DAG paused. Nothing may run unasked after that."""
    if run.is_paused:
        for key, state in damaged.look_at(run.case()).damage.owed.items():
            run.take(steps.MarkRow(key, state, steps.Why.TO_PUT_IT_BACK))
        run.take(steps.Unpause())
    run.settle()


def trial(release, seed):
    """What became of the run: `mended`, `refused`, `stopped`, or None if it shows nothing."""
    dice = random.Random(f"{release} {seed}")
    if not (story := any_loss(release, dice)):
        return None
    run, twin, lost = story
    lost -= run.rows.keys()  # The scheduler restores some indexes by itself.
    reported = Reported(dict.fromkeys(lost, Missing(None, False)), set(), "")
    damaged, plan = decided(RunToRecover(RUN, reported, frozenset(lost), Decisions()), run, dice)
    if plan.refused or not lost:
        return plan.refused and "refused"
    before, decisions = list(run.starts), damaged.decisions

    damaged, has_stopped = carry_out(damaged, run, dice)
    if has_stopped:
        let_go(damaged, run)

    since = Counter(run.starts[len(before) :])
    following = descendants(run.tasks, {key.task_id for key in lost})
    answers = {task_id: answer for (_, task_id), answer in decisions.answers.items()}
    assert since.keys() <= set(twin.starts), "it ran a task that its twin did not"
    assert max(since.values(), default=1) == 1
    for key in since.keys() & set(before):
        assert steps.is_covered(key, plan.reruns), f"{key} ran again unannounced"
        if key in lost or key.task_id not in following:
            assert answers.get(key.task_id) is Decision.RERUN, f"nobody chose to repeat {key}"
    assert run.harm == []
    if has_stopped:
        return "stopped"
    assert (outcomes(run), run.is_paused) == (outcomes(twin), False)
    is_excused = any(answers.get(name) is Decision.DONE for name in following)
    stale = [key for key, row in run.rows.items() if row.is_tainted and row.state == "success"]
    assert is_excused or not stale
    has_failed = any(run.rows[key].state == "failed" for key in since if key.task_id in following)
    assert has_failed or damaged.look_at(run.case()).is_settled, "it would advise itself for ever"
    return "mended"


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("seeds", [400, pytest.param(10_000, marks=pytest.mark.full_size)])
def test_a_mended_run_ends_as_its_twin_and_repeats_only_what_the_rule_allows(release, seeds):
    results = Counter()
    for seed in range(seeds):
        try:
            results[trial(release, seed)] += 1
        except AssertionError as error:
            raise AssertionError(f"trial({release!r}, {seed}): {error}") from error

    # Airflow 3.0 can restore only an index.
    assert results["mended"] > (0.2 if release == "3.0.6" else 5) * results["refused"]
    assert results["mended"] > max(seeds / 10, 50 * results["stopped"])


@pytest.mark.parametrize(
    ("release", "seed", "result"),
    [
        pytest.param("2.11.2", 1514, "mended", id="killed between a mapped group's two clears"),
        pytest.param("2.11.2", 9664, "mended", id="killed before a task is marked as done"),
        pytest.param("2.11.2", 13606, "mended", id="a stranded run with a lost branch"),
        pytest.param("2.11.2", 3516, "mended", id="a child that always runs, and skips itself"),
        pytest.param("3.0.6", 6321, "mended", id="an early child of indexes that all run again"),
        pytest.param("3.1.0", 13046, "mended", id="a short circuit beside a parent that skips"),
        pytest.param("3.1.7", 3053, "mended", id="stranded with a mapped task partly skipped"),
        pytest.param("3.1.7", 4603, "refused", id="no row for the first of two clears"),
        pytest.param("3.1.7", 10073, "refused", id="a teardown between two clears"),
        pytest.param("3.4.1", 658, "mended", id="a lever that had skipped itself"),
        pytest.param("3.4.1", 6907, "mended", id="killed with a short circuit cleared"),
        pytest.param("3.4.1", 10974, "refused", id="a mark that starts a failed task too soon"),
        pytest.param("3.4.1", 19761, "refused", id="a teardown below a task taken as done"),
    ],
)
def test_the_rare_cases_that_only_the_full_size_meets(release, seed, result):
    assert trial(release, seed) == result


@pytest.mark.parametrize("release", RELEASES)
def test_a_run_in_any_state_has_a_plan_that_announces_what_it_clears(release):
    """Also in states that no scheduler leaves. A planner that raised would hide a loss."""
    with_steps = 0
    for seed in range(300):
        dice = random.Random(seed)
        run = Simulation(release, *any_dag(dice), dice)
        lost = set(dice.sample(sorted(run.rows), min(len(run.rows), dice.randint(1, 3))))
        run.rows = {key: Instance(dice.choice(STATES), 1) for key in sorted(run.rows.keys() - lost)}
        run.state = dice.choice(["running", "success", "failed"])
        case = run.case()
        case = replace(case, run=replace(case.run, is_pinned=release > "3" and dice.random() < 0.2))
        if dice.random() < 0.2:
            case = replace(case, dag=DagToday(has_newer_version=True, newer=any_dag(dice)[0]))
        keys = {*lost, *dice.sample(sorted(case.rows), min(len(case.rows), dice.randint(0, 1)))}
        reported = Reported(dict.fromkeys(keys, Missing(None, False)), set(), "")
        look = RunToRecover(RUN, reported, frozenset(keys), Decisions()).look_at(case)
        plan = look.plan

        assert recovery_for(look.aftermath, dict.fromkeys(lost, False), look.back)["steps"], seed
        assert plan.steps or plan.refused or case.run.is_active, seed
        with_steps += bool(plan.steps)
        named = {
            key for step in plan.steps if isinstance(step, steps.Clear) for key in step.targets
        }
        marked = {mark.key for mark in plan.owed_marks}
        for key, row in case.rows.items():
            if steps.is_covered(key, named) and row.state in ("success", "failed"):
                assert key in marked or steps.is_covered(Key(*key), plan.reruns), seed
    assert with_steps > 50
