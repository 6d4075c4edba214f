"""Write a GGUF of a Qwen3.5 or Qwen3.6 model that Strait and llama.cpp both load, in seconds.

It has the config's shapes, no MTP head and no tokenizer. Its weights are random and repeat, so it
is good only for timing. The path of its first part is printed.
"""

import argparse
import json
import math
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf_blocks import QUANTISED, random_blocks
from gguf_names import config_keys, stored_name
from random_checkpoint import attention, delta_net

# Writes to one file take turns, so threads need parts of their own.
PART_BYTES = 1 << 30
STOCK_WEIGHTS = 1 << 22


class Tensor(NamedTuple):
    name: str
    shape: list[int]
    kind: str
    mean: float
    deviation: float

    @property
    def size(self) -> int:
        weights, block_bytes = gguf.GGML_QUANT_SIZES[Type[self.kind]]
        return int(math.prod(self.shape) // weights * block_bytes)


def layer_shapes(config: dict[str, Any], index: int) -> Iterator[tuple[str, list[int]]]:
    block, hidden = f"blk.{index}", config["hidden_size"]
    if config["layer_types"][index] == "full_attention":
        mixer = attention(config, f"layers.{index}.self_attn")
    else:
        mixer = delta_net(config, f"layers.{index}.linear_attn")
    for name, _, shape in mixer:
        if not name.endswith("scale_inv"):
            stored = stored_name(name, hybrid=True, layers=config["num_hidden_layers"])
            yield stored, shape[::2] if "conv1d" in name else shape
    for norm in ["attn_norm", "post_attention_norm"]:
        yield f"{block}.{norm}.weight", [hidden]
    if experts := config.get("num_experts"):
        yield f"{block}.ffn_gate_inp.weight", [experts, hidden]
        yield f"{block}.ffn_gate_inp_shexp.weight", [hidden]
        widths = {
            "_exps": [experts, config["moe_intermediate_size"]],
            "_shexp": [config["shared_expert_intermediate_size"]],
        }
    else:
        widths = {"": [config["intermediate_size"]]}
    for ending, (*stack, width) in widths.items():
        for part in ["gate", "up"]:
            yield f"{block}.ffn_{part}{ending}.weight", [*stack, width, hidden]
        yield f"{block}.ffn_down{ending}.weight", [*stack, hidden, width]


def layer_tensors(config: dict[str, Any], index: int, mix: str) -> Iterator[Tensor]:
    layers = config["num_hidden_layers"]
    eighth = layers // 8
    # The layers in which llama-quantize's Q4_K_M spends more bits.
    is_finer = index < eighth or index >= 7 * layers // 8 or (index - eighth) % 3 == 2
    for name, shape in layer_shapes(config, index):
        module = name.split(".")[2]
        kind, mean, deviation = mix.removesuffix("_M"), 0, shape[-1] ** -0.5
        if len(shape) == 1 or module in ("ssm_conv1d", "ffn_gate_inp"):
            kind = "F32"
        elif mix == "Q4_K_M" and is_finer and module.startswith(("attn_v", "attn_qkv", "ffn_down")):
            kind = "Q6_K"
        if module.endswith("norm"):
            mean, deviation = 1, 0
        elif module == "ssm_a":
            mean, deviation = -1, 0
        elif module.startswith(("attn_output", "ssm_out", "ffn_down")):
            # What random layers add is much the same for all tokens, and would make routes alike.
            deviation /= 10
        yield Tensor(name, shape, kind, mean, deviation)


def model_tensors(config: dict[str, Any], mix: str) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    table = [config["vocab_size"], hidden]
    head = "token_embd" if config["tie_word_embeddings"] else "output"
    if head == "output":
        yield Tensor("token_embd.weight", table, mix.removesuffix("_M"), 0, 1)
    yield Tensor(f"{head}.weight", table, "Q6_K" if mix == "Q4_K_M" else mix, 0, hidden**-0.5)
    yield Tensor("output_norm.weight", [hidden], "F32", 1, 0)
    for index in range(config["num_hidden_layers"]):
        yield from layer_tensors(config, index, mix)


@cache
def stock(kind: str, mean: float, deviation: float) -> np.ndarray:
    """Blocks to repeat, one to a row. Their count is odd, so a matrix's rows seldom repeat."""
    rng = np.random.default_rng(0)
    weights, _ = gguf.GGML_QUANT_SIZES[Type[kind]]
    shape = (STOCK_WEIGHTS // weights - 1, weights)
    if kind in QUANTISED:
        return random_blocks(rng, kind, shape, deviation)
    values = rng.standard_normal(math.prod(shape), np.float32) * deviation + mean
    return gguf.quantize(values, Type[kind]).view(np.uint8).reshape(shape[0], -1)


def write_part(file: BinaryIO, tensors: list[Tensor]) -> None:
    for tensor in tensors:
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        blocks = stock(tensor.kind, tensor.mean, tensor.deviation)
        first, left = zlib.crc32(tensor.name.encode()) % len(blocks), tensor.size
        while left:
            left -= file.write(blocks[first:].ravel()[:left].data)
            first = 0


def add_keys(writer: gguf.GGUFWriter, keys: dict[str, Any]) -> None:
    types = gguf.GGUFValueType
    for key, value in keys.items():
        # llama.cpp takes only unsigned counts.
        kind = types.UINT32 if type(value) is int else types.get_type(value)
        writer.add_key_value(key.replace("*", writer.arch), value, kind)


def write_gguf(config: dict[str, Any], mix: str, path: Path) -> Path:
    keys = config_keys(config)
    keys["*.vocab_size"] = config["vocab_size"]
    keys["*.rope.dimension_sections"] = [*config["rope_parameters"]["mrope_section"], 0]
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), split_max_size=PART_BYTES)
    add_keys(writer, keys)
    tensors = {tensor.name: tensor for tensor in model_tensors(config, mix)}
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), tensor.size, Type[tensor.kind])
        stock(tensor.kind, tensor.mean, tensor.deviation)  # or each thread would make its own
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    assert writer.fout
    parts = [[tensors[name] for name in part] for part in writer.tensors]
    with ThreadPoolExecutor() as pool:
        list(pool.map(write_part, writer.fout, parts))
    writer.close()
    return Path(writer.format_shard_names(path)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the model's config.json")
    parser.add_argument("mix", choices=["BF16", "Q8_0", "Q4_K_M"])
    parser.add_argument("gguf", type=Path, help="after which the parts are named")
    parser.add_argument("--layers", type=int, help="keep only the first ones")
    options = parser.parse_args()
    config = json.loads(options.config.read_text())["text_config"]
    kept = config["layer_types"][: options.layers]
    config |= {"layer_types": kept, "num_hidden_layers": len(kept), "mtp_num_hidden_layers": 0}
    print(write_gguf(config, options.mix, options.gguf))


if __name__ == "__main__":
    main()
