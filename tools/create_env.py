"""Usage: create_env.py PREFIX SPEC...

Installs conda-forge packages into PREFIX with py-rattler, on a machine that has no conda client.
"""

import asyncio
import sys

import rattler


async def create(prefix: str, specs: list[str]) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    await rattler.install(records, prefix, execute_link_scripts=True)


if __name__ == "__main__":
    asyncio.run(create(sys.argv[1], sys.argv[2:]))
