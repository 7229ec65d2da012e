"""Records what a release stores and offers: `python -m tests.released.pin REVISION`.

Everything in the new folder is written or said by that revision's own code.
"""

import contextlib
import json
import re
import shutil
import sqlite3
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from tests.deploy.charts import EVERYTHING_ON
from tests.released import interface
from tests.released.histories import HISTORIES
from tests.released.interruptions import LOSSES, interrupt_recover
from tests.released.pinned import RICHEST, SETTINGS, Site, by_id, catch_up, read_lines
from tests.support.airflow_db import Airflow
from tests.support.collisions import Collider, add_overdue_deferred_task
from tests.support.daemon import Daemon, cli, environment
from tests.support.processes import run
from tests.support.programs import unpack_revision
from tests.support.receiver import Receiver
from tests.support.servers import start_server

HERE = Path(__file__).parent
COPIED = {
    "config.example.yaml": "config.yaml",
    "deploy/helm/values.yaml": "chart-values.yaml",
    "watchdog/ti_watchdog/incident.schema.json": "incident.schema.json",
}
EXPORTS = {
    "export.jsonl": ("--format", "jsonl"),
    "export.csv": ("--format", "csv"),
    "anonymized.jsonl": ("--format", "jsonl", "--anonymize"),
}
PRAGMAS = ("auto_vacuum", "journal_mode", "user_version")


class Release:
    def __init__(self, revision, scratch):
        self.scratch = scratch
        self.tree = unpack_revision(revision, scratch / "tree")
        self.variables = {"PYTHONPATH": str(self.tree / "watchdog")}
        imported = self.python("-c", "import ti_watchdog; print(ti_watchdog.__file__)")
        assert Path(imported).is_relative_to(self.tree), f"{imported} is not the release's"

    def python(self, *arguments):
        return run(sys.executable, "-P", *arguments, env=environment(**self.variables))

    def cli(self, *arguments):
        return cli(*arguments, **self.variables)

    def output(self, *arguments):
        done = self.cli(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    @contextlib.contextmanager
    def site(self, folder, sqlite):
        state_dir = Path(tempfile.mkdtemp(dir=self.scratch)) / "state"
        database = sqlite.create_database(folder.name.removeprefix("airflow-"))
        yield Site(folder, database, state_dir, **self.variables)
        database.drop()


class Watchdog:
    """The release's daemon, as a history drives it."""

    def __init__(self, release, state_dir, receiver, stack):
        self._release = release
        self._state_dir = state_dir
        self._receiver = receiver
        self._stack = stack
        self.url = None
        self.settings = {}
        """The site's own, which are pinned with it."""

    def start(self):
        settings = SETTINGS | self.settings | {"export.webhook.url": self._receiver.url}
        daemon = Daemon(self.url, self._state_dir, settings, **self._release.variables)
        self._daemon = self._stack.enter_context(daemon)
        self.catch_up()

    def catch_up(self):
        catch_up(self._daemon)

    def acknowledge(self, *filters):
        arguments = ("--state-dir", self._state_dir, "--by", "on-call", *filters)
        assert "is acknowledged" in self._release.output("incidents", "ack", *arguments)

    def give_up_a_message(self, first_loss, second_loss):
        """The webhook refuses the message about the first for good, and takes the other."""
        refused = []

        def judge(body):
            ids = json.loads(body)["incident_ids"]
            refused[:] = refused or ids
            return 422 if ids == refused else 200

        self.stop()
        self.start()
        self._daemon.expect("undelivered_changes", 0)
        self._receiver.judge = judge
        first_loss()
        self._daemon.expect("refused_messages_total", 1)
        second_loss()
        self._daemon.expect("dropped_messages_total", 1)

    def lose_the_webhook(self):
        """A restart first, as stopping sends the messages that are held back."""
        self.stop()
        self.start()
        self._daemon.expect("undelivered_changes", 0)
        self._receiver.status = 503

    def stop(self):
        self.catch_up()
        assert (self._daemon.terminate(), self._daemon.stderr) == (0, "")

    def see_a_deadlock(self, mysql):
        """Returns the server's text."""
        database = mysql.create_database()
        add_overdue_deferred_task(database)
        settings = {"vanished.enabled": False, "triggers.enabled": False}
        with (
            Daemon(database.reader_url, self._state_dir, settings, **self._release.variables) as it,
            Collider(database) as collider,
        ):
            it.settle("deadlocks")
            collider.upstream_deadlock()
            it.expect("deadlock_reports_total", 1)
            it.settle("deadlocks")
            assert it.terminate() == 0
        with mysql.engine.connect() as connection:
            status = connection.exec_driver_sql("SHOW ENGINE INNODB STATUS").one()[2]
        database.drop()
        return re.search(r"-+\nLATEST DETECTED DEADLOCK\n.*?WE ROLL BACK.*?\n", status, re.S)[0]


def record_state(release, folder, airflow_release, servers):
    state_dir = release.scratch / folder.name
    airflow = Airflow(servers["sqlite"].create_database(airflow_release))
    with contextlib.ExitStack() as stack:
        watchdog = Watchdog(release, state_dir, stack.enter_context(Receiver()), stack)
        watchdog.url = airflow.database.reader_url
        if airflow_release == RICHEST:
            text = watchdog.see_a_deadlock(servers["mysql-8.0"])
            (folder.parent / "deadlock.txt").write_text(text)
        while_down = HISTORIES[airflow_release](airflow, watchdog)
    record_airflow(folder, airflow)
    if watchdog.settings:
        write_json(folder / "settings.json", watchdog.settings)
    write_lines(folder / "state.sql", dump_state(state_dir / "state.sqlite3"))
    write_lines(folder / "while-down.sql", (" ".join(each.split()) + ";" for each in while_down))
    for name, options in EXPORTS.items():
        exported = release.output("incidents", "export", "--state-dir", state_dir, *options)
        (folder / name).write_text(exported)


def record_airflow(folder, airflow):
    write_lines(folder / "stopped-at.txt", [datetime.now(UTC).isoformat()])
    write_lines(folder / "airflow.sql", dump_rows(airflow.database.engine.url.database))


def record_interruption(release, folder, airflow_release, sqlite):
    state_dir = Path(tempfile.mkdtemp(dir=release.scratch))
    airflow = Airflow(sqlite.create_database(airflow_release))
    interrupt_recover(airflow, state_dir, release.scratch, **release.variables)
    shutil.copytree(state_dir / "recover", folder / "recover", ignore=lambda *_: ["lock"])
    record_airflow(folder, airflow)
    with release.site(folder, sqlite) as site:
        site.restore_notes()
        write_json(folder / "plans.json", site.recover()[1])


def record_sequels(release, folder, sqlite):
    """What the release itself does next. Incidents that stay as they were are left out."""
    exported = by_id(read_lines(folder / "export.jsonl"))
    with release.site(folder, sqlite) as site:
        site.restore_state()
        unchanged = site.listen()
        assert unchanged.pop("incidents") == exported
        write_json(folder / "on-restart.json", unchanged)
    with release.site(folder, sqlite) as site:
        site.restore_state()
        site.change_airflow()
        incidents = site.watch().values()
        changed = (each for each in incidents if each != exported.get(each["id"]))
        write_incidents(folder / "after-downtime.jsonl", changed)
    with release.site(folder, sqlite) as site:
        write_incidents(folder / "without-state.jsonl", site.watch().values())
        write_incidents(folder / "audit.jsonl", site.audit().values())


def record_interface(release, pinned, servers):
    folder, chart = pinned / f"airflow-{RICHEST}", release.tree / "deploy" / "helm"
    values = EVERYTHING_ON | {"image": {"tag": "pinned"}}
    record = {
        "commands": json.loads(release.python(HERE / "commands.py")),
        "alerts": interface.alerts(chart),
        "chart": {"values": values, "manifests": interface.manifests(chart, values)},
        "metrics": {},
    }
    with release.site(folder, servers["sqlite"]) as site:
        site.restore_state()
        record["routes"] = interface.routes(site, read_lines(folder / "export.jsonl")[0]["id"])
        record["exit_codes"] = interface.exit_codes(
            site, lambda *arguments: release.cli(*arguments).returncode
        )
        said = release.cli("doctor", "--db-url", site.database.reader_url, "--format", "json")
        findings = json.loads(said.stdout)
        record["doctor"] = {each["name"]: dict.fromkeys(each, True) for each in findings}
    for flavor, server in servers.items():
        with release.site(folder, servers["sqlite"]) as site:
            site.restore_state()
            database = site.database if flavor == "sqlite" else server.create_database()
            record["metrics"][flavor] = interface.metrics(site, database)
    check_against_manual(release, record["metrics"])
    write_json(pinned / "interface.json", record)


def check_against_manual(release, metrics):
    manual = (release.tree / "docs" / "reference.md").read_text()
    table = manual.partition("## Metrics")[2].partition("\n## ")[0]
    promised = {f"airflow_watchdog_{name}" for name in re.findall(r"^\| `(\w+)`", table, re.M)}
    unseen = promised.difference(*metrics.values())
    assert promised
    assert not unseen, f"no history makes the daemon export {sorted(unseen)}"


def dump_state(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        for name in PRAGMAS:
            yield f"PRAGMA {name} = {connection.execute(f'PRAGMA {name}').fetchone()[0]};"
        yield from connection.iterdump()


def dump_rows(path):
    """The tables themselves are in tests/schemas."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        for line in connection.iterdump():
            if line.startswith("INSERT") and not re.match(r'INSERT INTO "(alembic|sqlite)_', line):
                yield line


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))


def write_incidents(path, incidents):
    write_lines(path, map(json.dumps, incidents))


def write_json(path, document):
    write_lines(path, [json.dumps(document, indent=1)])


def main(revision):
    pinned = HERE / revision
    with contextlib.ExitStack() as stack:
        release = Release(revision, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        flavors = ("sqlite", "mysql-8.0", "postgresql")
        servers = {flavor: stack.enter_context(start_server(flavor)) for flavor in flavors}
        pinned.mkdir()
        for source, name in COPIED.items():
            shutil.copy(release.tree / source, pinned / name)
        for airflow_release in HISTORIES:
            (folder := pinned / f"airflow-{airflow_release}").mkdir()
            record_state(release, folder, airflow_release, servers)
            record_sequels(release, folder, servers["sqlite"])
        for airflow_release in LOSSES:
            folder = pinned / "interrupted" / f"airflow-{airflow_release}"
            record_interruption(release, folder, airflow_release, servers["sqlite"])
        explained = release.cli("deadlocks", pinned / "deadlock.txt", "--format", "json")
        write_incidents(pinned / "deadlock.jsonl", json.loads(explained.stdout))
        record_interface(release, pinned, servers)


if __name__ == "__main__":
    main(*sys.argv[1:])
