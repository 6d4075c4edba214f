"""Time Strait and builds of llama.cpp or its forks in turns, on the same cores and file.

Rates are medians. A ratio is the median of each round's, against the fastest peer, since a shared
machine's speed drifts. The peers do not sample, and llama-bench decodes with an empty context.
"""

import argparse
import json
import shlex
import statistics
import subprocess
from typing import NamedTuple


class Rates(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float


def run(command: list[str | int]) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr}")
    return done


def time_strait(options: argparse.Namespace) -> tuple[Rates, Rates]:
    """Its rates, and their shares of the machine's arithmetic and read ceilings."""
    done = run(
        [options.strait, "bench", options.gguf, "--device", "cpu", "--no-speculative"]
        + ["--threads", options.threads, "--concurrency", options.concurrency]
        + ["--input-len", options.input_len, "--output-len", options.output_len]
        + ["--repeats", 1, "--json"]
    )
    report = json.loads(done.stdout)
    return (
        Rates(report["prefill_tokens_per_s"], report["decode_tokens_per_s"]),
        Rates(report["prefill_compute_share"], report["decode_bandwidth_share"]),
    )


def time_peer(options: argparse.Namespace, peer: str) -> Rates:
    command = [*shlex.split(peer), "-m", options.gguf, "-t", options.threads]
    prompt, reply, streams = options.input_len, options.output_len, options.concurrency
    if streams > 1:
        command += ["-c", streams * (prompt + reply + 256), "-npp", prompt, "-ntg", reply]
        done = run(command + ["-npl", f"{streams},{streams}"])  # the first is a warm-up
        table = done.stdout + done.stderr
        cells = [line for line in table.splitlines() if line.startswith("|")][-1].split("|")
        return Rates(float(cells[6]), float(cells[8]))
    # A first run pays for touching its buffers, which only a long prompt makes negligible.
    command += ["-r", 2 if prompt < 4096 else 1, "-p", prompt, "-n", reply, "-o", "json"]
    return Rates(*(test["samples_ts"][-1] for test in json.loads(run(command).stdout)))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", help="the model")
    parser.add_argument(
        "--peer",
        action="append",
        required=True,
        help="a llama-bench and its flags, or for several streams a llama-batched-bench",
    )
    parser.add_argument("--strait", default="build/bin/strait")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--input-len", type=int, default=512)
    parser.add_argument("--output-len", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    rounds = [
        (*time_strait(options), *(time_peer(options, peer) for peer in options.peer))
        for _ in range(options.rounds)
    ]
    print("| Phase | Strait | Of the ceiling | Peers | Ratio | Range |\n|---|---|---|---|---|---|")
    for phase in Rates._fields:
        ours, shares, *peers = (
            [getattr(rates, phase) for rates in column] for column in zip(*rounds, strict=True)
        )
        fastest = max(peers, key=statistics.median)
        ratios = [mine / theirs for mine, theirs in zip(ours, fastest, strict=True)]
        others = ", ".join(f"{statistics.median(peer):.1f}" for peer in peers)
        print(
            f"| {phase} | {statistics.median(ours):.1f} | {statistics.median(shares):.0%} "
            f"| {others} | {statistics.median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} |"
        )


if __name__ == "__main__":
    main()
