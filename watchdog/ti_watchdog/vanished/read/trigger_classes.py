"""What each task defers on, noted in time: a lost row's trigger is gone too."""

from itertools import islice

from cachetools import LRUCache

from ti_watchdog.metadb.source import Source
from ti_watchdog.vanished.model import TaskName

MOST_TASKS = 20_000
TRIGGERS_PER_POLL = 1000

CLASSES = 'SELECT id, classpath FROM "trigger" {by_id} WHERE id IN :ids'
"""When a task is first seen deferred, for up to 1,000 tasks a poll: the class of its trigger."""


class TriggerClasses:
    def __init__(self) -> None:
        self.by_task: LRUCache[TaskName, str] = LRUCache(MOST_TASKS)
        self._unread: dict[TaskName, int] = {}

    def saw(self, task: TaskName, trigger_id: int) -> None:
        if self.by_task.get(task) is None:  # Unlike `in`, this counts as a use.
            self._unread[task] = trigger_id

    def forget(self) -> None:
        self.by_task.clear()
        self._unread.clear()

    def read(self, source: Source) -> None:
        """Each deferral gets one try, so that a read that keeps failing cannot stop every poll."""
        tasks = list(islice(self._unread, TRIGGERS_PER_POLL))
        ids = {task: self._unread.pop(task) for task in tasks}
        if ids and source.schema.has("trigger", "classpath"):
            sql = CLASSES.format(by_id=source.schema.using_primary_key)
            found = dict(source.rows(sql, ids=sorted(ids.values())))
            self.by_task.update({task: found[each] for task, each in ids.items() if each in found})
