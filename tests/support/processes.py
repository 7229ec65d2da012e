"""Programs that run in the background for the length of a test, and ways to wait for them."""

import contextlib
import ctypes
import functools
import json
import os
import signal
import subprocess
import time
import urllib.error
import urllib.request

PR_SET_PDEATHSIG = 1


def end_with_parent():
    """For `preexec_fn`. When a run is interrupted, xdist kills workers before they clean up."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


class Process:
    """A program in its own process group, with its output in `log`. A context manager."""

    def __init__(self, command, log, **options):
        self.command = [str(part) for part in command]
        self.log = log
        self._options = options
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.stop()
        if failure:
            print(f"--- end of {self.log}\n{self.output()[-3000:]}")

    @property
    def is_running(self):
        return self.popen.poll() is None

    def start(self):
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._options,
            )

    def stop(self, patience=5):
        """SIGTERM, then SIGKILL for whatever is left of its group."""
        self.popen.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(patience)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()

    def output(self):
        return self.log.read_text(errors="replace")


def attempt(*command, **options):
    """A finished command, with its exit code and its output."""
    command = [str(part) for part in command]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def run(*command, **options):
    """The output of a command that must succeed."""
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout


def wait_for(condition, what, seconds=60, pause=0.2):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds}s for {what}"
        time.sleep(pause)
    return value


@functools.cache
def _opener(tls):
    return urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    )


def request(url, method="GET", body=None, token=None, tls=None, scheme="Bearer"):
    """`(status, text)`, with status None while nothing answers. `body` is sent as JSON."""
    headers = {} if body is None else {"Content-Type": "application/json"}
    if token:
        headers["Authorization"] = f"{scheme} {token}"
    data = None if body is None else json.dumps(body).encode()
    opener = _opener(tls)
    try:
        response = opener.open(urllib.request.Request(url, data, headers, method=method), None, 60)
    except urllib.error.HTTPError as refusal:
        response = refusal
    except OSError as error:
        return None, str(error)
    with response:
        return response.status, response.read().decode()
