import random
from types import SimpleNamespace

import pytest

from ti_watchdog.metadb.structure import descendants
from ti_watchdog.vanished.report.aftermath import Reach


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_a_plain_search(seed):
    dice = random.Random(seed)
    names = dice.sample([f"task_{number}" for number in range(30)], 30)
    tasks = {
        name: SimpleNamespace(downstream=[n for n in names[place + 1 :] if dice.random() < 0.15])
        for place, name in enumerate(names)
    }
    through = set(dice.sample(names, 24)).__contains__
    reach = Reach(tasks, through)

    for start in ([name, "absent"] for name in dice.sample(names, 30)):
        expected, found = descendants(tasks, start, through), reach.below(*start)
        assert (list(found), len(found)) == (sorted(expected), len(expected))
        assert {name for name in names if name in found} == expected
