"""From a config alone, Strait and transformers must arrive at the same weights."""

import json
import math
import subprocess

import pytest
import torch
from random_models import FAMILIES
from transformers import AutoConfig, AutoModelForCausalLM


def check_parameter_count(bin_dir, path):
    command = [bin_dir / "strait", "inspect", path, "--json", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    counted = sum(
        math.prod(value["shape"])
        for value in json.loads(result.stdout)["values"]
        if value["kind"] == "weight" and value["name"] != "rotary_frequencies"
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path).get_text_config())
    assert counted == model.num_parameters()


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_have_the_defaults_of_transformers(bin_dir, tmp_path, family):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model_type": family}))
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
    ],
)
def test_published_config(bin_dir, shared_dir, name):
    check_parameter_count(bin_dir, shared_dir / "configs" / f"{name}.json")
