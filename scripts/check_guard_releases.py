"""Checks that the guard recognises every published release of Airflow 2.7 to 3.4.

It reads the clean-up functions from each release's wheel, yanked ones too, and runs none of them.
On a difference it prints the rows that the guard's KNOWN would need. From the checkout:

    python -m scripts.check_guard_releases
"""

import ast
import hashlib
import itertools
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version
from pypi_simple import DistributionPackage, PyPISimple

from tests.support.programs import CACHE, GUARD

Release = tuple[int, ...]

DISTRIBUTIONS = {
    "apache-airflow": (Version("2.7"), Version("3.0")),
    "apache-airflow-core": (Version("3.0"), Version("3.5")),
}
FUNCTIONS = (
    ("airflow/models/trigger.py", "clean_unused"),
    ("airflow/models/trigger.py", "_delete_unused_batch"),
    ("airflow/jobs/scheduler_job_runner.py", "_remove_unreferenced_triggers"),
)


def published_wheels(index: PyPISimple) -> Iterator[tuple[Release, DistributionPackage]]:
    for distribution, (first, before) in DISTRIBUTIONS.items():
        for package in index.get_project_page(distribution).packages:
            if package.package_type == "wheel" and package.version:
                version = Version(package.version)
                if first <= version < before and not version.is_prerelease:
                    yield version.release, package


def source_of(wheel: zipfile.ZipFile, path: str, name: str) -> str:
    """As `inspect.getsource` gives it, or empty if the release has no such function."""
    text = wheel.read(path).decode()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            first = min(each.lineno for each in (node, *node.decorator_list))
            return "".join(text.splitlines(keepends=True)[first - 1 : node.end_lineno])
    return ""


def fingerprint(path: Path) -> str:
    with zipfile.ZipFile(path) as wheel:
        sources = [source_of(wheel, *function) for function in FUNCTIONS]
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:16]


def known_rows() -> list[tuple[Release, Release, str]]:
    """Read and not imported, as the guard imports Airflow."""
    for node in ast.parse(GUARD.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "KNOWN":
            return list(ast.literal_eval(node.value))
    raise LookupError(f"{GUARD} has no KNOWN")


def main() -> int:
    found: dict[Release, str] = {}
    with PyPISimple() as index:
        for release, package in published_wheels(index):
            path = CACHE / "wheels" / package.filename
            if not (path.exists() and zipfile.is_zipfile(path)):
                index.download_package(package, path)
            found[release] = fingerprint(path)
    needed = []
    for hashed, group in itertools.groupby(sorted(found), key=found.__getitem__):
        releases = list(group)
        needed.append((releases[0], releases[-1], hashed))
    if needed == known_rows():
        print(f"The guard recognises all {len(found)} published releases.")
        return 0
    print("KNOWN differs from the published wheels. Read what changed before taking these rows:")
    for first, last, hashed in needed:
        print(f'    ({first}, {last}, "{hashed}"),')
    return 1


if __name__ == "__main__":
    sys.exit(main())
