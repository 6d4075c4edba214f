import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def settings(bin_dir):
    """The variables of the build's CMake cache."""
    cache = (bin_dir.parent / "CMakeCache.txt").read_text()
    return dict(re.findall(r"^(\w+):\w+=(.*)$", cache, re.MULTILINE))


@pytest.fixture(scope="session")
def archive(bin_dir, settings, tmp_path_factory):
    if settings["STRAIT_BUNDLE"] != "ON":
        pytest.skip("needs a build with -DSTRAIT_BUNDLE=ON, as ./run makes")
    folder = tmp_path_factory.mktemp("archive")
    config = bin_dir.parent / "CPackConfig.cmake"
    subprocess.run([settings["CMAKE_CPACK_COMMAND"], "--config", config, "-B", folder], check=True)
    shutil.rmtree(folder / "_CPack_Packages")
    [file] = folder.iterdir()
    return file


@pytest.fixture(scope="session")
def prefix(archive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked") / "moved here"
    folder.mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", folder, "--strip-components=1"], check=True)
    return folder


@pytest.fixture(scope="session")
def elsewhere(bin_dir, settings):
    """Wraps a command so that it runs as on another machine, and may mount files over others.

    It has no variables but those given, and the checkout, the build and its environment are empty.
    """
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"]).returncode != 0:
        pytest.skip("needs a mount namespace, to hide the build")
    toolchain = Path(settings["CMAKE_CXX_COMPILER"]).parents[1]

    def wrap(*command, mounts=(), **variables):
        hidden = toolchain, bin_dir.parent, ROOT
        steps = [["mount", "-t", "tmpfs", "none", folder] for folder in hidden]
        steps += [["mount", "--bind", *pair] for pair in mounts]
        assignments = [f"{name}={value}" for name, value in variables.items()]
        steps += [["cd", "/"], ["exec", "env", "-i", "PATH=/usr/bin:/bin", *assignments, *command]]
        return [*private, "sh", "-c", " && ".join(shlex.join(map(str, step)) for step in steps)]

    return wrap
