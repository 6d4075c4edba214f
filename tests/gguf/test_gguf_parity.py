"""Log-probabilities from GGUF files against those of transformers on the same numbers."""

from functools import cache, partial

import pytest
from gguf_blocks import QUANTISED
from gguf_files import convert
from parity import Checkpoint, RoundedInputs, needs_gpu, through_int8
from random_models import LLAMA3, TIED, RandomModel, random_tokens, rope

TOKENS = random_tokens(150)
CHUNK_SIZES = [512, 5, 1]


BIASES = {"attention_bias": True, "mlp_bias": True}
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64)
YARN_OPTIONS = rope(
    "yarn", factor=3.0, beta_fast=8, beta_slow=2, truncate=False, attention_factor=1.3
)
# Rows of whole 256-weight blocks, each of which spans two of the six value heads.
WIDE = {
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": 128,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
WIDE_DENSE = WIDE | {"intermediate_size": 512}
WIDE_MOE = WIDE | {
    "num_experts": 6,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
Q4_K_M = {
    r"^output\.|attn_v|[02]\.attn_qkv|[02]\.ffn_down": "Q6_K",
    "ssm_out|ffn_down_exps": "Q5_K",
    "ssm_beta|ffn_up_shexp": "Q8_0",
    "ssm_alpha": "F32",
    "": "Q4_K",
}
WIDE_FLASH = WIDE_MOE | {
    "moe_intermediate_size": 128,
    "hc_lowrank": 64,
    "ple_layer_ids": [2],
    "ple_embed_dim": 640,
}
UD_Q4_K_XL = {
    "ffn_(gate|up)_exps": "Q4_K",
    "ffn_down_exps": "Q5_1",
    "per_layer": "IQ4_NL",
    "indexer.._proj": "BF16",
    "inject": "F32",
    "": "Q8_0",
}
# Two layers have fourteen matrices, one for each type.
EVERY_TYPE = {
    rf"blk\.{i // 7}\.{module}\.weight": kind
    for i, (module, kind) in enumerate(
        zip(
            ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"] * 2,
            QUANTISED,
            strict=True,
        )
    )
}

ON_EVERY_DEVICE = {
    "qwen35-q4_k_m": (RandomModel("qwen3_5", WIDE_DENSE), Q4_K_M),
    "qwen35moe-q4_k_m": (RandomModel("qwen3_5_moe", WIDE_MOE), Q4_K_M),
    "qwen4exp-ud_q4_k_xl": (RandomModel("qwen4_exp", WIDE_FLASH), UD_Q4_K_XL),
    "llama-every_type": (
        RandomModel("llama", WIDE_DENSE | {"num_hidden_layers": 2}),
        EVERY_TYPE | {"": "Q8_0"},
    ),
}
ON_THE_CPU = {
    "qwen35-tied-yarn": (RandomModel("qwen3_5", TIED | YARN), {"": "BF16"}),
    "qwen35moe-f16": (RandomModel("qwen3_5_moe"), {"": "F16"}),
    "qwen3next-dense_layer": (RandomModel("qwen3_next", {"mlp_only_layers": [1]}), {}),
    "qwen3next-q4_k_m": (RandomModel("qwen3_next", WIDE_MOE), Q4_K_M),
    "llama-biases-llama3": (RandomModel("llama", BIASES | LLAMA3), {"": "F16"}),
    "qwen2-linear-quantised_vectors": (
        RandomModel("qwen2", rope("linear", factor=3.0)),
        {"attn_q.bias|ffn_norm": "Q8_0", "attn_norm": "BF16"},
    ),
    "qwen3-tied-yarn_options": (RandomModel("qwen3", TIED | YARN_OPTIONS), {"": "Q8_0"}),
    "qwen3moe-nvfp4": (RandomModel("qwen3_moe", WIDE_MOE), {"embd": "BF16", "": "NVFP4"}),
    "qwen3moe-gate_and_up_differ": (
        RandomModel("qwen3_moe", WIDE_MOE | {"num_hidden_layers": 3}),
        {
            "0.ffn_gate_exps": "Q4_K",
            "0.ffn_up_exps": "Q5_K",
            "1.ffn_gate_exps": "Q6_K",
            "1.ffn_up_exps": "Q3_K",
            "2.ffn_gate_exps": "Q4_0",
            "ffn_down_exps": "MXFP4",
            "": "Q8_0",
        },
    ),
}
MODELS = ON_EVERY_DEVICE | ON_THE_CPU


@pytest.fixture(scope="module")
def converted(run_score, tmp_path_factory):
    @cache
    def build(name):
        model, types = MODELS[name]
        folder = model.save(tmp_path_factory.mktemp("model"))
        file = convert(folder, types)
        path = file.write(folder / "model.gguf")
        return Checkpoint(run_score, folder, TOKENS, path), file.quantised

    return build


@pytest.mark.parametrize("name", MODELS)
def test_f32(converted, name):
    converted(name)[0].check_f32(CHUNK_SIZES)


@pytest.mark.parametrize("name", MODELS)
def test_bf16_on_the_cpu(converted, name):
    checkpoint, quantised = converted(name)
    checkpoint.check_bf16(CHUNK_SIZES, "cpu", partial(RoundedInputs, quantised, through_int8))


@needs_gpu
@pytest.mark.parametrize("name", ON_EVERY_DEVICE)
def test_bf16_on_cuda(converted, name):
    converted(name)[0].check_bf16(CHUNK_SIZES, "cuda")
