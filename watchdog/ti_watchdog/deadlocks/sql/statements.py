"""What may be said about a statement: its masked text, and who in Airflow issues it."""

import re
from dataclasses import dataclass
from typing import cast

from ti_watchdog.deadlocks.evidence import Engine, LockedRow, StatementFacts
from ti_watchdog.deadlocks.sql.attribution import Operation, attribute, component_of
from ti_watchdog.deadlocks.sql.masking import mask_statement
from ti_watchdog.deadlocks.sql.shape import shape_of
from ti_watchdog.deadlocks.sql.tokens import Token, tokenize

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
    component: str

    def as_evidence(self) -> StatementFacts:
        return {
            "statement": self.masked,
            "component": self.component,
            "operation": self.operation.function,
            "description": self.operation.description if self.masked else "an unseen statement",
        }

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
    tokens = tokenize(text or "", engine)
    if is_cut and tokens and tokens[-1].kind != "doubtful":
        tokens[-1] = Token("doubtful", "", tokens[-1].spaced)
    shape = shape_of(tokens)
    operation = attribute(shape)
    return Statement(
        masked=mask_statement(tokens) or None,
        schema=shape.schema,
        table=shape.table,
        operation=operation,
        component=component_of(operation, shape, is_airflow_2),
    )
