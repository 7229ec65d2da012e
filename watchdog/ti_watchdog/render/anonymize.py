"""Replaces the names in incidents, so that they can be shared outside the company."""

import re
from collections import Counter
from typing import Any

from ti_watchdog.deadlocks.sql.masking import STATES
from ti_watchdog.incident import Incident, Json

# The kind of name under each key, alone or in a list.
NAMES = {
    "dag_id": "dag",
    "run_id": "run",
    "task_id": "task",
    "downstream": "task",
    "ran_without_upstream": "task",
    "stranded": "task",
    "reruns": "task",
    "host": "host",
    "hostname": "host",
    "user": "user",
    "by": "user",
    "schema": "schema",
    "queue": "queue",
    "team": "team",
    "classpath": "class",
}
# A person's words, and commands, which quote names in more ways than can be found again.
DROPPED: Json = {"note": None, "steps": []}
# Our own sentences, which hold no name.
CONSTANT = frozenset({"advice", "description", "airflow_release"})
# Names that Airflow made, and that say nothing about their owner.
_GENERIC = {
    "run": re.compile(r"(?:scheduled|manual|backfill|(?:asset|dataset)_triggered)__[\dT:.+-]+…?"),
    "class": re.compile(r"airflow\.(?:providers|triggers)\.[\w.]+"),
}
# dag_id = 'etl'
_LITERAL = re.compile(r"""(?:\b(dag|run|task)_id`? ?= ?)?(['"])(.*?)\2""")
_HARMLESS_LITERAL = re.compile(r"__fail__|[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


class Anonymizer:
    """A name gets the same stand-in, such as `dag_1`, throughout one export."""

    def __init__(self) -> None:
        self._aliases: dict[tuple[str, str], str] = {}
        self._issued: Counter[str] = Counter()

    def incident(self, incident: Incident, graph: Json | None = None) -> Incident:
        """`graph` adds the run's other tasks to the names that sentences are searched for."""
        names: dict[str, str] = {}
        document = self._replace_fields(incident.to_json(), "", names)
        for task in (graph or {}).get("tasks", ()):
            names.setdefault(task["task_id"], self._alias("task", task["task_id"]))
        return Incident.from_json(self._replace_in_text(document, "", names))

    def graph(self, graph: Json | None) -> Json | None:
        replaced: Json | None = self._replace_fields(graph, "", {})
        return replaced

    def _alias(self, kind: str, name: str) -> str:
        if kind in _GENERIC and _GENERIC[kind].fullmatch(name):
            return name
        if (kind, name) not in self._aliases:
            self._issued[kind] += 1
            self._aliases[kind, name] = f"{kind}_{self._issued[kind]}"
        return self._aliases[kind, name]

    def _replace_fields(self, value: Any, key: str, names: dict[str, str]) -> Any:
        if key in DROPPED:
            return DROPPED[key]
        if isinstance(value, dict):
            return {name: self._replace_fields(each, name, names) for name, each in value.items()}
        if isinstance(value, list):
            return [self._replace_fields(each, key, names) for each in value]
        if key in NAMES and isinstance(value, str) and value:
            name = value.partition("[")[0] if key == "reruns" else value  # load[3]
            alias = self._alias(NAMES[key], name)
            names.setdefault(name, alias)
            return alias + value[len(name) :]
        return value

    def _replace_in_text(self, value: Any, key: str, names: dict[str, str]) -> Any:
        if key in CONSTANT or key in NAMES:
            return value
        if isinstance(value, dict):
            return {name: self._replace_in_text(each, name, names) for name, each in value.items()}
        if isinstance(value, list):
            return [self._replace_in_text(each, key, names) for each in value]
        # Terms and times are single words, and stay even if a task is named `success`.
        if not isinstance(value, str) or " " not in value:
            return value
        return self._statement(value, names) if key == "statement" else _sentence(value, names)

    def _statement(self, statement: str, names: dict[str, str]) -> str:
        def replace(match: re.Match[str]) -> str:
            kind, quote, literal = match.groups()
            if not kind and (literal in STATES or _HARMLESS_LITERAL.fullmatch(literal)):
                return match[0]
            alias = (not kind and names.get(literal)) or self._alias(kind or "name", literal)
            return f"{statement[match.start() : match.start(2)]}{quote}{alias}{quote}"

        replaced = _LITERAL.sub(replace, statement)
        schemas = {name: alias for name, alias in names.items() if alias.startswith("schema_")}
        return re.sub(r"[\w$-]+(?=`?\.)", lambda word: schemas.get(word[0], word[0]), replaced)


def _sentence(text: str, names: dict[str, str]) -> str:
    present = sorted((name for name in names if name in text), key=len, reverse=True)
    if not present:
        return text
    pattern = rf"(?<!\w)(?:{'|'.join(map(re.escape, present))})(?!\w)"
    return re.sub(pattern, lambda match: names[match[0]], text)
