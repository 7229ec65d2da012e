"""How far each source has been read, and how many counted deadlocks still lack a report."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

RECENT_IDS = 100
# The status text rounds a deadlock's time down to the second.
SAME_MOMENT_SECONDS = 1.1


@dataclass(slots=True)
class CaptureProgress:
    """Saved under these field names, so they are part of the state format."""

    server_count: int | None = None
    owed: int = 0
    """Counted by the server in this poll, less the reports seen. A report may come first."""
    overdue: int = 0
    """Still owed from the poll before. A log file gets that long to catch up."""
    status_id: str | None = None
    """The status text shows it until the next deadlock, which may be after retention drops it."""
    recent_ids: list[str] = field(default_factory=list)
    """Of other schemas' deadlocks, which the store does not hold."""
    unmatched_times: list[float] = field(default_factory=list)
    """Of deadlocks seen in the status text whose headings are yet to be seen in the log."""
    log_table_read_until: str | None = None
    log_file_position: list[Any] | None = None
    """The inode, the offset and the fingerprint of a `Position`, in that order."""
    log_series: dict[str, list[Any]] = field(default_factory=dict)
    """By file name: the same three, and when the file had last been changed."""
    log_series_done_until: int | None = None
    """A file that is not listed there, and was last changed by then, has been read."""
    captured_at: float = 0.0
    """When a report was last seen, by the server's clock."""

    def count(self, server_count: int) -> int:
        """Take the server's count, and return how many deadlocks are new."""
        before, self.server_count = self.server_count, server_count
        if before is None:
            return 0
        # A restarted server counts from 0.
        new = server_count - before if server_count >= before else server_count
        self.owed += new
        return new

    def captured(self, now: datetime) -> None:
        self.captured_at = now.timestamp()
        if self.overdue:
            self.overdue -= 1
        else:
            self.owed -= 1

    def settle(self, most_ahead: int | None) -> int:
        """End a poll, and return how many deadlocks are now given up on.

        Of the reports that the server has not counted yet, `most_ahead` may still be. None is all.
        """
        uncaptured, self.overdue = self.overdue, max(self.owed, 0)
        self.owed = min(self.owed if most_ahead is None else max(self.owed, -most_ahead), 0)
        return uncaptured

    def note_elsewhere(self, report_id: str) -> None:
        self.recent_ids = [*self.recent_ids, report_id][-RECENT_IDS:]

    def expect_headings(self, occurred_at: datetime) -> None:
        self.unmatched_times = [*self.unmatched_times[-1:], occurred_at.timestamp()]

    def claim_headings(self, logged_at: datetime) -> bool:
        """Whether headings logged at this time are those of a deadlock seen in the status text."""
        for time in reversed(self.unmatched_times):
            if 0 <= logged_at.timestamp() - time < SAME_MOMENT_SECONDS:
                self.unmatched_times.remove(time)
                return True
        return False
