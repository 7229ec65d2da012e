"""The statements that real Airflows wrote or locked with. `make record-statements` renews them."""

import gzip
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).with_name("recordings")
RELEASES = ("2.11.2", "3.3.1")
ENGINES = {"mysql-8.0": "innodb", "postgresql": "postgresql"}


class Recorded(NamedTuple):
    form: str
    """`server` as the server got it, with its values replaced. `client` as a traceback has it."""
    component: str
    retried: str
    """`retried` if it was sent inside one of Airflow's retry loops, or else `once`."""
    functions: str
    """Airflow's innermost function, for each place that sent it."""
    sql: str


def write(release, flavor, statements):
    text = "".join("\t".join(each) + "\n" for each in sorted(statements, key=lambda s: s[::-1]))
    _path(release, flavor).write_bytes(gzip.compress(text.encode(), mtime=0))


def read(release, flavor):
    lines = gzip.decompress(_path(release, flavor).read_bytes()).decode().splitlines()
    return [Recorded(*line.split("\t")) for line in lines]


def _path(release, flavor):
    return FOLDER / f"{release}-{flavor}.tsv.gz"
