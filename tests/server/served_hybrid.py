"""The random hybrid that the servers under test load. It is made without torch, for speed."""

import json
from pathlib import Path

import numpy as np
from byte_tokenizer import END_OF_TEXT, save_byte_tokenizer
from safetensors.numpy import save_file

CONTEXT = 131072
VOCABULARY = 288  # the tokenizer has fewer ids; the rest is padding
HIDDEN, WIDTH, HEAD = 32, 48, 32
LAYERS = ["linear_attention", "full_attention", "linear_attention"]

CONFIG = {
    "model_type": "qwen3_5_text",
    "dtype": "float32",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": len(LAYERS),
    "layer_types": LAYERS,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": HEAD,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "max_position_embeddings": CONTEXT,
    "eos_token_id": END_OF_TEXT,
    "tie_word_embeddings": False,
}

LAYER_SHAPES = {
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (WIDTH, HIDDEN),
    "mlp.up_proj": (WIDTH, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDTH),
}
MIXER_SHAPES = {
    "full_attention": {
        "self_attn.q_proj": (2 * HEAD, HIDDEN),
        "self_attn.k_proj": (HEAD, HIDDEN),
        "self_attn.v_proj": (HEAD, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEAD),
        "self_attn.q_norm": (HEAD,),
        "self_attn.k_norm": (HEAD,),
    },
    "linear_attention": {
        "linear_attn.in_proj_qkv": (64, HIDDEN),
        "linear_attn.in_proj_z": (32, HIDDEN),
        "linear_attn.in_proj_b": (2, HIDDEN),
        "linear_attn.in_proj_a": (2, HIDDEN),
        "linear_attn.conv1d": (64, 1, 4),
        "linear_attn.out_proj": (HIDDEN, 32),
    },
}


def random_tensors():
    generator = np.random.default_rng(0)

    def normal(*shape):
        return generator.normal(size=shape, scale=shape[-1] ** -0.5)

    tensors = {
        "model.embed_tokens.weight": generator.normal(size=(VOCABULARY, HIDDEN)),
        "model.norm.weight": normal(HIDDEN),
        "lm_head.weight": 2 * normal(VOCABULARY, HIDDEN),
    }
    for index, kind in enumerate(LAYERS):
        layer = f"model.layers.{index}."
        for name, shape in (LAYER_SHAPES | MIXER_SHAPES[kind]).items():
            tensors[f"{layer}{name}.weight"] = normal(*shape)
        if kind == "linear_attention":
            # One head remembers for hundreds of tokens, so that a wrong state changes the reply.
            tensors[layer + "linear_attn.A_log"] = np.array([-6.0, -1.0])
            tensors[layer + "linear_attn.dt_bias"] = normal(2)
            tensors[layer + "linear_attn.norm.weight"] = 1 + normal(16)
    head: dict = {"fc": (HIDDEN, 2 * HIDDEN)}
    head |= dict.fromkeys(["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], (HIDDEN,))
    for name, shape in (LAYER_SHAPES | MIXER_SHAPES["full_attention"]).items():
        head["layers.0." + name] = shape
    tensors |= {f"mtp.{name}.weight": normal(*shape) for name, shape in head.items()}
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def own_template(json_calls=False):
    source = Path(__file__).with_name("chat_template.jinja").read_text()
    return "{%- set json_calls = true %}\n" + source if json_calls else source


def save_served_hybrid(folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(random_tensors(), folder / "model.safetensors")
    save_byte_tokenizer(
        folder,
        special=["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
        added=["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"],
    )
    (folder / "chat_template.jinja").write_text(own_template())
    return folder
