"""The keys and tensor names that llama.cpp's converter gives a transformers model."""

import re
from typing import Any

_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ["gate", "up", "down"]},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ["gate", "up", "down"]},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{
        f"{site}.{module}": f"{stored_site}_{stored}"
        for site, stored_site in {
            "attn_hyper_connection": "hc_attn",
            "mlp_hyper_connection": "hc_ffn",
            "hyper_connection_mixer": "output_hc",
        }.items()
        for module, stored in {
            "hc_norm": "norm",
            "input_mix_weight_down": "down",
            "input_mix_weight_up": "up",
            "block_inject_weight": "inject",
        }.items()
    },
    "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
    **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
    **{f"ple.{part}_proj": f"ple_{part}" for part in ["key", "value"]},
    **{f"ple.{part}": f"ple_{part}" for part in ["norm_key", "norm_query", "norm_conv", "conv1d"]},
}
_DRAFT_MODULES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
TABLE = "per_layer_token_embd.weight"


def config_keys(config: dict[str, Any]) -> dict[str, Any]:
    rope = config["rope_parameters"]
    keys: dict[str, Any] = {
        "general.architecture": config["model_type"].removesuffix("_text").replace("_", ""),
        "tokenizer.ggml.model": "none",
        "*.rope.freq_base": float(rope["rope_theta"]),
        "*.rope.dimension_count": int(config["head_dim"] * rope.get("partial_rotary_factor", 1)),
    }
    for key, source in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.value_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "expert_count": "num_local_experts" if "num_local_experts" in config else "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "hyper_connection.count": "hc_count",
        "hyper_connection.low_rank": "hc_lowrank",
        "attention.indexer.head_count": "indexer_n_heads",
        "attention.indexer.key_length": "indexer_head_dim",
        "attention.indexer.top_k": "indexer_budget",
        "ple.ngram_size": "ngram_size",
        "ple.heads_per_ngram": "heads_per_ngram",
        "ple.conv_kernel": "ple_conv_kernel_size",
    }.items():
        if source in config:
            keys[f"*.{key}"] = config[source]
    if heads := config.get("linear_num_value_heads"):
        keys["*.ssm.inner_size"] = heads * config["linear_value_head_dim"]
        keys["*.attention.recurrent_layers"] = ["linear" in kind for kind in config["layer_types"]]
    if blocks := config.get("mtp_num_hidden_layers"):
        keys |= {"*.nextn_predict_layers": blocks, "*.block_count": keys["*.block_count"] + blocks}
    if ratio := config.get("indexer_compress_ratio"):
        recurrent = keys["*.attention.recurrent_layers"]
        keys["*.attention.compress_ratios"] = [0 if is_gdn else ratio for is_gdn in recurrent]
        keys["*.ple.layers"] = [layer - 1 for layer in config["ple_layer_ids"]]
        keys["*.ple.eos_token_id"] = config["eos_token_id"]
    if rope["rope_type"] in ("linear", "yarn"):
        for key, source in {
            "type": "rope_type",
            "factor": "factor",
            "original_context_length": "original_max_position_embeddings",
            "yarn_beta_fast": "beta_fast",
            "yarn_beta_slow": "beta_slow",
            "yarn_truncate": "truncate",
            "yarn_attn_factor": "attention_factor",
        }.items():
            if source in rope:
                keys[f"*.rope.scaling.{key}"] = rope[source]
    return keys


def stored_name(name: str, hybrid: bool, layers: int) -> str:
    if name.startswith("mtp."):
        module = name.removeprefix("mtp.").removesuffix(".weight")
        if module in _DRAFT_MODULES:
            return f"blk.{layers}.nextn.{_DRAFT_MODULES[module]}.weight"
        name = name.replace("mtp.layers.0", f"layers.{layers}")
    if "ngram_embedding" in name:
        return TABLE
    match = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?", name)
    assert match
    layer, module, ending = match.groups("")
    stored = _MODULES[module]
    if hybrid and stored == "ffn_norm":
        stored = "post_attention_norm"
    return (f"blk.{layer}." if layer else "") + stored + ending
