"""The limits on a request's fields: each at its value, and one step past it."""

import json

import pytest
from caps import capped
from openai_support import CHAT, COMPLETIONS, say

TEXT = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def wide(start_shared_server):
    """Its vocabulary has room for more ids than a request may name."""
    return start_shared_server("--load-format", "dummy", "--hf-overrides", '{"vocab_size": 2048}')


@pytest.fixture
def check(wide):
    def run(within, past, words, path=COMPLETIONS, base=TEXT):
        accepted = wide.post(path, base | within)
        assert accepted.status_code == 200, accepted.text
        refused = wide.post(path, base | past)
        assert refused.status_code == 400 and words in refused.text, refused.text[:500]

    with capped(wide.process):
        yield run


@pytest.mark.parametrize(
    ("field", "within", "past"),
    [
        ("temperature", 0, -0.001),
        ("temperature", 100, 100.001),
        ("top_p", 0, -0.001),
        ("top_p", 1, 1.001),
        ("min_p", 0, -0.001),
        ("min_p", 1, 1.001),
        ("top_k", -1, -2),
        ("repetition_penalty", 0.01, 0.0099),
        ("repetition_penalty", 100, 100.001),
        ("presence_penalty", -2, -2.001),
        ("presence_penalty", 2, 2.001),
        ("frequency_penalty", -2, -2.001),
        ("frequency_penalty", 2, 2.001),
        ("seed", 2**64 - 1, 2**64),
        ("n", 1, 0),
        ("n", 256, 257),
        ("logprobs", 20, 21),
        ("prompt_logprobs", 20, 21),
    ],
)
def test_ranges(check, field, within, past):
    check({field: within}, {field: past}, field)


def test_the_likeliest_tokens_of_a_chat(check):
    base = {"messages": [say("user", "Hi")], "max_tokens": 1, "logprobs": True}
    check({"top_logprobs": 20}, {"top_logprobs": 21}, "top_logprobs", CHAT, base)


def long_words(count, size=1024):
    return [str(number).ljust(size, "a") for number in range(count)]


def pattern_of(size):
    return {"max_pattern_size": size, "min_count": 2}


@pytest.mark.parametrize(
    ("field", "most", "value"),
    [
        ("stop", 64, long_words),
        ("stop", 1024, lambda size: long_words(64, size)),
        ("stop_token_ids", 256, lambda count: list(range(count))),
        ("logit_bias", 1024, lambda count: dict.fromkeys(range(count), 1)),
        ("bad_words", 1024, long_words),
        ("bad_words", 1024, lambda size: long_words(1, size)),
        ("cache_salt", 1024, lambda size: "a" * size),
        ("request_id", 256, lambda size: "a" * size),
        ("repetition_detection", 1024, pattern_of),
        ("guided_choice", 4096, lambda count: long_words(count, 5)),
    ],
)
def test_sizes(check, field, most, value):
    check({field: value(most)}, {field: value(most + 1)}, str(most))


def test_the_replies_of_a_request(check):
    check({"prompt": ["a"] * 4096}, {"prompt": ["a"] * 4097}, "may ask for 4096")


def test_the_tokens_of_all_its_prompts(check):
    prompts = ["a" * 2**14] * 16
    longer = [*prompts[1:], prompts[0] + "a"]
    check({"prompt": prompts}, {"prompt": longer}, str(2**26), base={"n": 256, "max_tokens": 0})


def nested_schemas(depth):
    return '{"type": "array", "items": ' * (depth - 1) + '{"type": "null"}' + "}" * (depth - 1)


def grouped(depth, inside):
    return "(" * depth + inside + ")" * depth


def multiples(of, span):
    return {"type": "integer", "multipleOf": of, "minimum": 1, "maximum": span}


@pytest.mark.parametrize(
    ("form", "most", "value", "words"),
    [
        ("json", 256 << 10, '{"type": "null"}'.ljust, "256 KiB"),
        ("grammar", 256 << 10, 'root ::= "a"'.ljust, "256 KiB"),
        ("json", 64, nested_schemas, "64 deep"),
        ("regex", 64, lambda depth: grouped(depth, "a"), "64 deep"),
        ("grammar", 64, lambda depth: "root ::= " + grouped(depth, '"a"'), "64 deep"),
        ("regex", 2000, lambda count: "a" * count, "2000 elements"),
        ("regex", 2000, lambda count: f"[a-z]{{{count - 1}}}0", "2000 elements"),
        ("grammar", 20_000, lambda count: "root ::=" + ' "a"' * (count - 1), "20000 elements"),
        ("json", 20_000, lambda n: json.dumps({"enum": list(range(n - 4))}), "20000 elements"),
        ("grammar", 100_000, lambda count: f'root ::= "a"{{1,{count}}}', "100000"),
        ("json", 1024, lambda step: {"type": "integer", "multipleOf": step}, "multipleOf"),
        ("json", 10_000, lambda span: multiples(3, span), "multipleOf"),
    ],
)
def test_constraints(check, form, most, value, words):
    within, past = ({"structured_outputs": {form: value(size)}} for size in (most, most + 1))
    check(within, past, words)


def test_the_bounds_of_a_number(check):
    within, past = ({"guided_json": {"type": "number", "maximum": x}} for x in (1e19, 1.0001e19))
    check(within, past, "maximum")
