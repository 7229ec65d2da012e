"""Runs in which the audit has found a loss, until a poll has reported it."""

import threading


class DamagedRunQueue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: set[int] = set()

    @property
    def is_empty(self) -> bool:
        return not self._runs

    def add(self, run: int) -> None:
        with self._lock:
            self._runs.add(run)

    def newest(self, most: int) -> set[int]:
        with self._lock:
            return set(sorted(self._runs)[-most:])

    def remove(self, runs: set[int]) -> None:
        with self._lock:
            self._runs -= runs
