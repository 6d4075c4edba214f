"""Builds the examples against the unpacked archive, as its users would, and runs them."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from install_support import QUESTION, attempt, compiler, output
from served_hybrid import save_served_hybrid

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


@pytest.fixture(scope="module")
def examples(prefix):
    return prefix / "share/doc/strait/examples"


def test_c_with_pkg_config(prefix, examples, settings, elsewhere, smollm2, tmp_path):
    # pkg-config does not quote the spaces in a relocated prefix.
    linked = tmp_path / "prefix"
    linked.symlink_to(prefix)
    flags = output(
        [settings["PKG_CONFIG_EXECUTABLE"], "--cflags", "--libs", "strait"],
        env={"PKG_CONFIG_PATH": linked / "lib/pkgconfig"},
    )
    program = tmp_path / "chat"
    build = [compiler("gcc", settings), "-std=c99", *STRICT, examples / "chat.c", "-o", program]
    output([*build, *shlex.split(flags), f"-Wl,-rpath,{prefix}/lib"])
    assert "Paris" in output(elsewhere(program, smollm2, QUESTION, "--threads", 2))

    refused = attempt(elsewhere(program, "/no/such/model", QUESTION))
    assert refused.returncode == 1 and "no file or folder" in refused.stderr


def test_cpp_with_cmake(prefix, examples, settings, elsewhere, smollm2, tmp_path):
    cmake = settings["CMAKE_COMMAND"]
    variables = {
        "PREFIX_PATH": prefix,
        "MAKE_PROGRAM": settings["CMAKE_MAKE_PROGRAM"],
        "CXX_COMPILER": compiler("g++", settings),
        "CXX_FLAGS": " ".join(STRICT),
        "NO_SYSTEM_FROM_IMPORTED": "ON",  # so that warnings in the wrapper count
    }
    options = [f"-DCMAKE_{name}={value}" for name, value in variables.items()]
    output([cmake, "-S", examples, "-B", tmp_path, "-G", settings["CMAKE_GENERATOR"], *options])
    output([cmake, "--build", tmp_path])
    program = tmp_path / "questions"
    answers = output(elsewhere(program, smollm2, QUESTION, "What is the capital of Italy?"))
    assert re.search(r"France\? \(7 tokens\)\n.*Paris.*Italy.*Rome", answers, re.DOTALL)

    refused = attempt(elsewhere(program, "/no/such/model", QUESTION))
    assert refused.returncode == 1 and "no file or folder" in refused.stderr


def test_python_with_ctypes(prefix, examples, smollm2):
    command = [sys.executable, examples / "chat.py", prefix / "lib/libstrait.so", smollm2, QUESTION]
    assert "Paris" in output(command, env={}, cwd="/")


def test_the_rest_of_the_cpp_wrapper(prefix, settings, tmp_path):
    program, source = tmp_path / "use_wrapper", Path(__file__).with_name("use_wrapper.cc")
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lstrait", f"-Wl,-rpath,{prefix}/lib"]
    output([compiler("g++", settings), "-std=c++17", *STRICT, source, "-o", program, *flags])
    printed = output([program, save_served_hybrid(tmp_path / "model")])
    assert printed.split() == ["100000", "né", "2", "waiting", "cancelled", "aaa", "long", "zero"]
