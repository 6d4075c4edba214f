"""Writes transformers checkpoints as GGUF files, by the conventions of llama.cpp's converter."""

import json
import math
import re
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

FLOATS = ["F32", "F16", "BF16"]

# Where a block has its F16 scales and offsets.
_HALVES = {
    **{name: [0] for name in ["Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"]},
    **{name: [0, 2] for name in ["Q4_1", "Q5_1", "Q4_K", "Q5_K"]},
    **{"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "MXFP4": [], "NVFP4": []},
}
QUANTISED = list(_HALVES)

_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ["gate", "up", "down"]},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ["gate", "up", "down"]},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{
        f"{site}.{module}": f"{stored_site}_{stored}"
        for site, stored_site in {
            "attn_hyper_connection": "hc_attn",
            "mlp_hyper_connection": "hc_ffn",
            "hyper_connection_mixer": "output_hc",
        }.items()
        for module, stored in {
            "hc_norm": "norm",
            "input_mix_weight_down": "down",
            "input_mix_weight_up": "up",
            "block_inject_weight": "inject",
        }.items()
    },
    "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
    **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
    **{f"ple.{part}_proj": f"ple_{part}" for part in ["key", "value"]},
    **{f"ple.{part}": f"ple_{part}" for part in ["norm_key", "norm_query", "norm_conv", "conv1d"]},
}
_DRAFT_MODULES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
TABLE = "per_layer_token_embd.weight"

# The n-gram hash's tensors become keys.
_CONSTANTS = {
    "layer_multipliers": "*.ple.layer_multipliers",
    "ngram_heads_offsets": "*.ple.head_offsets",
    "ngram_heads_vocab_sizes": "*.ple.head_vocab_sizes",
}


def random_blocks(rng, kind, shape, deviation=1.0):
    """Rows of blocks with every bit random but for their wide scales, which give the deviation."""
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (math.prod(shape) // weights, size), np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = round(127 + math.log2(deviation / 3)) + rng.integers(-1, 2, len(blocks))
    elif kind == "NVFP4":
        blocks[:, :4] &= 0x7F
    else:
        # With signs of both kinds, a row's mean is near zero whatever the offsets.
        signed = rng.uniform(0.5, 1, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))
        gain = 1.0
        for _ in range(2):
            for at, weight in zip(_HALVES[kind], [1, -7 if "_1" in kind else 5], strict=False):
                blocks[:, at : at + 2] = (signed * weight * gain).astype(np.float16).view(np.uint8)
            gain = deviation / gguf.dequantize(blocks[:64], Type[kind]).std()
    return blocks.reshape(*shape[:-1], -1)


@dataclass
class Gguf:
    """What a file holds, for a test to alter before it is written."""

    keys: dict
    tensors: dict = field(default_factory=dict)  # name: (the array as stored, its type's name)
    quantised: set = field(default_factory=set)  # modules of the checkpoint that it came from

    def write(self, path, tensors_a_part=0):
        keys = dict(self.keys)
        architecture = keys.pop("general.architecture")
        writer = gguf.GGUFWriter(
            path,
            architecture,
            split_max_tensors=tensors_a_part,
            small_first_shard=tensors_a_part > 0,
        )
        if "general.alignment" in keys:
            writer.add_custom_alignment(keys.pop("general.alignment"))
        for key, value in keys.items():
            name = key.replace("*", architecture)
            types = gguf.GGUFValueType
            if isinstance(value, np.ndarray):
                writer.add_key_value(name, value.tolist(), types.ARRAY, types.UINT64)
            else:
                writer.add_key_value(name, value, types.get_type(value))
        for name, (array, kind) in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=Type[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]

    def fuse(self, fused, *parts):
        """Stacks the rows of tensors, in every block that has them all."""
        for first in [name for name in self.tensors if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            arrays, kinds = zip(*map(self.tensors.pop, names), strict=True)
            stacked = np.concatenate(arrays, -2 if arrays[0].ndim > 1 else 0)
            self.tensors[first.replace(parts[0], fused)] = (stacked, kinds[0])


def config_keys(config):
    rope = config["rope_parameters"]
    keys = {
        "general.architecture": config["model_type"].removesuffix("_text").replace("_", ""),
        "tokenizer.ggml.model": "none",
        "*.rope.freq_base": float(rope["rope_theta"]),
        "*.rope.dimension_count": int(config["head_dim"] * rope.get("partial_rotary_factor", 1)),
    }
    for key, source in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.value_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "expert_count": "num_local_experts" if "num_local_experts" in config else "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "hyper_connection.count": "hc_count",
        "hyper_connection.low_rank": "hc_lowrank",
        "attention.indexer.head_count": "indexer_n_heads",
        "attention.indexer.key_length": "indexer_head_dim",
        "attention.indexer.top_k": "indexer_budget",
        "ple.ngram_size": "ngram_size",
        "ple.heads_per_ngram": "heads_per_ngram",
        "ple.conv_kernel": "ple_conv_kernel_size",
    }.items():
        if source in config:
            keys[f"*.{key}"] = config[source]
    if heads := config.get("linear_num_value_heads"):
        keys["*.ssm.inner_size"] = heads * config["linear_value_head_dim"]
        keys["*.attention.recurrent_layers"] = ["linear" in kind for kind in config["layer_types"]]
    if blocks := config.get("mtp_num_hidden_layers"):
        keys |= {"*.nextn_predict_layers": blocks, "*.block_count": keys["*.block_count"] + blocks}
    if ratio := config.get("indexer_compress_ratio"):
        recurrent = keys["*.attention.recurrent_layers"]
        keys["*.attention.compress_ratios"] = [0 if is_gdn else ratio for is_gdn in recurrent]
        keys["*.ple.layers"] = [layer - 1 for layer in config["ple_layer_ids"]]
        keys["*.ple.eos_token_id"] = config["eos_token_id"]
    if rope["rope_type"] in ("linear", "yarn"):
        for key, source in {
            "type": "rope_type",
            "factor": "factor",
            "original_context_length": "original_max_position_embeddings",
            "yarn_beta_fast": "beta_fast",
            "yarn_beta_slow": "beta_slow",
            "yarn_truncate": "truncate",
            "yarn_attn_factor": "attention_factor",
        }.items():
            if source in rope:
                keys[f"*.rope.scaling.{key}"] = rope[source]
    return keys


def _llama3_divisors(config):
    rope, size = config["rope_parameters"], config["head_dim"]
    frequencies = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _stored_name(name, hybrid, layers):
    if name.startswith("mtp."):
        module = name.removeprefix("mtp.").removesuffix(".weight")
        if module in _DRAFT_MODULES:
            return f"blk.{layers}.nextn.{_DRAFT_MODULES[module]}.weight"
        name = name.replace("mtp.layers.0", f"layers.{layers}")
    if "ngram_embedding" in name:
        return TABLE
    match = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?", name)
    assert match
    layer, module, ending = match.groups("")
    stored = _MODULES[module]
    if hybrid and stored == "ffn_norm":
        stored = "post_attention_norm"
    return (f"blk.{layer}." if layer else "") + stored + ending


def _rearrange(name, array, config):
    """The stored tensors that hold the elements of one of transformers'."""
    module = name.split(".")[-1 if name.endswith("ssm_a") else -2]
    key_heads = config.get("linear_num_key_heads", 0)
    key_size = config.get("linear_key_head_dim", 0)

    def swap(rows, *axes):
        return rows.reshape(*axes, -1).swapaxes(-2, -3).reshape(rows.shape)

    def take_turns(rows):
        return swap(rows, key_heads, config["linear_num_value_heads"] // key_heads)

    if module == "ffn_gate_up_exps":
        gate, up = np.split(array, 2, axis=1)
        return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    if module == "qk_proj":
        q, k = np.split(array, [len(array) - config["indexer_head_dim"]])
        return {name.replace("qk", "q"): q, name.replace("qk", "k"): k}
    if module == "ssm_in":
        heads = array.reshape(key_heads, -1, array.shape[-1])
        cuts = [key_size, 2 * key_size, key_size + heads.shape[1] // 2]
        *qkv, z = (part.reshape(-1, array.shape[-1]) for part in np.split(heads, cuts, axis=1))
        return {
            name.replace(module, "attn_qkv"): np.concatenate(qkv),
            name.replace(module, "attn_gate"): z,
        }
    if config["model_type"] == "llama" and module in ("attn_q", "attn_k"):
        array = swap(array, len(array) // config["head_dim"], 2, config["head_dim"] // 2)
    if config["model_type"].startswith(("qwen3_5", "qwen4")):
        if module in ("attn_qkv", "ssm_conv1d"):
            qk, v = np.split(array, [2 * key_heads * key_size])
            array = np.concatenate([qk, take_turns(v)])
        elif module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            array = take_turns(array)
        elif module == "ssm_out":
            array = take_turns(array.T).T
    return {name: array.squeeze()}


def _store(file, name, values, kind, rng):
    """Adds a tensor, with random blocks if it is quantised. Gives the numbers that it holds."""
    if kind in FLOATS:
        stored = gguf.quantize(values, Type[kind])
    else:
        stored = random_blocks(rng, kind, values.shape, values.std())
    file.tensors[name] = (stored, kind)
    held = gguf.dequantize(stored, Type[kind])
    if kind != "NVFP4":
        return held
    count = len(values) if values.ndim == 3 else 1
    scales = (values.std() / held.std() * rng.uniform(0.6, 1.4, count)).astype(np.float32)
    file.tensors[name.replace(".weight", ".scale")] = (scales, "F32")
    file.tensors[name.replace(".weight", ".input_scale")] = (scales * 3, "F32")
    return held * scales.reshape(-1, *[1] * (values.ndim - 1))


def convert(folder, types=None):
    """A checkpoint's GGUF. The checkpoint is rewritten, as F32, with the numbers that it holds.

    `types` maps patterns of stored names to types, and the first match counts. The pattern ""
    stands for every other matrix. The rest is F32.
    """
    config = json.loads((folder / "config.json").read_text())
    hybrid = "linear_num_key_heads" in config
    file = Gguf(config_keys(config))
    if config["rope_parameters"]["rope_type"] == "llama3":
        file.tensors["rope_freqs.weight"] = (_llama3_divisors(config), "F32")

    def type_of(name, values):
        is_matrix = values.ndim > 1 and not re.search("conv1d|gate_inp", name)
        for pattern, kind in (types or {}).items():
            if re.search(pattern, name) and (pattern or is_matrix):
                return kind
        return "F32"

    rng = np.random.default_rng(0)
    weights = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if key := _CONSTANTS.get(name.split(".")[-1]):
            file.keys[key], weights[name] = tensor.numpy().copy(), tensor
            continue
        flat = tensor.float().numpy().ravel().copy()
        stored = _stored_name(name, hybrid, config["num_hidden_layers"])
        offset = hybrid and "norm" in stored and "ssm_norm" not in stored
        places = np.arange(flat.size).reshape(tensor.shape)
        for part, picked in _rearrange(stored, places, config).items():
            if part.endswith("ssm_a"):
                file.tensors[part] = (-np.exp(flat[picked]), "F32")
                continue
            values = flat[picked] + np.float32(offset)
            kind = type_of(part, values)
            flat[picked] = _store(file, part, values, kind, rng) - offset
            if kind in QUANTISED and values.ndim > 1:
                module = name.removesuffix(".weight")
                file.quantised.add(re.sub(r"experts\.\w+$", "experts.0.up_proj", module))
        weights[name] = torch.from_numpy(flat.reshape(tensor.shape))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return file


def tokenizer_keys(tokenizer, pipeline, vocabulary=0):
    """The keys for one of `tokenizers`' tokenizers, padded to the size of the vocabulary."""
    added = tokenizer.get_added_tokens_decoder()
    size = tokenizer.get_vocab_size()
    kinds = gguf.TokenType
    types = [
        kinds.NORMAL
        if i not in added
        else kinds.CONTROL
        if added[i].special
        else kinds.USER_DEFINED
        for i in range(size)
    ]
    padding = [f"[PAD{i}]" for i in range(size, vocabulary)]
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pipeline,
        "tokenizer.ggml.tokens": [*map(tokenizer.id_to_token, range(size)), *padding],
        "tokenizer.ggml.token_type": [*map(int, types), *[int(kinds.UNUSED)] * len(padding)],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
    }
