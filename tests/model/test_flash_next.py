"""Flash-Next's log-probabilities against those of transformers."""

import os
import shutil
from functools import cache, partial

import pytest
import torch
from parity import Checkpoint, needs_gpu
from random_models import RandomModel, edit_json, random_tokens
from safetensors.torch import load_file, save_file

END = 5


def tokens_with_ends(count):
    """One end opens the text, two are in a row, and two close a page or a chunk."""
    tokens = random_tokens(count)
    for position in 0, 17, 40, 41, 63, 82, 130:
        tokens[position] = END
    return tokens


# Seven times the indexer's budget.
TOKENS = tokens_with_ends(200)

# Chunks of 13, and of the 5 that a draft check has, end at every place in a block.
CHUNK_SIZES = [512, 83, 13, 5, 1]

TWO_INDEXERS = ["linear_attention", "full_attention", "linear_attention", "full_attention"]
ODD_SIZES = {
    "hidden_size": 53,
    "hc_count": 3,
    "hc_lowrank": 11,
    "indexer_n_heads": 3,
    "indexer_head_dim": 19,
    "indexer_budget": 22,
    "indexer_compress_ratio": 2,
    "ngram_size": 4,
    "heads_per_ngram": 1,
    "ple_embed_dim": 21,
    "ple_conv_kernel_size": 3,
    "ple_layer_ids": [1],
    "eos_token_id": [END, 9],
    "output_gate_type": None,
    "norm_topk_prob": False,
    "attention_bias": True,
}

# With these, a wrong choice of blocks is many times the rounding of bf16. Over thousands of tokens
# attention has to be sharp too, or it averages out.
LOUD = {"o_proj.weight": 4}
SHARP = LOUD | {"q_norm.weight": 10}
flash_next = partial(RandomModel, "qwen4_exp", gains=LOUD)

ON_EVERY_DEVICE = {
    "nested-shards": flash_next(nested=True, fused_experts=False, shard_size="300KB"),
    "flat-two_indexers": flash_next(
        {"num_hidden_layers": 4, "layer_types": TWO_INDEXERS, "ple_layer_ids": [1, 3]}
    ),
}
MODELS = ON_EVERY_DEVICE | {"odd_sizes-f16": flash_next(ODD_SIZES, torch.float16)}


@pytest.fixture(scope="module")
def checkpoint(run_score, saved_model):
    return cache(lambda name: Checkpoint(run_score, saved_model(MODELS[name]), TOKENS))


@pytest.mark.parametrize("name", MODELS)
def test_f32(checkpoint, name):
    checkpoint(name).check_f32(CHUNK_SIZES)


@pytest.mark.parametrize(
    ("device", "name"),
    [("cpu", name) for name in MODELS]
    + [pytest.param("cuda", name, marks=needs_gpu) for name in ON_EVERY_DEVICE],
)
def test_bf16(checkpoint, device, name):
    checkpoint(name).check_bf16(CHUNK_SIZES, device)


@pytest.fixture
def folder(saved_model, tmp_path):
    return shutil.copytree(saved_model(MODELS["flat-two_indexers"]), tmp_path / "model")


def test_dense_attention_parts_from_sparse_at_the_first_dropped_block(run_score, folder):
    sparse = Checkpoint(run_score, folder, TOKENS)
    edit_json(folder / "config.json", lambda config: config.update(indexer_budget=256))
    errors = sparse.errors(512, "--dtype", "float32")
    first = 28 + 3  # the position that completes one block more than the budget
    assert errors[:first].max() <= 1e-3
    assert errors[first:].mean() > 0.02


def test_the_files_hash_overrules_the_configs(run_score, folder):
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.dtype == torch.int64:
            tensors[name] = tensor.flip(0)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    Checkpoint(run_score, folder, TOKENS[:50]).check_f32([512])


REAL_WIDTH = {
    "hidden_size": 2560,
    "num_hidden_layers": 3,
    "layer_types": TWO_INDEXERS[:3],
    "max_position_embeddings": 4096,
    "num_attention_heads": 24,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 12,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "hc_lowrank": 320,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "ple_layer_ids": [1],
    "ple_embed_dim": 2560,
    "heads_per_ngram": 8,
}


@pytest.fixture
def every_core():
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    yield
    torch.set_num_threads(1)


@needs_gpu
def test_bf16_on_cuda_at_full_width(run_score, every_core, tmp_path):
    folder = flash_next(REAL_WIDTH, gains=SHARP).save(tmp_path)
    Checkpoint(run_score, folder, tokens_with_ends(2600)).check_bf16([4096, 701, 1], "cuda")
