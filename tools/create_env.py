"""Usage: create_env.py FILE PREFIX

Creates the conda environment that FILE describes with py-rattler, on a machine that has no conda
client. FILE ends with its dependencies: specs of conda-forge packages, one a line.
"""

import asyncio
import re
import sys
from pathlib import Path

import rattler


async def create(file: Path, prefix: Path) -> None:
    dependencies = file.read_text().partition("\ndependencies:\n")[2]
    records = await rattler.solve(
        ["conda-forge"],
        re.findall(r"^ +- (\S+)", dependencies, flags=re.MULTILINE),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, execute_link_scripts=True)


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2])))
