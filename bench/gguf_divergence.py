"""Measure how far Strait and llama.cpp stray from a model when they run its quantised GGUF files.

The measure is the mean Kullback-Leibler divergence from what transformers computes in f32 on the
original weights, over the second half of each window of a text.
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

WINDOW = 512
SCORED = slice(WINDOW // 2, WINDOW - 1)  # the positions whose outputs llama-perplexity saves


def run_llama_cpp(options: argparse.Namespace, model: Path) -> tuple[np.ndarray, np.ndarray]:
    """The windows' tokens, and their packed log-probabilities. A file from before is used again."""
    saved = options.scratch / f"{model.stem}.logits"
    if not saved.exists():
        command = [options.llama_perplexity, "-m", model, "-f", options.text, "-c", WINDOW]
        command += ["-b", WINDOW, "--chunks", options.windows, "--kl-divergence-base", saved]
        subprocess.run([str(word) for word in command], check=True, capture_output=True)
    _, _, _, vocabulary, windows = np.fromfile(saved, np.int32, 5).tolist()
    tokens = np.fromfile(saved, np.int32, windows * WINDOW, offset=20).reshape(windows, WINDOW)
    row = np.dtype([("step", "f4"), ("least", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
    rows = np.memmap(saved, row, "r", offset=20 + tokens.nbytes)
    return tokens, rows.reshape(windows, -1)


def run_strait(options: argparse.Namespace, model: Path, tokens: np.ndarray) -> torch.Tensor:
    """The log-probabilities of one window."""
    line = " ".join(map(str, tokens)).encode()
    output = subprocess.check_output([options.write_logits, model], input=line)
    logits = np.frombuffer(output, np.float32).reshape(WINDOW - 1, -1)
    return torch.tensor(logits[SCORED]).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", help="the model's folder, or its name on the hub")
    parser.add_argument("gguf", nargs="+", type=Path)
    parser.add_argument("--text", required=True)
    parser.add_argument("--llama-perplexity", required=True)
    parser.add_argument("--scratch", required=True, type=Path, help="for llama.cpp's outputs")
    parser.add_argument("--write-logits", default="build/bin/write_logits")
    parser.add_argument("--windows", type=int, default=12)
    options = parser.parse_args()

    original = AutoModelForCausalLM.from_pretrained(options.original, dtype=torch.float32)
    theirs = {model: run_llama_cpp(options, model) for model in options.gguf}
    divergences: dict[Path, list[torch.Tensor]] = {model: [] for model in options.gguf}
    for window, tokens in enumerate(theirs[options.gguf[0]][0]):
        with torch.inference_mode():
            exact = original(torch.tensor(tokens)[None].long()).logits[0, SCORED].log_softmax(-1)
        for model, found in divergences.items():
            rows = theirs[model][1][window]
            codes = rows["codes"][:, : exact.shape[1]]
            llama_cpp = torch.tensor(codes * rows["step"][:, None] + rows["least"][:, None])
            both = torch.stack([run_strait(options, model, tokens), llama_cpp])
            found.append((exact.exp() * (exact - both)).sum(-1))

    for model, found in divergences.items():
        ours, others = torch.cat(found, 1).double()
        ratio = ours.mean() / others.mean()
        error = (ours - ratio * others).std() / len(ours) ** 0.5 / others.mean()
        print(
            f"{model.name}: Strait {ours.mean():.5f}, llama.cpp {others.mean():.5f}, "
            f"ratio {ratio:.3f} ± {error:.3f} over {len(ours)} tokens"
        )


if __name__ == "__main__":
    main()
