"""Installs conda-forge packages: `python conda_install.py 'SPEC, SPEC' PREFIX CACHE`.

A process of its own, because py-rattler's threads can crash the interpreter as it exits.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(spec, prefix, cache):
    records = await rattler.solve(
        ["conda-forge"],
        spec.split(", "),
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
    os._exit(0)
