"""MTP heads for random checkpoints, and what they predict. transformers has none of its own.

The head's layer is that of a one-layer model in transformers, whose input is replaced.
"""

import json
import re
from dataclasses import replace
from unittest.mock import patch

import torch
from random_models import edit_json, stable_topk
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

_SHARED_TENSORS = re.compile("embed_tokens|lm_head")


def _one_layer(has_streams):
    keys: dict = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    return keys | {"ple_layer_ids": []} if has_streams else keys


def save_with_draft_head(model, folder):
    """`model` is a RandomModel that is not nested."""
    has_streams = model.family == "qwen4_exp"
    layer = replace(model, config=model.config | _one_layer(has_streams), seed=model.seed + 1)
    head = {
        name.replace("model.", "mtp.", 1): tensor
        for name, tensor in load_file(layer.save(folder / "layer") / "model.safetensors").items()
        if not _SHARED_TENSORS.search(name)
    }
    config = json.loads((model.save(folder) / "config.json").read_text())
    hidden = config["hidden_size"]
    shapes = {"fc_embedding": (hidden, hidden), "fc_hidden": (hidden, hidden)}
    shapes = shapes if has_streams else {"fc": (hidden, 2 * hidden)}
    norms = {
        "pre_fc_norm_embedding": hidden,
        "pre_fc_norm_hidden": hidden * config.get("hc_count", 1),
    }
    generator = torch.Generator().manual_seed(model.seed)
    for name, shape in (shapes | norms).items():
        gain = 0.3 if name in norms else hidden**-0.5
        values = torch.randn((shape,) if name in norms else shape, generator=generator) * gain
        head[f"mtp.{name}.weight"] = values.to(model.dtype)
    tensors = load_file(folder / "model.safetensors") | head
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", lambda keys: keys.update(mtp_num_hidden_layers=1))
    return folder


def narrowed(matrix):
    """In blocks of 32, whole multiples from -8 to 7 of an eighth of the largest magnitude."""
    blocks = matrix.unflatten(-1, (-1, 32))
    low, high = blocks.aminmax(dim=-1, keepdim=True)
    scales = (torch.where(high > -low, high, low) / -8).half().float()
    return (((blocks * (1 / scales) + 8.5).floor().clamp(0, 15) - 8) * scales).flatten(-2)


def _load(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


class DraftHead:
    """Of the checkpoint in `folder`, in f32."""

    def __init__(self, folder):
        tensors: dict = {}
        for file in folder.glob("*.safetensors"):
            tensors |= load_file(file)
        self.tensors = {name: tensor.float() for name, tensor in tensors.items()}
        self.has_streams = "mtp.fc_hidden.weight" in tensors
        self.trunk = _load(folder)

        alone = folder / "head"
        alone.mkdir()
        config = json.loads((folder / "config.json").read_text()) | _one_layer(self.has_streams)
        (alone / "config.json").write_text(json.dumps(config))
        own = {
            name.replace("mtp.", "model."): tensor
            for name, tensor in tensors.items()
            if name.startswith("mtp.") or _SHARED_TENSORS.search(name)
        }
        save_file(own, alone / "model.safetensors", {"format": "pt"})
        self.layer = _load(alone).model

    def _norm(self, x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + self._weight(name), 1e-6)

    def _weight(self, name):
        return self.tensors[f"mtp.{name}.weight"]

    def _join(self, states, next_tokens):
        embeddings = self.trunk.model.embed_tokens(torch.tensor(next_tokens))
        embeddings = self._norm(embeddings, "pre_fc_norm_embedding")
        states = self._norm(states, "pre_fc_norm_hidden")
        if not self.has_streams:
            return torch.cat([embeddings, states], -1) @ self._weight("fc").T
        streams = states.unflatten(-1, (-1, embeddings.shape[-1])) @ self._weight("fc_hidden").T
        return (streams + (embeddings @ self._weight("fc_embedding").T)[:, None]).flatten(-2)

    def _run(self, model, tokens):
        """The head's input, and the state to hand on: the same, or the unmixed streams."""
        layers = []
        with model.layers[-1].register_forward_hook(lambda _, __, result: layers.append(result)):
            last = model(input_ids=torch.tensor([tokens]), use_cache=False).last_hidden_state[0]
        return last, layers[0][0] if self.has_streams else last

    def inputs_of_the_lm_head(self, tokens, drafts):
        """One row for each of the drafts that follow the tokens, given those before it."""
        rows = []
        with torch.inference_mode(), patch.object(torch.Tensor, "topk", stable_topk):
            joined = self._join(self._run(self.trunk.model, tokens[:-1])[1], tokens[1:])
            for draft in drafts:
                with self.layer.layers[0].register_forward_pre_hook(
                    lambda _, inputs, x=joined: (x[None], *inputs[1:])
                ):
                    last, states = self._run(self.layer, [0] * len(joined))
                rows.append(last[-1])
                joined = torch.cat([joined, self._join(states[-1:], [draft])])
        return torch.stack(rows)
