import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families
from raw_http import COMPLETIONS, ENDLESS

NAME = 'a "name"\\'
GAUGES = "num_requests_running num_requests_waiting kv_cache_usage_perc cache_config_info"
COUNTERS = """prompt_tokens generation_tokens request_success num_preemptions prefix_cache_queries
    prefix_cache_hits spec_decode_num_drafts spec_decode_num_draft_tokens
    spec_decode_num_accepted_tokens spec_decode_num_accepted_tokens_per_pos"""
TIMES = """time_to_first_token inter_token_latency request_time_per_output_token e2e_request_latency
    request_queue_time request_prefill_time request_decode_time"""
LENGTHS = "request_prompt_tokens request_generation_tokens"


@pytest.fixture
def server(start_server):
    return start_server("--served-model-name", NAME, "alias", "--max-model-len", 2000)


def test_every_metric_is_there_from_the_start(server):
    families = {f.name: f for f in text_string_to_metric_families(server.get("/metrics").text)}
    assert {name.removeprefix("vllm:"): family.type for name, family in families.items()} == (
        dict.fromkeys(GAUGES.split(), "gauge")
        | dict.fromkeys(COUNTERS.split(), "counter")
        | {name + "_seconds": "histogram" for name in TIMES.split()}
        | dict.fromkeys(LENGTHS.split(), "histogram")
    )
    for family in families.values():
        assert {sample.labels["model_name"] for sample in family.samples} == {NAME}

    def bounds(name):
        return [float(s.labels["le"]) for s in families[name].samples if "le" in s.labels][:-1]

    assert bounds("vllm:request_prompt_tokens") == [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000]
    assert bounds("vllm:time_to_first_token_seconds")[::7] == [0.001, 0.1, 7.5, 2560]
    assert families["vllm:cache_config_info"].samples[0].labels["block_size"] == "64"


def test_metrics_and_the_log_count_what_was_served(server):
    body = {"prompt": "x" * 300, "max_tokens": 5, "ignore_eos": True}
    server.post(COMPLETIONS, body)
    usage = server.post(COMPLETIONS, body | {"prompt": "x" * 400}).json()["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    server.post(COMPLETIONS, {"prompt": "y", "logit_bias": {"65": 100}, "stop": "A"})

    now = server.idle()
    assert now["prompt_tokens_total"] == now["prefix_cache_queries_total"] == 701
    assert now["request_prompt_tokens_sum"] == 701
    assert now["prefix_cache_hits_total"] == cached > 0
    assert now["generation_tokens_total"] >= now["request_generation_tokens_sum"] == 11
    assert (now["request_success_total", "length"], now["request_success_total", "stop"]) == (2, 1)
    counts = {name: now[name + "_seconds_count"] for name in TIMES.split()}
    assert counts == dict.fromkeys(TIMES.split(), 3) | {
        "inter_token_latency": 8,
        "request_time_per_output_token": 2,
    }
    parts = [now[f"request_{part}_time_seconds_sum"] for part in ["queue", "prefill", "decode"]]
    assert parts[1] > 0 and sum(parts) <= now["e2e_request_latency_seconds_sum"]

    lines = re.findall("POST .*", server.log())
    assert len(lines) == 3 and "GET" not in server.log()
    assert f"{COMPLETIONS} 200 prompt=400 cached={cached} reply=5 finish=length" in lines[1]


def test_gauges_follow_a_request(hybrid_server):
    with hybrid_server.open(COMPLETIONS, ENDLESS):
        now = hybrid_server.until(lambda now: now["num_requests_running"] == 1)
        assert 0 < now["kv_cache_usage_perc"] <= 1
    assert hybrid_server.idle()["kv_cache_usage_perc"] == 0


def test_the_version_is_the_programs(hybrid_server, bin_dir):
    printed = subprocess.check_output([bin_dir / "strait", "--version"], text=True)
    assert hybrid_server.get("/version").json() == {"version": printed.split()[1]}
