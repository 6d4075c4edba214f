"""How an installation finds its CUDA module, on machines made up of stand-ins for the driver."""

import shutil
import sys

import pytest
from install_support import attempt, compiler, output
from served_hybrid import save_served_hybrid

DRIVER = """
int cuInit(unsigned flags) {{ return 0; }}
int cuDeviceGetCount(int* count) {{ *count = {gpus}; return 0; }}
"""
MISSING = "libcublasLt.so.99"

# Opens the library by a relative path and then leaves that directory.
HOST = """
import ctypes, os, sys
strait = ctypes.CDLL("./libstrait.so")
os.chdir("/")
strait.strait_last_error.restype = ctypes.c_char_p
if strait.strait_load(sys.argv[1].encode(), None, ctypes.byref(ctypes.c_void_p())):
    sys.exit(strait.strait_last_error().decode())
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_served_hybrid(tmp_path_factory.mktemp("cuda") / "model")


@pytest.fixture(scope="module")
def build_library(settings):
    def build(path, source, *flags):
        command = [compiler("gcc", settings), "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone"]
        output([*command, *flags], source)

    return build


@pytest.fixture(scope="module")
def without_cublas(prefix, build_library, tmp_path_factory):
    """An installation whose module needs a cuBLAS that no machine has."""
    folder = tmp_path_factory.mktemp("without_cublas")
    copy = shutil.copytree(
        prefix, folder / "strait", symlinks=True, ignore=shutil.ignore_patterns("terminfo")
    )
    cublas = folder / "cublas.so"
    build_library(cublas, "", f"-Wl,-soname,{MISSING}")
    build_library(copy / "lib/libstrait_cuda.so", "", "-Wl,--no-as-needed", cublas)
    return copy


@pytest.fixture
def machine(build_library, model, tmp_path):
    def run_on(prefix, gpus, *flags):
        """The results of the program, and of a host of the library."""
        build_library(tmp_path / "libcuda.so.1", DRIVER.format(gpus=gpus))
        options = {"env": {"LD_LIBRARY_PATH": tmp_path}, "cwd": prefix / "lib"}
        generate = [prefix / "bin/strait", "generate", model, "--prompt", "Hi", "--max-tokens", 2]
        return [
            attempt(command, **options)
            for command in ([*generate, *flags], [sys.executable, "-c", HOST, model])
        ]

    return run_on


def test_a_gpu_without_cublas_is_told_what_to_install(machine, without_cublas):
    for done in machine(without_cublas, 1):
        assert done.returncode == 1
        assert MISSING in done.stderr and "install cuBLAS for CUDA 99" in done.stderr
    program, _ = machine(without_cublas, 1, "--device", "cpu")
    assert program.returncode == 0, program.stderr


def test_a_driver_without_a_gpu_falls_back_to_the_cpu(machine, without_cublas, prefix):
    for done in machine(without_cublas, 0) + machine(prefix, 0):
        assert done.returncode == 0, done.stderr
