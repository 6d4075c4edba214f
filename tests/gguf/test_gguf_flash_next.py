"""What is particular to qwen4exp files: the n-gram table, its keys, and their size."""

from copy import deepcopy
from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf_blocks import QUANTISED, random_blocks
from gguf_files import FLOATS, convert
from gguf_names import TABLE
from mock_hub import REPO, MockHub
from random_models import RandomModel, random_tokens

TOKENS = ",".join(map(str, random_tokens(40)))
DUMMY = "--load-format", "dummy", "--max-model-len", 64


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The rows of its table are two of the largest blocks."""
    heads = {"num_key_value_heads": 6, "head_dim": 256, "indexer_head_dim": 64}
    model = RandomModel("qwen4_exp", heads | {"ple_layer_ids": [2], "ple_embed_dim": 2048})
    return convert(model.save(tmp_path_factory.mktemp("flash")))


@pytest.fixture
def file(converted):
    return deepcopy(converted)


@pytest.fixture
def score(strait, tmp_path):
    def run(file):
        path = file.write(tmp_path / "model.gguf")
        return strait.json("score", path, "--token-ids", TOKENS, "--dtype", "float32")["logprobs"]

    return run


@pytest.mark.parametrize("kind", FLOATS[1:] + QUANTISED)
def test_a_table_of_any_type_reads_as_its_numbers(file, score, kind):
    values, type_id = file.tensors[TABLE][0], gguf.GGMLQuantizationType[kind]
    if kind in FLOATS:
        stored = gguf.quantize(values, type_id)
    else:
        stored = random_blocks(np.random.default_rng(0), kind, values.shape)
    scale = np.array([2**-8 if kind == "NVFP4" else 1], np.float32)
    file.tensors[TABLE] = gguf.dequantize(stored, type_id) * scale, "F32"
    expected = score(file)

    file.tensors[TABLE] = stored, kind
    if kind == "NVFP4":
        file.tensors[TABLE.replace(".weight", ".scale")] = scale, "F32"
    assert score(file) == pytest.approx(expected, abs=1e-4)


def test_stacked_hyper_connections_change_nothing(file, score):
    expected = score(file)
    for site in "hc_attn", "hc_ffn":
        file.fuse(f"{site}_down_inject", f"{site}_down", f"{site}_inject")
    assert score(file) == expected


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("hyper_connection.count", 1, "hyper_connection.count"),
        ("attention.indexer.top_k", 30, "indexer_budget (30)"),
        ("attention.compress_ratios", [0, 0, 2, 4, 0], "compress_ratios"),
        ("ple.layers", [3], "no GDN layer"),
        ("ple.layers", [5], "ple.layers"),
        ("ple.layers", [0, 1], "one table"),
        ("ple.heads_per_ngram", 3, "one size for each"),
        ("ple.eos_token_id", 256, "eos_token_id"),
        ("ple.layer_multipliers", [1.0, 3.0, 5.0], "exact integers"),
        ("ple.layer_multipliers", [1, 3], "has 2 numbers, not 3"),
        ("ple.head_vocab_sizes", [101, 0, 107, 109], "head_vocab_sizes"),
        ("ple.head_offsets", [0, 101, 204, 312], "has 420 rows"),
        ("ple.head_offsets", np.array([0, 101, 204, 2**64 - 1], np.uint64), "offsets"),
    ],
)
def test_an_inconsistent_key_is_named(strait, file, tmp_path, key, value, cause):
    file.keys[f"*.{key}"] = value
    assert cause in strait.error("score", file.write(tmp_path / "m.gguf"), "--token-ids", TOKENS)


def test_a_large_model_that_does_not_fit_is_not_downloaded(strait, file, tmp_path, monkeypatch):
    file.keys["*.context_length"] = 2**26
    file.write(tmp_path / "flash-F32.gguf", tensors_a_part=1000)
    first, second = sorted(tmp_path.glob("*.gguf"))
    padded = second.read_bytes().ljust(25 << 20, b"\0")
    hub = MockHub({first.name: first.read_bytes(), second.name: padded})
    larger = {"X-Linked-Size": str(2**31)}
    hub.spoil(f"HEAD .*{second.name}", lambda r: replace(r, headers=r.headers | larger), times=6)
    monkeypatch.setenv("HF_ENDPOINT", hub.hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    sizes = "--max-model-len", 2**26, "--dtype", "float32"  # 800 GB of cache
    try:
        error = strait.error("generate", f"{REPO}:F32", "--prompt", "Hi", *sizes)
        described = strait.json("inspect", f"{REPO}:F32", *sizes)
        dummy = strait.json("score", f"{REPO}:F32", "--token-ids", TOKENS, *DUMMY)
    finally:
        hub.stop()
    assert "does not fit: it needs" in error
    assert described["fits"] is False and described["memory"]["mapped"] > 0
    assert dummy == strait.json("score", first, "--token-ids", TOKENS, *DUMMY)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
