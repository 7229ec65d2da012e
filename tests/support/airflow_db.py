"""Does to a metadata database what each release of Airflow does, losses included.

Every public method is one committed transaction. Task arguments begin `SECRET-`.
"""

import copy
import functools
import hashlib
import itertools
import json
import uuid
import zlib
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from tests.support.servers import SCHEMAS
from tests.support.tables import Tables
from ti_watchdog.timestamps import as_utc

FINAL = ("success", "failed", "skipped", "upstream_failed", "removed")
LOGGED = ("running", "deferred", "success", "failed", "skipped", "up_for_retry")
CLEANED_TABLES = ("task_instance", "dag_run", "log", "trigger")


@functools.cache
def _samples(release):
    return json.loads((SCHEMAS / release / "dags.json").read_text())


def operators(document):
    return {
        (fields := each.get("__var", each))["task_id"]: fields for each in document["dag"]["tasks"]
    }


def with_task(document, task_id, after=None):
    """The DAG with one more plain task."""
    document = copy.deepcopy(document)
    tasks = document["dag"]["tasks"]
    plain = next(each for each in tasks if not each.get("__var", each).get("_is_mapped"))
    tasks.append(added := copy.deepcopy(plain))
    added.get("__var", added).update(task_id=task_id, downstream_task_ids=[])
    if after:
        operators(document)[after].setdefault("downstream_task_ids", []).append(task_id)
    return document


def without_task(document, task_id):
    document = copy.deepcopy(document)
    tasks = document["dag"]["tasks"]
    tasks[:] = [each for each in tasks if each.get("__var", each)["task_id"] != task_id]
    for fields in operators(document).values():
        if task_id in fields.get("downstream_task_ids", ()):
            fields["downstream_task_ids"].remove(task_id)
    return document


def shaped(airflow, *chains, mapped=(), **fields):
    """A DAG from chains such as `"a b c"`. A `mapped` task has 3 indexes; `fields` are by task."""
    document = airflow.sample("literal")
    samples = {each.get("__var", each)["task_id"]: each for each in document["dag"]["tasks"]}
    tasks = {}
    for names in map(str.split, chains):
        for name in names:
            if name not in tasks:
                tasks[name] = copy.deepcopy(samples["wait" if name in mapped else "publish"])
                own = {"task_id": name, "downstream_task_ids": [], **fields.get(name, {})}
                tasks[name].get("__var", tasks[name]).update(own)
        for parent, child in itertools.pairwise(names):
            tasks[parent].get("__var", tasks[parent])["downstream_task_ids"].append(child)
    document["dag"]["tasks"] = list(tasks.values())
    return document


def committed(method):
    @functools.wraps(method)
    def wrapper(self, *arguments, **options):
        airflow = getattr(self, "airflow", self)
        airflow.depth += 1
        try:
            return method(self, *arguments, **options)
        finally:
            airflow.depth -= 1
            if not airflow.depth:
                airflow.tables.commit()

    return wrapper


@dataclass
class Version:
    id: str
    number: int
    hash: str
    document: dict

    @functools.cached_property
    def tasks(self):
        return operators(self.document)


class Airflow:
    def __init__(self, database):
        self.database = database
        self.tables = Tables(database)
        self.release = database.release
        self.is_2 = self.release < "3"
        self.has_regions = self.release >= "3.4"
        self.versions = {}
        self.depth = 0
        self.behind = timedelta(0)
        """How far in the past everything happens."""
        self._runs = 0

    def now(self):
        return datetime.now(UTC) - self.behind

    def sample(self, name):
        """A DAG of scripts/sample_dags, as this release serialized it."""
        return copy.deepcopy(_samples(self.release)[name])

    @committed
    def sql(self, statement, **parameters):
        result = self.tables.execute(statement, **parameters)
        return result.all() if result.returns_rows else result.rowcount

    @committed
    def together(self, work):
        return work()

    @committed
    def publish(self, dag_id, document=None, compressed=False):
        tables, previous = self.tables, self.versions.get(dag_id)
        document = document or self.sample(dag_id)
        text = json.dumps(document)
        number = previous.number + 1 if previous else 1
        dag_hash = hashlib.md5(text.encode()).hexdigest()
        version = self.versions[dag_id] = Version(self._plain_uuid(), number, dag_hash, document)
        if not previous:
            if not self.is_2 and not tables.execute("SELECT 1 FROM dag_bundle").all():
                tables.insert("dag_bundle", name="dags")
            settings = {"bundle_name": "dags", "max_active_runs": 16, "is_paused": False}
            tables.insert("dag", dag_id=dag_id, is_stale=False, **settings)
        dates = dict.fromkeys(("created_at", "last_updated"), self.now())
        if self.is_2:
            tables.delete("serialized_dag", dag_id=dag_id)
        else:
            tables.insert(
                "dag_version", id=version.id, dag_id=dag_id, version_number=number, **dates
            )
        tables.insert(
            "serialized_dag",
            id=self._plain_uuid(),
            dag_id=dag_id,
            dag_version_id=version.id,
            dag_hash=dag_hash,
            data=None if compressed else text,
            data_compressed=zlib.compress(text.encode()) if compressed else None,
            **dates,
        )
        return version

    @committed
    def start_run(self, dag_id, run_id=None, *, without=(), state="running", **columns):
        """A run with a row for each task; a mapped task has its placeholder."""
        version = self.versions.get(dag_id) or self.publish(dag_id)
        self._runs += 1
        run = Run(self, dag_id, run_id or f"run_{self._runs}", version)
        run.logical_date = columns.pop("logical_date", self.now())
        dates = ("queued_at", "start_date", "created_at", "updated_at", "run_after")
        conf = '{"token": "SECRET-conf"}'
        run.id = self.tables.insert(
            "dag_run",
            **{
                **run.name,
                **dict.fromkeys(dates, self.now()),
                "state": state,
                "run_type": "manual",
                "triggered_by": "REST_API",
                "logical_date": run.logical_date,
                "execution_date": run.logical_date,
                "created_dag_version_id": version.id,
                "dag_hash": version.hash,
                "conf": conf.encode() if self.is_2 else conf,
                **columns,
            },
        )
        run.state = state
        run.add_rows((task, -1) for task in operators(version.document) if task not in without)
        return run

    @committed
    def start_subdag_run(self, dag_id, **options):
        """Of Airflow 2's `chain.wait`, or deeper. Each level has the tasks of `chain`."""
        self.publish(dag_id, document := self.sample("chain"))
        self.tables.delete("serialized_dag", dag_id=dag_id)
        name = dag_id
        while "." in name:
            subdag = document["dag"] | {"_dag_id": name}
            name, _, task = name.rpartition(".")
            operators(document := self.sample("chain"))[task]["subdag"] = subdag
        self.publish(name, document)
        return self.start_run(dag_id, dag_hash=None, queued_at=None, **options)

    @committed
    def start_loop(self, run_id=None, *, passes):
        """A run of Airflow 3.4 whose loop has made these passes."""
        body = ("body.first", "body.second", "body.__loop_gate")
        run = self.start_run("looped", run_id, without=body)
        loop = run.region("body")
        for iteration in range(1, passes + 1):
            expansion = run.region("body.second", loop, iteration)
            rows = [(body[0], loop, iteration), (body[2], loop, iteration)]
            for task, region, index in [*rows, (body[1], expansion, 0), (body[1], expansion, 1)]:
                self.tables.insert(
                    "task_instance",
                    **run.name,
                    id=self.tables.uuid(),
                    task_id=task,
                    region_id=self.tables.compact_uuid(region),
                    region_index=index,
                    dag_version_id=run.version.id,
                )

    @committed
    def log(self, event, **columns):
        self.tables.insert("log", event=event, dttm=self.now(), extra="SECRET-extra", **columns)

    @committed
    def add_job(self, job_type, age=0):
        beat = self.now() - timedelta(seconds=age)
        return self.tables.insert(
            "job", job_type=job_type, state="running", hostname="node-1", latest_heartbeat=beat
        )

    @committed
    def heartbeat(self, job, age=0):
        self.tables.update("job", {"id": job}, latest_heartbeat=self.now() - timedelta(seconds=age))

    @committed
    def add_trigger(self, **columns):
        return self.tables.insert(
            "trigger",
            **{
                "classpath": "triggers.DateTimeTrigger",
                "kwargs": '{"token": "SECRET-kwargs"}',
                "created_date": self.now(),
                **columns,
            },
        )

    @committed
    def delete_dag(self, dag_id):
        for table in ("task_instance", "dag_run", "serialized_dag", "dag_version", "dag"):
            self.tables.delete(table, dag_id=dag_id)
        del self.versions[dag_id]
        self.log("delete_dag", dag_id=dag_id)

    def db_clean(self, before, tables=CLEANED_TABLES, spare=(), dag_id=None):
        """As `airflow db clean`: logged first, then one commit a table."""
        self.log("cli_cleanup_tables")
        for table in tables:
            column = {"log": "dttm", "trigger": "created_date"}.get(table, "start_date")
            kept = "".join(f" AND id <> {run.id}" for run in spare) if table == "dag_run" else ""
            kept += " AND dag_id = :dag_id" if dag_id and table != "trigger" else ""
            statement = f'DELETE FROM "{table}" WHERE {column} < :before{kept}'
            self.sql(statement, before=before, dag_id=dag_id)

    def time_passes_since_the_clean_up(self, by=timedelta(hours=7)):
        """Its entry moves back, so that it no longer counts as at work."""
        for entry, at in self.sql("SELECT id, dttm FROM log WHERE event = 'cli_cleanup_tables'"):
            self.sql("UPDATE log SET dttm = :at WHERE id = :id", at=as_utc(at) - by, id=entry)

    def _plain_uuid(self):
        return uuid.uuid4().hex


@dataclass
class TaskRow:
    id: str
    state: str | None = None
    try_number: int = 0
    trigger_id: int | None = None
    started: datetime | None = None
    recorded_try: int = -1
    scheduled: datetime | None = None
    max_tries: int = 0


class Run:
    def __init__(self, airflow, dag_id, run_id, version):
        self.airflow = airflow
        self.tables = airflow.tables
        self.dag_id, self.run_id = dag_id, run_id
        self.name = {"dag_id": dag_id, "run_id": run_id}
        self.version = version
        self.rows = {}
        self._regions = {}
        self._last_archived = {}

    @committed
    def add_rows(self, keys, **columns):
        rows = []
        for task, index in keys:
            row = self.rows[task, index] = TaskRow(
                self.tables.uuid(), max_tries=self._retries(task)
            )
            if (task, index) in self._last_archived:
                row.try_number = self._last_archived[task, index] + 1
                row.max_tries += row.try_number
            rows.append(self._columns(task, index, row) | columns)
        self.tables.insert_many("task_instance", rows)

    @committed
    def set(self, task, state, index=-1, **columns):
        row, now = self.rows[task, index], self.airflow.now()
        is_new_try = row.state in (None, "up_for_retry")
        if is_new_try and state not in (None, "skipped", "upstream_failed", "removed"):
            # Airflow 3.4 numbers a try as it ends the one before.
            row.try_number = max(row.try_number + (not self.airflow.has_regions), 1)
            row.started, row.scheduled = None, now
        if state == "scheduled":
            row.scheduled = now
        if state in ("running", "deferred", *FINAL) and state != "removed":
            row.started = row.started or now
        row.state, row.trigger_id = state, columns.pop("trigger_id", None)
        if state != "removed":
            columns = {"end_date": now if state in FINAL else None, **columns}
        self._update(task, index, **columns)
        if state in LOGGED and self._logs(state):
            self.airflow.log(
                state,
                **self.name,
                task_id=task,
                map_index=index,
                try_number=row.try_number,
                execution_date=self.logical_date,
            )

    @committed
    def succeed(self, *tasks):
        """Run every row of these tasks; with no task named, every unfinished row."""
        for task in tasks or dict.fromkeys(task for task, _ in self.rows):
            for (name, index), row in list(self.rows.items()):
                if name == task and row.state not in FINAL:
                    self.set(task, "running", index)
                    self.set(task, "success", index)

    @committed
    def defer(self, task, index=-1, timeout=None, **trigger):
        if self.rows[task, index].state != "running":
            self.set(task, "running", index)
        trigger_id = self.airflow.add_trigger(**trigger)
        self.set(
            task,
            "deferred",
            index,
            trigger_id=trigger_id,
            trigger_timeout=timeout,
            next_kwargs='{"token": "SECRET-next"}',
        )
        return trigger_id

    @committed
    def cascade(self, task, index=-1):
        """The upstream fault: the row defers, and its trigger's delete takes it along."""
        trigger_id = self.rows[task, index].trigger_id or self.defer(task, index)
        self.tables.delete("trigger", id=trigger_id)
        del self.rows[task, index]

    @committed
    def delete_row(self, task, index=-1):
        self.tables.delete("task_instance", **self._key(task, index))
        self._last_archived.pop((task, index), None)
        del self.rows[task, index]

    @committed
    def produce(self, task, size):
        """Succeed with a result of this size."""
        self.succeed(task)
        if self.airflow.has_regions:
            self._xcom(task, -1, size)
        else:
            self.tables.delete("task_map", **self._key(task, -1))
            self.tables.insert("task_map", **self._key(task, -1), length=size)

    @committed
    def produce_each(self, task):
        self.succeed(task)
        for name, index in self.rows:
            if name == task:
                self._xcom(task, index, None)

    @committed
    def expand(self, task, size):
        if size == 0 and (task, -1) in self.rows:
            self.set(task, "skipped")
            return
        if (task, -1) in self.rows:
            row = self.rows[task, 0] = self.rows.pop((task, -1))
            if self.airflow.has_regions:
                self.tables.execute(
                    "DELETE FROM task_instance WHERE dag_id = :dag_id AND run_id = :run_id"
                    " AND task_id = :task_id AND working_set IS NULL",
                    **self.name,
                    task_id=task,
                )
            renamed = self._key(task, 0) | {"updated_at": self.airflow.now()}
            self.tables.update("task_instance", self._where(task, -1, row), **renamed)
        self.add_rows((task, index) for index in range(size) if (task, index) not in self.rows)
        for name, index in self.rows:
            if name == task and index >= size:
                self.set(task, "removed", index)

    @committed
    def reschedule_stuck(self, task, index):
        """What Airflow 3's scheduler does to a row that stays `queued` for too long."""
        self.airflow.log("stuck in queued reschedule", **self.name, task_id=task, map_index=index)
        self.set(task, "scheduled", index)

    @committed
    def retry(self, task, index=-1):
        self._next_try(task, index, "up_for_retry")

    @committed
    def fail_a_try(self, task, index=-1):
        """As `retry`, with the date and the event of the try's end."""
        airflow, tried = self.airflow, self.rows[task, index].try_number
        if airflow.is_2 or airflow.release >= "3.2":
            event = "failed" if airflow.is_2 else "up_for_retry"
            row = {"task_id": task, "map_index": index, "try_number": tried}
            airflow.log(event, **self.name, **row, execution_date=self.logical_date)
        self._update(task, index, end_date=airflow.now())
        self.retry(task, index)

    @committed
    def mark(self, task, state, index=-1):
        """As a person does: no try is made, and no task logs it."""
        row, now = self.rows[task, index], self.airflow.now()
        row.state, row.started, row.trigger_id = state, row.started or now, None
        self._update(task, index, end_date=now)

    @committed
    def clear(self, task, index=-1, requeue=True):
        row = self.rows[task, index]
        is_unused = self.airflow.has_regions and row.state in (None, "up_for_retry")
        row.max_tries = max(row.try_number - is_unused, 0) + self._retries(task)
        self._next_try(task, index, None)
        self.airflow.log("post_clear_task_instances", **self.name, execution_date=self.logical_date)
        self.tables.update("dag_run", {"id": self.id}, state=self.state, clear_number=1)
        if requeue:
            self.requeue()

    @committed
    def requeue(self):
        if self.state not in ("queued", "running"):
            now = self.airflow.now()
            self._update_run("running", queued_at=now, start_date=now, end_date=None)

    @committed
    def supersede(self, task, index=-1):
        """Airflow 3.4 archives the row, and gives it no successor."""
        row = self.rows.pop((task, index))
        self._archive(task, index, row, "superseded")

    @committed
    def adopt_latest_version(self):
        """What the scheduler does to an active run when its DAG changes."""
        self.version = self.airflow.versions[self.dag_id]
        tasks = operators(self.version.document)
        for (task, index), row in self.rows.items():
            if task not in tasks and row.state not in FINAL:
                self.set(task, "removed", index)
            elif row.state not in FINAL:
                self._update(task, index, dag_version_id=self.version.id)
        self.add_rows((task, -1) for task in sorted(tasks.keys() - {t for t, _ in self.rows}))
        self.tables.update("dag_run", {"id": self.id}, dag_hash=self.version.hash, state=self.state)

    @committed
    def emit(self, task, *consumers, through_alias=False):
        """An asset event of this task, which started these runs. Airflow 2 says dataset."""
        airflow, tables = self.airflow, self.tables
        word = "dataset" if airflow.is_2 else "asset"
        uri = f"s3://{uuid.uuid4().hex}"
        asset = {f"{word}_id": tables.insert(word, name=uri, uri=uri)}
        if through_alias:
            alias = tables.insert(f"{word}_alias", name=uri)
            tables.insert(f"{word}_alias_{word}", alias_id=alias, **asset)
        else:
            reference = f"task_outlet_{word}_reference"
            tables.insert(reference, dag_id=self.dag_id, task_id=task, **asset)
        event = tables.insert(
            f"{word}_event",
            **asset,
            extra='{"token": "SECRET-asset"}',
            source_dag_id=self.dag_id,
            source_run_id=self.run_id,
            source_task_id=task,
            timestamp=airflow.now(),
        )
        for run in consumers:
            tables.insert(f"dagrun_{word}_event", dag_run_id=run.id, event_id=event)

    @committed
    def finish(self, state="success"):
        self._update_run(state, end_date=self.airflow.now())

    @committed
    def give_up(self):
        """The scheduler finds no task that can start."""
        self._end_after_a_look("failed", self.airflow.now())

    @committed
    def time_out(self):
        """Before Airflow 3.3 that passes over the rows with no state."""
        looked_at = self._last_look()
        for (task, index), row in self.rows.items():
            if row.state not in FINAL and (row.state or self.airflow.release >= "3.3"):
                row.state, row.trigger_id = "skipped", None
                self._update(task, index)
        self._end_after_a_look("failed", looked_at)

    @committed
    def mark_run(self, state):
        """Through the REST API, which Airflow 2.7 does not log."""
        airflow, looked_at = self.airflow, self._last_look()
        if airflow.release != "2.7.3":
            airflow.log(
                "api.update_dag_run_state" if airflow.is_2 else "patch_dag_run", **self.name
            )
        for (task, index), row in self.rows.items():
            if airflow.is_2 and state == "success":
                if task in airflow.versions[self.dag_id].tasks:
                    self.mark(task, state, index)
            elif row.state in ("running", "deferred"):
                self.mark(task, state, index)
            elif row.state not in FINAL and (row.state or airflow.release != "2.7.3"):
                self.mark(task, "skipped", index)
        self._end_after_a_look(state, looked_at)

    def _last_look(self):
        """Of a live scheduler. After the last change it would have scheduled something."""
        if any(row.state not in (None, *FINAL) for row in self.rows.values()):
            return self.airflow.now() - timedelta(seconds=0.5)
        sql = (
            "SELECT MAX(updated_at) FROM task_instance WHERE dag_id = :dag_id AND run_id = :run_id"
        )
        changed_at = as_utc(self.tables.execute(sql, **self.name).scalar())
        return changed_at and changed_at - timedelta(milliseconds=1)

    def _end_after_a_look(self, state, looked_at):
        self._update_run(state, end_date=self.airflow.now(), last_scheduling_decision=looked_at)

    @committed
    def delete(self):
        self.tables.delete("dag_run", id=self.id)
        self.airflow.log("delete_dag_run", **self.name)

    def _retries(self, task):
        fields = self.version.tasks.get(task, {})
        return fields.get("partial_kwargs", fields).get("retries", 0)

    def _logs(self, state):
        release = self.airflow.release
        if self.airflow.is_2:
            return state in ("running", "success", "failed") or (
                state == "deferred" and release == "2.7.3"
            )
        return release >= "3.2"

    def _next_try(self, task, index, state):
        row = self.rows[task, index]
        if self.airflow.has_regions:
            if row.state not in (None, "up_for_retry"):
                self._archive(task, index, row, "retry")
                row.id, row.state, row.trigger_id = self.tables.uuid(), state, None
                row.try_number, row.started = row.try_number + 1, None
                self.tables.insert("task_instance", **self._columns(task, index, row))
            return
        if self.tables.columns("task_instance_history") and row.recorded_try < row.try_number:
            columns = self._columns(task, index, row) | {"task_instance_id": row.id}
            columns |= {
                "start_date": row.started,
                "state": row.state if row.state in FINAL else "failed",
            }
            del columns["id"]
            self.tables.insert("task_instance_history", **columns)
            row.recorded_try = row.try_number
        row.id, row.state, row.trigger_id = self.tables.uuid(), state, None
        self._update(task, index, id=row.id)

    def _archive(self, task, index, row, reason):
        self._last_archived[task, index] = row.try_number
        self.tables.update(
            "task_instance",
            {"id": row.id},
            working_set=None,
            archived_reason=reason,
            trigger_id=None,
            updated_at=self.airflow.now(),
        )

    def _update(self, task, index, **columns):
        row = self.rows[task, index]
        self.tables.update(
            "task_instance",
            self._where(task, index, row),
            state=row.state,
            try_number=row.try_number,
            trigger_id=row.trigger_id,
            start_date=row.started,
            scheduled_dttm=row.scheduled,
            max_tries=row.max_tries,
            updated_at=self.airflow.now(),
            **columns,
        )

    def _update_run(self, state, **columns):
        self.state = state
        now = self.airflow.now()
        self.tables.update("dag_run", {"id": self.id}, state=state, updated_at=now, **columns)

    def _xcom(self, task, index, size):
        columns = {"key": "return_value", "timestamp": self.airflow.now(), "mapped_length": size}
        if self.airflow.has_regions:
            owner = self.rows[task, index].id
            self.tables.delete("xcom_v2", task_instance_id=owner)
            self.tables.insert("xcom_v2", id=self.tables.uuid(), task_instance_id=owner, **columns)
        else:
            self.tables.insert("xcom", **self._key(task, index), dag_run_id=self.id, **columns)

    def _columns(self, task, index, row):
        return self._key(task, index) | {
            "id": row.id,
            "state": row.state,
            "try_number": row.try_number,
            "max_tries": row.max_tries,
            "dag_version_id": self.version.id,
            "updated_at": self.airflow.now(),
            "executor_config": b"SECRET-executor",
        }

    def _where(self, task, index, row):
        return {"id": row.id} if self.airflow.has_regions else self._key(task, index)

    def _key(self, task, index):
        if not self.airflow.has_regions:
            return self.name | {"task_id": task, "map_index": index}
        region = self.region(task) if index >= 0 else uuid.UUID(int=0)
        region_id = self.tables.compact_uuid(region)
        return self.name | {"task_id": task, "region_id": region_id, "region_index": index}

    def region(self, node, parent=None, parent_index=None):
        if (node, parent_index) not in self._regions:
            region = self._regions[node, parent_index] = uuid.uuid4()
            self.tables.insert(
                "dynamic_region",
                **self.name,
                **dict.fromkeys(("id", "family_root_id"), self.tables.compact_uuid(region)),
                node_id=node,
                path=b"",
                parent_region_id=parent and self.tables.compact_uuid(parent),
                parent_region_index=parent_index,
            )
        return self._regions[node, parent_index]
