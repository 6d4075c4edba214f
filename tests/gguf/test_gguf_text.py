"""Tokenizers, templates and defaults from a file's keys, against those that it was made from."""

import random

import pytest
from cli_support import HOSTILE, TEMPLATE, save_hybrid, script
from gguf_files import Gguf, convert, tokenizer_keys
from mock_hub import REPO, MockHub
from text_support import SPECIAL, TAGS, StraitError, random_text, train_tokenizer
from transformers import PreTrainedTokenizerFast

PIPELINES = {"qwen2": "qwen2", "qwen3_5": "qwen35", "llama3": "llama-bpe", "smollm2": "smollm"}


@pytest.fixture(scope="module")
def tokenizers():
    return {family: train_tokenizer(family) for family in PIPELINES}


@pytest.fixture
def load(driver, tokenizers, tmp_path):
    def load_keys(family, changes):
        tokenizer = tokenizers[family]
        keys = tokenizer_keys(tokenizer, PIPELINES[family], vocabulary=1600) | {
            "general.architecture": "llama",
            "tokenizer.ggml.bos_token_id": tokenizer.token_to_id("<|bos|>"),
            "tokenizer.ggml.eos_token_id": tokenizer.token_to_id("<|im_end|>"),
        }
        keys = {key: value for key, value in (keys | changes).items() if value is not None}
        return driver("load_gguf", Gguf(keys).write(tmp_path / "vocabulary.gguf"))

    return load_keys


@pytest.mark.parametrize("family", PIPELINES)
def test_ids_and_text(driver, tokenizers, load, family):
    tokenizer = tokenizers[family]
    assert load(family, {}) == tokenizer.get_vocab_size()
    rng = random.Random(1)
    for _ in range(300):
        # A file does not say which of two added tokens that overlap is looked for first.
        text = random_text(rng, SPECIAL + TAGS).replace("<think>>", "<think> >")
        ids = tokenizer.encode(text).ids
        assert driver("encode", text) == ids, text
        assert driver("decode", ids=[*ids, 1599], skip_special=True) == tokenizer.decode(ids)


def test_template_and_its_named_tokens(driver, tokenizers, load):
    template = "{{ bos_token }}" + TEMPLATE.replace("<|im_end|>", "{{ eos_token }}")
    load("llama3", {"tokenizer.chat_template": template})
    original = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers["llama3"], bos_token="<|bos|>", eos_token="<|im_end|>"
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "café 42"}]
    expected = original.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True
    )
    assert driver("chat", messages=messages, variables={})["ids"] == expected["input_ids"]


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("model", "llama", 'kind "llama"'),
        ("pre", "tekken", 'pre-tokenizer "tekken"'),
        ("pre", None, 'ggml.pre" .* is missing'),
        ("tokens", [1, 2], 'ggml.tokens" .* is no text'),
        ("token_type", [1, 1], "2 entries for 1600 tokens"),
        ("merges", None, 'ggml.merges" .* is missing'),
        ("merges", ["no such"], "names a token that it lacks"),
        ("bos_token_id", 1600, 'bos_token_id" .* is 1600'),
    ],
)
def test_bad_tokenizers(load, key, value, cause):
    with pytest.raises(StraitError, match=cause):
        load("llama3", {f"tokenizer.ggml.{key}": value})


@pytest.fixture
def talker(tmp_path):
    """After its prompt, it thinks a word and answers, and stops with a token that no key names."""
    tokenizer = save_hybrid(tmp_path)
    chain = ["\n", "Pondering", "</think>", "!", "?", "<|endoftext|>", HOSTILE]
    script(tmp_path, tokenizer, dict(zip(chain, chain[1:], strict=False)))
    file = convert(tmp_path)
    file.keys |= tokenizer_keys(tokenizer, "qwen35", vocabulary=320)
    file.keys["tokenizer.chat_template"] = TEMPLATE
    return file


def test_commands(strait, talker, tmp_path):
    path = talker.write(tmp_path / "model.gguf")
    assert strait.out("generate", path, "--prompt", "Hi").strip() == "!?"
    assert "!?" in strait.out("chat", path, stdin="Hi\n")
    assert len(strait.json("score", path, "--file", "-", stdin="abc")["logprobs"]) == 2


def test_a_base_model_continues_text_to_the_end_that_a_key_names(strait, talker, tmp_path):
    del talker.keys["tokenizer.chat_template"]
    talker.keys["tokenizer.ggml.eot_token_id"] = talker.keys["tokenizer.ggml.tokens"].index("?")
    path = talker.write(tmp_path / "model.gguf")
    assert strait.out("generate", path, "--prompt", "</think>").strip() == "!"
    assert "no chat template" in strait.error("chat", path)


def test_sampling_defaults(strait, talker, tmp_path):
    def reply(name, keys, *options):
        file = Gguf(talker.keys | keys, talker.tensors)
        arguments = ["--prompt", "Hi", "--seed", 1, "--max-tokens", 20, *options]
        return strait.both("generate", file.write(tmp_path / name), *arguments)[0]

    keys = {"general.sampling.temp": 50.0, "general.sampling.top_k": 30}
    from_keys = reply("keys.gguf", keys)
    assert from_keys == reply("options.gguf", {}, "--temperature", 50, "--top-k", 30)
    assert from_keys != reply("neither.gguf", {})


def test_a_split_model_from_the_hub(strait, talker, tmp_path, monkeypatch):
    talker.write(tmp_path / "tiny-F32.gguf", tensors_a_part=50)
    hub = MockHub({f"F32/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")})
    monkeypatch.setenv("HF_ENDPOINT", hub.hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    try:
        assert "with one of F32" in strait.error("generate", REPO, "--prompt", "Hi")
        assert strait.out("generate", f"{REPO}:f32", "--prompt", "Hi").strip() == "!?"
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert strait.out("generate", f"{REPO}:f32", "--prompt", "Hi").strip() == "!?"
    finally:
        hub.stop()
