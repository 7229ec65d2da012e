"""What became of a run."""

from enum import StrEnum
from typing import NamedTuple


class Result(StrEnum):
    RECOVERED = "recovered"
    """The lost work, and what depended on it, have succeeded."""
    RUNNING = "running"
    FAILED = "failed"
    REFUSED = "refused"
    """Nothing was sent."""
    NOTHING_TO_DO = "nothing_to_do"


class Ending(NamedTuple):
    result: Result
    detail: str | None = None
    is_api_error: bool = False

    @property
    def leaves_work(self) -> bool:
        return self.result not in (Result.RECOVERED, Result.NOTHING_TO_DO)
