"""Keeps the process's resident memory low."""

import contextlib
import ctypes

M_ARENA_MAX = -8


def share_one_heap() -> None:
    """glibc gives each thread a heap of its own, and each stays as large as it ever was.

    Call this before any thread starts. With another C library it does nothing.
    """
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
