"""What the polls have seen each triggerer do. The database keeps no record of it."""

from datetime import datetime, timedelta

from ti_watchdog.triggers.model import Survey, Trigger


class Progress:
    def __init__(self, longest_gap: timedelta) -> None:
        self._longest_gap = longest_gap
        self._last: Survey | None = None
        self._watching_since: datetime | None = None
        self._ended_at: dict[int, datetime] = {}
        """By triggerer."""
        self._reviewed: dict[int, Trigger] = {}
        self._taken_at: dict[int, datetime] = {}
        """By trigger, for those that were seen to change hands."""

    def note_endings(self, survey: Survey) -> None:
        last, self._last = self._last, survey
        if last is None or not timedelta(0) <= survey.now - last.now <= self._longest_gap:
            self._watching_since = survey.now
        if last is None:
            return
        for trigger_id in last.awaited - survey.awaited:
            timeout = last.timing_out.get(trigger_id)
            # The scheduler ends a deferral that times out, whatever its triggerer does.
            if trigger_id in last.triggers and not (timeout and timeout <= survey.now):
                self._ended_at[last.triggers[trigger_id].owner] = survey.now

    def note_takeovers(self, survey: Survey, since: datetime) -> None:
        """Also forgets what happened before `since`."""
        self._ended_at = {key: at for key, at in self._ended_at.items() if at > since}
        self._taken_at = {key: at for key, at in self._taken_at.items() if at > since}
        for trigger_id, before in self._reviewed.items():
            if survey.triggers.get(trigger_id, before).owner != before.owner:
                self._taken_at[trigger_id] = survey.now
        self._reviewed = survey.triggers

    def has_watched(self, since: datetime) -> bool:
        return self._watching_since is not None and self._watching_since <= since

    def has_ended_one(self, triggerer_id: int, since: datetime) -> bool:
        return self._ended_at.get(triggerer_id, since) > since

    def was_taken_over(self, trigger_id: int, since: datetime) -> bool:
        return self._taken_at.get(trigger_id, since) > since
