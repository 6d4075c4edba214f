import math
import re
import shutil

import pytest

EXACT = ["--dtype", "float32"]


def test_a_long_file_is_scored_in_windows(strait, hybrid, tmp_path):
    def score(text):
        (tmp_path / "text").write_bytes(text.encode())
        return strait.json("score", hybrid, "--file", tmp_path / "text", *window)

    window = ["--max-model-len", 100, *EXACT]
    text = "".join(f"line {i}\n" for i in range(40))
    whole = score(text)
    assert len(whole["logprobs"]) == len(text) - 1
    assert whole["logprobs"][99:198] == pytest.approx(score(text[99:199])["logprobs"], abs=1e-4)
    mean = sum(whole["logprobs"]) / (len(text) - 1)
    assert whole["perplexity"] == pytest.approx(math.exp(-mean))
    assert score("\ufeff" + text.replace("\n", "\r\n")) == whole
    line = strait.out("score", hybrid, "--file", "-", *window, stdin=text)
    assert line.startswith(f"perplexity {whole['perplexity']:.4f}")


def test_token_ids_need_no_tokenizer(strait, hybrid_copy):
    (hybrid_copy / "tokenizer.json").unlink()
    scores = strait.json("score", hybrid_copy, "--token-ids", "1,010,3")
    assert len(scores["logprobs"]) == 2
    assert scores == strait.json("score", "--token-ids", "1,10,3", hybrid_copy)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "nothing to score"),
        (["--token-ids", "1"], "two tokens"),
        (["--token-ids", "1,320"], "vocabulary"),
        (["--token-ids", "1,x"], "'x'"),
        (["--token-ids", "1,2,3", "--max-model-len", "2"], "too long"),
        (["--file", "absent.txt"], "absent.txt"),
        (["--file", "."], "directory"),
    ],
)
def test_bad_input_to_score(strait, hybrid, options, cause):
    assert cause in strait.error("score", hybrid, *options)


@pytest.fixture
def lone_config(hybrid, tmp_path):
    return shutil.copy(hybrid / "config.json", tmp_path / "any name.txt")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_ledger_of_a_mixed_step(strait, lone_config, device):
    step = ["--tokens", 600, "--decode-rows", 3, "--context", 200]
    report = strait.json("inspect", lone_config, "--device", device, *step)
    values = {value["name"]: value for value in report["values"]}
    gate = values["layers.0.gdn.z"]
    assert (gate["dtype"], gate["shape"], gate["kind"]) == ("bf16", [603, 144], "activation")
    assert gate["bytes_written"] == 603 * 144 * 2 and gate["kernel"]
    assert all(value["reason"] for value in values.values() if value["dtype"] == "f32")
    memory = report["memory"]
    assert memory["total"] == memory["weights"] + memory["cache"] + memory["arena"]


def test_the_table_folds_layers(strait, lone_config):
    table = strait.out("inspect", lone_config)
    assert re.findall(r"^gdn\.z +(\d+) ", table, re.MULTILINE) == ["3"]
    assert "layers." not in table


def test_inspect_fits_a_real_model_to_a_card_that_is_not_here(strait, shared_dir):
    def inspect(name, gib):
        config = shared_dir / "configs" / f"{name}.json"
        return strait.json("inspect", config, "--device", "cuda", "--memory", gib)

    assert inspect("Qwen3.6-35B-A3B", 140)["limits"]["context"] == 262144
    tight = inspect("Qwen3.6-35B-A3B", 76)
    assert tight["fits"] and tight["limits"]["context"] < 262144
    assert tight["memory"]["total"] <= tight["memory"]["usable"]
    assert inspect("Qwen3.8-2.4T-A95B", 140)["fits"] is False


def test_inspect_refuses_a_step_past_the_context(strait, lone_config):
    assert "context of 1024" in strait.error("inspect", lone_config, "--context", 1024)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--no-speculative"], "needs speculation"),
        (["--speculative-config", '{"num_speculative_tokens": 2}'], "up to 2"),
        (["--tokens", "4"], "no --tokens from 2 to 8"),
    ],
)
def test_inspect_says_why_it_has_no_round(strait, lone_config, options, cause):
    assert cause in strait.error("inspect", lone_config, "--drafts", "3", *options)


BENCH = ["--load-format", "dummy", "--output-len", 8, "--repeats", 1, "--threads", 1]


def test_bench_profiles_one_case(strait, lone_config):
    case = ["--input-len", 40, "--concurrency", 2]
    report = strait.json("bench", lone_config, *BENCH, *case, "--profile")
    assert report["prefill_tokens_per_s"] > 0 and report["decode_tokens_per_s"] > 0
    assert report["decode_batch"] == 2 and report["peak_memory_bytes"] > 0
    assert report["decode_bandwidth_share"] == pytest.approx(
        report["decode_gb_per_s"] / report["ceiling_gb_per_s"]
    )
    assert report["prefill_experts"]["rows"] == 80
    assert 3 <= report["decode_experts"]["touched"] <= 6
    assert report["decode_experts"]["evenly_routed"] == pytest.approx(8 * (1 - (5 / 8) ** 2))
    for kernels in report["prefill_profile"], report["decode_profile"]:
        assert sum(kernel["time_share"] for kernel in kernels) == pytest.approx(1)
        assert {kernel["calls"] for kernel in kernels} >= {1, 3, 4}


def test_bench_runs_lists_on_one_load(strait, lone_config):
    cases = ["--input-len", "5,70", "--concurrency", "1,3"]
    report = strait.json("bench", lone_config, *BENCH, *cases)
    shapes = [(case["input_len"], case["decode_batch"]) for case in report["cases"]]
    assert shapes == [(5, 1), (5, 3), (70, 1), (70, 3)]
    assert "too long" in strait.error("bench", lone_config, *BENCH, "--input-len", 1020)
