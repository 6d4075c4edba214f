"""Damaged and unsupported quantised checkpoints, dummy weights, and what inspect reports."""

import json
import math
import subprocess
from dataclasses import replace
from functools import partial

import pytest
import quantised_writers as writers
import torch
from quantised_models import DENSE, MLPS, RELEASES, Release

NVIDIA, QWEN, GPTQ = "nvidia-moe", "qwen_fp8-moe", "gptq_v2_g32-dense"
AWQ, PACKED = "awq_g64-dense", "channel_fp8_and_int4-dense"
MIXER, MLP = "layers.1.self_attn.k_proj", "layers.1.mlp.up_proj"
EXPERT = "layers.1.mlp.experts.5.up_proj"


def drop(_):
    return None


def halve(tensor):
    return tensor[: len(tensor) // 2]


def end_with(value):
    def edit(tensor):
        values = tensor.float().flatten().clone()
        values[-1] = value
        return values.reshape(tensor.shape).to(tensor.dtype)

    return edit


# The release, its module and part, what happens to that tensor, and the cause to be named.
DAMAGE = [
    (NVIDIA, MIXER, "weight_scale", drop, "missing"),
    (NVIDIA, MIXER, "weight_scale", lambda t: t.repeat(3), "shape"),
    (NVIDIA, MIXER, "weight_scale", end_with(math.inf), "not finite"),
    (NVIDIA, MIXER, "input_scale", end_with(math.nan), "not finite"),
    (NVIDIA, MIXER, "weight", end_with(math.nan), "not finite"),
    (NVIDIA, MIXER, "weight", halve, "shape"),
    (NVIDIA, MIXER, "weight", lambda t: t.to(torch.float8_e5m2), "F8_E5M2"),
    (NVIDIA, EXPERT, "weight_scale_2", drop, "missing"),
    (NVIDIA, EXPERT, "weight_scale", lambda t: t.T, "shape"),
    (NVIDIA, EXPERT, "weight_scale", lambda t: t.float(), "dtype"),
    (NVIDIA, EXPERT, "weight_scale", end_with(math.nan), "not finite"),
    (NVIDIA, EXPERT, "weight", lambda t: t.flatten(), "shape"),
    (NVIDIA, EXPERT, "pre_quant_scale", lambda _: torch.ones(256), "no place"),
    (QWEN, MIXER, "weight_scale_inv", drop, "missing"),
    (QWEN, MIXER, "weight_scale_inv", lambda t: t[:1, :1], "shape"),
    (GPTQ, MLP, "qzeros", drop, "missing"),
    (GPTQ, MLP, "scales", halve, "shape"),
    (GPTQ, MLP, "scales", end_with(math.inf), "not finite"),
    (GPTQ, MLP, "g_idx", end_with(8), "the group 8, of only 8"),
    (GPTQ, MLP, "g_idx", end_with(-1), "the group -1"),
    (GPTQ, MLP, "g_idx", end_with(0), "more than 32 columns"),
    (GPTQ, MLP, "g_idx", halve, "shape"),
    ("actorder-dense", MLP, "weight_g_idx", drop, "missing"),
    (AWQ, MLP, "qzeros", halve, "shape"),
    (PACKED, MLP, "weight_zero_point", drop, "missing"),
    (PACKED, MLP, "weight_shape", lambda t: t << 40, "shape"),
    (PACKED, MLP, "weight_scale", halve, "shape"),
]


@pytest.fixture
def refusal(run_score, saved_model, tmp_path):
    def run(release, *options):
        release.save(tmp_path, saved_model(release.model))
        result = run_score(tmp_path / "stored", [1, 2, 3], "--device", "cpu", *options)
        assert result.returncode == 1
        assert result.stderr.count("\n") == 1
        return result.stderr

    return run


@pytest.mark.parametrize(("name", "module", "part", "edit", "cause"), DAMAGE)
def test_a_damaged_module_is_named(refusal, name, module, part, edit, cause):
    def damaged(weight):
        stored, exact = RELEASES[name].writer(module)(weight)
        stored[part] = edit(stored.get(part))
        return {key: tensor for key, tensor in stored.items() if tensor is not None}, exact

    # The other modules stay in floats, which the config does not overrule.
    only = {f".*{module}$": damaged}
    if module == EXPERT:
        only[r".*layers\.1\.mlp\.experts\."] = RELEASES[name].writer(module)
    message = refusal(replace(RELEASES[name], writers=only))
    assert f'{module}.{part}"' in message
    assert cause in message


def test_experts_must_share_a_format(refusal):
    message = refusal(replace(RELEASES[NVIDIA], writers={f".*{EXPERT}$": writers.nvfp4}))
    assert f"{EXPERT}.weight is nvfp4" in message


@pytest.mark.parametrize("module", [EXPERT, "embed_tokens"])
def test_an_activation_order_that_no_input_can_follow_is_named(refusal, module):
    release = RELEASES["desc_act-moe"]
    own = {f".*{module}$": partial(writers.gptq, group=32, symmetric=False, order=99)}
    message = refusal(replace(release, writers=own | release.writers))
    assert f"{module}.weight" in message
    assert "activation order" in message


AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 8}, "8-bit"),
        ({"quant_method": "gptq", "group_size": 16}, "group_size 16"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "dynamic": {"-:(": {}}}, "malformed pattern"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 8}}}, "8-bit"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "multiple of 128"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "MXFP8"),
        (
            {"quant_method": "modelopt", "quantized_layers": {"lm_head": {"quant_algo": "INT8"}}},
            '"INT8" for "lm_head"',
        ),
        (compressed(type="int", num_bits=8), "8-bit"),
        (compressed(type="float", num_bits=4, group_size=32), "group_size 32"),
        (compressed(num_bits=4) | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_an_unknown_scheme_is_named(refusal, config, cause):
    assert cause in refusal(Release(DENSE, {}, config))


def test_gptq_is_not_guessed_at(refusal):
    assert "no quantization_config" in refusal(Release(DENSE, {MLPS: writers.gptq}))


@pytest.mark.parametrize(
    ("release", "name", "cause"),
    [
        (Release(DENSE, {}), "q9", '"q9" is unknown'),
        (Release(DENSE, {}), "q4_k", "only for --load-format dummy"),
        (RELEASES[AWQ], "fp8", "already"),
        (
            Release(DENSE, {}, extra={f"model.{MLP}.weight": torch.full((384, 256), math.nan)}),
            "q8_0",
            f'{MLP}.weight" holds a weight that is not finite',
        ),
    ],
)
def test_quantising_on_load_is_refused(refusal, release, name, cause):
    assert cause in refusal(release, "--quantization", name)


FORMATS = ["fp8_block", "nvfp4", "mxfp4", "int4_g128", "int4_g32", "int4_g32_f16", "iq4_nl"]
FORMATS += ["iq4_xs", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", *(f"q{n}_k" for n in range(2, 7))]


@pytest.mark.parametrize(
    ("name", "format_name"),
    [("fp8", "fp8_block"), ("fp8_channel", "fp8"), *zip(FORMATS, FORMATS, strict=True)],
)
def test_dummy_weights_take_any_format(run_score, saved_model, inspect_values, name, format_name):
    config = saved_model(RELEASES[NVIDIA].model) / "config.json"
    options = ["--device", "cpu", "--load-format", "dummy", "--quantization", name]
    values = {value["name"]: value for value in inspect_values(config, *options)}
    experts = values["layers.0.mlp.experts.gate_up_proj"]
    assert experts["format"] == format_name
    assert experts["dtype"] == ("fp8" if "fp8" in name else name)
    head_is_kept = name.startswith(("fp8", "int4"))
    assert values["lm_head.weight"]["format"] == ("float" if head_is_kept else name)
    result = run_score(config, [1, 2, 3], *options)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("device", ["cpu", "cuda"], ids=["cpu", "absent_gpu"])
def test_the_real_nvidia_config(shared_dir, inspect_values, device):
    config = shared_dir / "configs" / "nvidia-Qwen3.6-35B-A3B-NVFP4.json"
    values = inspect_values(config, "--device", device, "--no-speculative")
    weights = [value for value in values if value["kind"] == "weight"]
    for weight in weights:
        name = weight["name"]
        nvfp4 = "experts." in name or "shared_expert." in name or name == "lm_head.weight"
        fp8 = "_proj" in name and "in_proj_b" not in name
        assert weight["format"] == ("nvfp4" if nvfp4 else "fp8" if fp8 else "float"), name
    # The files have 23.4 GB, of which the draft layer has 1.7 and the vision tower 0.9.
    assert 1 <= sum(weight["bytes_allocated"] for weight in weights) / 20.8e9 <= 1.1


def test_loading_holds_little_more_than_the_files(bin_dir, tmp_path):
    model = replace(DENSE, config=DENSE.config | {"intermediate_size": 1 << 15})
    RELEASES[AWQ].save(tmp_path, model.save(tmp_path / "floats"))
    case = ["--device", "cpu", "--input-len", "1", "--output-len", "1", "--repeats", "1"]
    command = [bin_dir / "strait", "bench", tmp_path / "stored", "--json", *case]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    files = sum(file.stat().st_size for file in (tmp_path / "stored").iterdir())
    assert files < report["load_peak_memory_bytes"] < 1.1 * files + 128e6
