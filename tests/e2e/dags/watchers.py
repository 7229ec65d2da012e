import os
from pathlib import Path

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.triggers.file import FileDeleteTrigger
from airflow.sdk import DAG, Asset, AssetWatcher
from airflow.timetables.assets import AssetOrTimeSchedule
from airflow.timetables.trigger import CronTriggerTimetable

HOME = Path(os.environ["AIRFLOW_HOME"])


def watcher(name, file):
    trigger = FileDeleteTrigger(filepath=str(HOME / f"CANARY-{file}"), poke_interval=1)
    return AssetWatcher(name=name, trigger=trigger)


inbox = Asset("inbox", watchers=[watcher("arrivals", "inbox")])
left = Asset("left", watchers=[watcher("first", "a"), watcher("twin", "a"), watcher("other", "b")])
right = Asset("right", watchers=[watcher("borrowed", "a")])
deep = Asset("deep", watchers=[watcher("nested", "deep")])
unused = Asset("unused", watchers=[watcher("idle", "unused")])
yearly = CronTriggerTimetable("0 0 1 6 *", timezone="UTC")

SCHEDULES = {
    "on_file": [inbox],
    "on_many": (left & right) | Asset("plain"),
    "on_left": [left],
    "on_time": AssetOrTimeSchedule(timetable=yearly, assets=Asset("plain") | (deep & right)),
}
INLETS = {"on_file": [inbox]}
for dag_id, schedule in SCHEDULES.items():
    with DAG(dag_id, schedule=schedule):
        EmptyOperator(task_id="load", inlets=INLETS.get(dag_id, []))

with DAG("producer", schedule=None):
    EmptyOperator(task_id="make", inlets=[left], outlets=[unused, deep])
