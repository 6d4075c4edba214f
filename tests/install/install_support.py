import os
import shutil
import subprocess
from pathlib import Path

from cli_support import PATIENCE

QUESTION = "What is the capital of France?"


def attempt(command, stdin="", **options):
    words = [str(word) for word in command]
    return subprocess.run(
        words, input=stdin, capture_output=True, text=True, timeout=PATIENCE, **options
    )


def output(command, stdin="", **options):
    done = attempt(command, stdin, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compiler(name, settings):
    """The system's if it has one, since a user's is often older than the one that built Strait."""
    own = Path(settings["CMAKE_CXX_COMPILER"]).parent
    return shutil.which(name, path=f"{os.defpath}:{own}")
