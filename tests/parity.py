"""The bounds within which Strait's log-probabilities agree with those of transformers."""

import json
import math
import re
import shutil
from contextlib import nullcontext

import pytest
import torch
from random_models import reference_logprobs
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# The models are too small to gain from threads, and tests run side by side.
torch.set_num_threads(1)

needs_gpu = pytest.mark.skipif(
    not shutil.which("nvidia-smi") and not torch.cuda.is_available(), reason="needs a GPU"
)


def through_int8(x):
    """As the CPU rounds what a matrix of integer codes multiplies."""
    groups = x.unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return ((groups / scales).round() * scales).flatten(-2)


class RoundedInputs(TorchFunctionMode):
    """Rounds what some modules multiply, as a kernel that quantises its input does."""

    def __init__(self, modules, rounding, model):
        super().__init__()
        self.rounding = rounding
        self.storages = {
            weight.untyped_storage().data_ptr()
            for name, weight in model.named_parameters()
            if re.sub(r"experts\.\w+$", "experts.0.up_proj", name.removesuffix(".weight"))
            in modules
        }
        assert self.storages or not modules

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.linear and args[1].untyped_storage().data_ptr() in self.storages:
            args = (self.rounding(args[0].float()).to(args[0].dtype), *args[1:])
        return function(*args, **(kwargs or {}))


class Checkpoint:
    """A folder, some tokens, and what transformers makes of them in f32.

    Strait runs `model`, another file with the same numbers, if there is one.
    """

    def __init__(self, run_score, folder, tokens, model=None):
        self.run_score, self.folder, self.tokens = run_score, folder, tokens
        self.model = model or folder
        self.exact = reference_logprobs(folder, tokens, torch.float32)

    def errors(self, chunk_size, *options):
        chunks = ["--max-num-batched-tokens", str(chunk_size)]
        result = self.run_score(self.model, self.tokens, *chunks, *options)
        assert result.returncode == 0, result.stderr
        logprobs = torch.tensor(json.loads(result.stdout)["logprobs"])
        assert logprobs.shape == self.exact.shape
        return (logprobs - self.exact).abs().nan_to_num(nan=math.inf)

    def check_f32(self, chunk_sizes):
        options = ["--device", "cpu", "--dtype", "float32"]
        largest = {size: self.errors(size, *options).max().item() for size in chunk_sizes}
        assert max(largest.values()) <= 1e-3, f"largest error by chunk size: {largest}"

    def check_bf16(self, chunk_sizes, device, context=nullcontext):
        rounded = reference_logprobs(self.folder, self.tokens, torch.bfloat16, context)
        theirs = (rounded - self.exact).abs().mean().item()
        ratios = {
            size: self.errors(size, "--device", device).mean().item() / theirs
            for size in chunk_sizes
        }
        assert max(ratios.values()) <= 1.5, f"mean error over {theirs:.2g}, by chunk size: {ratios}"
