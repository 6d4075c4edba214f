"""Time `strait batch` beside `strait bench` on the same work. Flags after `--` go to both."""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from serving import COMPLETIONS, SAMPLING, engine_throughput

MOST_BENCH_REQUESTS = 65_536


def write_requests(path: Path, count: int, options: argparse.Namespace) -> None:
    draws = random.Random(count)
    body = SAMPLING | {"max_tokens": options.output_len, "ignore_eos": True}
    with path.open("w") as file:
        for index in range(count):
            prompt = draws.choices(range(256), k=options.input_len)
            line = {"custom_id": f"r{index}", "url": COMPLETIONS, "body": body | {"prompt": prompt}}
            print(json.dumps(line), file=file)


def run(command: list[str], log: Path) -> tuple[float, float]:
    """Seconds from start to exit, and the peak of resident MiB."""
    start = time.perf_counter()
    with log.open("w") as sink:
        _, status, usage = os.wait4(subprocess.Popen(command, stderr=sink).pid, 0)
    if status != 0 or " and 0 failed" not in log.read_text():
        raise SystemExit(log.read_text())
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def measure(count: int, options: argparse.Namespace, scratch: Path) -> None:
    requests, results, log = scratch / "requests", scratch / "results", scratch / "log"
    write_requests(requests, count, options)
    command = [options.strait, "batch", options.model, "-i", str(requests), "-o", str(results)]
    command += ["--no-speculative", *options.flags]
    runs = []
    for _ in range(options.repeats):
        results.unlink(missing_ok=True)
        seconds, peak = run(command, log)
        runs.append((int(re.findall(r"(\d+) tok/s", log.read_text())[0]), seconds, peak))
    rate, seconds, peak = sorted(runs)[(len(runs) - 1) // 2]
    sequences = int(re.findall(r", sequences (\d+)", log.read_text())[0])
    print(
        f"{count} x ({options.input_len} + {options.output_len}) tokens: {rate} tok/s, "
        f"{seconds:.2f} s from start to exit, peak {peak:.0f} MiB; "
        f"finding them all done takes {run(command, log)[0]:.2f} s"
    )
    if count <= MOST_BENCH_REQUESTS:
        alone = engine_throughput(options, count, sequences)
        print(f"  {alone:.0f} tok/s in strait bench: {rate / alone:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--strait", default="build/bin/strait")
    parser.add_argument("--requests", type=int, nargs="+", default=[8, 256])
    parser.add_argument("--input-len", type=int, default=64)
    parser.add_argument("--output-len", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    words = sys.argv[1:]
    own = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:own], argparse.Namespace(flags=words[own + 1 :]))
    with tempfile.TemporaryDirectory() as scratch:
        for count in options.requests:
            measure(count, options, Path(scratch))


if __name__ == "__main__":
    main()
