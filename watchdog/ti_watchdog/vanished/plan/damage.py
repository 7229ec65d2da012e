"""What a plan is asked to mend."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.choices import Decision, Decisions


@dataclass(frozen=True, slots=True)
class Damage:
    case: Case
    lost: Set[Key]
    """Missing rows whose work is to be done."""
    records: Set[Key] = frozenset()
    """Missing rows whose work was done."""
    back: Set[Key] = frozenset()
    """Rows that were lost, and exist again."""
    to_redo: Set[Key] = frozenset()
    """Rows that exist but will not come right by themselves, since a lost row came back."""
    blocked: Set[str] = frozenset()
    """Tasks that wait for a task with no row."""
    is_stranded: bool = False
    decisions: Decisions = field(default_factory=Decisions)
    announced: Set[Key] = frozenset()
    """What an earlier plan has shown. Where several rows would serve, this one keeps to that."""
    is_under_way: bool = False
    """Some steps of an earlier plan have been taken, and perhaps not all."""
    owed: Mapping[Key, str] = field(default_factory=dict)
    """Waiting rows that such a plan has yet to mark, and the state that each is to get."""
    put_back: Mapping[Key, str] = field(default_factory=dict)
    """Those of them that were not lost."""
    has_paused: bool = False
    """That plan has paused the DAG."""


def as_meant(case: Case, put_back: Mapping[Key, str]) -> Case:
    """What follows a row that is about to be put back is judged as if that had been done."""
    rows = {key: case.rows[key]._replace(state=state) for key, state in put_back.items()}
    return replace(case, rows=case.rows | rows) if rows else case


def left_alone(case: Case, decisions: Decisions) -> set[str]:
    """The tasks whose work a person has declared done."""
    if not (case.structure.current and (decisions.done or decisions.answers)):
        return set()
    dag_id, tasks = case.run.ref.dag_id, case.structure.current.tasks
    return {name for name in tasks if decisions.of(dag_id, name) is Decision.DONE}
