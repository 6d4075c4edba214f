"""From a config alone, Strait and transformers must arrive at the same weights."""

import json
import math
import subprocess

import pytest
import torch
from random_models import FAMILIES
from transformers import AutoConfig, AutoModelForCausalLM

WITHOUT_DEFAULTS = {
    "model_type": "qwen4_exp_text",
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1, 3],
    "eos_token_id": 0,
}


def check_parameter_count(bin_dir, path):
    command = [bin_dir / "strait", "inspect", path, "--json", "--device", "cpu"]
    command += ["--no-speculative"]  # transformers has no draft head
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    counted = sum(
        math.prod(value["shape"])
        for value in json.loads(result.stdout)["values"]
        if value["kind"] in ("weight", "mapped") and value["name"] != "rotary_frequencies"
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path).get_text_config())
    assert counted == model.num_parameters()


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_have_the_defaults_of_transformers(bin_dir, tmp_path, family):
    path = tmp_path / "config.json"
    keys = WITHOUT_DEFAULTS if family == "qwen4_exp" else {}
    path.write_text(json.dumps({"model_type": family} | keys))
    check_parameter_count(bin_dir, path)


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3-0.6B",
        "Qwen3-30B-A3B",
        "Qwen3-Next-80B-A3B",
        "Qwen3.5-0.8B",
        "Qwen3.6-27B",
        "Qwen3.6-35B-A3B",
        "Qwen3.8-2.4T-A95B",
        "Qwen3.8-Flash-Next",
    ],
)
def test_published_config(bin_dir, shared_dir, name):
    check_parameter_count(bin_dir, shared_dir / "configs" / f"{name}.json")
