"""What a witness says about a row."""

from typing import NamedTuple

from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.terms import Witness


class Claim(NamedTuple):
    witness: Witness
    reason: str
    is_certain: bool = True
    """False if there is an innocent reading that the witness cannot rule out."""


Claims = dict[Key, list[Claim]]
