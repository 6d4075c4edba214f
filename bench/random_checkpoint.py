"""Writes a whole FP8 checkpoint of a Qwen3.5 MoE model, quickly. Its weights repeat, so it is good
only for timing a start."""

import json
import math
import random
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from serving_model import make_model_folder

BLOCK = 128
QUANTISATION = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
}
ITEM_BYTES = {"BF16": 2, "F8_E4M3": 1}
# Every byte is positive and small, as FP8 and as either half of a bf16.
STOCK = memoryview(bytes(random.Random(0).choices(range(0x30, 0x3C), k=1 << 16)) * 64)

Tensor = tuple[str, str, list[int]]  # name, dtype, shape


def plain(name: str, *shape: int) -> Iterator[Tensor]:
    yield name, "BF16", list(shape)


def fp8(module: str, rows: int, columns: int) -> Iterator[Tensor]:
    yield f"{module}.weight", "F8_E4M3", [rows, columns]
    yield from plain(f"{module}.weight_scale_inv", rows // BLOCK, columns // BLOCK)


def attention(config: dict[str, Any], name: str) -> Iterator[Tensor]:
    hidden, head = config["hidden_size"], config["head_dim"]
    width = config["num_attention_heads"] * head
    yield from fp8(f"{name}.q_proj", 2 * width, hidden)
    yield from fp8(f"{name}.o_proj", hidden, width)
    for part in "kv":
        yield from fp8(f"{name}.{part}_proj", config["num_key_value_heads"] * head, hidden)
    for part in "qk":
        yield from plain(f"{name}.{part}_norm.weight", head)


def delta_net(config: dict[str, Any], name: str) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    mixed = values + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    yield from fp8(f"{name}.in_proj_qkv", mixed, hidden)
    yield from fp8(f"{name}.in_proj_z", values, hidden)
    yield from fp8(f"{name}.out_proj", hidden, values)
    for part in "ab":
        yield from plain(f"{name}.in_proj_{part}.weight", heads, hidden)
    yield from plain(f"{name}.conv1d.weight", mixed, 1, config["linear_conv_kernel_dim"])
    yield from plain(f"{name}.A_log", heads)
    yield from plain(f"{name}.dt_bias", heads)
    yield from plain(f"{name}.norm.weight", config["linear_value_head_dim"])


def layer(config: dict[str, Any], index: int) -> Iterator[Tensor]:
    name, hidden = f"model.language_model.layers.{index}", config["hidden_size"]
    if config["layer_types"][index] == "full_attention":
        yield from attention(config, f"{name}.self_attn")
    else:
        yield from delta_net(config, f"{name}.linear_attn")
    for norm in ["input", "post_attention"]:
        yield from plain(f"{name}.{norm}_layernorm.weight", hidden)
    yield from plain(f"{name}.mlp.gate.weight", config["num_experts"], hidden)
    yield from plain(f"{name}.mlp.shared_expert_gate.weight", 1, hidden)
    widths = {f"experts.{n}": config["moe_intermediate_size"] for n in range(config["num_experts"])}
    widths["shared_expert"] = config["shared_expert_intermediate_size"]
    for expert, width in widths.items():
        yield from fp8(f"{name}.mlp.{expert}.gate_proj", width, hidden)
        yield from fp8(f"{name}.mlp.{expert}.up_proj", width, hidden)
        yield from fp8(f"{name}.mlp.{expert}.down_proj", hidden, width)


def ends(config: dict[str, Any]) -> Iterator[Tensor]:
    for name in ["model.language_model.embed_tokens", "lm_head"]:
        yield from plain(f"{name}.weight", config["vocab_size"], config["hidden_size"])
    yield from plain("model.language_model.norm.weight", config["hidden_size"])


def write_shard(path: Path, tensors: list[Tensor]) -> None:
    header, size = {}, 0
    for name, dtype, shape in tensors:
        end = size + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for written in range(0, size, len(STOCK)):
            file.write(STOCK[: size - written])


def write_checkpoint(config_file: Path, folder: Path) -> None:
    make_model_folder(config_file, None, folder)
    whole = json.loads(config_file.read_text()) | {"quantization_config": QUANTISATION}
    (folder / "config.json").write_text(json.dumps(whole))
    config = whole["text_config"]
    parts = [ends(config), *(layer(config, n) for n in range(config["num_hidden_layers"]))]
    shards = {f"model-{n:05}.safetensors": list(part) for n, part in enumerate(parts)}
    index = {name: file for file, tensors in shards.items() for name, _, _ in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    with ThreadPoolExecutor() as pool:
        list(pool.map(write_shard, [folder / file for file in shards], shards.values()))
