"""Quantised checkpoints against transformers on the weights that they stand for."""

import json
import re
from dataclasses import replace
from functools import cache, partial

import library_writers as library
import pytest
import quantised_writers as writers
import torch
from parity import Checkpoint, RoundedInputs, needs_gpu, through_int8
from quantised_models import CHANNEL_FP8, DENSE, MLPS, ON_EVERY_DEVICE, RELEASES, Release, int4
from random_models import random_tokens, reference_logprobs
from torch.nn import functional
from torch.overrides import TorchFunctionMode

TOKENS = random_tokens(200)
CHUNK_SIZES = [512, 5, 1]


def through_fp8(x):
    scales = (writers.group_maxima(x, 128) / 448).clamp(min=1e-30).repeat_interleave(128, -1)
    return writers.to_e4m3(x / scales).float() * scales


class RoundedCache(TorchFunctionMode):
    """Rounds keys and values as an FP8 cache with these scales does."""

    def __init__(self, scales, model):
        super().__init__()
        self.scales = scales

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.scaled_dot_product_attention:
            pairs = zip(args[1:3], self.scales, strict=True)
            rounded = [(writers.to_e4m3(x.float() / s).float() * s).to(x.dtype) for x, s in pairs]
            args = (args[0], *rounded, *args[3:])
        return function(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def published(run_score, saved_model, tmp_path_factory):
    @cache
    def build(name):
        release, folder = RELEASES[name], tmp_path_factory.mktemp("release")
        is_fp8 = release.save(folder, saved_model(release.model))
        stored = folder / "stored"
        if release.options:
            stored = saved_model(replace(release.model, fused_experts=True))

        def score(_, tokens, *options):
            return run_score(stored, tokens, *release.options, *options)

        return Checkpoint(score, folder / "exact", TOKENS), stored, is_fp8

    return build


@pytest.mark.parametrize("name", RELEASES)
def test_f32(published, name):
    published(name)[0].check_f32([512, 1])


@pytest.mark.parametrize("name", RELEASES)
def test_bf16_on_the_cpu(published, name):
    checkpoint, _, is_fp8 = published(name)
    integers = {module for module, fp8 in is_fp8.items() if not fp8}
    checkpoint.check_bf16(CHUNK_SIZES, "cpu", partial(RoundedInputs, integers, through_int8))


@needs_gpu
@pytest.mark.parametrize("name", ON_EVERY_DEVICE)
def test_bf16_on_cuda(published, inspect_values, name):
    checkpoint, stored, is_fp8 = published(name)
    for size in CHUNK_SIZES:
        step = ["--device", "cuda", "--no-speculative", "--tokens", str(min(size, len(TOKENS)))]
        values = inspect_values(stored, *RELEASES[name].options, *step)
        w8a8 = any(value["kind"] == "narrow" for value in values)
        modules = {module for module, fp8 in is_fp8.items() if w8a8 and fp8} - {"lm_head"}
        checkpoint.check_bf16([size], "cuda", partial(RoundedInputs, modules, through_fp8))


# A config does not tell the dtype of the scales, or which parts of a projection share an order.
PREDICTABLE = [name for name in RELEASES if not re.search("f32_scales|desc_act|actorder", name)]


@pytest.mark.parametrize("name", PREDICTABLE)
def test_the_config_alone_predicts_the_stored_formats(published, inspect_values, name):
    def weights(*options):
        # Some of these configs promise a draft head that was not saved.
        options += ("--device", "cpu", "--no-speculative")
        values = inspect_values(published(name)[1], *RELEASES[name].options, *options)
        spelled_by = {"weight": "format", "mapped": "dtype"}
        return {v["name"]: v[spelled_by[v["kind"]]] for v in values if v["kind"] in spelled_by}

    stored = weights()
    assert set(stored.values()) - {"float", "bf16"}
    assert weights("--load-format", "dummy") == stored


def with_idle_inputs(weight):
    stored, exact = writers.nvfp4(weight)
    return stored | {"input_scale": torch.tensor(torch.inf)}, exact


def with_unset_groups(weight):
    stored, exact = writers.int4_packed(weight)
    return stored | {"weight_g_idx": torch.full(weight.shape[1:], -1, dtype=torch.int32)}, exact


ODDITIES = {
    "unset_groups": replace(RELEASES["actorder-dense"], writers={MLPS: with_unset_groups}),
    "quantised_router": replace(RELEASES["gptq-moe"], writers={r".*mlp\.gate$": writers.gptq}),
    "infinite_input_scale": replace(RELEASES["nvidia-moe"], writers={MLPS: with_idle_inputs}),
}


@pytest.mark.parametrize("name", ODDITIES)
def test_oddities_of_real_releases(run_score, saved_model, tmp_path, name):
    assert ODDITIES[name].save(tmp_path, saved_model(ODDITIES[name].model))
    Checkpoint(run_score, tmp_path / "exact", TOKENS[:20], tmp_path / "stored").check_f32([512])


# Keys mostly saturate and values mostly underflow, so a scale that is dropped or swapped shows.
KV_SCALES = 0.003, 40.0


@pytest.mark.parametrize(
    ("device", "names"),
    [
        ("cpu", ("k_proj.k_scale", "v_proj.v_scale")),
        ("cpu", ("k_scale", "v_scale")),
        ("cpu", ()),
        pytest.param("cuda", ("k_scale", "v_scale"), marks=needs_gpu),
    ],
)
def test_fp8_cache(run_score, saved_model, tmp_path, device, names):
    scales = KV_SCALES if names else (1, 1)
    pairs = zip(names, scales, strict=False)
    extra = {f"model.layers.1.self_attn.{name}": torch.tensor(scale) for name, scale in pairs}
    Release(DENSE, {}, extra=extra).save(tmp_path, saved_model(DENSE))

    def reference(dtype):
        return reference_logprobs(tmp_path / "exact", TOKENS, dtype, partial(RoundedCache, scales))

    def score(*options):
        result = run_score(tmp_path / "stored", TOKENS, "--device", device, *options)
        assert result.returncode == 0, result.stderr
        return torch.tensor(json.loads(result.stdout)["logprobs"])

    expected = reference(torch.float32)
    theirs = (reference(torch.bfloat16) - expected).abs().mean()
    for size in CHUNK_SIZES:
        ours = score("--kv-cache-dtype", "fp8", "--max-num-batched-tokens", str(size))
        assert (ours - expected).abs().mean() <= 1.5 * theirs
    if device == "cpu":
        # A value near a tie may round the other way, so here the bound is on the mean.
        assert (
            score("--dtype", "float32", "--kv-cache-dtype", "fp8") - expected
        ).abs().mean() <= 1e-4
        unrounded = reference_logprobs(tmp_path / "exact", TOKENS, torch.float32)
        assert (score("--dtype", "float32") - unrounded).abs().max() <= 1e-3


@pytest.fixture
def weight():
    return torch.randn(136, 256, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("write", [writers.fp8_tensor, writers.nvfp4])
def test_modelopt_reads_what_our_writers_store(weight, write):
    stored, exact = write(weight)
    torch.testing.assert_close(library.modelopt_read(stored, weight.shape), exact)


@pytest.mark.parametrize(
    ("write", "scheme"),
    [(writers.fp8_channel, CHANNEL_FP8), (writers.int4_packed, int4(32, False))],
)
def test_compressed_tensors_reads_what_our_writers_store(weight, write, scheme):
    stored, exact = write(weight)
    torch.testing.assert_close(library.compressed_tensors_read(stored, *scheme), exact)


def test_gguf_rounds_as_our_q8_0_writer_does(weight):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType.Q8_0
    weight = weight.bfloat16().float()  # which makes ties
    theirs = gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
    assert torch.equal(writers.q8_0(weight)[1], torch.from_numpy(theirs))
