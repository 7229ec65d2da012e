"""Starts `ti-watchdog` by forking a process that has imported it, which saves a second a start.

Run as a module, this is that process. It ends when the tests close its socket.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import time

import click

from tests.support.programs import CHECKOUT
from ti_watchdog.cli import main

PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1
LONGEST_REQUEST = 1 << 17


def obey_file_modes():
    """Root would write to a read-only directory. For anyone else this call fails, harmlessly."""
    ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)


class Fork:
    """As `subprocess.Popen(["python", "-m", module, *arguments])` with piped output."""

    def __init__(self, module, arguments, environment):
        ours, theirs = zip(*(os.pipe() for _ in range(3)), strict=True)
        socket.send_fds(_forker(), [json.dumps([module, arguments, environment]).encode()], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        self.stdout, self.stderr = (os.fdopen(descriptor, "rb") for descriptor in ours[:2])
        self._reports = os.fdopen(ours[2], "rb", buffering=0)
        self.pid = int(self._reports.readline())
        self.returncode = None

    def poll(self, seconds=0):
        if self.returncode is None and select.select([self._reports], [], [], seconds)[0]:
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("ti-watchdog", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _forker():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=theirs,
            stdout=subprocess.PIPE,  # Python notes once whether it can seek there.
            cwd=CHECKOUT,
            preexec_fn=obey_file_modes,
        )
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _next_fork(requests):
    """Returns only in a new process, with what it is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, LONGEST_REQUEST, 3)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            _fork_and_report(*descriptors)
            return json.loads(request)
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_and_report(stdout, stderr, reports):
    """Only a parent learns an exit code, so one stays behind to pass it on."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        os.write(reports, b"%d\n" % pid)
        os.write(reports, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for descriptor in (stdout, stderr, reports):
        os.close(descriptor)


if __name__ == "__main__":
    main.get_command(click.Context(main), "run")
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as requests:
        module, sys.argv[1:], environment = _next_fork(requests)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    runpy.run_module(module, run_name="__main__")
