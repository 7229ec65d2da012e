"""A real Airflow release's two trigger clean-ups, called at will on any database."""

import contextlib
import copy
import json
import shutil
import socket
import threading
from pathlib import Path

from tests.support import airflow_release
from tests.support.processes import Process
from tests.support.programs import GUARD

PROCESSES = ("triggerer", "scheduler")


def with_guard(home):
    """Put the guard in the plugins folder of this Airflow home."""
    (home / "plugins").mkdir(parents=True, exist_ok=True)
    shutil.copy(GUARD, home / "plugins")
    return home


class CleanUps:
    """A context manager. Plugins load only with `start_job`."""

    def __init__(self, release, home, database, **variables):
        airflow = airflow_release.configure(release, home, database)
        self._channel, theirs = socket.socketpair()
        self._answers = self._channel.makefile()
        # As a script, its folder would be on the path and hide modules that Airflow needs.
        script = Path(__file__).with_name("inside_airflow.py").read_text()
        script = f"import gc; gc.disable()\n{script}"  # Until it has imported Airflow.
        with theirs:
            self._process = Process(
                airflow.command("python", "-c", script, theirs.fileno()),
                home / "clean-ups.log",
                env=airflow.env | variables,
                cwd=home,
                pass_fds=[theirs.fileno()],
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._answers.close()
        self._channel.close()
        self._process.stop()

    @contextlib.contextmanager
    def fork(self):
        """A copy of the process as it is now. Importing Airflow anew would take seconds."""
        twin = copy.copy(self)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._call("fork", listener.getsockname()[1])
            twin._channel, _ = listener.accept()
        with twin._channel, twin._channel.makefile() as twin._answers:
            yield twin

    def connect(self, database, **engine_arguments):
        self._call("connect", airflow_release.url_for_airflow(database), engine_arguments)
        return self

    def start_job(self):
        """The processes whose clean-up was replaced."""
        return [p for p, is_new in zip(PROCESSES, self._call("start_job"), strict=True) if is_new]

    def guard_log(self):
        """What the guard has logged since this was last asked."""
        return self._call("guard_log")

    def evaluate(self, code):
        return self._call("evaluate", code)

    def clean(self, *processes):
        """`[verb, rows]` for each statement that was sent."""
        results = [self._call("clean", process) for process in processes or PROCESSES]
        assert not (errors := [result["error"] for result in results if result["error"]]), errors
        return [statement for result in results for statement in result["sent"]]

    def attempt(self, process):
        """The database's error that the clean-up ends with, or None."""
        return self._call("clean", process)["error"]

    @contextlib.contextmanager
    def looping(self, *processes):
        """Clean without a pause meanwhile. Yields a list of each call's error, or None."""
        errors, stopping = [], threading.Event()

        def loop():
            while not stopping.is_set():
                errors.extend(map(self.attempt, processes))

        self.clean(*processes)  # The first call is slow, and would miss the race.
        thread = threading.Thread(target=loop)
        thread.start()
        try:
            yield errors
        finally:
            stopping.set()
            thread.join()
        assert errors, "the clean-up never ran"

    def _call(self, function, *arguments):
        self._channel.sendall(json.dumps([function, arguments]).encode() + b"\n")
        answer = self._answers.readline()
        assert answer, f"Airflow exited:\n{self._process.output()[-3000:]}"
        return json.loads(answer)
