"""What may be said about a statement: its masked text, and who in Airflow issues it."""

from dataclasses import dataclass

from ti_watchdog.deadlocks.evidence import StatementFacts
from ti_watchdog.deadlocks.sql.attribution import Operation, attribute, component_of
from ti_watchdog.deadlocks.sql.masking import mask_statement
from ti_watchdog.deadlocks.sql.shape import shape_of
from ti_watchdog.deadlocks.sql.tokens import tokenize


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


def read_statement(text: str | None, is_airflow_2: bool | None = None) -> Statement:
    tokens = tokenize(text or "")
    shape = shape_of(tokens)
    operation = attribute(shape)
    return Statement(
        masked=mask_statement(tokens) or None,
        schema=shape.schema,
        table=shape.table,
        operation=operation,
        component=component_of(operation, shape, is_airflow_2),
    )
