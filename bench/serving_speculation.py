"""The part of serving.py that times decoding with the server's defaults and without speculation."""

import argparse
import asyncio
import random
import statistics
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from serving_client import Server, start_server

FLAGS = {"default": [], "plain": ["--no-speculative"]}
# Sampled, so that no reply settles into a loop that prompt lookup would win on.
SAMPLING = {"temperature": 1, "top_k": 20}
WARM_UP_TOKENS = 32


class Run(NamedTuple):
    tokens_per_s: float
    drafts: float
    accepted: float


async def decode(server: Server, streams: int, prompt: list[int], tokens: int, seed: int) -> Run:
    """The replies to one prompt start together. Each is timed from its first token to its last."""
    if streams > server.sequences:
        raise SystemExit(f"the server runs {server.sequences} at once; raise --max-num-seqs")
    body = {"prompt": prompt, "n": streams, "max_tokens": tokens, "ignore_eos": True, "seed": seed}
    before = await server.metrics()
    await server.fetch("/v1/completions", body | SAMPLING)
    added = {name: value - before.get(name, 0) for name, value in (await server.metrics()).items()}
    return Run(
        streams * (tokens - 1) / (added["request_decode_time_seconds_sum"] / streams),
        added["spec_decode_num_draft_tokens_total"],
        added["spec_decode_num_accepted_tokens_total"],
    )


def compare_speculation(command: list[str], options: argparse.Namespace, scratch: Path) -> None:
    prompt = random.Random(0).choices(range(256), k=options.input_len)
    runs: dict[tuple[str, int], list[Run]] = defaultdict(list)
    for names in [list(FLAGS)] if options.interleave else [[name] for name in FLAGS]:
        with ExitStack() as stack:
            servers = {
                name: stack.enter_context(start_server(command + FLAGS[name], scratch / name))
                for name in names
            }
            for streams in options.concurrency:
                for server in servers.values():
                    asyncio.run(decode(server, streams, prompt, WARM_UP_TOKENS, 0))
                for seed in range(1, 1 + options.repeats):
                    for name in names if seed % 2 else reversed(names):
                        run = decode(servers[name], streams, prompt, options.output_len, seed)
                        runs[name, streams].append(asyncio.run(run))

    for streams in options.concurrency:
        default, plain = ([run.tokens_per_s for run in runs[name, streams]] for name in FLAGS)
        ratios = [a / b for a, b in zip(default, plain, strict=True)]
        print(
            f"Decoding, {streams} x {options.output_len} tokens: "
            f"{statistics.median(default):.1f} tok/s by default, "
            f"{statistics.median(plain):.1f} with --no-speculative: "
            f"{statistics.median(ratios):.1%} ({min(ratios):.1%} to {max(ratios):.1%}); "
            f"{sum(run.accepted for run in runs['default', streams]):.0f} of "
            f"{sum(run.drafts for run in runs['default', streams]):.0f} drafts accepted"
        )
