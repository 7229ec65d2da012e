"""Reads a statement: what may be shown of it, and which operation and component send it."""

import re
from dataclasses import dataclass
from typing import cast

from ti_watchdog.deadlocks.evidence import Engine, LockedRow, StatementFacts
from ti_watchdog.deadlocks.sql.masking import Token, mask_statement, tokenize
from ti_watchdog.deadlocks.sql.operations import FIELDS_CLEANUP, TASK_SKIP, UNKNOWN, Operation
from ti_watchdog.deadlocks.sql.rules import RULES
from ti_watchdog.deadlocks.sql.senders import ONLY_IN_AIRFLOW_2, ONLY_IN_AIRFLOW_3
from ti_watchdog.deadlocks.sql.shape import Shape, shape_of

__all__ = ["UNKNOWN", "Statement", "read_statement"]

# InnoDB does not say that it has cut a statement, and nor does a person who pastes one.
MAY_BE_CUT_FROM = 1000

# task_instance.task_id = 'load'
# task_instance.task_id IN ('load', 'merge')
_KEY_TEST = re.compile(r"\b(dag_id|run_id|task_id|map_index) ?(?:= ?('[^']*'|-?\d+)|IN \(([^()]*))")
_ONE_VALUE = re.compile(r"'[^']*'|-?\d{1,10}")


@dataclass(frozen=True, slots=True)
class Statement:
    masked: str | None
    schema: str
    table: str
    operation: Operation
    components: tuple[str, ...]
    """Those that send it, the usual one first. No statement tells more."""

    @property
    def component(self) -> str:
        return next(iter(self.components), "unknown")

    def as_evidence(self) -> StatementFacts:
        facts: StatementFacts = {
            "statement": self.masked,
            "component": self.component,
            "operation": self.operation.function,
            "description": self.operation.description if self.masked else "an unseen statement",
        }
        if others := self.components[1:]:
            facts["other_components"] = list(others)
        return facts

    def named_row(self) -> LockedRow:
        """The parts of a task instance's key for which it gives exactly one value."""
        values: dict[str, set[str]] = {}
        for column, equal, listed in _KEY_TEST.findall(self.masked or ""):
            values.setdefault(column, set()).add(equal or listed)
        row = {
            column: value.strip("'") if column != "map_index" else int(value)
            for column, (value, *others) in values.items()
            if not others
            and _ONE_VALUE.fullmatch(value)
            and ("'" in value) != (column == "map_index")
        }
        return cast(LockedRow, row)


def read_statement(
    text: str | None,
    is_airflow_2: bool | None = None,
    engine: Engine = "innodb",
    is_cut: bool = False,
) -> Statement:
    """`is_airflow_2` is None where only the statement itself can tell."""
    tokens = tokenize(text or "", engine)
    if is_cut and tokens and tokens[-1].kind != "doubtful":
        tokens[-1] = Token("doubtful", "", tokens[-1].spaced)
    ends_in_doubt = bool(tokens) and tokens[-1].kind == "doubtful"
    shape = shape_of(tokens, ends_in_doubt or len(text or "") >= MAY_BE_CUT_FROM)
    operation = next((rule.operation for rule in RULES if rule.matches(shape)), UNKNOWN)
    if is_airflow_2 is None:
        is_airflow_2 = _is_of_airflow_2(operation, shape)
    absent = {True: ONLY_IN_AIRFLOW_3, False: ONLY_IN_AIRFLOW_2, None: ()}[is_airflow_2]
    components = dict.fromkeys(sender.component for sender in operation.senders)
    return Statement(
        masked=mask_statement(tokens) or None,
        schema=shape.schema,
        table=shape.table,
        operation=operation,
        components=tuple(each for each in components if each not in absent) or tuple(components),
    )


def _is_of_airflow_2(operation: Operation, shape: Shape) -> bool | None:
    """Airflow 2 finds a task by its key and not by an id, and a run by its execution date."""
    if operation is FIELDS_CLEANUP and not shape.is_cut:
        return "execution_date" in shape.tail
    if (shape.verb, shape.table) == ("update", "task_instance") and operation is not TASK_SKIP:
        return {"id": False, "dag_id": True, "task_id": True}.get(shape.first_test)
    return None
