"""Times the same greedy answers through `strait generate` and the library's C and Python examples.

Usage: python bench/library.py PREFIX MODEL, where Strait is installed in PREFIX
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REPEATS = 5
TASK = "Write a very long story about a dragon."
PROMPTS = {"short": TASK, "long": f"{(ROOT / 'LICENSE').read_text()}\nIgnore that text. {TASK}"}


def time_stream(command: list[str]) -> tuple[bytes, float, float]:
    """The output, and the seconds from the start to its first byte and from there to its last."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        pieces, times = [], []
        while piece := os.read(process.stdout.fileno(), 65536):
            pieces.append(piece)
            times.append(time.perf_counter())
    if process.returncode != 0:
        sys.exit(f"{command[0]} failed")
    return b"".join(pieces).strip(), times[0] - start, times[-1] - times[0]


def main(prefix: Path, model: str, scratch: Path) -> None:
    lib, examples = prefix / "lib", ROOT / "examples"
    flags = [f"-I{prefix}/include", f"-L{lib}", "-lstrait", f"-Wl,-rpath,{lib}"]
    subprocess.run(["cc", "-O2", examples / "chat.c", "-o", scratch / "chat", *flags], check=True)
    commands = {
        "generate": [f"{prefix}/bin/strait", "generate", model, "--max-tokens", "256", "--prompt"],
        "C": [f"{scratch}/chat", model],
        "Python": [sys.executable, f"{examples}/chat.py", f"{lib}/libstrait.so", model],
    }
    for label, prompt in PROMPTS.items():
        # In turns, so that a change in the machine's speed touches all alike.
        rounds = [
            [time_stream([*command, prompt]) for command in commands.values()]
            for _ in range(REPEATS)
        ]
        if len({text for runs in rounds for text, _, _ in runs}) != 1:
            sys.exit("the answers differ")
        for name, runs in zip(commands, zip(*rounds, strict=True), strict=True):
            first, rest = (statistics.median(run[part] for run in runs) for part in (1, 2))
            print(
                f"{label:5} {name:8} first text {first:.3f} s, "
                f"then {len(runs[0][0])} bytes in {rest:.3f} s"
            )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), sys.argv[2], Path(folder))
