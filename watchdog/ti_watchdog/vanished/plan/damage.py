"""What a plan is asked to mend."""

from collections.abc import Set
from dataclasses import dataclass

from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import Key


@dataclass(frozen=True, slots=True)
class Damage:
    case: Case
    lost: Set[Key]
    """Missing rows whose work is to be done."""
    to_redo: Set[Key] = frozenset()
    """Rows that exist but will not come right by themselves, since a lost row came back."""
    blocked: Set[str] = frozenset()
    """Tasks that wait for a task with no row."""
    is_stranded: bool = False
    announced: Set[Key] = frozenset()
    """What an earlier plan has shown. Where there is a choice, this one keeps to that."""
