"""Time Strait and builds of llama.cpp or its forks in turns, on the same device and file.

Rates are medians. A ratio is the median of each round's, against the fastest peer, since a shared
machine's speed drifts. The peers do not sample, and llama-bench decodes with an empty context.

Given lists, the cases are every length at the first concurrency and the first length at the others.
"""

import argparse
import json
import shlex
import statistics
import subprocess
from typing import NamedTuple

WARM_UP_TOKENS = 32


class Case(NamedTuple):
    prompt: int
    streams: int


class Rates(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float


Results = dict[Case, Rates]


def run(command: list[str | int]) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr}")
    return done


def listed(numbers: list[int]) -> str:
    return ",".join(map(str, numbers))


def cases_of(options: argparse.Namespace) -> list[Case]:
    cases = [Case(prompt, options.concurrency[0]) for prompt in options.input_len]
    return cases + [Case(options.input_len[0], streams) for streams in options.concurrency[1:]]


def time_strait(options: argparse.Namespace) -> tuple[Results, Results]:
    """Its rates, and their shares of the machine's arithmetic and read ceilings."""
    rates, shares = {}, {}
    for streams in options.concurrency:
        prompts = [case.prompt for case in cases_of(options) if case.streams == streams]
        done = run(
            [options.strait, "bench", options.gguf, "--device", options.device, "--no-speculative"]
            + ["--threads", options.threads, "--concurrency", streams]
            + ["--input-len", listed(prompts), "--output-len", options.output_len]
            + ["--repeats", 1, "--json"]
        )
        whole = json.loads(done.stdout)
        for report in whole.get("cases", [whole]):
            case = Case(report["input_len"], streams)
            rates[case] = Rates(report["prefill_tokens_per_s"], report["decode_tokens_per_s"])
            shares[case] = Rates(report["prefill_compute_share"], report["decode_bandwidth_share"])
    return rates, shares


def time_batched(options: argparse.Namespace, command: list[str | int]) -> Results:
    """All cases in one load of llama-batched-bench, which skips those too large for its cache."""
    cases, reply = cases_of(options), options.output_len
    cache = max(streams * (prompt + reply + 256) for prompt, streams in cases)
    command += ["-c", cache, "-npp", listed(options.input_len), "-npl", listed(options.concurrency)]
    command += ["-ntg", listed([min(reply, WARM_UP_TOKENS), reply])]
    if len(cases) > 1:
        command += ["-kvu"]  # or each stream would have only its share of the cache
    done = run(command)
    table = [line for line in (done.stdout + done.stderr).splitlines() if line.startswith("|")]
    rows = (line.split("|") for line in table[2:])
    # A case's second row replaces its warm-up.
    return {Case(int(row[1]), int(row[3])): Rates(float(row[6]), float(row[8])) for row in rows}


def time_peer(options: argparse.Namespace, peer: str) -> Results:
    command = [*shlex.split(peer), "-m", options.gguf, "-t", options.threads]
    case, *others = cases_of(options)
    if options.device == "cuda":
        command += ["-dev", "CUDA0", "-ngl", "all"]  # which fails where it would use the CPU
    if options.device == "cuda" or others or case.streams > 1:
        return time_batched(options, command)
    # A first run pays for touching its buffers, which only a long prompt makes negligible.
    command += ["-r", 2 if case.prompt < 4096 else 1, "-p", case.prompt, "-n", options.output_len]
    tests = json.loads(run(command + ["-o", "json"]).stdout)
    return {case: Rates(*(test["samples_ts"][-1] for test in tests))}


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", help="the model")
    parser.add_argument(
        "--peer",
        action="append",
        required=True,
        help="a llama-batched-bench and its flags, or for one case of one stream on the CPU a "
        "llama-bench",
    )
    parser.add_argument("--strait", default="build/bin/strait")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--concurrency", type=numbers, default=[1], metavar="INT,...")
    parser.add_argument("--input-len", type=numbers, default=[512], metavar="INT,...")
    parser.add_argument("--output-len", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def print_row(case: Case, phase: str, rounds: list[tuple[Results, ...]]) -> None:
    ours, shares, *peers = (
        [getattr(results[case], phase) for results in column]
        for column in zip(*rounds, strict=True)
    )
    fastest = max(peers, key=statistics.median)
    ratios = [mine / theirs for mine, theirs in zip(ours, fastest, strict=True)]
    others = ", ".join(f"{statistics.median(peer):.1f}" for peer in peers)
    print(
        f"| {phase}, {case.streams} × {case.prompt:,} "
        f"| {statistics.median(ours):.1f} | {statistics.median(shares):.0%} "
        f"| {others} | {statistics.median(ratios):.2f} "
        f"| {min(ratios):.2f} to {max(ratios):.2f} |"
    )


def main() -> None:
    options = parse_options()
    rounds = [
        (*time_strait(options), *(time_peer(options, peer) for peer in options.peer))
        for _ in range(options.rounds)
    ]
    print("| Case | Strait | Of the ceiling | Peers | Ratio | Range |\n|---|---|---|---|---|---|")
    for case in cases_of(options):
        for phase in Rates._fields:
            print_row(case, phase, rounds)


if __name__ == "__main__":
    main()
