"""`ti-watchdog demo`"""

import contextlib
import json
import shlex
import shutil
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import click

from ti_watchdog.checks import Findings
from ti_watchdog.cli.options import listen_option
from ti_watchdog.config.load import load_settings
from ti_watchdog.config.settings import Settings
from ti_watchdog.daemon.daemon import Daemon, serve
from ti_watchdog.deadlocks.pasted import explain_text
from ti_watchdog.delivery.log import Stdout, WriteLine
from ti_watchdog.demo.airflow import PretendAirflow
from ti_watchdog.demo.workload import Workload
from ti_watchdog.errors import ConfigError
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.recovery.survey import Survey, Wanted
from ti_watchdog.render.recovery import how_to_apply, plan_lines
from ti_watchdog.timestamps import parse_duration, utc_now
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.words import printable

# Short enough to watch.
SETTINGS = {
    "poll.interval": "1s",
    "triggers.heartbeat_limit": "2s",
    "triggers.grace.unowned_trigger": "2s",
}
# In deadlock.txt. It is replayed as happening now, so that the overview counts it.
RECORDED_AT = "2026-12-25 08:36:08"
INTRODUCTION = """\
This is a simulation: the real daemon watches a pretend Airflow in an embedded SQLite database.
Ctrl-C ends it.

  Pages     http://{address}/
  Metrics   http://{address}/metrics
  Commands  ti-watchdog incidents list --state-dir {state}
            ti-watchdog recover --state-dir {state} --db-url {url}
"""


@click.command("demo")
@click.option("--duration", metavar="DURATION", help="Stop after this long, such as 30s.")
@listen_option
@click.option("--state-dir", metavar="DIR", help="Keep the incidents here, instead of nowhere.")
@click.option("--json", "as_json", is_flag=True, help="Print the daemon's JSON Lines as they are.")
def command(duration: str | None, listen: str | None, state_dir: str | None, as_json: bool) -> None:
    """Run the daemon against a simulated Airflow that loses rows. Needs no database."""
    try:
        seconds = float("inf") if duration is None else parse_duration(duration).total_seconds()
    except ValueError as error:
        raise ConfigError(f"bad value for --duration: {error}") from None
    directory = Path(tempfile.mkdtemp(prefix="ti-watchdog-demo-"))
    try:
        _run(directory, seconds, listen, state_dir, as_json)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _run(
    directory: Path, seconds: float, listen: str | None, state_dir: str | None, as_json: bool
) -> None:
    stdout = Stdout()
    tell = Stdout(2) if as_json else stdout
    flags: dict[str, object] = {
        **SETTINGS,
        "database.url": f"sqlite:///{directory / 'airflow.db'}",
        "state.dir": state_dir or directory / "state",
    }
    write_line = stdout if as_json else lambda line: _retell(line, stdout)
    # A container must listen off loopback. A directory that is given may hold real incidents.
    daemon = _daemon(flags, listen, write_line, has_open_pages=not state_dir)
    airflow = PretendAirflow(directory / "airflow.db")

    def replay_deadlock() -> None:
        recorded = files("ti_watchdog.demo").joinpath("deadlock.txt").read_text()
        now = f"{utc_now():%Y-%m-%d %H:%M:%S}"
        (deadlock,) = explain_text(recorded.replace(RECORDED_AT, now))
        deadlock.evidence["time_zone_assumed"] = False
        daemon.state.store().commit("deadlocks", Findings([deadlock]))

    def narrate(text: str) -> None:
        tell(_line("simulation", text))

    def show_plan(dag_id: str) -> None:
        lines = _plan(load_settings(None, flags, {}), dag_id)
        command = f"$ ti-watchdog recover --dag {dag_id}"
        tell("\n".join(f"    {line}".rstrip() for line in ("", command, *lines, "")))

    workload = Workload(airflow, narrate, replay_deadlock, show_plan)
    workload.advance()
    state, url = (shlex.quote(str(each)) for each in (daemon.state.path, flags["database.url"]))
    tell(INTRODUCTION.format(address=daemon.web.address, state=state, url=url))
    deadline = time.monotonic() + seconds

    def keep_going() -> bool:
        workload.advance()
        return time.monotonic() < deadline

    serve(daemon, keep_going, lambda: shutil.rmtree(directory, ignore_errors=True))


def _daemon(
    flags: dict[str, object], listen: str | None, write_line: WriteLine, has_open_pages: bool
) -> Daemon:
    """The environment is ignored, so that a demo never reaches a real database or pager."""
    try:
        settings = load_settings(None, flags | {"http.listen": listen}, {})
        return Daemon(settings, write_line, has_open_pages=has_open_pages)
    except ConfigError:
        if listen:
            raise
        return _daemon(flags, "127.0.0.1:0", write_line, has_open_pages)  # The usual port is taken.


def _plan(settings: Settings, dag_id: str) -> list[str]:
    wanted = Wanted(ids=(), since=None, dag_glob=dag_id, run_id=None)
    with contextlib.closing(MetadataDatabase(settings.database)) as database:
        found = Survey(database, CaseReader(settings), None, (), (), wanted).run()
    return [*plan_lines(found), *how_to_apply(found)]


def _retell(line: str, write_line: WriteLine) -> None:
    entry = json.loads(line)
    if entry["event"] == "incident":
        write_line(_line(f"{entry['kind']} {entry['status']}", entry["summary"]))
    elif entry.get("level") != "info":
        write_line(line)


def _line(label: str, text: str) -> str:
    return f"{time.strftime('%H:%M:%S')}  {label}: {printable(text)}"
