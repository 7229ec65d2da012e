"""What a kind declares in its evidence and its view reaches the schema and every format."""

import re
from typing import Annotated, NotRequired

import pytest
from pydantic import ConfigDict, TypeAdapter
from typing_extensions import TypedDict

from scripts import incident_schema
from tests.support.daemon import in_process
from tests.support.scene import EXPORT_FORMATS
from ti_watchdog.deadlocks.evidence import COMPONENTS, LockedRow
from ti_watchdog.deadlocks.innodb.records import LAYOUTS
from ti_watchdog.deadlocks.sql.operations import ORDER
from ti_watchdog.incident import DAG, DagId, Incident, Kind, Name, Plain, Text
from ti_watchdog.render.anonymize import marks_by_field
from ti_watchdog.render.kinds import view_class


def test_the_schema_is_what_the_types_say():
    """Run `make incident-schema` after a change."""
    assert incident_schema.FILE.read_text("utf-8") == incident_schema.render_schema()


@pytest.mark.parametrize("kind", Kind)
def test_every_text_in_the_evidence_says_what_it_holds(kind):
    marks = marks_by_field(Incident, view_class(kind).evidence_type)

    assert marks["dag_id"] == DAG
    assert marks.keys() > marks_by_field(Incident).keys()


class Unmarked(TypedDict):
    owners: NotRequired[list[str | None]]


class Inner(TypedDict):
    owner: Plain


class MarkedTwice(TypedDict):
    owner: Annotated[str, Name("user")]
    inner: Inner


class Marked(TypedDict):
    dags: NotRequired[list[DagId]]
    inner: dict[str, Inner | None]
    count: int


def test_marks_are_found_at_any_depth():
    assert marks_by_field(Marked) == {"dags": DAG, "owner": Text.PLAIN}


@pytest.mark.parametrize(
    ("evidence", "cause"), [(Unmarked, "owners is text"), (MarkedTwice, "named owner")]
)
def test_a_field_that_anonymizing_could_miss_is_refused(evidence, cause):
    with pytest.raises(TypeError, match=cause):
        marks_by_field(evidence)


def test_the_checks_write_no_field_that_the_types_lack(scene):
    assert {each.kind for each in scene.all.values()} == set(Kind)
    for incident in scene.all.values():
        evidence_type = view_class(incident.kind).evidence_type
        exact = TypeAdapter(list[evidence_type], config=ConfigDict(extra="forbid", strict=True))
        assert exact.validate_python([incident.evidence]) == [incident.evidence]


def test_the_tables_of_deadlocks_give_only_what_the_types_allow():
    columns = {name for layouts in LAYOUTS.values() for layout in layouts for name in layout}
    components = {sender.component for each in ORDER for sender in each.senders}

    assert {name for name in columns if not name.startswith("_")} == set(LockedRow.__annotations__)
    assert components | {"unknown"} == set(COMPONENTS)


def test_a_triggers_team_is_shown_and_is_anonymized(stage):
    airflow, watch = stage(triggers={"grace": {"unowned_trigger": "0s"}})
    airflow.tables.insert("team", name="payments")
    airflow.start_run("chain").defer("wait", team_name="payments")
    watch.poll("triggers", "triggers")
    orphan, state = watch.only(Kind.ORPHANED), ("--state-dir", watch.store.file.path.parent)

    assert re.search(r"Team +payments", in_process("incidents", "show", orphan.id, *state).stdout)
    for form in set(EXPORT_FORMATS) - {"csv"}:
        shared = in_process("incidents", "export", "--anonymize", "--format", form, *state).stdout
        assert ("payments" in shared, "team_1" in shared) == (False, True)
