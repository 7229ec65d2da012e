"""`ti-watchdog recover`"""

import contextlib
import functools
import json
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ti_watchdog.cli import EXIT_FINDINGS
from ti_watchdog.cli.airflow_options import ApiOptions, airflow_options
from ti_watchdog.cli.options import (
    as_duration,
    config_option,
    dag_option,
    db_url_option,
    since_option,
    start_of_window,
    state_dir_option,
)
from ti_watchdog.cli.output import AuditProgress
from ti_watchdog.config.load import load_settings
from ti_watchdog.errors import StateError, WatchdogError
from ti_watchdog.metadb.dag_runs import RunRef
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.recovery.api import AirflowApi
from ti_watchdog.recovery.apply import Context, RunRecovery, recover_all
from ti_watchdog.recovery.damaged_run import read_case
from ti_watchdog.recovery.notes import Notes
from ti_watchdog.recovery.progress import Ending
from ti_watchdog.recovery.readiness import exposure_of, held_back, permitted, with_choices
from ti_watchdog.recovery.survey import Found, Survey, Wanted
from ti_watchdog.render import recovery as render
from ti_watchdog.store.file import FILE_NAME
from ti_watchdog.store.store import Store
from ti_watchdog.vanished.model import TaskName
from ti_watchdog.vanished.plan.steps import Choice, Decision, Decisions, common_options
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.read.rows import require_all_read
from ti_watchdog.words import counted, printable

LEAVE = "leave"


def _as_globs(_context: click.Context, _option: click.Parameter, given: Sequence[str]) -> list[str]:
    globs = [[part.strip() for part in each.split("/")] for each in given]
    if any(len(parts) > 2 or not all(parts) for parts in globs) or {",", ";"} & {*"".join(given)}:
        raise click.BadParameter("expected one TASK or DAG/TASK: repeat the flag for more")
    return ["/".join(parts) for parts in globs]


@dataclass(frozen=True, slots=True)
class _Options(ApiOptions):
    ids: Sequence[str]
    config_file: Path | None
    db_url: str | None
    state_dir: str | None
    since: str
    dag_glob: str
    run_id: str | None
    form: str
    apply: bool
    yes: bool
    rerun: Sequence[str]
    done: Sequence[str]
    unguarded: bool
    max_parallel: int
    wait: timedelta


@click.command("recover")
@click.argument("ids", metavar="[ID]...", nargs=-1)
@config_option
@db_url_option
@state_dir_option
@since_option
@dag_option
@click.option("--run", "run_id", metavar="RUN_ID", help="Only runs with this id.")
@click.option(
    "--format", "form", type=click.Choice(["table", "json"]), default="table", show_default=True
)
@click.option("--apply", is_flag=True, help="Carry the plans out, through Airflow's REST API.")
@click.option("--yes", is_flag=True, help="Do not ask. A run that needs a choice is refused.")
@click.option(
    "--rerun",
    multiple=True,
    callback=_as_globs,
    metavar="[DAG/]TASK",
    help="This task may start again, although it has started before. Globs; can be repeated.",
)
@click.option(
    "--done",
    multiple=True,
    callback=_as_globs,
    metavar="[DAG/]TASK",
    help="This task's work is done: restore or leave it as successful, without running it.",
)
@click.option("--unguarded", is_flag=True, help="Apply although Airflow is known to be exposed.")
@click.option(
    "--max-parallel",
    type=click.IntRange(1),
    default=4,
    show_default=True,
    metavar="N",
    help="Runs under way at a time, each of another DAG.",
)
@click.option(
    "--wait",
    callback=as_duration,
    metavar="DURATION",
    default="30m",
    show_default=True,
    help="How long to follow a run before it is left as running, and the next one begins.",
)
@airflow_options
def command(**given: Any) -> None:
    """Show how to bring lost work back, one plan for each run. With --apply, do it.

    An incident's id, or its start, selects that incident's run.
    Unless --since is given, the damaged runs in the daemon's state count however old they are.
    Exits with 0 if nothing is left to recover, and with 1 if something is.
    """
    options = _Options(**given)
    overrides = {"database.url": options.db_url, "state.dir": options.state_dir}
    settings = load_settings(options.config_file, overrides)
    decisions = Decisions(options.rerun, options.done)
    since_source = click.get_current_context().get_parameter_source("since")
    is_since_given = since_source is not ParameterSource.DEFAULT
    connect = options.connection("--apply") if options.apply else None
    state_dir = settings.state.dir
    reader, notes, progress = CaseReader(settings), Notes(state_dir), AuditProgress()
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(contextlib.closing(MetadataDatabase(settings.database)))
        stack.callback(notes.close)
        store = _open_store(state_dir, "dir" in settings.state.model_fields_set, stack)
        with database.reading() as source:
            since = start_of_window(options.since, source.now)
        wanted = Wanted(
            options.ids, since, options.dag_glob, options.run_id, decisions, not is_since_given
        )
        survey = Survey(database, reader, store, notes, settings.incidents.acknowledged, wanted)
        try:
            found = survey.run(progress.show)
        finally:
            progress.clear()
        _say(render.left_out_lines(survey.left_out))
        _say(render.left_paused_lines(survey.left_paused(found)))
        _say(render.unused_lines(decisions, found))
        is_checked = not options.unguarded and any(each.has_steps for each in found)
        exposure = exposure_of(database, settings.airflow) if is_checked else None
        if connect:
            look = functools.partial(read_case, database, reader)
            _say(render.plan_lines(found, survey.left_out), err=options.form == "json")
            api = connect(bool(found) and found[0].plan.is_airflow_2)
            found = _ready(held_back(found, exposure), options, api, survey, decisions)
            is_left = _apply(found, options, Context(api, look, notes, options.wait, _on_step))
        else:
            is_left = _show(found, survey.left_out, options)
            _say([exposure] if exposure else [])
    require_all_read(+survey.left_out)
    if is_left:
        raise click.exceptions.Exit(EXIT_FINDINGS)


def _show(found: Sequence[Found], left_out: Mapping[str, int], options: _Options) -> bool:
    if options.form == "json":
        _write_json((each, None) for each in found)
    else:
        _say([*render.plan_lines(found, left_out), *render.how_to_apply(found)], err=False)
    return not all(each.is_settled for each in found)


def _ready(
    found: list[Found], options: _Options, api: AirflowApi, survey: Survey, decisions: Decisions
) -> list[Found]:
    """Each run is now refused, or has all the permissions and the choices that it needs."""
    if not any(each.has_steps or each.damaged.note.has_paused for each in found):
        return found
    api.sign_in()
    found = permitted(found, api)
    if not options.yes:
        before = found
        found = with_choices(found, survey, decisions, _ask)
        if changed := [now for now, then in zip(found, before, strict=True) if now is not then]:
            _say(["", "With those choices:", "", *render.plan_lines(changed)])
    return [
        each._replace(obstacle=render.without_a_choice(each.plan))
        if each.plan.needs_choice and not each.refused
        else each
        for each in found
    ]


def _ask(name: TaskName, asked: Sequence[tuple[Found, Choice]]) -> Decision | None:
    _say(["", *render.question(*name, asked)])
    possible = common_options([choice for _, choice in asked])
    text = ", ".join(f"{each} {render.MEANING[each]}" for each in possible)
    with _needing_an_answer():
        answer = click.prompt(
            f"Type {text}, or {LEAVE} to refuse those runs",
            type=click.Choice([*map(str, possible), LEAVE], case_sensitive=False),
            show_choices=False,
            err=True,
        )
    return None if answer == LEAVE else Decision(answer)


def _apply(found: Sequence[Found], options: _Options, context: Context) -> bool:
    is_json = options.form == "json"
    to_send = sum(each.has_steps or each.damaged.note.has_paused for each in found)
    if not found or (to_send and not (options.yes or _is_confirmed(to_send))):
        _say(["Nothing was sent."] if found else [])
        if is_json:
            _write_json((each, None) for each in found)
        return bool(found)
    recoveries = [RunRecovery(each, context) for each in found]

    def on_end(recovery: RunRecovery) -> None:
        done = sum(each.ending is not None for each in recoveries)
        result = recovery.ending.result if recovery.ending else ""
        _on_step(recovery.found.plan.run, f"{result} ({done:,} of {len(recoveries):,})")

    with _sigterm_as_interrupt():
        stopped_by = recover_all(recoveries, options.max_parallel, on_end)
    endings = [(each.found, each.ending) for each in recoveries if each.ending]
    if is_json:
        _write_json(endings)
    _say(["", *render.ending_lines(endings)], err=is_json)
    if stopped_by:
        raise WatchdogError(f"{stopped_by.rstrip('.')}. Run the same command again to go on.")
    if refusals := sum(ending.is_api_error for _, ending in endings):
        raise WatchdogError(f"Airflow's API refused a request for {counted(refusals, 'run')}")
    return any(ending.leaves_work for _, ending in endings)


def _open_store(directory: Path, is_chosen: bool, stack: contextlib.ExitStack) -> Store | None:
    """A misspelt directory must not bring acknowledged losses back into the plans."""
    # The default directory is of no concern to an account that may not look into it.
    if (Path.exists if is_chosen else os.path.exists)(directory / FILE_NAME):
        store = Store(directory, read_only=True)
        stack.callback(store.file.close)
        return store
    if is_chosen and not directory.is_dir():
        raise StateError(f"there is no state directory {directory}")
    if is_chosen:
        _say([f"{directory} holds no incidents, so only the database is looked at."])
    return None


def _is_confirmed(runs: int) -> bool:
    with _needing_an_answer():
        return click.confirm(f"Carry out the plans for {counted(runs, 'run')}?", err=True)


@contextlib.contextmanager
def _needing_an_answer() -> Iterator[None]:
    try:
        yield
    except click.Abort:
        raise WatchdogError(
            "no answer was given, so nothing was sent: --yes gives one, with --rerun or --done"
        ) from None


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """So that a pod that is told to stop still says where each run stands."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _on_step(run: RunRef, text: str) -> None:
    _say([f"{render.run_name(run)}: {text}"])


def _say(lines: Iterable[str], *, err: bool = True) -> None:
    for line in lines:
        click.echo(printable(line), err=err)


def _write_json(endings: Iterable[tuple[Found, Ending | None]]) -> None:
    """As one list, and without holding it whole."""
    opening = "["
    for each in endings:
        sys.stdout.write(opening + json.dumps([render.as_json(*each)], indent=2)[1:-2])
        opening = ","
    click.echo("[]" if opening == "[" else "\n]")
