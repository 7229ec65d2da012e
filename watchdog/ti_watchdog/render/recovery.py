"""What `recover` prints: each run's plan, and what became of it."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ti_watchdog.incident import Json
from ti_watchdog.metadb.dag_runs import RunRef
from ti_watchdog.recovery.progress import Ending, Result
from ti_watchdog.recovery.survey import ACKNOWLEDGED, OLDER, SUSPECTED, UNJUDGED, Found
from ti_watchdog.timestamps import iso
from ti_watchdog.vanished.plan.curl import BY_ITSELF, NEEDS_BASIC_AUTH, request_of
from ti_watchdog.vanished.plan.steps import (
    Choice,
    Decision,
    Decisions,
    Plan,
    Step,
    Write,
    common_options,
    matches,
    named_with,
)
from ti_watchdog.words import aligned, counted, is_or_are, listed, moment

MOST_NAMED = 50
MOST_CHOICES_SHOWN = 10
LEFT_OUT = {
    ACKNOWLEDGED: ("acknowledged incident", "Name one by its id to recover it all the same."),
    SUSPECTED: ("suspected incident", "Name one by its id to recover it all the same."),
    OLDER: ("damaged run", "--since all includes those that ended earlier."),
    UNJUDGED: ("run", "They could not be judged, and `ti-watchdog audit` says why."),
}
RECORD_ONLY = "Only the record is lost. The work was done, so nothing runs again."
UNDER_WAY = "The rows are back, and their work is under way."
DECIDED = {Decision.RERUN: "Starts again", Decision.DONE: "Taken as done", None: "Your choice"}
MEANING = {Decision.RERUN: "to let it start again", Decision.DONE: "if its work is done"}


def run_name(run: RunRef) -> str:
    return f"{run.dag_id}, run {run.run_id}"


def as_json(found: Found, ending: Ending | None) -> Json:
    plan = found.plan
    is_refused = ending is not None and ending.result is Result.REFUSED
    return {
        "dag_id": plan.run.dag_id,
        "run_id": plan.run.run_id,
        "incident_ids": list(found.incident_ids),
        "lost": list(map(str, plan.lost)),
        "record_only": list(map(str, found.records)),
        "steps": [_step_as_json(plan, step) for step in plan.steps],
        "reruns": list(map(str, plan.reruns)),
        "first_runs": list(map(str, plan.first_runs)),
        "needs_choice": [
            {
                "task_id": each.key.task_id,
                "map_index": each.key.map_index,
                "operator": each.operator,
                "started_at": iso(each.started_at),
                "reason": _about(found, each),
                "options": list(each.options),
            }
            for each in plan.needs_choice
        ],
        "later_runs": list(found.later_runs),
        "cautions": list(plan.cautions),
        "started_runs": [{"dag_id": dag, "run_id": run} for dag, run in found.started_runs],
        "refused": ending.detail if ending and is_refused else plan.refused,
        "result": ending and ending.result.value,
        "detail": ending and ending.detail,
    }


def plan_lines(found: Sequence[Found], left_out: Mapping[str, int] = {}) -> Iterator[str]:
    """A caution that every plan has is given once, at the end."""
    with_steps = [each.plan for each in found if each.plan.steps]
    first = with_steps[0].cautions if len(with_steps) > 1 else ()
    shared = [text for text in first if all(text in plan.cautions for plan in with_steps)]
    for each in found:
        yield run_name(each.plan.run)
        yield from (f"  {line}" for line in aligned(_plan_rows(each, shared)))
        yield ""
    yield from (f"In every plan: {text}" for text in shared)
    yield _total(found, left_out)


def without_a_choice(plan: Plan) -> str:
    """Why the run is refused, with the flags that would let it go on."""
    by_task: dict[str, list[Choice]] = {}
    for choice in plan.needs_choice:
        by_task.setdefault(choice.key.task_id, []).append(choice)
    lines = [
        named_with([each.key for each in choices], "needs", "need")
        + f" a choice. {choices[0].reason} {_flags(plan.run, choices)}"
        for choices in list(by_task.values())[:MOST_CHOICES_SHOWN]
    ]
    return " ".join(lines)


def question(dag_id: str, task_id: str, asked: Sequence[tuple[Found, Choice]]) -> Iterator[str]:
    runs = counted(len({found.plan.run for found, _ in asked}), "run")
    yield f"{dag_id}/{task_id} needs a choice in {runs}:"
    for found, choice in asked[:MOST_CHOICES_SHOWN]:
        yield f"  {found.plan.run.run_id}: {_row(choice)} {_about(found, choice)}"
    if len(asked) > MOST_CHOICES_SHOWN:
        yield f"  and {len(asked) - MOST_CHOICES_SHOWN:,} more, which the plans above show"


def how_to_apply(found: Sequence[Found]) -> Iterator[str]:
    if plans := [each.plan for each in found if each.has_steps]:
        yield "Nothing was sent. To carry this out, add --apply, --airflow-url and credentials."
        if any(plan.needs_choice for plan in plans):
            yield "It asks about each choice, unless you give --rerun or --done for that task."
        if plans[0].is_airflow_2:
            yield f"With a user and a password, mind this: {NEEDS_BASIC_AUTH}"


def left_out_lines(left_out: Mapping[str, int]) -> Iterator[str]:
    for reason, (noun, advice) in LEFT_OUT.items():
        if count := left_out.get(reason):
            yield f"Left out: {counted(count, noun)}. {advice}"


def left_paused_lines(runs: Iterable[RunRef]) -> Iterator[str]:
    for run in runs:
        yield (
            f"Another `recover` has paused {run.dag_id}. If it is no longer running, recover the "
            f"run {run.run_id} to finish its work and unpause the DAG. Do not unpause it by hand."
        )


def unused_lines(decisions: Decisions, found: Sequence[Found]) -> Iterator[str]:
    """A misspelt flag would otherwise only show as a refusal, or as a task that ran again."""
    for flag, globs in (("rerun", decisions.rerun), ("done", decisions.done)):
        for glob in globs if found else ():
            names = ((each.plan.run.dag_id, task) for each in found for task in each.task_ids)
            if not any(matches(glob, *name) for name in names):
                hint = " Name the task without its index." if glob.endswith("]") else ""
                yield f"--{flag} {shlex.quote(glob)} matches no task of these runs.{hint}"


def ending_lines(endings: Sequence[tuple[Found, Ending]]) -> Iterator[str]:
    rows = [
        (each.plan.run.dag_id, each.plan.run.run_id, ending.result.value, ending.detail or "")
        for each, ending in endings
    ]
    yield from aligned([("DAG", "RUN", "RESULT", ""), *rows])
    results = Counter(ending.result for _, ending in endings)
    counts = (f"{results[each]:,} {each.replace('_', ' ')}" for each in Result if results[each])
    yield f"{counted(len(endings), 'run')}: {', '.join(counts)}."
    if started := sorted({run for each, _ in endings for run in each.started_runs}):
        yield f"Started by assets from the incomplete work, and not touched: {_runs(started)}"


def _plan_rows(found: Found, shared_cautions: Sequence[str]) -> Iterator[tuple[str, str]]:
    plan = found.plan
    facts = [("Lost", _names(plan.lost)), ("Record lost", _names(found.records))]
    if plan.refused:
        facts.append(("Needs a person", plan.refused))
    elif plan.steps:
        facts += _choice_rows(found)
        facts += [(f"Step {number}", step.text) for number, step in enumerate(plan.steps, 1)]
        facts += [("Runs again", _names(plan.reruns) or "nothing")]
        facts += [("Also runs", _names(plan.first_runs))]
        facts += [("Mind", text) for text in plan.cautions if text not in shared_cautions]
    elif not found.is_settled:
        facts.append(("No steps", BY_ITSELF if plan.lost else UNDER_WAY))
    else:
        facts.append(("No steps", RECORD_ONLY if found.records else "The work is done."))
    if found.started_runs:
        facts.append(("Not touched", f"started by its assets: {_runs(found.started_runs)}"))
    return ((label, text) for label, text in facts if text)


def _choice_rows(found: Found) -> Iterator[tuple[str, str]]:
    """The lost rows first, as a person has to look those up."""
    plan = found.plan
    choices = sorted(plan.choices, key=lambda each: each.key not in found.waited_for)
    for choice in choices[:MOST_CHOICES_SHOWN]:
        yield DECIDED[choice.decision], f"{_row(choice)} {choice.reason}".strip()
        yield "", found.waited_for.get(choice.key, "")
        yield "", "" if choice.decision else _flags(plan.run, [choice])
    if rest := choices[MOST_CHOICES_SHOWN:]:
        yield "The same for", _names([each.key for each in rest])


def _row(choice: Choice) -> str:
    started = f", started {moment(choice.started_at)} UTC" if choice.started_at else ""
    return f"{choice.key} ({choice.operator}{started})."


def _about(found: Found, choice: Choice) -> str:
    return f"{choice.reason} {found.waited_for.get(choice.key, '')}".strip()


def _flags(run: RunRef, choices: Sequence[Choice]) -> str:
    name = shlex.quote(f"{run.dag_id}/{choices[0].key.task_id}")
    possible = common_options(choices)
    give = ", or ".join(f"--{each} {name} {MEANING[each]}" for each in possible)
    cannot = "".join(
        f" Here --{each} is not possible." for each in Decision if each not in possible
    )
    return f"Give {give}.{cannot}"


def _total(found: Sequence[Found], left_out: Mapping[str, int]) -> str:
    damaged = [each.plan for each in found if not each.is_settled]
    if not damaged and (older := left_out.get(OLDER)):
        earlier = f"{counted(older, 'earlier run')} {is_or_are(older)}"
        return f"No run of this period is left to recover, but {earlier}."
    if not damaged:
        return "Nothing is left to recover."
    dags = counted(len({plan.run.dag_id for plan in damaged}), "DAG")
    refused = sum(bool(plan.refused) for plan in damaged)
    for_a_person = f", {refused:,} of them by a person" if refused else ""
    return f"To recover: {counted(len(damaged), 'run')} in {dags}{for_a_person}."


def _step_as_json(plan: Plan, step: Step) -> Json:
    request = request_of(plan, step)._asdict() if isinstance(step, Write) else None
    return {"action": step.action, "text": step.text, "request": request}


def _names(items: Sequence[object]) -> str:
    return listed([str(each) for each in items[:MOST_NAMED]], len(items))


def _runs(runs: Iterable[tuple[str, str]]) -> str:
    return _names([f"{dag_id} ({run_id})" for dag_id, run_id in runs])
