"""The saved deadlock texts, and `ti-watchdog deadlocks` on a text."""

import json
from pathlib import Path

from click.testing import CliRunner

from tests.support.collisions import SECRET
from ti_watchdog.cli import main


def _texts(folder):
    paths = sorted((Path(__file__).parent / folder).glob("*.txt"))
    return {path.stem: path.read_text("utf-8") for path in paths}


TEXTS, POSTGRESQL, TRACEBACKS = map(_texts, ("texts", "texts/postgresql", "texts/tracebacks"))
STATUS = TEXTS["mysql-8.0-status"]
STDERR = POSTGRESQL["16-stderr"]


def run(data, *arguments):
    return CliRunner().invoke(main, ["deadlocks", "-", *arguments], input=data)


def explained(data):
    result = run(data, "--format", "json")
    assert result.exit_code == 0, result.output
    assert_no_secret(result.output)
    return json.loads(result.stdout)


def assert_no_secret(output):
    assert SECRET[:6] not in output
    assert SECRET.encode().hex()[:12] not in output
