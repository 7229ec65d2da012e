"""Sums up any number of incidents in one pass, and keeps some of them as examples."""

from collections import Counter
from datetime import datetime

from ti_watchdog.incident import Incident, Kind
from ti_watchdog.outputs import wording


class Totals:
    def __init__(self, examples: int, examples_of_a_group: int) -> None:
        self.count = 0
        self._limit = examples
        self._limit_of_a_group = examples_of_a_group
        self._examples: dict[Kind, list[Incident]] = {kind: [] for kind in Kind}
        self._of_group: Counter[str | None] = Counter()
        self._of_kind: Counter[Kind] = Counter()
        self._rows: Counter[tuple[str, str, str]] = Counter()
        self._span: tuple[datetime, ...] = ()

    def add(self, incident: Incident) -> None:
        self.count += 1
        self._of_kind[incident.kind] += 1
        dag = "" if incident.kind is Kind.DEADLOCK else incident.dag_id or ""
        self._rows[wording.KINDS[incident.kind], dag, wording.verdict(incident)] += 1
        times = (*self._span, incident.detected_at)
        self._span = min(times), max(times)
        kept = self._examples[incident.kind]
        if len(kept) < self._limit:
            kept.append(incident)
            self._of_group[incident.group] += 1
        elif self._of_group[incident.group] < self._limit_of_a_group:
            self._replace_a_repeat(kept, incident)

    @property
    def examples(self) -> list[Incident]:
        """Each kind gets its share, so that a storm of deadlocks crowds out no lost row."""
        ranked = sorted(
            (rank, place)
            for place, kept in enumerate(self._examples.values())
            for rank in range(len(kept))
        )
        shares = Counter(place for _, place in ranked[: self._limit])
        return [
            incident
            for place, kept in enumerate(self._examples.values())
            for incident in kept[: shares[place]]
        ]

    def rows(self) -> list[tuple[str, str, str, int]]:
        """Kind, DAG, detail and count, the largest first."""
        return [(*labels, count) for labels, count in self._rows.most_common()]

    def describe(self) -> str:
        parts = [
            wording.counted(self._of_kind[kind], name.lower())
            for kind, name in wording.KINDS.items()
            if self._of_kind[kind]
        ]
        return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:]))) or "no incident"

    def period(self) -> str:
        return " to ".join(map(wording.moment, self._span)) + " UTC"

    def _replace_a_repeat(self, kept: list[Incident], incident: Incident) -> None:
        for place in reversed(range(len(kept))):
            if self._of_group[kept[place].group] > self._limit_of_a_group:
                self._of_group[kept.pop(place).group] -= 1
                kept.append(incident)
                self._of_group[incident.group] += 1
                return
