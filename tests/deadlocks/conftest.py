import itertools

import pytest

from tests.deadlocks.watcher import Watcher
from tests.support.collisions import Collider, add_overdue_deferred_task


@pytest.fixture
def collider_on(database, cleanup):
    """`collider_on(flavor, release, **server_variables)`: a database and a collider on it."""

    def create(flavor="mysql-8.0", release="3.3.1", **variables):
        db = database(flavor, release)
        add_overdue_deferred_task(db)
        for name, value in variables.items():
            db.server.administer(f"SET GLOBAL {name} = {value}")
            cleanup.callback(db.server.administer, f"SET GLOBAL {name} = DEFAULT")
        return db, cleanup.enter_context(Collider(db))

    return create


@pytest.fixture
def watch(tmp_path, cleanup):
    """`watch(db, **settings)`: a check on the read-only account that has polled once."""
    numbers = itertools.count()

    def start(db, first_poll=True, **settings):
        watcher = Watcher(db.reader_url, tmp_path / f"state-{next(numbers)}", **settings)
        cleanup.callback(watcher.close)
        if first_poll:
            watcher.poll()
        return watcher

    return start
