"""Sums up any number of incidents in one pass, and keeps some of them as examples."""

import heapq
from collections import Counter
from datetime import datetime

from ti_watchdog import words
from ti_watchdog.incident import Incident, Kind
from ti_watchdog.render.kinds import TITLES, view_of


class Totals:
    def __init__(self, examples: int) -> None:
        self.count = 0
        self._limit = examples
        self._examples: list[tuple[tuple[int, int, int], Incident]] = []
        self._of_turn: Counter[tuple[Kind, int]] = Counter()
        self._of_group: Counter[str | None] = Counter()
        self._of_kind: Counter[Kind] = Counter()
        self._rows: Counter[tuple[str, str, str]] = Counter()
        self._span: tuple[datetime, ...] = ()

    def add(self, incident: Incident) -> None:
        self.count += 1
        self._of_kind[incident.kind] += 1
        view = view_of(incident)
        self._rows[view.title, view.dag_in_totals(), view.verdict()] += 1
        times = (*self._span, incident.detected_at)
        self._span = min(times), max(times)
        # Groups take turns, and kinds do, so that a storm or a mass loss crowds nothing out.
        self._of_group[incident.group] += 1
        turn = self._of_group[incident.group]
        self._of_turn[incident.kind, turn] += 1
        rank = (-turn, -self._of_turn[incident.kind, turn], -self.count)
        keep = heapq.heappush if len(self._examples) < self._limit else heapq.heappushpop
        keep(self._examples, (rank, incident))

    @property
    def examples(self) -> list[Incident]:
        """Lost rows first, and otherwise in the order in which they came."""
        in_order = sorted(self._examples, key=lambda entry: -entry[0][-1])
        return [incident for kind in Kind for _, incident in in_order if incident.kind is kind]

    def rows(self) -> list[tuple[str, str, str, int]]:
        """Kind, DAG, detail and count, the largest first."""
        return [(*labels, count) for labels, count in self._rows.most_common()]

    def describe(self) -> str:
        parts = [
            words.counted(self._of_kind[kind], name.lower())
            for kind, name in TITLES.items()
            if self._of_kind[kind]
        ]
        return words.enumerated(parts) or "no incident"

    def period(self) -> str:
        return " to ".join(map(words.moment, self._span)) + " UTC"
