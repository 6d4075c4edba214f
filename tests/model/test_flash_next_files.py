"""Flash-Next's configs and n-gram tables: damaged ones, and ones too large to load."""

import json
import math
import os
import shutil

import pytest
import torch
from byte_tokenizer import save_byte_tokenizer
from cli_support import Strait
from draft_heads import save_with_draft_head
from mock_hub import REPO, MockHub
from random_models import RandomModel, edit_json, random_tokens
from safetensors.torch import load_file, save_file

TOKENS = ",".join(map(str, random_tokens(12)))
PLE = "model.layers.1.ple.ple_embedding."
TABLE = PLE + "ngram_embedding"


@pytest.fixture(scope="module")
def strait(bin_dir):
    return Strait(bin_dir / "strait")


@pytest.fixture
def folder(saved_model, tmp_path):
    model = RandomModel("qwen4_exp", {"ple_embed_dim": 1024}, fused_experts=False)
    return shutil.copytree(saved_model(model), tmp_path / "model")


def set_config(**keys):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(keys))


def change(prefix, edit):
    """Edits the tensors whose names start so. None drops one."""

    def apply(folder):
        tensors = load_file(folder / "model.safetensors")
        for name in [name for name in tensors if name.startswith(prefix)]:
            if (edited := edit(tensors.pop(name))) is not None:
                tensors[name] = edited.contiguous()
        save_file(tensors, folder / "model.safetensors")

    return apply


def drop(prefix):
    return change(prefix, lambda _: None)


FP8 = {"quant_method": "fp8"}
NVFP4_TABLE = {"quant_method": "modelopt", "quantized_layers": {TABLE: {"quant_algo": "NVFP4"}}}

DAMAGE = {
    "one_stream": (set_config(hc_count=1), "hc_count"),
    "no_rank": (set_config(hc_lowrank=0), "hc_lowrank"),
    "gate": (set_config(output_gate_type="gelu"), "output_gate_type"),
    "indexer_in_part": (set_config(indexer_budget=None), "indexer_budget"),
    "indexer_key_heads": (set_config(indexer_kv_heads=2), "indexer_kv_heads"),
    "ragged_budget": (set_config(indexer_budget=30), "indexer_budget (30) is not a multiple"),
    "ragged_page": (set_config(indexer_compress_ratio=7), "blocks of 7 tokens"),
    "narrow_indexer": (set_config(indexer_head_dim=8), "indexer_head_dim"),
    "other_indexer": (set_config(indexer_n_heads=2), "index_qk_proj"),
    "ple_from_zero": (set_config(ple_layer_ids=[0]), "ple_layer_ids"),
    "ple_past_the_end": (set_config(ple_layer_ids=[6]), "which 6 is not"),
    "ple_on_attention": (set_config(ple_layer_ids=[4]), "which 4 is not"),
    "ple_elsewhere": (set_config(ple_layer_ids=[1, 5]), "layers.0.ple."),
    "ple_left_out": (set_config(ple_layer_ids=[2]), "layers.4.ple."),
    "ragged_heads": (set_config(ple_embed_dim=1022), "ple_embed_dim (1022) is not a multiple"),
    "unigrams": (set_config(ngram_size=1), "ngram_size"),
    "other_heads": (set_config(heads_per_ngram=4), "has 4 numbers where the config implies 8"),
    "no_end": (set_config(eos_token_id=None), "eos_token_id"),
    "end_outside": (set_config(eos_token_id=256), "eos_token_id"),
    "huge_table": (set_config(ngram_vocab_size_base=2**30), "ngram_vocab_size_base"),
    "said_int8": (set_config(ple_embedding_dtype="int8", quantization_config=FP8), '"int8"'),
    "said_nvfp4": (set_config(quantization_config=NVFP4_TABLE), "n-gram table in NVFP4"),
    "no_table": (drop(TABLE), "shard_0.weight"),
    "lost_shard": (drop(f"{TABLE}.shard_7."), "shard_7.weight"),
    "lost_last_shard": (drop(f"{TABLE}.shard_11."), "shard_11.weight"),
    "short_shard": (change(f"{TABLE}.shard_3.", lambda t: t[:2]), "offsets and sizes reach 420"),
    "narrow_shard": (change(f"{TABLE}.shard_3.", lambda t: t[:, 1:]), "shard_3.weight"),
    "mixed_shards": (change(f"{TABLE}.shard_3.", torch.Tensor.float), "another dtype"),
    "no_scale": (change(TABLE, lambda t: t.to(torch.float8_e4m3fn)), "embedding.weight_scale"),
    "packed_table": (change(TABLE, torch.Tensor.byte), "neither floats nor FP8"),
    "no_multipliers": (drop(PLE + "layer_multipliers"), "layer_multipliers"),
    "rounded_multipliers": (change(PLE + "layer_mult", torch.Tensor.float), "list of I64"),
    "huge_multipliers": (change(PLE + "layer_mult", lambda t: t + 2**62), "layer_multipliers"),
    "empty_head": (change(PLE + "ngram_heads_vocab", torch.zeros_like), "holds 0"),
    "row_before": (change(PLE + "ngram_heads_offsets", lambda t: t - 1), "holds -1"),
    "row_past": (change(PLE + "ngram_heads_offsets", lambda t: t + 1), "has 420 rows"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_named(strait, folder, case):
    damage, cause = DAMAGE[case]
    damage(folder)
    assert cause in strait.error("score", folder, "--token-ids", TOKENS)


def test_a_lost_file_of_the_table_is_named(strait, saved_model, tmp_path):
    model = RandomModel("qwen4_exp", fused_experts=False, shard_size="100KB")
    folder = shutil.copytree(saved_model(model), tmp_path / "model")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    lost = index["weight_map"][f"{TABLE}.shard_7.weight"]
    (folder / lost).unlink()
    assert f"{lost} is missing" in strait.error("score", folder, "--token-ids", TOKENS)


def test_inspect_leaves_out_the_draft_head_that_a_run_does(strait, tmp_path):
    folder = save_with_draft_head(RandomModel("qwen4_exp", {"vocab_size": 262}), tmp_path)
    save_byte_tokenizer(folder)
    command = "inspect", folder, "--device", "cpu", "--max-model-len", 64, "--json"
    whole, headless = (
        json.loads(strait.out(*command, *options)) for options in ([], ["--no-speculative"])
    )
    assert whole["memory"]["weights"] > headless["memory"]["weights"]

    drop("mtp.fc_hidden")(folder)
    out, notice = strait.both(*command)
    assert json.loads(out)["memory"]["weights"] == headless["memory"]["weights"]
    assert notice.count("left out") == 1 and "mtp.fc_hidden" in notice
    assert notice == strait.both("generate", folder, "--raw", "--prompt", "a", "--max-tokens", 1)[1]


def test_a_release_that_does_not_fit_is_not_downloaded(strait, shared_dir, tmp_path, monkeypatch):
    config = json.loads((shared_dir / "configs" / "Qwen3.8-Flash-Next.json").read_text())
    config["text_config"]["num_experts"] = 4096  # 2 TB
    files = {"config.json": json.dumps(config).encode(), "tokenizer.json": b"{}"}
    hub = MockHub(files | {"model.safetensors": b"weights"})
    monkeypatch.setenv("HF_ENDPOINT", hub.hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    try:
        code, _, error = strait.run("generate", REPO, "--prompt", "Hi", "--device", "cpu")
    finally:
        hub.stop()
    assert code == 1 and "does not fit: it needs" in error
    assert not [path for _, path, _ in hub.hub.requests if "safetensors" in path]


def add_hollow_shard(folder, shape):
    """A thirteenth shard that no hash reaches, in a file that takes no room."""
    name, size = f"{TABLE}.shard_12.weight", 2 * math.prod(shape)
    header = json.dumps({name: {"dtype": "BF16", "shape": shape, "data_offsets": [0, size]}})
    with open(folder / "hollow.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(8 + len(header) + size)
    rest = (folder / "model.safetensors").rename(folder / "rest.safetensors")
    files = dict.fromkeys(load_file(rest), rest.name) | {name: "hollow.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def test_a_table_larger_than_memory_runs_with_a_notice(strait, folder):
    command = "score", folder, "--token-ids", TOKENS, "--json"
    expected, quiet = strait.both(*command)
    assert "n-gram table" not in quiet

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    add_hollow_shard(folder, [memory // 512 + 1, 256])
    out, notice = strait.both(*command)
    assert out == expected
    assert notice.count("n-gram table takes") == 1

    described = strait.json("inspect", folder, "--device", "cpu")
    assert described["fits"]
    assert described["memory"]["mapped"] > memory > described["memory"]["total"]
    assert "mapped from its files" in strait.out("inspect", folder)


def test_inspect_leaves_out_a_draft_head_that_does_not_fit(strait, shared_dir):
    command = "inspect", shared_dir / "configs" / "Qwen3.8-Flash-Next.json", "--device", "cpu"
    out, notice = strait.both(*command, "--memory", 237, "--json")
    assert json.loads(out)["fits"]
    assert "left out, since with it the model does not fit" in notice


def test_the_nvfp4_release_fits_an_h200_and_no_h100(strait, shared_dir, tmp_path):
    config = json.loads((shared_dir / "configs" / "Qwen3.8-Flash-Next.json").read_text())
    layers = {f"model.layers.{i}.mlp.experts": {"quant_algo": "NVFP4"} for i in range(48)}
    layers[TABLE] = {"quant_algo": "FP8"}
    config["quantization_config"] = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = "inspect", tmp_path, "--device", "cuda", "--memory"

    roomy = strait.json(*command, 139)
    assert roomy["fits"] and roomy["limits"]["context"] == 262144
    assert roomy["memory"]["mapped"] == 320_001_536 * 160
    assert "does not fit: it needs" in strait.out(*command, 78)
