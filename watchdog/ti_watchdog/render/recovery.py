"""What `recover` prints: each run's plan, and what became of it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ti_watchdog.incident import Json
from ti_watchdog.recovery.result import Ending, Result
from ti_watchdog.recovery.survey import ACKNOWLEDGED, OLDER, SUSPECTED, UNJUDGED, Found
from ti_watchdog.render.terminal import aligned
from ti_watchdog.vanished.model import RunRef
from ti_watchdog.vanished.plan.curl import BY_ITSELF, NEEDS_BASIC_AUTH
from ti_watchdog.vanished.plan.requests import request_of
from ti_watchdog.vanished.plan.steps import Plan, Step, Write
from ti_watchdog.words import counted, listed

MOST_NAMED = 50
LEFT_OUT = {
    ACKNOWLEDGED: ("acknowledged incident", "Name one by its id to recover it all the same."),
    SUSPECTED: ("suspected incident", "Name one by its id to recover it all the same."),
    OLDER: ("damaged run", "--since all includes those that ended earlier."),
    UNJUDGED: ("run", "They could not be judged, and `ti-watchdog audit` says why."),
}
RECORD_ONLY = "Only the record is lost. The work was done, so nothing runs again."
UNDER_WAY = "The rows are back, and their work is under way."


def run_name(run: RunRef) -> str:
    return f"{run.dag_id}, run {run.run_id}"


def as_json(found: Found, ending: Ending | None) -> Json:
    plan = found.plan
    is_refused = ending is not None and ending.result is Result.REFUSED
    return {
        "dag_id": plan.run.dag_id,
        "run_id": plan.run.run_id,
        "incident_ids": found.incident_ids,
        "lost": list(map(str, plan.lost)),
        "record_only": list(map(str, found.records)),
        "steps": [_step_as_json(plan, step) for step in plan.steps],
        "reruns": list(map(str, plan.reruns)),
        "first_runs": list(map(str, plan.first_runs)),
        "cautions": list(plan.cautions),
        "started_runs": [{"dag_id": dag, "run_id": run} for dag, run in found.started_runs],
        "refused": ending.detail if ending and is_refused else plan.refused,
        "result": ending and ending.result.value,
        "detail": ending and ending.detail,
    }


def plan_lines(found: Sequence[Found]) -> Iterator[str]:
    """A caution that every plan has is given once, at the end."""
    with_steps = [each.plan for each in found if each.plan.steps and not each.plan.refused]
    first = with_steps[0].cautions if len(with_steps) > 1 else ()
    shared = [text for text in first if all(text in plan.cautions for plan in with_steps)]
    for each in found:
        yield run_name(each.plan.run)
        yield from (f"  {line}" for line in aligned(_plan_rows(each, shared)))
        yield ""
    yield from (f"In every plan: {text}" for text in shared)
    yield _total(found)


def how_to_apply(found: Sequence[Found]) -> Iterator[str]:
    if plans := [each.plan for each in found if each.plan.steps and not each.plan.refused]:
        yield "Nothing was sent. To carry this out, add --apply, --airflow-url and credentials."
        if plans[0].is_airflow_2:
            yield f"With a user and a password, mind this: {NEEDS_BASIC_AUTH}"


def left_out_lines(left_out: Mapping[str, int]) -> Iterator[str]:
    for reason, (noun, advice) in LEFT_OUT.items():
        if count := left_out.get(reason):
            yield f"Left out: {counted(count, noun)}. {advice}"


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


def _total(found: Sequence[Found]) -> str:
    damaged = [each.plan for each in found if not each.is_settled]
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
