"""Small random checkpoints, built and scored by transformers.

folder = RandomModel("qwen3_5_moe", {"num_hidden_layers": 2}).save(tmp_path)
expected = reference_logprobs(folder, random_tokens(100), torch.float32)
"""

import json
import random
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY = 256

# No two sizes are alike, so that one used in place of another shows.
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "eos_token_id": 5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e3},
}
_HYBRID = {
    "num_hidden_layers": 5,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_DENSE = {"intermediate_size": 96}
_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_SHARED = {"shared_expert_intermediate_size": 48}
_STREAMS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e3, "partial_rotary_factor": 0.25},
    "output_gate_type": "sigmoid",
    "hc_lowrank": 40,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 28,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2, 5],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 101,
    "make_ngram_vocab_size_divisible_by": 12,
    "split_ngram_parts": 12,
}
_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "patch_size": 2}

# These keep rounding noise low, so that a small mistake stands out. A smaller embedding drowns in
# the layers' updates, which makes the model chaotic. With a sharp router, the expert that a
# near-tie swaps has little weight.
_EMBEDDING_SCALE = 2
_ROUTER_SCALE = 3

FAMILIES = {
    "qwen3_5": _COMMON | _HYBRID | _DENSE,
    "qwen3_5_moe": _COMMON | _HYBRID | _MOE | _SHARED,
    "qwen3_next": _COMMON | _HYBRID | _DENSE | _MOE | _SHARED,
    "qwen4_exp": _COMMON | _HYBRID | _MOE | _SHARED | _STREAMS,
    "llama": _COMMON | _DENSE | {"num_attention_heads": 4},
    "qwen2": _COMMON | _DENSE,
    "qwen3": _COMMON | _DENSE,
    "qwen3_moe": _COMMON | _DENSE | _MOE | {"norm_topk_prob": True},
}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e3, **parameters}}


TIED = {"tie_word_embeddings": True}
LLAMA3 = rope(
    "llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)


@dataclass(frozen=True)
class RandomModel:
    family: str
    config: dict = field(default_factory=dict)  # replaces keys of FAMILIES[family]
    dtype: torch.dtype = torch.bfloat16
    f32_tensors: tuple[str, ...] = ()  # endings of the names that are stored as F32 all the same
    nested: bool = False  # with a text_config and a vision tower; of the hybrids, not qwen3_next
    fused_experts: bool = True  # if not, an n-gram table is in shards too
    shard_size: str = "1GB"
    old_rope_keys: bool = False  # rope_theta and rope_scaling, as transformers 4 wrote them
    gains: dict = field(default_factory=dict)  # multiply the tensors whose names end so
    seed: int = 0

    def save(self, folder):
        model = self._build()
        self._randomise(model)
        model.save_pretrained(
            folder, max_shard_size=self.shard_size, save_original_format=not self.fused_experts
        )
        if self.old_rope_keys:
            edit_json(folder / "config.json", _use_old_rope_keys)
        return folder

    def _build(self):
        text = deepcopy(FAMILIES[self.family] | self.config)
        if not self.nested:
            suffix = "_text" if self.family.startswith(("qwen3_5", "qwen4")) else ""
            config = AutoConfig.for_model(self.family + suffix, **text)
            return AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        config = AutoConfig.for_model(
            self.family,
            text_config=text,
            vision_config=_VISION | {"out_hidden_size": text["hidden_size"]},
            tie_word_embeddings=text.get("tie_word_embeddings", False),
        )
        return AutoModelForImageTextToText.from_config(config, dtype=self.dtype)

    def _randomise(self, model):
        """The default initialisation leaves norms and biases neutral, which hides mistakes."""
        generator = torch.Generator().manual_seed(self.seed)
        offset = 1 if "linear_num_key_heads" in FAMILIES[self.family] else 0  # of norms
        for name, parameter in model.named_parameters():
            values = torch.randn(parameter.shape, generator=generator)
            unit_gain = parameter.shape[-1] ** -0.5
            if name.endswith("A_log"):  # so that some heads remember
                values = torch.rand(parameter.shape, generator=generator) * 5 - 4
            elif name.endswith("model.norm.weight") and model.config.tie_word_embeddings:
                values = (1 + 0.3 * values) * unit_gain / _EMBEDDING_SCALE - offset
            elif name.endswith("norm.weight") or ".ple.norm_" in name:
                values = 1 + 0.3 * values - (0 if "linear_attn" in name else offset)
            elif name.endswith("bias"):
                values *= 0.3
            elif name.endswith(("embed_tokens.weight", "ngram_embedding.weight")):
                values *= _EMBEDDING_SCALE
            elif name.endswith("mlp.gate.weight"):
                values *= unit_gain * _ROUTER_SCALE
            elif name.endswith(("mix_weight_down.weight", "inject_weight.weight")):
                values *= unit_gain * 2  # their results are divided by the count of streams
            else:
                values *= unit_gain
            values *= next((gain for end, gain in self.gains.items() if name.endswith(end)), 1)
            dtype = torch.float32 if name.endswith(self.f32_tensors) else self.dtype
            parameter.data = values.to(dtype)


def _use_old_rope_keys(config):
    scaling = config.pop("rope_parameters")
    for key in scaling.keys() & {"rope_theta", "partial_rotary_factor"}:
        config[key] = scaling.pop(key)
    scaling["type"] = scaling.pop("rope_type")
    config["rope_scaling"] = None if scaling["type"] == "default" else scaling


def edit_json(path, edit):
    """Rewrites a JSON file after `edit` has changed its contents in place."""
    contents = json.loads(path.read_text())
    edit(contents)
    path.write_text(json.dumps(contents))


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def stable_topk(scores, count, dim):
    """For the indexer, whose ties transformers leaves open. The lower block wins."""
    order = scores.sort(dim=dim, descending=True, stable=True).indices
    return SimpleNamespace(indices=order.narrow(dim, 0, count))


def reference_logprobs(folder, tokens, dtype, context=nullcontext):
    """What transformers, computing in `dtype`, gives each token after the first.

    The model runs within `context(model)`.
    """
    nested = hasattr(AutoConfig.from_pretrained(folder), "text_config")
    loader = AutoModelForImageTextToText if nested else AutoModelForCausalLM
    # The default implementation of experts cannot take odd widths.
    model = loader.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    ids = torch.tensor(tokens)
    with torch.inference_mode(), patch.object(torch.Tensor, "topk", stable_topk), context(model):
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
