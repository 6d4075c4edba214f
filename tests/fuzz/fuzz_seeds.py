"""Valid inputs for each fuzz target, made by what the other tests make theirs with."""

import json
import struct

import gguf
import numpy as np
import quantised_writers as writers
import torch
from agent_support import MESSAGES, RESPONSES
from gguf_blocks import QUANTISED, random_blocks
from gguf_files import Gguf, convert, tokenizer_keys
from quantised_models import RELEASES
from random_models import RandomModel
from safetensors.torch import save
from served_hybrid import own_template, save_served_hybrid
from test_agent_apis import full_request
from test_jinja import EXPRESSIONS, STATEMENTS, VARIABLES
from test_openai_refusals import CHAT_FIELDS, HELLO, VALID_REQUESTS
from text_support import FAMILIES, FRAGMENTS, SPECIAL, TAGS, train_tokenizer, xml_call
from tokenizers import Tokenizer


def parts(*values):
    def encoded(value):
        if isinstance(value, bytes):
            return value
        return (value if isinstance(value, str) else json.dumps(value)).encode()

    return b"\0".join(map(encoded, values))


def module(name, write, *shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return {f"{name}.{part}": tensor.contiguous() for part, tensor in write(weight)[0].items()}


def safetensors_seeds(_):
    floats = {"a": torch.ones(2, 3), "b": torch.ones(4).bfloat16(), "c": torch.ones(()).half()}
    yield save(floats, {"format": "pt"})
    yield save({"empty": torch.ones(0, 2)} | module("m", writers.nvfp4, 2, 32))


def quantised_seeds(_):
    names = ["mlp.down_proj", "self_attn.o_proj", "mlp.experts.0.up_proj"]
    seen = set()
    for release in RELEASES.values():
        for name in (f"model.layers.1.{name}" for name in names):
            write = release.writer(name)
            if not (write and release.config) or (write, str(release.config)) in seen:
                continue
            seen.add((write, str(release.config)))
            file = save(module(name, write, 8, 256))
            end = 8 + struct.unpack_from("<Q", file)[0]
            config = {"model_type": "qwen3_5_moe", "quantization_config": release.config}
            yield parts(config, file[8:end], file[end:])


def small_tokenizer(family):
    """The family's pipeline around a few tokens."""
    description = json.loads(train_tokenizer(family).to_str())
    tokens = ["a", "b", "Ġ", "Ã", "©", "ab", "abab", "Ã©", "ĠÃ©"]
    description["model"]["vocab"] = {token: index for index, token in enumerate(tokens)}
    description["model"]["merges"] = [["a", "b"], ["ab", "ab"], ["Ã", "©"], ["Ġ", "Ã©"]]
    description["added_tokens"] = description["added_tokens"][-5:]
    if family == "llama3":
        description["post_processor"]["processors"][1]["special_tokens"]["<|bos|>"]["ids"] = [0]
    return Tokenizer.from_str(json.dumps(description))


def tokenizer_seeds(_):
    config = {
        "added_tokens_decoder": {"30": {"content": "<e>", "special": True}},
        "eos_token": {"content": "<e>"},
        "chat_template": [{"name": "default", "template": "{{ 1 }}"}],
    }
    for family in FAMILIES:
        yield parts(small_tokenizer(family).to_str(), config, "ababab é<think>>brownfox<e>")


def gguf_seeds(folder):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 8}
    hybrid = sizes | {"layer_types": ["linear_attention", "full_attention"]}
    few = {"num_experts": 3}
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}
    models = {
        "llama": sizes | {"rope_parameters": yarn | {"original_max_position_embeddings": 512}},
        "qwen3_5": hybrid,
        "qwen3_next": hybrid | few,
        "qwen4_exp": hybrid | few | {"ple_layer_ids": [1], "ple_embed_dim": 16},
    }
    types = {"gate_exps": "Q4_0", "up_exps": "Q8_0", "attn_v": "IQ4_NL", "": "F16"}
    files = [
        convert(RandomModel(family, config).save(folder / family), types)
        for family, config in models.items()
    ]
    vocabulary = tokenizer_keys(small_tokenizer("qwen2"), "qwen2", vocabulary=16) | {
        "general.architecture": "llama",
        "general.sampling.temp": 0.5,
        "tokenizer.ggml.eos_token_id": 9,
        "tokenizer.ggml.add_eos_token": True,
        "tokenizer.chat_template": "{{ 1 }}",
    }
    files.append(Gguf(vocabulary, {"a": (np.zeros(1, np.float32), "F32")}))
    for kind in QUANTISED:
        blocks = random_blocks(np.random.default_rng(0), kind, (2, 256))
        files.append(Gguf({"general.architecture": "llama"}, {"blocks.0": (blocks, kind)}))
    for file in files:
        path = file.write(folder / "whole.gguf")
        yield path.read_bytes()[: gguf.GGUFReader(path).data_offset]


def text_seeds(_):
    pieces = [*FRAGMENTS, *SPECIAL, *TAGS]
    return [parts("".join(pieces[first::8])) for first in range(8)]


def jinja_seeds(_):
    for source in ["{{ " + line + " }}" for line in EXPRESSIONS] + STATEMENTS:
        yield parts(source, {name: value for name, value in VARIABLES.items() if name in source})
    call = {"function": {"name": "f", "arguments": {"a": [1]}}}
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]
    yield parts(own_template(), {"messages": turns, "tools": CHAT_FIELDS["tools"]})


SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "pattern": "^[a-c]{1,9}$"},
        "b": {"anyOf": [{"type": "integer", "minimum": 1}, {"enum": ["x", None]}]},
        "c": {"$ref": "#/$defs/list"},
        "d": {"allOf": [{"type": ["number", "string"], "maxLength": 4}], "nullable": True},
    },
    "required": ["a"],
    "additionalProperties": {"type": "boolean"},
    "$defs": {"list": {"type": "array", "items": {"const": {"k": 1}}, "maxItems": 2}},
}
REPLIES = [
    "<think>\nHm é</think>\n\nWell.\n"
    + xml_call("f", a="x\n", b="-12", c="[{'k': True}]", e="None"),
    xml_call("f", c='["\\u00e9\\ud83d\\ude00", 1.5e3, {"a": null}, "' + "x" * 260 + '"]', d="0.5"),
    '<tool_call>\n{"name": "f", "arguments": {"a": "\\n", "b": [1, false]}}\n</tool_call> and',
    '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}</tool_call>',
]


def calls_seeds(_):
    return [parts(schema, reply) for schema in [SCHEMA, {"type": "object"}] for reply in REPLIES]


def requests_seeds(_):
    chat = "/v1/chat/completions"
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
    requests = [
        *VALID_REQUESTS,
        *((api.path, full_request(api)) for api in (MESSAGES, RESPONSES)),
        (MESSAGES.path + "/count_tokens", full_request(MESSAGES)),
        (chat, HELLO | {"tools": tools}),
        (chat, HELLO | {"guided_json": SCHEMA}),
        (chat, HELLO | {"guided_grammar": 'root ::= ("a" | [^b-d]{2,3}) root? # end'}),
    ]
    for path, body in requests:
        yield parts(path, body, REPLIES[0])
        longer = {key: 500 for key in body if key.startswith("max_")}
        yield parts(path, body | longer | {"stream": True}, "a</think>b" + xml_call("f", a="b"))


SEEDS = {
    "safetensors": safetensors_seeds,
    "quantised": quantised_seeds,
    "gguf": gguf_seeds,
    "tokenizer": tokenizer_seeds,
    "text": text_seeds,
    "jinja": jinja_seeds,
    "calls": calls_seeds,
    "requests": requests_seeds,
}


def save_fixtures(folder):
    """What the targets expect in their current folder."""
    save_served_hybrid(folder / "model")
    for family in FAMILIES:
        (folder / "tokenizers" / family).mkdir(parents=True)
        train_tokenizer(family).save(str(folder / "tokenizers" / family / "tokenizer.json"))
