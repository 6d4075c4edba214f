"""The limits on a model's sizes and files: each at its value, and one step past it."""

import json
import struct

import pytest
from caps import MIB, run_capped

SMALL = {
    "hidden_size": 64,
    "vocab_size": 256,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "num_experts": 16,
    "num_experts_per_tok": 1,
}
DENSE = SMALL | {"model_type": "qwen3_5_text"}
FLASH = SMALL | {
    "model_type": "qwen4_exp_text",
    "indexer_n_heads": 1,
    "indexer_kv_heads": 1,
    "partial_rotary_factor": 0.25,
    "indexer_head_dim": 32,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "ple_embed_dim": 64,
    "ngram_size": 2,
    "heads_per_ngram": 1,
    "ngram_vocab_size_base": 101,
    "eos_token_id": 0,
}


@pytest.fixture
def inspect(bin_dir, tmp_path):
    """The error that `strait inspect` has for a config, or an empty string."""

    def run(config, *options):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text)
        result = run_capped([bin_dir / "strait", "inspect", tmp_path, *options])
        assert result.returncode == (1 if result.stderr else 0), result.stderr
        return result.stderr

    return run


def sized(base, key, **others):
    return lambda size: base | others | {key: size}


def with_ple_layers(count):
    layers = {"num_hidden_layers": 20, "full_attention_interval": 20}
    return FLASH | layers | {"ple_layer_ids": list(range(1, count + 1))}


CONFIG_LIMITS = {
    "num_hidden_layers": (512, sized(DENSE, "num_hidden_layers")),
    "vocab_size": (4_194_304, sized(DENSE, "vocab_size")),
    "hidden_size": (131_072, sized(DENSE, "hidden_size")),
    "intermediate_size": (131_072, sized(DENSE, "intermediate_size")),
    "moe_intermediate_size": (131_072, sized(FLASH, "moe_intermediate_size")),
    "num_attention_heads": (1024, sized(DENSE, "num_attention_heads")),
    "linear_num_value_heads": (1024, sized(DENSE, "linear_num_value_heads")),
    "head_dim": (1024, sized(DENSE, "head_dim")),
    "linear_key_head_dim": (1024, sized(DENSE, "linear_key_head_dim")),
    "num_experts": (4096, sized(FLASH, "num_experts")),
    "linear_conv_kernel_dim": (16, sized(DENSE, "linear_conv_kernel_dim")),
    "hc_count": (16, sized(FLASH, "hc_count")),
    "ple_layer_ids": (16, with_ple_layers),
    "ngram_size": (8, sized(FLASH, "ngram_size", ple_embed_dim=7 * 8)),
    "heads_per_ngram": (64, sized(FLASH, "heads_per_ngram", ple_embed_dim=64 * 65)),
    "ngram_vocab_size_base": (2_000_000_000, sized(FLASH, "ngram_vocab_size_base")),
    "max_position_embeddings": (67_108_864, sized(DENSE, "max_position_embeddings")),
}


@pytest.mark.parametrize("key", CONFIG_LIMITS)
def test_sizes_in_a_config(inspect, key):
    most, config = CONFIG_LIMITS[key]
    assert inspect(config(most), "--device", "cpu") == ""
    error = inspect(config(most + 1), "--device", "cpu")
    assert key in error and str(most) in error


# The largest size, the next one that keeps every other rule, and what the error says.
CUDA_LIMITS = [
    (256, 264, sized(DENSE, "head_dim"), "a head size"),
    (128, 136, sized(DENSE, "linear_key_head_dim"), "a GDN head size"),
    (8192, 8200, sized(DENSE, "hidden_size"), "a hidden size"),
    (524_288, 524_289, sized(DENSE, "vocab_size"), "a vocabulary"),
    (512, 513, sized(FLASH, "num_experts"), "an expert count"),
    (15, 16, sized(FLASH, "num_experts_per_tok"), "chosen experts"),
    (4, 5, sized(DENSE, "linear_conv_kernel_dim"), "a convolution width"),
    (8, 9, sized(FLASH, "hc_count"), "streams"),
    (128, 136, sized(FLASH, "indexer_head_dim"), "an indexer head size"),
    (768 // 32, 768 // 32 + 1, sized(FLASH, "indexer_n_heads"), "an indexer width"),
    (2048 * 4, 2049 * 4, sized(FLASH, "indexer_budget"), "chosen blocks"),
    (72, 76, sized(DENSE, "intermediate_size"), "no multiple of 8"),
]


@pytest.mark.parametrize(("most", "more", "config", "words"), CUDA_LIMITS)
def test_sizes_on_cuda(inspect, most, more, config, words):
    assert inspect(config(most), "--device", "cuda") == ""
    assert words in inspect(config(more), "--device", "cuda")
    assert inspect(config(more), "--device", "cpu") == ""


def test_the_heads_of_an_fp8_cache_on_cuda(inspect):
    options = "--device", "cuda", "--kv-cache-dtype", "fp8"
    assert inspect(DENSE | {"head_dim": 48}, *options) == ""
    assert "no multiple of 16" in inspect(DENSE | {"head_dim": 56}, *options)


def test_the_size_of_a_json_file(inspect):
    assert inspect(json.dumps(DENSE).ljust(100 * MIB)) == ""
    assert "100 MiB" in inspect(json.dumps(DENSE).ljust(100 * MIB + 1))


def test_the_depth_of_a_json_file(inspect):
    def nested(depth):
        return DENSE | {"unused": json.loads("[" * (depth - 1) + "]" * (depth - 1))}

    assert inspect(nested(128), "--hf-overrides", "{}") == ""
    assert "128 levels" in inspect(nested(129))
    assert "128 levels" in inspect("[" * (100 * MIB))


def test_the_size_of_a_safetensors_header(inspect, tmp_path):
    def error_with(size):
        (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", size) + b"{}".ljust(size))
        return inspect(DENSE)

    assert "embed_tokens" in error_with(100_000_000)  # it is read, and has no tensors
    assert "not a safetensors file" in error_with(100_000_001)


def gguf_text(text):
    return struct.pack("<Q", len(text)) + text.encode()


def write_gguf(path, keys=1, tensors=1, header_bytes=0):
    """Its first key is a list of bytes that brings the header to the given size."""
    start = b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + gguf_text("filler")
    rest = b"".join(gguf_text(f"k{n}") + struct.pack("<IB", 0, 0) for n in range(1, keys))
    rest += b"".join(
        gguf_text(f"t{n}") + struct.pack("<IQIQ", 1, 1, 0, 32 * n) for n in range(tensors)
    )
    filler = max(header_bytes - len(start) - struct.calcsize("<IIQ") - len(rest), 0)
    with path.open("wb") as file:
        file.write(start + struct.pack("<IIQ", 9, 0, filler))
        file.seek(filler, 1)
        file.write(rest + bytes(32 * (tensors + 1)))
    return path


@pytest.mark.parametrize(
    ("what", "most", "words"),
    [
        ("keys", 65_536, "keys, over the limit"),
        ("tensors", 65_536, "tensors, over the limit"),
        ("header_bytes", 256 * MIB, "256 MiB"),
    ],
)
def test_a_gguf_header(bin_dir, tmp_path, what, most, words):
    def read(size):
        file = write_gguf(tmp_path / "model.gguf", **{what: size})
        return run_capped([bin_dir / "gguf_tensor", file, "t0"], memory=128 * MIB)

    assert read(most).stdout == "\0" * 4
    assert words in read(most + 1).stderr
