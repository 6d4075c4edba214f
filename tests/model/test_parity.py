"""Strait's log-probabilities against those of transformers."""

from functools import cache

import pytest
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from parity import Checkpoint, needs_gpu
from random_models import LLAMA3, TIED, RandomModel, random_tokens, rope
from tokenizers import Tokenizer

# Several pages and GDN chunks, with the last of each left open.
TOKENS = random_tokens(300)

# Rows a step: all at once, ragged chunks, as many as a draft check has, and plain decoding.
CHUNK_SIZES = [512, 83, 5, 1]


YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)
FULL_SIZE_HEADS = {
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
ODD_SIZES = {
    "vocab_size": 259,
    "hidden_size": 53,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 22,  # a quarter of it is odd too
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 9,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 19,
    "linear_conv_kernel_dim": 3,
    "intermediate_size": 37,
    "num_experts": 7,
    "moe_intermediate_size": 21,
    "shared_expert_intermediate_size": 13,
    "mlp_only_layers": [2],
}

ON_EVERY_DEVICE = {
    "qwen3_5-nested-tied-mixed": RandomModel(
        "qwen3_5", TIED, nested=True, f32_tensors=("A_log", "linear_attn.norm.weight")
    ),
    "qwen3_5_moe-nested-sharded-yarn": RandomModel(
        "qwen3_5_moe", YARN, nested=True, shard_size="300KB"
    ),
    "qwen3_5_moe-full_size_heads": RandomModel("qwen3_5_moe", FULL_SIZE_HEADS),
    "qwen3_next-per_expert-dense_layer": RandomModel(
        "qwen3_next", {"mlp_only_layers": [1]}, fused_experts=False, old_rope_keys=True
    ),
    "llama-f16-biases-llama3": RandomModel(
        "llama", LLAMA3 | {"attention_bias": True, "mlp_bias": True}, torch.float16
    ),
    "qwen2-tied": RandomModel("qwen2", TIED | {"head_dim": 64}),
    "qwen3-f32": RandomModel("qwen3", {"head_dim": 128}, torch.float32),
    "qwen3_moe-per_expert-unnormalised": RandomModel(
        "qwen3_moe", {"norm_topk_prob": False}, fused_experts=False
    ),
}
ON_THE_CPU = {
    # The gate's bias is cut out head by head, as its matrix is.
    "qwen3_5-flat-biases": RandomModel("qwen3_5", {"attention_bias": True}),
    "qwen3_5-mixed_matrices": RandomModel(
        "qwen3_5", f32_tensors=("in_proj_b.weight", "in_proj_a.weight", "up_proj.weight")
    ),
    "qwen3_5_moe-nested-per_expert-f16": RandomModel(
        "qwen3_5_moe", dtype=torch.float16, nested=True, fused_experts=False
    ),
    "qwen3_5_moe-flat-per_expert-f32": RandomModel(
        "qwen3_5_moe", dtype=torch.float32, fused_experts=False
    ),
    "qwen3_next-odd_sizes": RandomModel("qwen3_next", ODD_SIZES | {"norm_topk_prob": False}),
    "qwen3_moe-sparse_step-biases": RandomModel(
        "qwen3_moe", {"decoder_sparse_step": 2, "attention_bias": True}
    ),
    "llama-linear": RandomModel("llama", rope("linear", factor=3.0), old_rope_keys=True),
    # The prompt is longer than max_position_embeddings, which YaRN extends.
    "qwen2-yarn-old_keys": RandomModel(
        "qwen2", YARN | {"max_position_embeddings": 128}, old_rope_keys=True
    ),
    "qwen3-yarn-options": RandomModel(
        "qwen3",
        rope("yarn", factor=3.0, beta_fast=8, beta_slow=2, truncate=False, attention_factor=1.3),
    ),
    "qwen3-yarn-mscale": RandomModel(
        "qwen3", rope("yarn", factor=6.0, mscale=1.5, mscale_all_dim=0.5)
    ),
}
MODELS = ON_EVERY_DEVICE | ON_THE_CPU


@pytest.fixture(scope="module")
def random_checkpoint(run_score, tmp_path_factory):
    @cache
    def build(name):
        return Checkpoint(run_score, MODELS[name].save(tmp_path_factory.mktemp("model")), TOKENS)

    return build


@pytest.mark.parametrize("name", MODELS)
def test_f32(random_checkpoint, name):
    random_checkpoint(name).check_f32(CHUNK_SIZES)


@pytest.mark.parametrize(
    ("device", "name"),
    [("cpu", name) for name in MODELS]
    + [pytest.param("cuda", name, marks=needs_gpu) for name in ON_EVERY_DEVICE],
)
def test_bf16(random_checkpoint, device, name):
    random_checkpoint(name).check_bf16(CHUNK_SIZES, device)


TEXT = """A strait is a narrow channel that joins two larger bodies of water. Ships crowd into it
because the way round is longer, and the tide, with nowhere else to go, runs through it at several
knots. The Strait of Gibraltar, about 14 km wide, links the Atlantic Ocean to the Mediterranean Sea.

def crossing_hours(width_km, speed_knots):
    return width_km / (1.852 * speed_knots)
"""


@pytest.fixture(scope="module")
def smollm(run_score):
    try:
        folder = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["config.json", "model.safetensors", "tokenizer.json"],
        )
    except LocalEntryNotFoundError:
        pytest.skip("needs the hub, or SmolLM2-135M-Instruct in its cache")
    tokens = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(TEXT).ids
    return Checkpoint(run_score, folder, tokens)


def test_real_weights_f32(smollm):
    smollm.check_f32([512])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_real_weights_bf16(smollm, device):
    smollm.check_bf16([512, 1], device)
