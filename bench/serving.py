"""Measure `strait serve` over HTTP. Flags after `--` go to the server, and those of the engine to
`strait bench` too. A bare config.json runs with dummy weights."""

import argparse
import asyncio
import json
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from serving_client import Json, Server, start_server
from serving_model import CORPUS, make_model_folder
from serving_speculation import compare_speculation

PARTS = ["throughput", "turn", "gaps", "tokenize", "soak", "speculation"]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}
ENDLESS: Json = {"prompt": "Once", "ignore_eos": True, "stream": True}
ENGINE_FLAGS = [
    "--revision",
    "--hf-overrides",
    "--load-format",
    "--device",
    "--dtype",
    "--quantization",
    "--threads",
    "--kv-cache-dtype",
    "--max-model-len",
    "--max-num-batched-tokens",
    "--gpu-memory-utilization",
]


def user(text: str) -> Json:
    return {"role": "user", "content": text}


async def text_of_length(server: Server, tokens: int, corpus: str = CORPUS) -> str:
    """Close to so many tokens."""
    source = corpus * (1 + 8 * tokens // len(corpus))
    size = tokens
    for _ in range(4):
        reply, _ = await server.fetch("/tokenize", {"prompt": source[:size]})
        size = size * tokens // json.loads(reply)["count"]
    return source[:size]


async def http_throughput(server: Server, options: argparse.Namespace, concurrency: int) -> float:
    """Tokens of prompts and streamed replies a second, for the work of `strait bench`."""
    draws = random.Random(concurrency)
    body = SAMPLING | {"max_tokens": options.output_len, "ignore_eos": True, "stream": True}
    body |= {"stream_options": {"include_usage": True}}
    rates = []
    for _ in range(1 + options.repeats):
        prompts = [draws.choices(range(256), k=options.input_len) for _ in range(concurrency)]
        start = time.perf_counter()
        replies = await asyncio.gather(
            *(server.fetch(COMPLETIONS, body | {"prompt": prompt}) for prompt in prompts)
        )
        seconds = time.perf_counter() - start
        tokens = sum(int(re.findall(rb'"total_tokens":(\d+)', text)[-1]) for text, _ in replies)
        rates.append(tokens / seconds)
    return statistics.median_low(rates[1:])


def engine_throughput(options: argparse.Namespace, concurrency: int, sequences: int) -> float:
    settings = SAMPLING | {
        "input_len": options.input_len,
        "output_len": options.output_len,
        "concurrency": concurrency,
        "max_num_seqs": min(concurrency, sequences),
        "repeats": options.repeats,
    }
    command = [options.strait, "bench", options.model, "--json", "--no-speculative"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    words = [part for word in options.flags for part in word.split("=", 1)]
    command += [f"{a}={b}" for a, b in zip(words, words[1:], strict=False) if a in ENGINE_FLAGS]
    return float(json.loads(subprocess.check_output(command))["total_tokens_per_s"])


async def second_turn(server: Server, options: argparse.Namespace) -> None:
    first = [user(await text_of_length(server, options.turn_tokens))]
    warm, cold = [], []
    for repeat in range(options.repeats):
        body: Json = {"messages": first, "max_tokens": 32, "ignore_eos": True}
        reply, _ = await server.fetch(CHAT, body | {"cache_salt": f"warm {repeat}"})
        answer = json.loads(reply)["choices"][0]["message"]
        # A reply of one token ends when its first token does.
        body = {"messages": [*first, answer, user("Now say that in one line.")], "max_tokens": 1}
        reply, seconds = await server.fetch(CHAT, body | {"cache_salt": f"warm {repeat}"})
        warm.append(seconds)
        cold.append((await server.fetch(CHAT, body | {"cache_salt": f"cold {repeat}"}))[1])
    usage = json.loads(reply)["usage"]
    warm_ms, cold_ms = 1000 * statistics.median(warm), 1000 * statistics.median(cold)
    print(
        f"Second turn: {usage['prompt_tokens']} tokens, "
        f"{usage['prompt_tokens_details']['cached_tokens']} cached; first token in "
        f"{warm_ms:.1f} ms, cold {cold_ms:.1f} ms: {cold_ms / warm_ms:.1f} times sooner"
    )


class Gaps(NamedTuple):
    p99_ms: float
    most_ms: float
    prompt_seconds: float


async def token_gaps(server: Server, length: int) -> Gaps:
    """Between the events of one stream, while a long prompt is computed beside it."""
    prompt = {"prompt": random.Random(0).choices(range(256), k=length), "max_tokens": 1}
    # With token ids every step has an event, even if its text is half a character.
    body = ENDLESS | {"max_tokens": server.context, "return_token_ids": True}
    async with server.open(COMPLETIONS, json.dumps(body).encode()) as (_, reader):
        await reader.readuntil(b"data:")
        beside = asyncio.create_task(server.fetch(COMPLETIONS, prompt))
        times = []
        while not beside.done():
            await reader.readuntil(b"data:")
            times.append(1000 * time.perf_counter())
    waits = [later - earlier for earlier, later in pairwise(times)]
    p99 = statistics.quantiles(waits, n=100, method="inclusive")[-1]
    return Gaps(p99, max(waits), beside.result()[1])


async def gaps(server: Server, options: argparse.Namespace) -> None:
    length = min(options.long_tokens, server.context - 1)
    found = await token_gaps(server, length)
    print(
        f"Gaps beside a prompt of {length} tokens, which took {found.prompt_seconds:.2f} s: "
        f"p99 {found.p99_ms:.1f} ms, most {found.most_ms:.1f} ms"
    )


async def tokenize(server: Server, options: argparse.Namespace) -> None:
    corpus = options.tokenize_file.read_text() if options.tokenize_file else CORPUS
    text = await text_of_length(server, options.tokenize_tokens, corpus)
    step = len(text) // 101 + 1
    messages = [
        {"role": ["user", "assistant"][turn % 2], "content": text[turn * step :][:step]}
        for turn in range(101)
    ]
    body = {"messages": messages}
    for path, key in [("/v1/messages/count_tokens", "input_tokens"), ("/tokenize", "count")]:
        results = [await server.fetch(path, body) for _ in range(15)]
        times = [1000 * seconds for _, seconds in results]
        print(
            f"{path}: {json.loads(results[0][0])[key]} tokens in {len(messages)} messages; "
            f"median {statistics.median(times):.1f} ms, most {max(times):.1f} ms"
        )


def mixed_request(draws: random.Random, dropped: bool) -> tuple[str, Json]:
    """From a fixed stock, so that the prefix cache stops growing and a leak would show."""
    topic = draws.randrange(40)
    text = CORPUS[5000 * topic :][: 20 + 10 * topic]
    stream = draws.random() < 0.5
    limit = 200 if dropped else draws.randint(1, 16)
    plain: Json = {"stream": stream, "temperature": 0, "ignore_eos": dropped}
    chat = plain | {"messages": [user(text)], "max_tokens": limit}
    schema = {"type": "object", "properties": {"answer": {"type": "integer"}}}
    requests: list[tuple[str, Json]] = [
        (CHAT, chat),
        (CHAT, chat | {"n": 2, "logprobs": True, "top_logprobs": 3}),
        (CHAT, chat | {"structured_outputs": {"json": schema}, "ignore_eos": False}),
        (COMPLETIONS, plain | {"prompt": text, "max_tokens": limit}),
        ("/v1/responses", plain | {"input": text, "max_output_tokens": limit}),
        ("/v1/messages", chat),
        ("/v1/messages/count_tokens", {"messages": [user(text)]}),
        ("/tokenize", {"prompt": text}),
    ]
    return draws.choice(requests[:6] if dropped else requests)


async def send_mixed(server: Server, index: int) -> str:
    """How the request with this number ended. Every tenth is dropped."""
    draws = random.Random(index)
    dropped = index % 10 == 0
    path, body = mixed_request(draws, dropped)
    # One that is not streamed shows no progress, so it is dropped at a random time.
    patience = draws.uniform(0, 0.5) if dropped and not body["stream"] else None
    try:
        async with (
            asyncio.timeout(patience),
            server.open(path, json.dumps(body).encode()) as (status, reader),
        ):
            if status == 200 and dropped and body["stream"]:
                await reader.readuntil(b"{")
                return "dropped"
            text = await reader.read()
    except TimeoutError:
        return "dropped"
    except (ConnectionError, asyncio.IncompleteReadError):
        return "broken"
    if status == 200 and body.get("stream"):
        whole = re.search(rb"\[DONE\]|message_stop|response\.(in)?complete", text)
        return "200" if whole and b'{"error":' not in text else "broken"
    return str(status)


async def wait_for_engine(server: Server, requests: int) -> int:
    deadline = time.monotonic() + 10
    while (held := await server.requests_in_engine()) != requests and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return held


async def soak(server: Server, options: argparse.Namespace) -> None:
    before = server.resident_mib()
    endless = ENDLESS | {"max_tokens": server.context}
    async with AsyncExitStack() as streams:
        opened = await asyncio.gather(
            *(
                streams.enter_async_context(server.open(COMPLETIONS, json.dumps(endless).encode()))
                for _ in range(options.streams)
            )
        )
        print(
            f"Open streams: {dict(Counter(status for status, _ in opened))}, "
            f"{await server.requests_in_engine()} in the engine; resident MiB {before:.1f} before, "
            f"{server.resident_mib():.1f} with them"
        )
    await wait_for_engine(server, 0)

    endings: Counter[str] = Counter()
    resident = [server.resident_mib()]
    indexes = iter(range(options.requests))

    async def client() -> None:
        for index in indexes:
            endings.update([await send_mixed(server, index)])
            if endings.total() % max(options.requests // 10, 1) == 0:
                resident.append(server.resident_mib())

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(options.streams)))
    print(
        f"Mixed requests: {dict(sorted(endings.items()))} in {time.perf_counter() - start:.1f} s; "
        f"5xx: {sum(count for ending, count in endings.items() if ending.startswith('5'))}; "
        f"left in the engine: {await wait_for_engine(server, 0)}"
    )
    print("Resident MiB after each tenth:", ", ".join(f"{size:.1f}" for size in resident))


async def measure(server: Server, options: argparse.Namespace) -> dict[int, float]:
    """Prints all but the throughput, which it gives by concurrency."""
    rates = {}
    if "throughput" in options.parts:
        rates = {
            count: await http_throughput(server, options, count) for count in options.concurrency
        }
    for name, part in [
        ("tokenize", tokenize),
        ("soak", soak),
        ("turn", second_turn),
        ("gaps", gaps),
    ]:
        if name in options.parts:
            await part(server, options)
            sys.stdout.flush()
    return rates


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--strait", default="build/bin/strait")
    parser.add_argument("--tokenizer", type=Path, help="a folder, for a bare config.json")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--input-len", type=int, default=512)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--interleave", action="store_true", help="the two servers of `speculation` take turns"
    )
    parser.add_argument("--turn-tokens", type=int, default=20_000)
    parser.add_argument("--long-tokens", type=int, default=100_000, help="of the prompt in `gaps`")
    parser.add_argument("--tokenize-tokens", type=int, default=100_000)
    parser.add_argument("--tokenize-file", type=Path, help="text in place of the English")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--requests", type=int, default=10_000)
    words = sys.argv[1:]
    own = words.index("--") if "--" in words else len(words)
    return parser.parse_args(words[:own], argparse.Namespace(flags=words[own + 1 :]))


def main() -> None:
    options = parse_options()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as scratch:
        dummy = options.model.endswith(".json")
        if dummy:
            make_model_folder(Path(options.model), options.tokenizer, Path(scratch, "model"))
            options.model = f"{scratch}/model"
            options.flags += ["--load-format", "dummy"]
        command = [options.strait, "serve", options.model, *options.flags]
        if "speculation" in options.parts:
            compare_speculation(command, options, Path(scratch))
        if set(options.parts) == {"speculation"}:
            return
        if dummy:  # whether a random model accepts its drafts says nothing
            command.append("--no-speculative")
        with start_server(command, Path(scratch, "log")) as server:
            rates = asyncio.run(measure(server, options))
        # Only now, since a server keeps most of a GPU's memory.
        for concurrency, rate in rates.items():
            alone = engine_throughput(options, concurrency, server.sequences)
            print(
                f"Throughput, {concurrency} x ({options.input_len} + {options.output_len}) tokens: "
                f"{rate:.1f} tok/s over HTTP, {alone:.1f} in strait bench: {rate / alone:.1%}"
            )


if __name__ == "__main__":
    main()
