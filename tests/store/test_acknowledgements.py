"""An acknowledgement covers an incident as the person saw it, and nothing graver."""

from dataclasses import replace

import pytest

from tests.support.scene import commit, loss, resolved
from ti_watchdog.config.load import load_settings
from ti_watchdog.errors import ConfigError
from ti_watchdog.incident import Confidence
from ti_watchdog.store.acknowledgements import AcknowledgedList, Level, entry_for
from ti_watchdog.store.store import Store

CONFIRMED = loss(1)
RECORD_ONLY = replace(CONFIRMED, outcome="record_only")
SUSPECTED = replace(CONFIRMED, confidence=Confidence.SUSPECTED)
ID = CONFIRMED.id
EACH_RISE = pytest.mark.parametrize(
    ("lesser", "graver"),
    [(SUSPECTED, CONFIRMED), (SUSPECTED, RECORD_ONLY), (RECORD_ONLY, CONFIRMED)],
    ids=["confirmed", "confirmed as a record", "record that is needed"],
)


@pytest.fixture
def started(tmp_path):
    """`started(*entries)`: the store of a daemon that starts with this list."""

    def start(*entries):
        variables = {"TI_WATCHDOG__INCIDENTS__ACKNOWLEDGED": ",".join(entries)}
        listed = load_settings(environment=variables).incidents.acknowledged
        store = Store(tmp_path, create=True, acknowledged=listed)
        store.apply_acknowledged_list()
        return store

    return start


def status(store, *reports):
    commit(store, reports)
    return store.get(ID).status


@EACH_RISE
def test_what_turns_graver_opens_again_until_it_is_acknowledged_again(started, lesser, graver):
    store = started()
    commit(store, [lesser])
    before = store.acknowledge(ID, "alice")

    assert status(store, graver) == "open"
    after = store.get(ID)
    assert (after.acknowledgement, after.occurrence) == (None, 1)
    assert after.opened_at > before.opened_at
    store.acknowledge(ID, "bob")
    assert status(store, replace(graver, summary="Later.")) == "acknowledged"


@EACH_RISE
@pytest.mark.parametrize("was_acknowledged_by_hand", [False, True])
def test_a_bare_id_stays_with_what_it_first_met(started, lesser, graver, was_acknowledged_by_hand):
    commit(started(), [lesser])
    if was_acknowledged_by_hand:
        started().acknowledge(ID, "alice")

    assert status(started(ID)) == "acknowledged"
    assert status(started(ID), graver) == "open"
    assert status(started(ID), replace(graver, summary="After a restart.")) == "open"
    assert status(started(ID, entry_for(graver))) == "acknowledged"


def test_a_bare_id_that_is_written_after_the_confirmation_covers_it(started):
    assert status(started(ID), SUSPECTED, CONFIRMED) == "open"
    assert status(started()) == "open"
    assert status(started(ID)) == "acknowledged"


@pytest.mark.parametrize(
    ("suffix", "covered"),
    [
        ("", [True, True, True]),
        (":suspected", [True, False, False]),
        (":1:record_only", [True, True, False]),
        (":confirmed", [True, True, True]),
        (":2:confirmed", [False, False, False]),
    ],
)
def test_a_new_state_directory_and_recover_go_by_the_entry(tmp_path, suffix, covered):
    for incident, expected in zip((SUSPECTED, RECORD_ONLY, CONFIRMED), covered, strict=True):
        (directory := tmp_path / Level.of(incident).name).mkdir()
        store = Store(directory, create=True, acknowledged=[ID + suffix])
        stateless = AcknowledgedList([ID + suffix], None)

        assert (status(store, incident) == "acknowledged") == expected
        assert stateless.would_be_acknowledged(ID, None, Level.of(incident)) == expected


def test_a_second_loss_needs_an_entry_of_its_own(started):
    store = started(ID)
    commit(store, [CONFIRMED, resolved(CONFIRMED)])
    listed = AcknowledgedList([ID], store.file)

    assert listed.would_be_acknowledged(ID, store.get(ID), None)
    assert not listed.would_be_acknowledged(ID, store.get(ID), Level.CONFIRMED)
    assert status(store, CONFIRMED) == "open"
    assert status(started(entry_for(store.get(ID)))) == "acknowledged"


def test_a_record_that_comes_back_stays_acknowledged(started):
    store = started()
    commit(store, [RECORD_ONLY])
    store.acknowledge(ID, "alice")

    assert status(store, replace(resolved(CONFIRMED), outcome="recreated")) == "resolved"
    assert store.get(ID).acknowledgement["by"] == "alice"


@pytest.mark.parametrize("suffix", [":open", ":suspected:2", ":"])
def test_an_unknown_level_is_refused(started, suffix):
    with pytest.raises(ConfigError, match="entry 1"):
        started(ID + suffix)
