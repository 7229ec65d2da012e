"""A `recover --apply` that was killed under a release can be finished after the upgrade.

How it is finished may change, so no step or sentence is compared.
"""

import pytest

from tests.released.pinned import INTERRUPTED, read_json


@pytest.fixture(params=INTERRUPTED, ids=lambda folder: f"{folder.parents[1].name}-{folder.name}")
def interrupted(request, bring_back):
    return bring_back(request.param)


def test_notes_of_both_kinds_are_pinned():
    notes = [read_json(path) for each in INTERRUPTED for path in each.glob("recover/*.json")]

    assert {note["is_marked_successful"] for note in notes} == {False, True}


def test_the_run_is_listed_with_work_left_to_do(interrupted):
    (released,) = read_json(interrupted.folder / "plans.json")
    interrupted.restore_notes()

    code, (today,) = interrupted.recover()

    assert (code, today["refused"]) == (1, None)
    assert today["steps"]
    for field in ("dag_id", "run_id", "incident_ids"):
        assert today[field] == released[field]


def test_without_the_note_nothing_shows_that_work_is_left(interrupted):
    interrupted.state_dir.mkdir()

    assert interrupted.recover() == (0, [])


def test_a_plan_keeps_its_json_fields(interrupted):
    (released,) = read_json(interrupted.folder / "plans.json")
    interrupted.restore_notes()

    _, (today,) = interrupted.recover()

    assert today.keys() >= released.keys()
    assert today["steps"][0].keys() >= released["steps"][0].keys()
