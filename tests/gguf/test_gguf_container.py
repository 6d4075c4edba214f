"""Other ways to store one model, and files that are wrong."""

import random
import re
import struct

import numpy as np
import pytest
from gguf_blocks import random_blocks
from gguf_files import convert
from random_models import RandomModel, random_tokens

IDS = ",".join(map(str, random_tokens(20)))
EXPERTS = "blk.0.ffn_up_exps.weight"


@pytest.fixture
def score(strait):
    return lambda path: strait.json("score", path, "--token-ids", IDS, "--device", "cpu")


@pytest.fixture
def refusal(strait):
    return lambda path: strait.error("score", path, "--token-ids", IDS)


def zeros(*shape):
    return np.zeros(shape, np.float32), "F32"


def fuse_projections(file):
    file.fuse("attn_qkv_gate", "attn_qkv", "attn_gate")
    file.fuse("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    file.fuse("attn_qkv", "attn_q", "attn_k", "attn_v")
    file.fuse("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")


def add_a_draft_block(file):
    file.keys |= {"*.block_count": 6, "*.nextn_predict_layers": 1}
    del file.keys["*.attention.recurrent_layers"]
    file.tensors["blk.5.nextn.eh_proj.weight"] = (np.zeros((4, 66), np.uint8), "IQ2_XXS")


def speak_as_ollama(file):
    del file.keys["*.attention.recurrent_layers"]
    file.keys |= {"*.attention.head_count_kv": [0, 0, 0, 2, 0], "*.full_attention_interval": 2}
    file.tensors = {name.replace("dt.bias", "dt"): value for name, value in file.tensors.items()}
    file.tensors |= {"v.blk.0.attn_q.weight": zeros(4, 4), "mtp.fc.weight": zeros(4, 4)}


def align_widely(file):
    file.keys["general.alignment"] = 4096


@pytest.mark.parametrize(
    "change", [fuse_projections, add_a_draft_block, speak_as_ollama, align_widely]
)
def test_variants_give_the_same_result(score, hybrid_file, tmp_path, change):
    expected = score(hybrid_file.write(tmp_path / "plain.gguf"))
    change(hybrid_file)
    assert score(hybrid_file.write(tmp_path / "sha256-without-an-extension")) == expected


def test_llama_with_fused_weights_and_biases(score, tmp_path):
    file = convert(RandomModel("llama", {"attention_bias": True}).save(tmp_path))
    expected = score(file.write(tmp_path / "apart.gguf"))
    file.fuse("attn_qkv", "attn_q", "attn_k", "attn_v")
    assert score(file.write(tmp_path / "fused.gguf")) == expected


def test_split_files(score, refusal, hybrid_file, tmp_path):
    expected = score(hybrid_file.write(tmp_path / "whole.gguf"))
    hybrid_file.write(tmp_path / "m.gguf", tensors_a_part=40)
    first, second, third, fourth = sorted(tmp_path.glob("m-*"))
    assert score(first) == score(third) == expected
    assert "folder of GGUF files" in refusal(tmp_path)

    second.unlink()
    assert f"{second} is missing" in refusal(first)
    third.rename(second)
    assert re.search('"split.no" .* must be 1', refusal(first))
    assert "is one of 4 files" in refusal(fourth.rename(tmp_path / "renamed.gguf"))


def test_a_file_without_a_tokenizer(strait, tmp_path):
    file = convert(RandomModel("qwen3_5").save(tmp_path), {"ssm_out": "F16", "": "Q8_0"})
    path = file.write(tmp_path / "model.gguf")
    for options in [[], ["--load-format", "dummy"]]:
        values = strait.json("inspect", path, *options)["values"]
        formats = {value["name"]: value["dtype"] for value in values}
        assert formats["layers.0.mlp.down_proj.weight"] == "q8_0"
        # The file's norms are f32, and widen nothing.
        assert formats["layers.0.input_layernorm.weight"] == "f32"
        assert formats["layers.0.gdn.z"] == formats["layers.0.mixer.input"] == "bf16"
        sizes = ["--input-len", 8, "--output-len", 2, "--repeats", 1]
        assert strait.json("bench", path, *sizes, *options)["decode_tokens_per_s"] > 0
    assert "needs a tokenizer" in strait.error("generate", path, "--prompt", "a")


def nvfp4_experts(scales):
    blocks = random_blocks(np.random.default_rng(0), "NVFP4", (8, 32, 64))
    return {
        EXPERTS: (blocks, "NVFP4"),
        EXPERTS.replace("up", "gate"): (blocks, "NVFP4"),
        EXPERTS.replace("weight", "scale"): (np.array(scales, np.float32), "F32"),
    }


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"blk.3.attn_k.weight": None}, '"blk.3.attn_k.weight" .* is missing'),
        ({"blk.0.ssm_out.weight": zeros(144, 64)}, r"ssm_out.* shape \[144, 64\] .* \[64, 144\]"),
        ({"blk.0.extra.weight": zeros(2)}, '"blk.0.extra.weight" .* has no place'),
        ({"blk.5.attn_norm.weight": zeros(64)}, '"blk.5.attn_norm.weight" .* has no place'),
        ({"blk.0.ssm_out.scale": zeros(1)}, '"blk.0.ssm_out.scale" .* has no place'),
        ({"blk.0.ssm_a": (np.ones(6, np.float32), "F32")}, '"blk.0.ssm_a" .* must be negative'),
        ({"rope_freqs.weight": zeros(3)}, '"rope_freqs.weight" .* one number a pair'),
        ({"rope_freqs.weight": zeros(8)}, '"rope_freqs.weight" .* no divisor'),
        ({EXPERTS: zeros(8, 32, 64)}, "ffn_gate_exps.* is BF16 .*ffn_up_exps.* is F32"),
        (nvfp4_experts([1, 2, 3]), r'ffn_up_exps.scale" .* shape \[3\] .* \[8\]'),
        (nvfp4_experts([np.nan] * 8), 'ffn_up_exps.scale" .* not finite'),
    ],
)
def test_bad_tensors(refusal, hybrid_file, tmp_path, changes, cause):
    tensors = hybrid_file.tensors | changes
    hybrid_file.tensors = {name: value for name, value in tensors.items() if value}
    assert re.search(cause, refusal(hybrid_file.write(tmp_path / "bad.gguf")))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "gemma3", 'architecture "gemma3".* qwen35moe'),
        ("general.architecture", "clip", "mmproj"),
        ("general.type", "adapter", "adapter"),
        ("prism.hadamard.version", 1, "Hadamard"),
        ("*.embedding_length", None, 'embedding_length" .* is missing'),
        ("*.embedding_length", "64", 'embedding_length" .* is no number'),
        ("*.block_count", -1, 'block_count" .* is -1'),
        ("*.block_count", 1000, 'block_count" .* 1000 layers'),
        ("*.ssm.group_count", 0, 'group_count" .* above 0'),
        ("*.attention.head_count_kv", [2, 3], "layers of different sizes"),
        ("*.attention.recurrent_layers", [True], "fewer entries"),
        ("*.expert_used_count", 9, "is 9 but must be from 1 to 8"),
        ("*.rope.scaling.type", "longrope", 'scaling "longrope"'),
        ("*.rope.freq_base", float("nan"), 'freq_base" .* is nan'),
    ],
)
def test_bad_keys(refusal, hybrid_file, tmp_path, key, value, cause):
    hybrid_file.keys = {k: v for k, v in (hybrid_file.keys | {key: value}).items() if v is not None}
    assert re.search(cause, refusal(hybrid_file.write(tmp_path / "bad.gguf")))


# After a key come its type and value; after this tensor's name, its rank, 3 axes, type and offset.
@pytest.mark.parametrize(
    ("after", "skip", "layout", "value", "cause"),
    [
        ("", 0, "4s", b"GGML", "not a GGUF file"),
        ("GGUF", 0, "<I", 1, "version 1"),
        ("GGUF", 0, ">I", 3, "big-endian"),
        ("GGUF", 4, "<Q", 2**63, "counts 9223372036854775808 tensors"),
        ("GGUF", 12, "<Q", 2**64 - 1, "keys, over the limit"),
        ("GGUF", 20, "<Q", 2**64 - 1, "name of key 1 .* passes the end"),
        ("general.architecture", 0, "<I", 13, 'architecture" .* unknown type 13'),
        ("general.architecture", 4, "<Q", 2**40, 'architecture" .* passes the end'),
        ("recurrent_layers", 4, "<I", 9, 'recurrent_layers" .* array of arrays'),
        ("recurrent_layers", 8, "<Q", 2**64 - 8, 'recurrent_layers" .* passes the end'),
        (EXPERTS, 0, "<I", 5, f"{EXPERTS}.* 5 axes"),
        (EXPERTS, 4, "<Q", 0, f"{EXPERTS}.* length 0"),
        (EXPERTS, 12, "<Q", 2**58, f"{EXPERTS}.* overflows"),
        (EXPERTS, 12, "<Q", 2**30, f"{EXPERTS}.* passes the end"),
        (EXPERTS, 12, "<Q", 33, f"overlaps tensor .{EXPERTS}"),
        (EXPERTS, 28, "<I", 12, f"{EXPERTS}.* rows of 64, .* Q4_K blocks of 256"),
        (EXPERTS, 28, "<I", 16, f"{EXPERTS}.* type IQ2_XXS"),
        (EXPERTS, 28, "<I", 999, f"{EXPERTS}.* type number 999"),
        (EXPERTS, 32, "<Q", 2**64 - 32, f"{EXPERTS}.* starts past the end"),
        (EXPERTS, 32, "<Q", 4, f"{EXPERTS}.* multiple of 32"),
        ("blk.3.attn_k.w", -3, "1s", b"v", 'blk.3.attn_v.weight" .* stored twice'),
    ],
)
def test_bad_headers(refusal, hybrid_file, tmp_path, after, skip, layout, value, cause):
    path = hybrid_file.write(tmp_path / "bad.gguf")
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, data.index(after.encode()) + len(after) + skip, value)
    path.write_bytes(data)
    assert re.search(cause, refusal(path))


def test_a_file_that_is_cut_off(refusal, hybrid_file, tmp_path):
    path = hybrid_file.write(tmp_path / "cut.gguf")
    data = path.read_bytes()
    for size in [4, 23, *range(24, 8000, 397), len(data) // 2, len(data) - 32]:
        path.write_bytes(data[:size])
        assert "the end of the file" in refusal(path)


def test_random_damage_to_the_header_never_crashes(strait, hybrid_file, tmp_path):
    path = hybrid_file.write(tmp_path / "damaged.gguf")
    data = path.read_bytes()
    rng = random.Random(0)
    for _ in range(150):
        at = rng.randrange(3000)
        path.write_bytes(data[:at] + bytes([rng.choice([0, 1, 127, 255])]) + data[at + 1 :])
        code, _, message = strait.run("inspect", path, "--device", "cpu")
        assert code == 0 or re.fullmatch("strait: .+; .+\n", message), (at, message)
