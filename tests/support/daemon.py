"""The real `ti-watchdog` process, seen as an operator sees it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from importlib.resources import files

import jsonschema
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from tests.support.forks import Fork, obey_file_modes
from tests.support.processes import request, wait_for
from tests.support.programs import CHECKOUT
from tests.support.servers import free_port
from ti_watchdog.cli import main

COMMAND = [sys.executable, "-m", "ti_watchdog"]
NO_PUBLIC_AUTHORITIES = {"SSL_CERT_FILE": os.devnull, "SSL_CERT_DIR": os.devnull}
INCIDENT = jsonschema.Draft202012Validator(
    json.loads(files("ti_watchdog").joinpath("incident.schema.json").read_text())
)


def environment(settings=(), **variables):
    """`settings` maps dotted keys to values."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("TI_WATCHDOG", "AIRFLOW"))}
    for key, value in dict(settings).items():
        kept[f"TI_WATCHDOG__{key.replace('.', '__').upper()}"] = str(value)
    return kept | NO_PUBLIC_AUTHORITIES | variables


def _module(variables):
    return "tests.support.skewed_clock" if "SKEW_HOURS" in variables else "ti_watchdog"


def cli(*arguments, settings=(), **variables):
    variables = environment(settings, **variables)
    return subprocess.run(
        [sys.executable, "-m", _module(variables), *map(str, arguments)],
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
        check=False,
        env=variables,
        timeout=120,
    )


def in_process(*arguments, settings=()):
    """As `cli`, and quicker."""
    words = list(map(str, arguments))
    # With `color`, click strips no escape sequence, so a test sees what a terminal would.
    return CliRunner().invoke(main, words, env=environment(settings), color=True)


def invoke(command, url, *arguments, settings=()):
    return in_process(command, "--db-url", url, *arguments, settings=settings)


def doctor(url, *arguments, settings=()):
    """The exit code, and the findings by name."""
    result = invoke("doctor", url, "--format", "json", *arguments, settings=settings)
    return result.exit_code, {finding["name"]: finding for finding in json.loads(result.stdout)}


class Daemon:
    def __init__(self, url, state_dir, settings=(), **variables):
        self.state_dir = state_dir
        self.port = free_port()
        self.lines = []
        self.is_reading = threading.Event()
        self.is_reading.set()
        self._errors = []
        self._environment = environment({"poll.interval": "100ms", **dict(settings)}, **variables)
        self._arguments = ["--state-dir", str(state_dir), "--listen", f"127.0.0.1:{self.port}"]
        self._arguments += ["--db-url", url] if url else []
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.process = self._launch(_module(self._environment), ["run", *self._arguments])
        self._readers = [
            threading.Thread(target=self._read, args=arguments, daemon=True)
            for arguments in (
                (self.process.stdout, self.lines),
                (self.process.stderr, self._errors),
            )
        ]
        for reader in self._readers:
            reader.start()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.is_reading.set()
        for reader in self._readers:
            reader.join()

    def terminate(self):
        """The exit code. It has five seconds."""
        self.process.terminate()
        code = self.process.wait(5)
        self.kill()
        return code

    @property
    def stderr(self):
        return "".join(self._errors)

    def events(self, name):
        return [entry for entry in map(json.loads, self.lines[:]) if entry["event"] == name]

    def get(self, path, token=None):
        return request(f"http://127.0.0.1:{self.port}{path}", token=token)

    def metric(self, name, **labels):
        """The sum of the matching series, or None if there is none."""
        status, text = self.get("/metrics")
        lines = re.findall(rf"^airflow_watchdog_{name}[ {{].*\n", text, re.MULTILINE)
        values = [
            sample.value
            for family in text_string_to_metric_families("".join(lines) if status == 200 else "")
            for sample in family.samples
            if labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def expect(self, name, value, seconds=30, **labels):
        def has_it():
            assert self.process.poll() is None, f"the daemon has ended: {self.stderr}"
            return self.metric(name, **labels) == value

        wait_for(has_it, f"{name}{labels} = {value}", seconds, pause=0.05)

    def expect_state(self, state, check="vanished"):
        self.expect("check_state", 1, check=check, state=state)

    def expect_failure(self, text):
        def is_logged():
            return any(text in entry["error"] for entry in self.events("check_failing"))

        wait_for(is_logged, f"a failure that says {text!r}", 30, pause=0.05)

    def settle(self, check="vanished"):
        """Wait until a poll has both begun and succeeded."""
        successes = set()

        def has_polled():
            assert self.process.poll() is None, f"the daemon has ended: {self.stderr}"
            successes.add(self.metric("check_last_success_timestamp_seconds", check=check) or 0)
            return len(successes - {0}) > 2

        wait_for(has_polled, f"polls of {check}", 120, pause=0.03)

    def stored(self):
        result = in_process("incidents", "list", "--state-dir", self.state_dir, "--format", "json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    def _launch(self, module, arguments):
        return subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=self._environment,
            cwd=CHECKOUT,
            preexec_fn=obey_file_modes,
        )

    def _read(self, pipe, lines):
        with contextlib.closing(pipe):
            for line in pipe:
                self.is_reading.wait()
                if line.endswith(b"\n"):  # A kill can cut the last one short.
                    lines.append(line.decode())


class ForkedDaemon(Daemon):
    """The same code in a process of its own, which did not have to import it."""

    def _launch(self, module, arguments):
        return Fork(module, arguments, self._environment)
