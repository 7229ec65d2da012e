"""Random operations raise no incomplete run, and each fault among them raises its own."""

import pytest

from tests.model.endings import ORDINARY, try_endings
from tests.support.airflow_release import RELEASES
from tests.support.marks import at_full_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flavor", "release", "seed"),
    [
        ("sqlite", "2.7.3", 0),
        ("sqlite", "3.3.1", 0),
        at_full_size("mysql-8.0", "3.3.1", 1),
        at_full_size("postgresql", "2.11.2", 1),
        *(at_full_size("sqlite", release, seed) for release in RELEASES for seed in (1, 2)),
    ],
)
def test_only_what_is_true_is_reported_and_every_fault_is(stage, flavor, release, seed):
    airflow, watch = stage(flavor, release, incomplete={"grace": "0s"})

    done, reported = try_endings(airflow, watch, seed, operations=700)

    assert done.keys() >= ORDINARY.keys()
    assert reported.keys() >= {"task_never_ran", "failed_without_failed_task"}
