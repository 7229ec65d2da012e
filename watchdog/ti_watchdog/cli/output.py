"""Where a command writes: a file, or stdout."""

import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


@contextlib.contextmanager
def opened(path: Path | None) -> Iterator[TextIO]:
    """A failed export leaves an earlier file of that name as it was."""
    if path is None or str(path) == "-":
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # Whatever the locale, as in a file.
        yield sys.stdout
    elif path.is_symlink() or (path.exists() and not path.is_file()):
        with path.open("w", encoding="utf-8") as out:
            yield out
    else:
        partial = path.with_name(f"{path.name}.partial")
        try:
            with partial.open("w", encoding="utf-8") as out:
                yield out
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
