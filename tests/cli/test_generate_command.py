import json
import os
import subprocess

import pytest
from cli_support import HOSTILE, PATIENCE, SMOLLM2, Terminal
from random_models import edit_json

QUESTION = "What is the capital of France?"
HUGE = {"hidden_size": 16384, "num_experts": 512, "moe_intermediate_size": 65536}


def test_a_model_from_the_hub_answers(strait):
    assert "Paris" in strait.out("generate", SMOLLM2, "--prompt", QUESTION, "--max-tokens", 16)


def test_raw_text_is_continued_up_to_a_stop_string(strait, smollm2):
    options = ["--raw", "--max-tokens", 20, "--stop", "never", "--stop", "ix, s"]
    out = strait.out("generate", smollm2, *options, stdin="one, two, three,\n")
    assert out == " four, five, s\n"


def test_a_seed_repeats_a_reply(strait, smollm2):
    def story(seed):
        options = ["--temperature", 1, "--seed", seed, "--max-tokens", 12]
        return strait.out("generate", smollm2, "--raw", "--prompt", "Once", *options)

    assert story(1) == story(1) != story(2)


def test_a_prompt_too_long(strait, smollm2):
    assert "holds 8192" in strait.error("generate", smollm2, stdin="word " * 9000)


def test_the_models_sampling_defaults_apply(strait, hybrid_copy):
    def reply(*options):
        return strait.both("generate", hybrid_copy, "--raw", "--prompt", "a", "--seed", 1, *options)

    flags = ["--temperature", 1.5, "--top-k", 9, "--repetition-penalty", 1.2, "--max-tokens", 20]
    by_flags = reply(*flags)
    assert by_flags != reply("--max-tokens", 20)
    defaults = {"temperature": 1.5, "top_k": 9, "repetition_penalty": 1.2, "max_new_tokens": 20}
    (hybrid_copy / "generation_config.json").write_text(json.dumps(defaults | {"do_sample": True}))
    assert reply() == by_flags


def test_standard_input_as_windows_saves_it(strait, hybrid):
    options = ["generate", hybrid, "--raw", "--max-tokens", 20]
    piped = strait.out(*options, stdin="\ufeffa\r\nb\r\n")
    assert piped == strait.out(*options, "--prompt", "a\nb")
    assert "UTF-16" in strait.error(*options, stdin="a".encode("utf-16"))
    assert "UTF-8" in strait.error(*options, stdin="é".encode("latin-1"))


def test_a_base_model_continues_the_text(strait, hybrid_copy):
    options = ["generate", hybrid_copy, "--prompt", "a", "--max-tokens", 20]
    raw = strait.out(*options, "--raw")
    (hybrid_copy / "chat_template.jinja").unlink()
    out, err = strait.both(*options)
    assert out == raw and "no chat template" in err
    assert strait.both(*options, "--raw") == (raw, "")
    assert "no chat template" in strait.error(*options, "--system", "Be brief.")
    assert "no chat template" in strait.error("chat", hybrid_copy)


def test_a_pipe_gets_the_exact_answer_and_a_terminal_no_controls(strait, thinker):
    options = ["generate", thinker, "--prompt", "hello"]
    assert strait.out(*options) == HOSTILE + "\n"
    with Terminal(strait.command(*options)) as terminal:
        assert "safe␛]0;title␇�2Jtext" in terminal.until("text")


def test_a_reply_cut_off_by_the_context_says_so(strait, hybrid):
    _, err = strait.both("generate", hybrid, "--raw", "--prompt", "abc", "--max-model-len", 6)
    assert "context of 6 tokens is full" in err


def test_a_closed_pipe_ends_quietly(strait, thinker):
    reader, writer = os.pipe()
    os.close(reader)
    command = strait.command("generate", thinker, "--prompt", "hello", "--no-thinking")
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=PATIENCE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_model_too_large(strait, hybrid_copy):
    edit_json(hybrid_copy / "config.json", lambda config: config.update(HUGE))
    error = strait.error("generate", hybrid_copy, "--prompt", "a", "--load-format", "dummy")
    assert "does not fit" in error and "12.0 TiB of weights" in error
    assert strait.json("inspect", hybrid_copy / "config.json")["fits"] is False


def test_the_size_of_a_hub_model_is_checked_before_its_weights_are_wanted(
    strait, hybrid, tmp_path, monkeypatch
):
    repository, commit = tmp_path / "models--org--huge", "1" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    config = json.loads((hybrid / "config.json").read_text()) | HUGE
    (repository / "snapshots" / commit / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "does not fit" in strait.error("chat", "org/huge", "--revision", commit)
    assert "no folder 'typo'" in strait.error("chat", "typo")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--temperature", "-1"], "temperature"),
        (["--temperature", "nan"], "temperature"),
        (["--top-p", "0"], "top-p"),
        (["--top-k", "many"], "--top-k"),
        (["--seed", "-1"], "--seed"),
        (["--max-tokens", "0"], "--max-tokens"),
        (["--max-model-len", "2000"], "context of 1024"),
        (["--dtype", "float32", "--device", "cuda"], "only on the CPU"),
        (["--gpu-memory-utilization", "90"], "at most 1"),
        (["--raw", "--system", "x"], "--system"),
        (["--nonsense"], "--nonsense"),
    ],
)
def test_bad_options(strait, hybrid, options, cause):
    assert cause in strait.error("generate", hybrid, "--prompt", "a", *options)


def test_bad_models_and_prompts(strait, hybrid, tmp_path):
    assert "empty" in strait.error("generate", hybrid)
    for model, cause in [
        (tmp_path / "absent\n\x1b", "no file or folder"),
        (tmp_path, "config.json"),
        (hybrid / "config.json", "without weights"),
        (tmp_path / "model.gguf", "is missing"),
    ]:
        assert cause in strait.error("generate", model, "--prompt", "a")
