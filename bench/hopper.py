"""Print the table of one Hopper GPU in docs/performance.md, each row beside its target.

CONFIGS holds each model's config.json as Qwen3.6-35B-A3B.json, nvidia-Qwen3.6-35B-A3B-NVFP4.json,
Qwen3.6-27B.json, Qwen3.5-0.8B.json and Qwen3.8-Flash-Next.json. Weights are dummy ones, but for the
start, which writes a checkpoint of 36 GB to the temporary folder. It takes about five minutes.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from random_checkpoint import write_checkpoint
from serving import token_gaps
from serving_client import start_server
from serving_model import make_model_folder

# NVIDIA's recipe for Flash-Next.
FLASH_LAYERS = {f"model.layers.{n}.mlp.experts": {"quant_algo": "NVFP4"} for n in range(48)}
FLASH_LAYERS["model.layers.1.ple.ple_embedding.ngram_embedding"] = {"quant_algo": "FP8"}
FLASH_RECIPE = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": FLASH_LAYERS,
}

# A config's name, then flags.
Model = tuple[str, ...]
MOE = ("Qwen3.6-35B-A3B", "--quantization=fp8")
MOE_NVFP4 = ("nvidia-Qwen3.6-35B-A3B-NVFP4",)
DENSE = ("Qwen3.6-27B", "--quantization=fp8")
SMALL = ("Qwen3.5-0.8B",)
FLASH = ("Qwen3.8-Flash-Next", "--hf-overrides", json.dumps({"quantization_config": FLASH_RECIPE}))


class Runner(NamedTuple):
    strait: str
    configs: Path
    repeats: int

    def config(self, model: Model) -> Path:
        return self.configs / f"{model[0]}.json"


@cache
def bench(runner: Runner, model: Model, flags: str) -> dict[int, dict[str, Any]]:
    """The cases of one load, by their prompts' length."""
    command = [runner.strait, "bench", str(runner.config(model)), *model[1:], *flags.split()]
    command += ["--load-format=dummy", "--device=cuda", "--gpu-memory-utilization=0.97", "--json"]
    report = json.loads(subprocess.check_output([*command, f"--repeats={runner.repeats}"]))
    return {case["input_len"]: case for case in report.get("cases", [report])}


Measure = Callable[[Runner], float]


def alone(model: Model, key: str, length: int = 1024) -> Measure:
    flags = "--input-len=1024,8192 --output-len=128"
    if model not in (MOE, DENSE):
        flags += " --no-speculative"
    return lambda runner: bench(runner, model, flags)[length][key]


def together(model: Model, key: str, streams: int, length: int, reply: int) -> Measure:
    flags = f"--concurrency={streams} --input-len={length} --output-len={reply} --no-speculative"
    return lambda runner: bench(runner, model, flags)[length][key]


def long_context(runner: Runner) -> float:
    """What a context of 128k adds to a step, over the time of its bytes at the plain read rate."""
    cases = bench(runner, MOE, "--input-len=1024,131072 --output-len=128 --no-speculative")
    near, far = cases[1024], cases[131072]
    added_seconds = 1 / far[DECODE] - 1 / near[DECODE]
    added_gb = far["decode_gb_per_s"] / far[DECODE] - near["decode_gb_per_s"] / near[DECODE]
    ceiling = far["decode_gb_per_s"] / far["decode_bandwidth_share"]
    return float(added_seconds / (added_gb / ceiling))


def gap_beside_prefill(runner: Runner) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        make_model_folder(runner.config(MOE), None, Path(scratch, "model"))
        command = [runner.strait, "serve", f"{scratch}/model", *MOE[1:], "--device=cuda"]
        command += ["--load-format=dummy", "--no-speculative"]
        with start_server(command, Path(scratch, "log")) as server:
            return asyncio.run(token_gaps(server, 100_000)).p99_ms


def first_token(runner: Runner) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(runner.config(MOE), Path(scratch, "model"))
        command = [runner.strait, "serve", f"{scratch}/model", "--device=cuda"]
        times = []
        for _ in range(runner.repeats):
            start = time.perf_counter()
            with start_server(command, Path(scratch, "log")) as server:
                asyncio.run(server.fetch("/v1/completions", {"prompt": "Once", "max_tokens": 1}))
                times.append(time.perf_counter() - start)
        return statistics.median(times)


class Row(NamedTuple):
    title: str
    target: float
    unit: str
    measure: Measure


DECODE, PREFILL, TOTAL = (f"{phase}_tokens_per_s" for phase in ["decode", "prefill", "total"])
RATE = "tok/s"
ROWS = [
    Row("35B-A3B FP8, decode", 700, RATE, alone(MOE, DECODE)),
    Row("35B-A3B FP8, a round of 3 drafts", 3, "ms", alone(MOE, "round_ms")),
    Row("35B-A3B FP8, prefill 8k", 85_000, RATE, alone(MOE, PREFILL, 8192)),
    Row("35B-A3B FP8, decode, 16 streams at 8k", 2700, RATE, together(MOE, DECODE, 16, 8192, 128)),
    Row("35B-A3B FP8, 256 × (1,024 + 128)", 62_000, RATE, together(MOE, TOTAL, 256, 1024, 128)),
    Row("35B-A3B FP8, a context of 128k, over its bytes' time", 1.15, "×", long_context),
    Row("35B-A3B FP8, p99 gap beside a 100k prefill", 60, "ms", gap_beside_prefill),
    Row("35B-A3B FP8, start to first token", 10, "s", first_token),
    Row("35B-A3B NVFP4 mix, decode", 850, RATE, alone(MOE_NVFP4, DECODE)),
    Row("27B FP8, decode", 135, RATE, alone(DENSE, DECODE)),
    Row("27B FP8, a round of 3 drafts", 9, "ms", alone(DENSE, "round_ms")),
    Row("27B FP8, prefill 8k", 17_500, RATE, alone(DENSE, PREFILL, 8192)),
    Row("27B FP8, decode, 64 streams at 4k", 3600, RATE, together(DENSE, DECODE, 64, 4096, 128)),
    Row("0.8B BF16, decode", 1500, RATE, alone(SMALL, DECODE)),
    Row("Flash-Next NVFP4, decode", 260, RATE, alone(FLASH, DECODE)),
    Row("Flash-Next NVFP4, prefill 8k", 18_000, RATE, alone(FLASH, PREFILL, 8192)),
]


def show(figure: float, unit: str) -> str:
    return f"{figure:,.0f} {unit}" if figure >= 100 else f"{figure:.3g} {unit}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, metavar="CONFIGS")
    parser.add_argument("words", nargs="*", default=[""], help="run only rows whose title has one")
    parser.add_argument("--strait", default="build/bin/strait")
    parser.add_argument("--repeats", type=int, default=3, help="whose median is printed")
    options = parser.parse_args()
    runner = Runner(options.strait, options.configs, options.repeats)
    print("| Case | Strait | Target | Speed, of the target's |\n|---|---|---|---|")
    for title, target, unit, measure in ROWS:
        if any(word in title for word in options.words):
            figure = measure(runner)
            share = figure / target if unit == RATE else target / figure
            cells = [title, show(figure, unit), show(target, unit), f"{share:.0%}"]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
