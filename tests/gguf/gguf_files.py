"""Writes transformers checkpoints as GGUF files, by the conventions of llama.cpp's converter."""

import json
import math
import re
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf_blocks import QUANTISED, random_blocks
from gguf_names import config_keys, stored_name
from safetensors.torch import load_file, save_file

FLOATS = ["F32", "F16", "BF16"]

# The n-gram hash's tensors become keys.
_CONSTANTS = {
    "layer_multipliers": "*.ple.layer_multipliers",
    "ngram_heads_offsets": "*.ple.head_offsets",
    "ngram_heads_vocab_sizes": "*.ple.head_vocab_sizes",
}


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


def _llama3_divisors(config):
    rope, size = config["rope_parameters"], config["head_dim"]
    frequencies = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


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
        stored = stored_name(name, hybrid, config["num_hidden_layers"])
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
