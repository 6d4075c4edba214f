"""Time Strait and llama.cpp in turns on the same cores and file, and print the medians."""

import argparse
import json
import statistics
import subprocess
import sys
from typing import NamedTuple


class Rates(NamedTuple):
    """Tokens a second. Decoding follows the prompt, so it includes attention over it."""

    prefill: float
    decode: float


def run(command: list[str | int]) -> bytes:
    """Run a program and return what it prints."""
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout


def time_strait(options: argparse.Namespace, length: int) -> Rates:
    output = run(
        [options.strait, "bench", options.gguf, "--device", "cpu"]
        + ["--threads", options.threads, "--input-len", length, "--output-len", options.output_len]
        + ["--repeats", 1, "--json"]
    )
    report = json.loads(output)
    peak, memory = report["peak_memory_bytes"] / 1e6, report["memory"]
    weights, cache = memory["weights"] / 1e6, memory["cache"] / 1e6
    print(f"Strait, MB: peak {peak:.0f}, weights {weights:.0f}, cache {cache:.0f}", file=sys.stderr)
    return Rates(report["prefill_tokens_per_s"], report["decode_tokens_per_s"])


def time_llama_cpp(options: argparse.Namespace, length: int) -> Rates:
    common = [options.llama_bench, "-m", options.gguf, "-t", options.threads, "-r", 1, "-o", "json"]
    [prefill] = json.loads(run(common + ["-p", length, "-n", 0]))
    [decode] = json.loads(run(common + ["-p", 0, "-n", options.output_len, "-d", length]))
    return Rates(prefill["avg_ts"], decode["avg_ts"])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", help="the model")
    parser.add_argument("--llama-bench", required=True, help="built for this processor")
    parser.add_argument("--strait", default="build/bin/strait")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--input-len", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--output-len", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    print("| Prompt | Phase | Strait, tok/s | llama.cpp, tok/s | Ratio |\n|---|---|---|---|---|")
    for length in options.input_len:
        rounds = [
            (time_strait(options, length), time_llama_cpp(options, length))
            for _ in range(options.rounds)
        ]
        for phase in Rates._fields:
            ours, theirs = (
                statistics.median(getattr(rates, phase) for rates in engine)
                for engine in zip(*rounds, strict=True)
            )
            row = f"| {length} | {phase} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
