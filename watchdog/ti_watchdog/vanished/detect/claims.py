"""What a witness says about a row, and what can be said against it."""

from typing import NamedTuple

from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.terms import Removal, Witness


class Claim(NamedTuple):
    witness: Witness
    reason: str
    is_certain: bool = True
    """False if there is an innocent reading that the witness cannot rule out."""


Claims = dict[Key, list[Claim]]


class Doubt(NamedTuple):
    """An ordinary removal can be neither shown nor ruled out."""

    reason: str


class Unjudged(NamedTuple):
    reason: str


Excuse = Removal | Doubt | Unjudged | None
