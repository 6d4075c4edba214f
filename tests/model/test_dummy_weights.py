"""Benchmarks on dummy weights are honest only if they read as many experts as trained ones."""

import json
import subprocess

import pytest
from random_models import FAMILIES


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen4_exp"])
def test_routing_stays_even_through_a_deep_model(bin_dir, tmp_path, family):
    sizes = {"num_hidden_layers": 48, "hidden_size": 128, "vocab_size": 4096, "num_experts": 64}
    config = tmp_path / "config.json"
    config.write_text(json.dumps(FAMILIES[family] | sizes | {"model_type": family}))
    case = ["--input-len", "24", "--output-len", "2", "--concurrency", "1", "--device", "cpu"]
    command = [bin_dir / "strait", "bench", config, "--load-format", "dummy", "--json", *case]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    experts = json.loads(result.stdout)["prefill_experts"]
    assert experts["touched"] == pytest.approx(experts["evenly_routed"], rel=0.05)
