"""What became of a run."""

from enum import StrEnum
from typing import NamedTuple


class Result(StrEnum):
    RECOVERED = "recovered"
    """The lost work, and what depended on it, are done, and the run has not failed."""
    RUNNING = "running"
    FAILED = "failed"
    REFUSED = "refused"
    """Nothing was sent."""
    NOTHING_TO_DO = "nothing_to_do"


class Ending(NamedTuple):
    result: Result
    detail: str | None = None
    is_api_error: bool = False
    is_final: bool = False
    """The loss is mended, whatever else is wrong with the run."""

    @property
    def leaves_work(self) -> bool:
        return self.result not in (Result.RECOVERED, Result.NOTHING_TO_DO)
