import json
import shlex
import shutil
import subprocess

import pytest
from mock_hub import REPO, MockHub
from raw_http import COMPLETIONS, SHORT, failed_start

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 131072}

# The flags of vLLM's recipes for Qwen, on one GPU, and a notice that each line must give.
LAUNCH_LINES = {
    "--tensor-parallel-size 1 --language-model-only --reasoning-parser qwen3 "
    "--enable-prefix-caching --enable-auto-tool-choice --tool-call-parser qwen3_coder": (
        "--enable-auto-tool-choice"
    ),
    "-dp 1 --enable-expert-parallel --mm-encoder-tp-mode data --mm-processor-cache-type shm "
    "--attention-backend FLASH_ATTN": "does not serve images",
    "--tokenizer-mode auto --gpu-memory-utilization 0.8 --no-enable-chunked-prefill "
    """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""": (
        "up to 2 by the MTP head"
    ),
    "--trust_remote_code --enforce-eager --async-scheduling --mamba-cache-mode=align -O3 "
    "--prefix-match-unit 16 --max-cudagraph-capture-size 256 -cc.cudagraph_mode=PIECEWISE "
    "--moe-backend triton --load-format fastsafetensors --limit-mm-per-prompt.image 0": (
        "--trust-remote-code --enforce-eager"
    ),
    "-tp=1 --tensor-parallel 1 --dtype half --kv-cache-dtype fp8_e4m3 --max-num-batched-tokens 2K "
    """--limit-mm-per-prompt '{"image": 0, "video": {"count": 0}}' -q None""": "runs as bfloat16",
    "--disable-access-log-for-endpoints /health,/metrics --enable-mfu-metrics": "one log",
    "--tool-call-parser hermes --limit-mm-per-prompt image=0,video=0": "another form of call",
}


def describe_models(server):
    return server.get("/v1/models", headers={"x-api-key": "0123"}).json()["data"]


@pytest.mark.parametrize("line", LAUNCH_LINES, ids=range(len(LAUNCH_LINES)))
def test_a_launch_line_of_vllm_works(start_server, line):
    server = start_server(*shlex.split(line))
    assert server.post(COMPLETIONS, SHORT).status_code == 200
    assert LAUNCH_LINES[line] in server.log()
    assert "--reasoning-parser" not in server.log() and "qwen3_coder" not in server.log()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--tensor-parallel-size 8", "one GPU"),
        ("-dp 8", "one GPU"),
        ("-pp 2", "one GPU"),
        ("--nnodes 2 --node-rank 0", "one GPU"),
        ("--enable-lora --lora-modules a=b c=d", "LoRA"),
        ("--ssl-certfile cert.pem", "TLS"),
        ("""--limit-mm-per-prompt '{"image": 2, "video": 0}'""", "images"),
        ("--limit-mm-per-prompt.video 1", "images"),
        ("--limit-mm-per-prompt image=10", "images"),
        ("--allowed-local-media-path /data", "images"),
        ("--allowed-media-domains a.example b.example", "images"),
        ("--no-language-model-only", "images"),
        ("--tool-call-parser mistral", "qwen3_coder"),
        ("--reasoning-parser granite", "think tags"),
        ("--quantization bitsandbytes", "use fp8"),
        ("--quantization awq_marlin", "not quantised"),
        ("--kv-cache-dtype nvfp4", "--kv-cache-dtype"),
        ("--tokenizer other/model", "model's folder"),
        ("--runner pooling", "only generates"),
        ("--max-model-len 1.5K", "whole number"),
        ("--max-model-len 200k", "200000 is more than"),
        ("--hf-overrides '[1]'", "JSON object"),
        ("--hf-overrides.rope_scaling.rope_type odd", "with --hf-overrides"),
        ("""--speculative-config {"method": "mtp"}""", "needs quotes"),
        ("--port", "needs a value"),
        ("--max 1", "could be"),
        ("--colour", "not a flag"),
        ("--config /absent.yaml", "cannot read"),
    ],
)
def test_what_cannot_be_done_is_refused(bin_dir, hybrid_model, line, cause):
    code, message = failed_start(bin_dir, hybrid_model, *shlex.split(line))
    assert code in (1, 2) and cause in message


@pytest.mark.parametrize("words", [["--model", "/m"], ["--model=/m"], ["--enforce-eager", "/m"]])
def test_the_model_may_stand_anywhere(bin_dir, words):
    assert "no file or folder '/m'" in failed_start(bin_dir, *words)[1]


def test_help_lists_the_flags(bin_dir):
    assert "serve" in subprocess.check_output([bin_dir / "strait", "--help"], text=True)
    assert "--api-key" in subprocess.check_output([bin_dir / "strait", "serve", "-h"], text=True)


@pytest.mark.parametrize(
    ("text", "context"),
    [("32k", 32000), ("32K", 32768), ("25.6k", 25600), ("auto", 131072), ("-1", 131072)],
)
def test_lengths_are_read_as_vllm_reads_them(bin_dir, hybrid_model, text, context):
    command = [bin_dir / "strait", "inspect", hybrid_model, "--json", "--max-model-len", text]
    assert json.loads(subprocess.check_output(command))["limits"]["context"] == context


def test_a_config_file_as_windows_saves_it(start_server, tmp_path):
    lines = [
        "\ufeffmodel: overruled",
        "served_model_name: [one, two]  # both",
        "max-model-len: 1k",
        "api-key: 0123",
        "enable-prefix-caching: false",
        "disable-log-requests: true",
        "trust-remote-code: True",
        "chat-template:",
        "override-generation-config:",
        "  temperature: 0.25",
    ]
    config = tmp_path / "serve.yaml"
    config.write_bytes("\r\n".join(lines).encode())
    server = start_server("--max-model-len", 500, "--config", config)
    assert server.get("/v1/models").status_code == 401
    models = [(model["id"], model["max_model_len"]) for model in describe_models(server)]
    assert models == [("one", 500), ("two", 500)]
    log = server.log()
    assert "temperature 0.25" in log and "no prefix cache" in log and "GET" not in log


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 1\nhost: [", "line 2"),
        ("- port", "such as"),
        ("prot: 1", "--prot is not a flag"),
        ("api-key:", "needs a value"),
        ("hf-overrides: &loop {a: *loop}", "more than"),
    ],
)
def test_a_bad_config_file_names_its_fault(bin_dir, hybrid_model, tmp_path, text, cause):
    config = tmp_path / "serve.yaml"
    config.write_text(text)
    code, message = failed_start(bin_dir, hybrid_model, "--config", config)
    assert code == 2 and cause in message and config.name in message


def test_flags_about_replies_reach_them(start_server):
    flags = ["--chat-template", "{{ word }} {{ messages[0].content }}", "--seed", 7]
    flags += ["--default-chat-template-kwargs.word", "hello", "--generation-config", "vllm"]
    first, second = start_server(*flags), start_server(*flags)
    chat = {"messages": [{"role": "user", "content": "you"}]}
    assert first.decode(first.post("/tokenize", chat).json()["tokens"]) == "hello you"
    body = SHORT | {"max_tokens": 20}
    assert (
        len({s.post(COMPLETIONS, body).json()["choices"][0]["text"] for s in [first, second]}) == 1
    )


def test_dummy_weights_take_only_the_tokenizer_from_the_hub(start_server, hybrid_model, tmp_path):
    hub = MockHub({file.name: file.read_bytes() for file in hybrid_model.iterdir()})
    try:
        flags = ["--load-format", "dummy", "--download-dir", tmp_path]
        server = start_server(*flags, model=REPO, env={"HF_ENDPOINT": hub.hub.url})
    finally:
        hub.stop()
    assert server.post(COMPLETIONS, SHORT).status_code == 200
    assert list(tmp_path.rglob("tokenizer.json")) and not list(tmp_path.rglob("*.safetensors"))


def test_yarn_by_override_lengthens_the_context(start_server):
    server = start_server("--rope-scaling", json.dumps(YARN), "--max-model-len", "500k")
    assert describe_models(server)[0]["max_model_len"] == 500_000


@pytest.mark.parametrize("nested", [False, True])
def test_each_spelling_of_an_override_equals_an_edited_config(
    run_score, hybrid_model, tmp_path, nested
):
    folder = shutil.copytree(hybrid_model, tmp_path / "model")
    original = json.loads((folder / "config.json").read_text())

    def score(rope, overrides=None):
        text = original | {"rope_parameters": {"rope_type": "default", "rope_theta": 50} | rope}
        config = {"model_type": "qwen3_5", "text_config": text} if nested else text
        (folder / "config.json").write_text(json.dumps(config))
        words = ["--hf-overrides", json.dumps(overrides)] if overrides else []
        result = run_score(folder, range(60), "--dtype", "float32", "--threads", "1", *words)
        return json.loads(result.stdout)["logprobs"]

    assert score(YARN) != score({}) != score({"rope_theta": 9})
    older = {"type": "yarn"} | {key: YARN[key] for key in YARN if key != "rope_type"}
    for overrides in [
        {"text_config": {"rope_parameters": YARN}},
        {"rope_parameters": YARN},
        {"rope_scaling": older},
    ]:
        assert score({}, overrides) == score(YARN)
    assert score({}, {"rope_theta": 9}) == score({"rope_theta": 9})
    assert score(YARN, {"rope_scaling": None}) == score({})
