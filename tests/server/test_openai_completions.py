"""Completions, the list of models, and the tokenizer's routes."""

import json

import pytest
from openai_support import complete, prompt_ids, refusal, say, tool, validated
from served_hybrid import CONTEXT


def test_a_real_model_continues_a_text(smollm2_server):
    reply = complete(smollm2_server, "The capital of France is", max_tokens=3, logprobs=2)
    [choice] = reply.choices
    assert "Paris" in choice.text
    assert "".join(choice.logprobs.tokens) == choice.text


def test_sixteen_tokens_by_default(hybrid_server):
    reply = complete(hybrid_server, "Hi", ignore_eos=True)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_every_form_of_prompt_gives_the_same_reply(hybrid_server):
    def replies(prompt, **fields):
        reply = complete(hybrid_server, prompt, max_tokens=4, return_token_ids=True, **fields)
        return [(choice.prompt_token_ids, choice.token_ids) for choice in reply.choices]

    [one], [two] = replies("one"), replies(list(b"two"))
    assert (one[0], two[0]) == (list(b"one"), list(b"two"))
    assert replies(["one", "two"], n=2) == [one, one, two, two]
    assert replies([list(b"one"), list(b"two")]) == [one, two]
    assert replies("not this one", truncate_prompt_tokens=3) == [one]


def test_each_prompt_counts_once(hybrid_server):
    usage = complete(hybrid_server, ["one", "three"], n=2, max_tokens=3, ignore_eos=True).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (8, 12)


def test_markup_in_a_completion_is_plain_text(scripted):
    text = "<think>\nwhy\n</think>\n\n<tool_call>"
    with scripted.script(text):
        assert complete(scripted, "Hi", max_tokens=99).choices[0].text == text


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echoed_logprobs_are_those_of_the_score_command(hybrid_server, run_score, max_tokens):
    fields = {"echo": True, "logprobs": 1, "ignore_eos": True, "return_token_ids": True}
    reply = complete(hybrid_server, list(b"Echo me"), max_tokens=max_tokens, **fields)
    [choice] = reply.choices
    assert choice.text.startswith("Echo me")
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", max_tokens)

    scored = run_score(hybrid_server.folder, [*b"Echo me", *choice.token_ids], "--dtype", "float32")
    expected = [None, *json.loads(scored.stdout)["logprobs"]]
    columns = choice.logprobs
    assert columns.token_logprobs == pytest.approx(expected, abs=1e-3)
    assert columns.top_logprobs[0] is None
    for index, top in enumerate(columns.top_logprobs[1:], 1):
        assert len(top) <= 2 and top[columns.tokens[index]] == columns.token_logprobs[index]


@pytest.mark.parametrize("prompt", ["a", "two words"])
@pytest.mark.parametrize("logprobs", [None, 0])
def test_an_echo_alone(hybrid_server, prompt, logprobs):
    [choice] = complete(hybrid_server, prompt, echo=True, max_tokens=0, logprobs=logprobs).choices
    assert choice.text == prompt
    assert choice.logprobs is None if logprobs is None else choice.logprobs.tokens == list(prompt)


def test_offsets_count_characters_and_split_ones_keep_their_bytes(scripted):
    with scripted.script("éc"):
        [choice] = complete(scripted, "aéb", echo=True, logprobs=0).choices
    halves = [r"bytes:\xc3", r"bytes:\xa9"]
    assert choice.text == "aébéc"
    assert choice.logprobs.tokens == ["a", *halves, "b", *halves, "c", "<|im_end|>"]
    assert choice.logprobs.text_offset == [0, 1, 2, 2, 3, 4, 4, 5]


def test_tokens_can_be_named_by_id(scripted):
    with scripted.script("ab"):
        reply = complete(scripted, "Hi", max_tokens=2, logprobs=0, return_tokens_as_token_ids=True)
    assert reply.choices[0].logprobs.tokens == ["token_id:97", "token_id:98"]


def test_prompt_logprobs_rank_the_prompt_among_the_likeliest(hybrid_server):
    [choice] = complete(hybrid_server, "Rank", max_tokens=1, prompt_logprobs=2).choices
    assert choice.prompt_logprobs[0] is None
    for letter, entries in zip("ank", choice.prompt_logprobs[1:], strict=True):
        own = entries[str(ord(letter))]
        assert own["decoded_token"] == letter
        by_logprob = sorted(entries.values(), key=lambda entry: -entry["logprob"])
        assert [entry["rank"] for entry in by_logprob] == sorted({1, 2, own["rank"]})


def test_models(hybrid_server):
    [model] = map(validated, hybrid_server.openai.models.list())
    assert (model.id, model.max_model_len) == ("hybrid", CONTEXT)
    assert hybrid_server.openai.models.retrieve("hybrid") == model
    assert hybrid_server.get("/v1/models/other").json()["error"]["code"] == "model_not_found"


def test_tokenize_and_detokenize(smollm2_server):
    text = "<|im_start|>Hello wörld 😀\n"
    expected = smollm2_server.tokenizer.encode(text)
    reply = smollm2_server.post("/tokenize", {"prompt": text, "return_token_strs": True}).json()
    assert (reply["tokens"], reply["count"]) == (expected.ids, len(expected.ids))
    assert reply["token_strs"] == expected.tokens
    assert smollm2_server.post("/detokenize", {"tokens": expected.ids}).json() == {"prompt": text}
    assert refusal(smollm2_server, "/detokenize", {"tokens": [10**6]})["param"] == "tokens"


def test_tokenize_gives_the_prompt_of_a_chat(hybrid_server):
    messages, tools = [say("user", "Hi")], [tool("look", place={"type": "string"})]
    reply = hybrid_server.chat(messages, tools=tools, max_tokens=1, return_token_ids=True)
    assert prompt_ids(hybrid_server, messages, tools=tools) == reply.prompt_token_ids
    bare = prompt_ids(hybrid_server, messages, add_generation_prompt=False)
    assert hybrid_server.decode(bare) == "<|im_start|>user\nHi<|im_end|>\n"
