"""Checkpoints as users really have them: damaged ones, and harmless variations."""

import json
import shutil

import pytest
import torch
from random_models import RandomModel, edit_json, random_tokens
from safetensors.torch import load, save

TOKENS = random_tokens(12)
WEIGHTS = "model.safetensors"
EMBEDDING = "model.embed_tokens.weight"
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = RandomModel("qwen3_next", {"tie_word_embeddings": True})
    return model.save(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def logprobs(run_score):
    def score(folder):
        result = run_score(folder, TOKENS, "--device", "cpu")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["logprobs"]

    return score


def set_config(**keys):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(keys))


def edit_bytes(name, edit):
    return lambda folder: (folder / name).write_bytes(edit((folder / name).read_bytes()))


def edit_tensors(edit):
    return edit_bytes(WEIGHTS, lambda data: save(edit(load(data))))


def add_tensor(name, make):
    return edit_tensors(lambda tensors: tensors | {name: make(tensors)})


def rename_tensors(old, new):
    return edit_tensors(lambda tensors: {k.replace(old, new, 1): v for k, v in tensors.items()})


def lose_a_shard(folder):
    (folder / WEIGHTS).rename(folder / "first.safetensors")
    index = {"weight_map": {NORM: "first.safetensors", "other": "second.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"

DAMAGE = {
    "no_config": (lambda folder: (folder / "config.json").unlink(), "config.json"),
    "cut_config": (edit_bytes("config.json", lambda data: data[:200]), "config.json is cut off"),
    "architecture": (set_config(model_type="gpt2"), 'architecture "gpt2"'),
    "quantised": (set_config(quantization_config={"quant_method": "hqq"}), "hqq"),
    "absurd_size": (set_config(hidden_size=2**30), "hidden_size"),
    "other_size": (set_config(moe_intermediate_size=40), "where the config implies [8, 80, 64]"),
    "fewer_layers": (set_config(num_hidden_layers=4, layer_types=None), "model.layers.4."),
    "more_layers": (set_config(num_hidden_layers=6, layer_types=None), "model.layers.5."),
    "untied": (set_config(tie_word_embeddings=False), 'lack tensor "lm_head.weight"'),
    "no_weights": (lambda folder: (folder / WEIGHTS).unlink(), "has no model.safetensors"),
    "only_bin": (lambda folder: (folder / WEIGHTS).rename(folder / "pytorch_model.bin"), ".bin"),
    "cut_weights": (edit_bytes(WEIGHTS, lambda data: data[:-1]), "safetensors is cut off"),
    "lfs_pointer": (edit_bytes(WEIGHTS, lambda _: LFS_POINTER), "git lfs pull"),
    "lost_shard": (lose_a_shard, "second.safetensors is missing"),
    "needed_int8": (add_tensor(NORM, lambda tensors: tensors[NORM].to(torch.int8)), '"I8"'),
    "stray_tensor": (add_tensor("model.two\nlines", lambda _: torch.ones(1)), r"two\nlines"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_gets_one_line(run_score, folder, case):
    damage, cause = DAMAGE[case]
    damage(folder)
    result = run_score(folder, TOKENS, "--device", "cpu")
    assert result.returncode > 0
    assert result.stdout == ""
    [line] = result.stderr.splitlines()
    assert cause in line


VARIATIONS = {
    "notepad": edit_bytes("config.json", lambda d: b"\xef\xbb\xbf" + d.replace(b"\n", b"\r\n")),
    "float_size": set_config(hidden_size=64.0),
    "repeated_head": add_tensor("lm_head.weight", lambda tensors: tensors[EMBEDDING].clone()),
    "head_alone": rename_tensors(EMBEDDING, "lm_head.weight"),
    "no_prefix": rename_tensors("model.", ""),
    "nested_thrice": rename_tensors("model.", "model." + 3 * "language_model."),
    "as_vllm_names": rename_tensors("model.", "language_model.model."),
    "nested_head": rename_tensors(EMBEDDING, "language_model.lm_head.weight"),
    "nested_vision": add_tensor("model.language_model.visual.norm.bias", lambda _: torch.ones(8)),
    "mtp_of_any_dtype": add_tensor("mtp.fc.weight", lambda _: torch.ones(3, dtype=torch.int8)),
    "inv_freq": add_tensor("model.layers.3.self_attn.rotary_emb.inv_freq", lambda _: torch.ones(8)),
}


@pytest.mark.parametrize("case", VARIATIONS)
def test_variation_changes_nothing(logprobs, original, folder, case):
    VARIATIONS[case](folder)
    assert logprobs(folder) == logprobs(original)


def test_a_head_trained_apart_overrules_tying(logprobs, original, folder):
    add_tensor("lm_head.weight", lambda tensors: tensors[EMBEDDING].flip(0))(folder)
    said_to_be_tied = logprobs(folder)
    set_config(tie_word_embeddings=False)(folder)
    assert said_to_be_tied == logprobs(folder) != logprobs(original)
