"""DAGs that are scheduled on assets, and the rows that Airflow 3 makes for their watchers."""

FILE = "airflow.providers.standard.triggers.file.FileDeleteTrigger"
TIMETABLE = "airflow.timetables.simple.AssetTriggeredTimetable"


def watcher(name, classpath=FILE, path=None):
    kwargs = {"filepath": f"/SECRET-{path or name}", "poke_interval": 5.0}
    return {"name": name, "trigger": {"classpath": classpath, "kwargs": kwargs}}


def asset(name, *watchers):
    """As it is serialized. A watcher may be just its name."""
    node = {"__type": "asset", "name": name, "uri": f"s3://{name}", "group": "asset", "extra": {}}
    listed = [watcher(each) if isinstance(each, str) else each for each in watchers]
    return node | ({"watchers": listed} if listed else {})


def either(*objects):
    return {"__type": "asset_any", "objects": list(objects)}


def both(*objects):
    return {"__type": "asset_all", "objects": list(objects)}


class Assets:
    def __init__(self, airflow):
        self._airflow, self._tables = airflow, airflow.tables
        self._table = "asset_watcher" if airflow.release >= "3.2" else "asset_trigger"
        self._ids = {}

    def declare(self, dag_id, condition, kind=TIMETABLE, compressed=False, **others):
        """What a parse writes, except for the watchers' rows."""
        document = self._airflow.sample("chain")
        fields = {"asset_condition": condition, **others}
        document["dag"]["timetable"] = {"__type": kind, "__var": fields}
        self._airflow.publish(dag_id, document, compressed)
        self._tables.delete("dag_schedule_asset_reference", dag_id=dag_id)
        for name in dict.fromkeys(_names(condition)):
            if name not in self._ids:
                self._ids[name] = self._tables.insert("asset", name=name, uri=f"s3://{name}")
                self._tables.insert("asset_active", name=name, uri=f"s3://{name}")
            reference = {"dag_id": dag_id, "asset_id": self._ids[name]}
            self._tables.insert("dag_schedule_asset_reference", **reference)
        self.parse(dag_id)

    def parse(self, dag_id, **columns):
        self.set(dag_id, last_parsed_time=self._airflow.now(), **columns)

    def set(self, dag_id, **columns):
        self._tables.update("dag", {"dag_id": dag_id}, **columns)
        self._tables.commit()

    def watch(self, name, watcher_name, classpath=FILE):
        """Returns the trigger's id."""
        trigger_id = self._airflow.add_trigger(classpath=classpath)
        row = {"asset_id": self._ids[name], "trigger_id": trigger_id, "name": watcher_name}
        self._tables.insert(self._table, **row)
        self._tables.commit()
        return trigger_id


def _names(node):
    if node["__type"] == "asset":
        yield node["name"]
    for each in node.get("objects", ()):
        yield from _names(each)
