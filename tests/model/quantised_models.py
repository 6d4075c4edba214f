"""Small random hybrids as each producer would publish them."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import library_writers as library
import quantised_writers as writers
import torch
from random_models import RandomModel, edit_json
from safetensors.torch import load_file, save_file

WIDTHS: dict[str, Any] = {
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
EXPERTS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
DENSE = RandomModel("qwen3_5", WIDTHS | {"intermediate_size": 384})
MOE = RandomModel("qwen3_5_moe", WIDTHS | EXPERTS, nested=True, fused_experts=False)
# Its FP8 blocks are cut short at the right and at the bottom, and its heads are packed.
RAGGED = RandomModel(
    "qwen3_next",
    {"hidden_size": 160, "moe_intermediate_size": 160, "num_experts": 4},
    fused_experts=False,
)
STREAMS = {"hc_lowrank": 64, "indexer_head_dim": 128, "ple_layer_ids": [1], "ple_embed_dim": 640}
FLASH = RandomModel("qwen4_exp", WIDTHS | EXPERTS | STREAMS, nested=True, fused_experts=False)

MIXERS = r".*\.([qkvo]_proj|in_proj_qkvz?|in_proj_z|out_proj)$"
MLPS = r".*\.(gate|up|down)_proj$"
ROUTED = r".*\.experts\."
PROJECTIONS = f"{MIXERS}|{MLPS}"
KEPT = ["lm_head", "in_proj_a", "in_proj_b", "in_proj_ba", "shared_expert_gate"]


@dataclass(frozen=True)
class Release:
    model: RandomModel
    writers: dict[str, Callable]  # the first whose pattern matches a module's name quantises it
    config: dict | None = None  # the quantization_config
    options: tuple[str, ...] = ()  # if there are any, Strait gets the floats and quantises them
    files: dict = field(default_factory=dict)  # more JSON files
    extra: dict = field(default_factory=dict)  # more tensors
    fp8_table: bool = False

    def writer(self, module):
        return next((w for pattern, w in self.writers.items() if re.match(pattern, module)), None)

    def save(self, folder, floats):
        """Writes `stored` and `exact` in `folder`, from the saved model `floats`.

        Gives, for each quantised module, whether it is FP8.
        """
        exact = load_file(floats / "model.safetensors")
        stored, is_fp8 = exact | self.extra, {}
        for name, weight in exact.items():
            module = name.removesuffix(".weight")
            if write := self.writer(module):
                parts, exact[name] = write(weight.float())
                del stored[name]
                stored |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
                is_fp8[module] = "weight" in parts and parts["weight"].dtype == writers.E4M3
        if self.fp8_table:
            narrow_table(stored, exact)
        for name, tensors in ("stored", stored), ("exact", exact):
            (folder / name).mkdir()
            shutil.copy(floats / "config.json", folder / name)
            save_shards(tensors, folder / name)
        if self.config:
            config = folder / "stored" / "config.json"
            edit_json(config, lambda keys: keys.update(quantization_config=self.config))
        for name, contents in self.files.items():
            (folder / "stored" / name).write_text(json.dumps(contents))
        return is_fp8


def narrow_table(stored, exact):
    """Makes the shards of the n-gram table FP8, with one scale for all."""
    shards = [name for name in exact if ".ngram_embedding." in name]
    scale = max(exact[name].abs().max() for name in shards).reshape(1) / 448
    stored[shards[0].split("shard_")[0] + "weight_scale"] = scale
    for name in shards:
        stored[name] = writers.to_e4m3(exact[name].float() / scale)
        exact[name] = stored[name].float() * scale


def save_shards(tensors, folder):
    """Deals the tensors out in turn, so that a module's codes and scales lie in different files."""
    files = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        own = {name: tensors[name].contiguous() for name in tensors if files[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _nvidia():
    """The structure of nvidia/Qwen3.6-35B-A3B-NVFP4."""
    fp8, nvfp4 = {"quant_algo": "FP8"}, {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    layers: dict[str, Any] = {"lm_head": nvfp4}
    for index, kind in enumerate(WIDTHS["layer_types"]):
        layer = f"model.language_model.layers.{index}"
        gdn = [f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")]
        mixer = gdn if kind == "linear_attention" else [f"self_attn.{x}_proj" for x in "qkvo"]
        mlp = ["experts", *(f"shared_expert.{x}_proj" for x in ("gate", "up", "down"))]
        layers |= {f"{layer}.{name}": fp8 for name in mixer}
        layers |= {f"{layer}.mlp.{name}": nvfp4 for name in mlp}
    both = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    ignored = ["mtp.layers.0*", "mtp*"]
    own = both | {"kv_cache_quant_algo": "FP8", "exclude_modules": ignored}
    return Release(
        MOE,
        {MIXERS: writers.fp8_tensor, f"{MLPS}|lm_head": writers.nvfp4},
        both | {"quant_method": "modelopt", "ignore": ignored},
        files={"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": own}},
        extra={
            "mtp.fc.weight": torch.ones(256, 512).bfloat16(),
            "mtp.layers.0.mlp.experts.gate_up_proj": torch.ones(8, 256, 256).bfloat16(),
        },
    )


def _nvidia_flash():
    """The structure of nvidia/Qwen3.8-Flash-Next-NVFP4."""
    layer = "model.language_model.layers"
    layers = {f"{layer}.{index}.mlp.experts": {"quant_algo": "NVFP4"} for index in range(3)}
    layers[f"{layer}.0.ple.ple_embedding.ngram_embedding"] = {"quant_algo": "FP8"}
    layers["mtp.layers.0.mlp.experts"] = {"quant_algo": "FP8_BLOCK_SCALES"}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    return Release(
        FLASH, {ROUTED: writers.nvfp4}, config | {"quantized_layers": layers}, fp8_table=True
    )


BESIDE_EXPERTS = ["lm_head", "*_attn.*", "*hyper_connection*", "*.ple.*", "*shared_expert*"]


def _qwen_fp8_flash():
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config["modules_to_not_convert"] = BESIDE_EXPERTS
    config["modules_to_convert"] = ["ple.ple_embedding.ngram_embedding"]
    return Release(FLASH, {ROUTED: writers.fp8_blocks}, config, fp8_table=True)


def _plain_nvfp4_flash():
    """Its recipe says nothing of the table."""
    model = replace(FLASH, config=FLASH.config | {"ple_embedding_dtype": "float8_e4m3fn"})
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": BESIDE_EXPERTS}
    return Release(model, {ROUTED: writers.nvfp4}, config, fp8_table=True)


def _qwen_fp8(model):
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    write = partial(writers.fp8_blocks, dtype=torch.bfloat16)
    return Release(model, {PROJECTIONS: write}, config | {"modules_to_not_convert": KEPT})


def _gptq(model, group, symmetric, version, **more):
    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric}
    config["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    config["dynamic"] = {"-:.*attn.*": {}, "-:.*shared_expert_gate": {}}
    write = partial(writers.gptq, group=group, symmetric=symmetric, version=version)
    return Release(model, {MLPS: write}, config, **more)


def _qwen_gptq():
    """Qwen3.5's GPTQ-Int4 releases, which store zero points as version 2 does and do not say so."""
    dynamic = ["lm_head", "model.language_model.embed_tokens", "-:.*attn.*", "-:.*shared_expert.*"]
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    config["dynamic"] = {key: {} for key in dynamic}
    return Release(MOE, {ROUTED: partial(writers.gptq, version=2)}, config)


def _in_orders(write, patterns):
    """Gives the modules of each pattern an activation order of their own."""
    return {pattern: partial(write, order=seed) for seed, pattern in enumerate(patterns)}


def _desc_act(model):
    """Its first expert, and the first layer's shared one, were never calibrated."""
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
    config["modules_to_not_convert"] = KEPT
    write = partial(writers.gptq, group=32, symmetric=False)
    experts = [
        rf".*experts\.{e}\.{part}_proj$" for e in range(1, 8) for part in ("(gate|up)", "down")
    ]
    plain = {r".*(experts\.0|\.0\.mlp\.shared_expert)\.": write}
    return Release(model, plain | _in_orders(write, [*experts, r".*k_proj$", PROJECTIONS]), config)


def _auto_round(model, packing, write):
    """Its mixers have groups of their own."""
    floats = {"bits": 16, "data_type": "fp"}
    extra: dict[str, Any] = {".*in_proj_[ab]$": floats, ".*attn.*": {"group_size": 32}}
    extra |= {f"model.layers.{index}.mlp.shared_expert_gate": floats for index in range(3)}
    config = {"quant_method": "auto-round", "packing_format": packing, "extra_config": extra}
    config |= {"bits": 4, "data_type": "int", "group_size": 128, "sym": False}
    return Release(model, {MIXERS: partial(write, group=32), MLPS: write}, config)


def _awq(model, group):
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    write = partial(writers.awq, group=group)
    return Release(model, {PROJECTIONS: write}, config | {"modules_to_not_convert": KEPT})


def _modelopt(model, algorithm):
    """With hf_quant_config.json alone."""
    own = {"quant_algo": algorithm, "exclude_modules": [f"*{name}" for name in KEPT]}
    write = partial(library.modelopt, algorithm=algorithm)
    files = {"hf_quant_config.json": {"quantization": own}}
    return Release(model, {PROJECTIONS: write}, files=files)


# The format and the weights' arguments of a compressed-tensors group.
FP8 = {"type": "float", "num_bits": 8}
CHANNEL_FP8 = "float-quantized", FP8 | {"strategy": "channel"}
BLOCK_FP8 = "float-quantized", FP8 | {"strategy": "block", "block_structure": [128, 128]}
NVFP4 = (
    "nvfp4-pack-quantized",
    {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
)


def int4(group=None, symmetric=True):
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return "pack-quantized", {"type": "int", "num_bits": 4, "symmetric": symmetric} | strategy


def _compressed(model, schemes, own_writers=None, dtype=torch.bfloat16):
    groups = {}
    writers_by_pattern: dict[str, Any] = {}
    for index, (pattern, (format_name, arguments)) in enumerate(schemes.items()):
        inputs = FP8 | {"dynamic": True} if arguments["num_bits"] == 8 else None
        group = {"format": format_name, "weights": arguments, "input_activations": inputs}
        groups[f"group_{index}"] = group | {"targets": [f"re:{pattern}"]}
        writers_by_pattern[pattern] = partial(
            library.compressed_tensors, format_name=format_name, arguments=arguments, dtype=dtype
        )
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    return Release(model, own_writers or writers_by_pattern, config | {"config_groups": groups})


HEAD_TOO = f"{MIXERS}|lm_head"


def _actorder():
    format_name, arguments = int4(32, False)
    schemes = {f"{HEAD_TOO}|{MLPS}": (format_name, arguments | {"actorder": "group"})}
    patterns = [r".*\.1\.mlp\.up_proj$", HEAD_TOO, MLPS]
    return _compressed(DENSE, schemes, _in_orders(writers.int4_packed, patterns))


# These need no library but torch.
ON_EVERY_DEVICE = {
    "nvidia-moe": _nvidia(),
    "qwen_fp8-moe": _qwen_fp8(MOE),
    "nvidia-flash": _nvidia_flash(),
    "qwen_fp8-flash": _qwen_fp8_flash(),
    "gptq-moe": _gptq(MOE, 128, True, 1),
    "desc_act-moe": _desc_act(MOE),
    "actorder-dense": _actorder(),
    "awq_g64-dense": _awq(DENSE, 64),
    "channel_fp8_and_int4-dense": _compressed(
        DENSE,
        {HEAD_TOO: CHANNEL_FP8, MLPS: int4(32, False)},
        {HEAD_TOO: writers.fp8_channel, MLPS: writers.int4_packed},
    ),
    "on_load_q8_0-dense": Release(
        DENSE,
        {r".*(_proj|in_proj_.*|embed_tokens|lm_head)$": writers.q8_0},
        options=("--quantization", "q8_0"),
    ),
}
ON_THE_CPU = {
    "qwen_fp8-ragged": _qwen_fp8(RAGGED),
    "on_load_fp8-ragged": Release(
        RAGGED, {PROJECTIONS: writers.fp8_blocks}, options=("--quantization", "fp8")
    ),
    "plain_nvfp4-flash": _plain_nvfp4_flash(),
    "on_load_q8_0-flash": Release(
        FLASH,
        {r"(?!.*(indexer|visual)).*(_proj|in_proj_.*|embed_tokens|lm_head)$": writers.q8_0},
        options=("--quantization", "q8_0"),
    ),
    "gptq_v2_g32-dense": _gptq(DENSE, 32, False, 2),
    "gptq_channel-zero_bias-dense": _gptq(
        DENSE, -1, False, 1, extra={"model.layers.0.mlp.up_proj.bias": torch.zeros(384).half()}
    ),
    "qwen_gptq-moe": _qwen_gptq(),
    "awq-moe": _awq(MOE, 128),
    "auto_round_gptq-dense": _auto_round(
        DENSE, "auto_round:auto_gptq", partial(writers.gptq, symmetric=False)
    ),
    "auto_round_awq-dense": _auto_round(DENSE, "auto_round:auto_awq", writers.awq),
    "modelopt_fp8-dense": _modelopt(DENSE, "FP8"),
    "modelopt_fp8_channel-dense": _modelopt(DENSE, "FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt_fp8_block-dense": _modelopt(DENSE, "FP8_PB_WO"),
    "modelopt_nvfp4-moe": _modelopt(MOE, "NVFP4"),
    "ct_block_fp8-moe": _compressed(MOE, {PROJECTIONS: BLOCK_FP8}),
    # The groups overlap in the last layer.
    "ct_fp8_and_nvfp4-dense": _compressed(
        DENSE, {rf"{HEAD_TOO}|.*\.2\.mlp\..*_proj$": CHANNEL_FP8, MLPS: NVFP4}
    ),
    "ct_int4-moe": _compressed(MOE, {MIXERS: int4(128, False), MLPS: int4(32)}),
    "ct_int4_f32_scales-dense": _compressed(
        DENSE, {MIXERS: int4(None, False), MLPS: int4(64)}, dtype=torch.float32
    ),
}
RELEASES = ON_EVERY_DEVICE | ON_THE_CPU
