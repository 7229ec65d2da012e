"""The demo's plot. Each `yield` is a pause, in seconds."""

import time
from collections.abc import Callable, Iterator

from ti_watchdog.demo.airflow import Dag, PretendAirflow, PretendRun

Scene = Iterator[float]

ORDERS = Dag(
    "orders",
    {
        "list_stores": ("fetch_store",),
        "fetch_store": ("merge",),
        "merge": ("publish", "archive"),
        "publish": (),
        "archive": (),
    },
    mapped={"fetch_store": 4},
)
CHAIN = {"extract": ("wait_for_file",), "wait_for_file": ("load",), "load": ()}
BILLING = Dag("billing", CHAIN)
INVENTORY = Dag("inventory", CHAIN, limited=("load",))
WEATHER = Dag("weather", CHAIN)
ROUND_SECONDS = 120
ALERT = "the alert AirflowTaskInstanceVanished"


class Workload:
    def __init__(
        self,
        airflow: PretendAirflow,
        narrate: Callable[[str], None],
        replay_deadlock: Callable[[], None],
        show_plan: Callable[[str], None],
    ) -> None:
        self._show_plan = show_plan
        self._airflow = airflow
        self._narrate = narrate
        self._runs: list[PretendRun] = []
        self._due: dict[Scene, float] = {self._rounds(): 0, self._deadlock(replay_deadlock): 0}

    def advance(self) -> None:
        now = time.monotonic()
        for scene in [scene for scene, due in self._due.items() if due <= now]:
            if (pause := next(scene, None)) is None:
                del self._due[scene]
            else:
                self._due[scene] = now + pause
        self._airflow.commit()

    def _rounds(self) -> Scene:
        scenes = (self._green_with_a_hole, self._red_for_no_reason, self._stuck, self._unattended)
        while True:
            self._due |= {scene(): 0 for scene in scenes}
            yield ROUND_SECONDS
            self._narrate("The runs are deleted, which is no loss, and the story starts again.")
            while self._runs:
                self._runs.pop().delete()
            yield 2

    def _deadlock(self, replay: Callable[[], None]) -> Scene:
        yield 18
        self._narrate("SQLite has no deadlocks, so here is one that was recorded on MySQL.")
        replay()

    def _start(self, dag: Dag) -> PretendRun:
        self._runs.append(self._airflow.start_run(dag))
        return self._runs[-1]

    def _green_with_a_hole(self) -> Scene:
        run = self._start(ORDERS)
        yield from _work(run, "list_stores")
        for index in range(4):
            run.set("fetch_store", "running", index)
        yield 2
        self._narrate("orders: fetch_store[2] defers just as its trigger is cleaned up.")
        run.lose("fetch_store", 2)
        yield 2
        for index in (0, 1, 3):
            run.set("fetch_store", "success", index)
        yield from _work(run, "merge")
        yield from _work(run, "publish", "archive")
        run.set_state("success")

    def _red_for_no_reason(self) -> Scene:
        run = self._start(BILLING)
        yield from self._lose_the_middle(run, after=6)
        run.set_state("failed")
        yield 8
        self._narrate(f"billing: {ALERT} has paged, and names this command.")
        self._show_plan(BILLING.dag_id)
        yield 12
        self._narrate("billing: someone adds --apply. A pretend Airflow has no API, so we act it.")
        run.add_row("wait_for_file")
        run.set_state("running")
        yield from _work(run, "wait_for_file")
        yield from _work(run, "load")
        run.set_state("success")

    def _stuck(self) -> Scene:
        yield from self._lose_the_middle(self._start(INVENTORY), after=9)

    def _unattended(self) -> Scene:
        run = self._start(WEATHER)
        yield from _work(run, "extract")
        run.defer("wait_for_file")
        yield 10
        self._narrate("The triggerer dies, while weather waits for it.")
        self._airflow.is_triggerer_up = False
        yield 40
        self._narrate("The triggerer is back.")
        self._airflow.is_triggerer_up = True
        yield from _work(run, "wait_for_file")
        yield from _work(run, "load")
        run.set_state("success")

    def _lose_the_middle(self, run: PretendRun, after: float) -> Scene:
        yield from _work(run, "extract")
        run.set("wait_for_file", "running")
        yield after
        self._narrate(f"{run.dag_id}: wait_for_file defers just as its trigger is cleaned up.")
        run.lose("wait_for_file")


def _work(run: PretendRun, *task_ids: str) -> Scene:
    for task_id in task_ids:
        run.set(task_id, "running")
    yield 1
    for task_id in task_ids:
        run.set(task_id, "success")
