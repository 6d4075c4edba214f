"""Print how fast each weight format multiplies, on the CPU or on CUDA.

The model is one layer with dummy weights. Its merged gate and up projection is the matrix that is
timed, and is far larger than any cache.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

FORMATS = [
    "bf16",
    "fp8_channel",
    "fp8_block",
    "nvfp4",
    "mxfp4",
    "int4_g128",
    "int4_g32",
    "int4_g32_f16",
    "int4_g32_f32",
    "q8_0",
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q2_k",
    "q3_k",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq4_nl",
    "iq4_xs",
]

# Hidden size, FFN width and prompt length.
SIZES = {"cpu": (2048, 65536, 96), "cuda": (8192, 65536, 4096)}


class Speeds(NamedTuple):
    one_row_gb_per_s: float
    one_row_share: float
    prompt_tflop_per_s: float


def config_for(device: str) -> dict[str, object]:
    hidden, width, _ = SIZES[device]
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "torch_dtype": "bfloat16",
        "num_hidden_layers": 1,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "vocab_size": 1024,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    }


def measure(options: argparse.Namespace, config: Path, name: str) -> Speeds:
    command = [options.strait, "bench", config, "--load-format", "dummy", "--profile", "--json"]
    command += ["--device", options.device, "--input-len", SIZES[options.device][2]]
    command += ["--output-len", 16, "--repeats", 1, "--no-speculative"]
    if name != "bf16":
        command += ["--quantization", name]
    words = [str(word) for word in command]
    report = json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)
    # The gate and up projection has two thirds of the weights, so its kernel takes longest.
    decode, prefill = (
        max(report[f"{phase}_profile"], key=lambda kernel: kernel["seconds"])
        for phase in ("decode", "prefill")
    )
    return Speeds(decode["gb_per_s"], decode["bandwidth_share"], prefill["tflop_per_s"])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS, help="default: all")
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--strait", default="build/bin/strait")
    parser.add_argument("--rounds", type=int, default=3, help="whose medians are printed")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    rows = SIZES[options.device][2]
    print(f"| Format | 1 row, GB/s | Of a plain read | {rows} rows, TFLOP/s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "config.json"
        config.write_text(json.dumps(config_for(options.device)))
        for name in options.formats:
            rounds = [measure(options, config, name) for _ in range(options.rounds)]
            rate, share, tflops = map(statistics.median, zip(*rounds, strict=True))
            print(f"| `{name}` | {rate:.1f} | {share:.0%} | {tflops:.3g} |", flush=True)


if __name__ == "__main__":
    main()
