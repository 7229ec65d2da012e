"""Runs the model test with many seeds on every release, and counts what became of each loss."""

import argparse
import contextlib
import functools
import itertools
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.model.trial import SETTINGS, Trial
from tests.support.airflow_db import Airflow
from tests.support.airflow_release import RELEASES
from tests.support.servers import FLAVORS, Database, start_server
from tests.support.watch import Watch
from ti_watchdog.words import aligned

REPORTS = ("confirmed", "suspected", "not reported")
SEEDS_PER_SERVER = 5


class Result(NamedTuple):
    failures: list[str]
    losses: Counter[tuple[str, str]]
    false_suspicions: Counter[str]
    longest_waits: Counter[int]


def try_seeds(flavor: str, operations: int, release: str, seeds: range) -> Result:
    result = Result([], Counter(), Counter(), Counter())
    with start_server(flavor) as server:
        database = server.create_database(release)
        for seed in seeds:
            try:
                trial = _try_seed(database, seed, operations)
            except Exception as error:
                result.failures.append(f"{release}, seed {seed}: {type(error).__name__}: {error}")
            else:
                result.losses.update(trial.losses())
                result.false_suspicions.update(trial.false_suspicions())
                result.longest_waits.update(trial.longest_waits() - result.longest_waits)
    return result


def _try_seed(database: Database, seed: int, operations: int) -> Trial:
    database.reset()
    airflow = Airflow(database)
    with (
        tempfile.TemporaryDirectory() as state,
        contextlib.closing(airflow.tables),
        contextlib.closing(Watch(database.reader_url, Path(state), **SETTINGS)) as watch,
    ):
        trial = Trial(airflow, watch, seed)
        trial.run(operations)
    return trial


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200, help="how many (200)")
    parser.add_argument("--first", type=int, default=1, help="the first seed (1)")
    parser.add_argument("--operations", type=int, default=1000, help="for each seed (1000)")
    parser.add_argument("--releases", nargs="+", choices=RELEASES, default=RELEASES)
    parser.add_argument("--flavor", choices=FLAVORS, default="sqlite")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    return parser.parse_args()


def main() -> int:
    options = _options()
    seeds = range(options.first, options.first + options.seeds)
    shares = [seeds[at : at + SEEDS_PER_SERVER] for at in range(0, len(seeds), SEEDS_PER_SERVER)]
    ranges, releases = zip(*itertools.product(shares, options.releases), strict=True)
    total = Result([], Counter(), Counter(), Counter())
    with ProcessPoolExecutor(options.workers) as workers:
        work = functools.partial(try_seeds, options.flavor, options.operations)
        for release, share, result in zip(
            releases, ranges, workers.map(work, releases, ranges), strict=True
        ):
            for failure in result.failures:
                print(f"FAILED {failure}", flush=True)
            if release == options.releases[-1]:
                print(f"Done up to seed {share[-1]}.", file=sys.stderr, flush=True)
            total.failures.extend(result.failures)
            total.losses.update(result.losses)
            total.false_suspicions.update(result.false_suspicions)
            total.longest_waits.update(result.longest_waits - total.longest_waits)
    _print_totals(total, len(seeds) * len(options.releases))
    return int(bool(total.failures))


def _print_totals(total: Result, trials: int) -> None:
    rows = [
        (*(f"{total.losses[kind, report]:,}" for report in REPORTS), kind)
        for kind in sorted({kind for kind, _ in total.losses})
    ]
    print(*aligned([(*map(str.upper, REPORTS), "LOSSES"), *rows]), sep="\n")
    for kind, count in sorted(total.false_suspicions.items()):
        print(f"{count:,} rows were suspected and not lost: {kind}.")
    for bound, polls in sorted(total.longest_waits.items()):
        print(f"Where a loss may wait for {bound} poll(s), the longest wait was {polls}.")
    print(f"{len(total.failures):,} of {trials:,} trials failed.")


if __name__ == "__main__":
    sys.exit(main())
