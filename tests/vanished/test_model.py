"""A few of the seeds that `make sweep` tries: random operations and losses, against the truth."""

import pytest

from tests.model.operations import WEIGHTS
from tests.model.trial import SETTINGS, WITNESSED, Trial
from tests.model.truth import AT_ONCE, HIDDEN, IN_AN_ENDED_RUN, LOGGED_BETWEEN_POLLS

FULL_SIZES = {
    ("mysql-8.0", "3.3.1"): 10_000,
    ("postgresql", "3.1.7"): 2_000,
    ("sqlite", "2.11.2"): 3_000,
    ("sqlite", "3.4.1"): 3_000,
}
# Each has shown a fault of the detector. A change to the operations changes what a seed does.
ONCE_FAILED = {
    "2.7.3": (2, 11, 141),
    "2.11.2": (3, 19, 103, 106, 118),
    "3.0.6": (122,),
    "3.1.7": (11, 52),
    "3.4.1": (5, 52, 68),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flavor", "release", "operations"),
    [
        *(
            pytest.param(*site, size, marks=pytest.mark.full_size)
            for site, size in FULL_SIZES.items()
        ),
        *((*site, 1_000) for site in FULL_SIZES if site[0] != "postgresql"),
    ],
)
def test_every_loss_is_found_and_nothing_else(stage, flavor, release, operations):
    trial = Trial(*stage(flavor, release, **SETTINGS), seed=8)
    trial.run(operations)

    assert trial.losses()[WITNESSED, "confirmed"] > operations / 100
    assert trial.done.keys() == WEIGHTS.keys()
    waits = trial.longest_waits()
    assert min(waits[HIDDEN], waits[IN_AN_ENDED_RUN]) > waits[AT_ONCE] == 1
    assert waits[LOGGED_BETWEEN_POLLS] == (release != "3.1.7")  # That logs no task events.


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("release", "seed"),
    [
        pytest.param(release, seed, marks=[pytest.mark.kept_in_ci] if seed == seeds[0] else [])
        for release, seeds in ONCE_FAILED.items()
        for seed in seeds
    ],
)
def test_a_seed_that_once_failed(stage, release, seed):
    trial = Trial(*stage("sqlite", release, **SETTINGS), seed, hides_losses=False)
    trial.run(1_000)

    assert trial.losses()[WITNESSED, "confirmed"] > 0
