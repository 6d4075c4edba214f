"""Requests that get an error, and what it says."""

import copy
import random
import socket

import pytest
from openai_support import CHAT, COMPLETIONS, refusal, say, tool

HELLO = {"messages": [say("user", "Hi")], "max_tokens": 1}
TEXT = {"prompt": "Hi", "max_tokens": 1}


def test_the_client_raises_its_own_errors(hybrid_server):
    import openai

    with pytest.raises(openai.NotFoundError) as missing:
        hybrid_server.chat("Hi", model="other")
    assert missing.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as invalid:
        hybrid_server.chat([say("user", "a"), say("assistant", "b"), say("user", 3)], stream=True)
    assert invalid.value.param == "messages[2].content"


@pytest.mark.parametrize(
    "field, value",
    [
        ("use_beam_search", True),
        ("best_of", 2),
        ("prompt_embeds", "AAAA"),
        ("logits_processors", ["mine"]),
        ("logprob_token_ids", [1]),
        ("truncation_side", "right"),
        ("structural_tag", "{}"),
        ("structured_outputs", {"lark": "start: /a/"}),
        ("response_format", {"type": "structural_tag"}),
        ("functions", [{"name": "old"}]),
        ("function_call", "auto"),
        ("modalities", ["text", "audio"]),
        ("web_search_options", {}),
        ("tools", [{"type": "custom", "custom": {"name": "raw"}}]),
        ("tool_choice", "required"),
        ("top_logprobs", 2),
        ("reasoning_effort", "extreme"),
        ("temperature", -1),
        ("n", 10**12),
        ("max_tokens", 0),
        ("logit_bias", {"one": 1}),
        ("logit_bias", {"99999": 1}),
        ("stop_token_ids", [99999]),
        ("stop", ["a"] * 10_000),
        ("messages", []),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(hybrid_server, field, value):
    assert refusal(hybrid_server, CHAT, HELLO | {field: value})["param"].startswith(field)


@pytest.mark.parametrize(
    "field, value",
    [("suffix", "end"), ("prompt", []), ("prompt", [1, -1]), ("prompt", [10**6]), ("logprobs", 21)],
)
def test_what_a_completion_cannot_be(hybrid_server, field, value):
    assert refusal(hybrid_server, COMPLETIONS, TEXT | {field: value})["param"].startswith(field)


def test_two_formats_at_once(hybrid_server):
    both = {"guided_regex": "a", "response_format": {"type": "json_object"}}
    message = refusal(hybrid_server, CHAT, HELLO | both)["message"]
    assert "guided_regex" in message and "response_format" in message


def test_idle_and_unknown_fields_pass(hybrid_server):
    idle = {"use_beam_search": False, "best_of": 1, "suffix": "", "stop": None, "user": "me"}
    unknown = {f"novel\n{index}" * 50: 1 for index in range(50)}
    for _ in range(2):
        assert hybrid_server.post(COMPLETIONS, TEXT | idle | unknown).status_code == 200
    [notice] = [line for line in hybrid_server.log().splitlines() if "novel" in line]
    assert len(notice) < 1000


def test_context_overflow(start_server):
    server = start_server("--max-model-len", 128)
    room = 127 - server.chat("a", max_tokens=1).usage.prompt_tokens + 1
    assert server.chat("a" * room, max_tokens=32_000).usage.total_tokens == 128
    for path, body in [
        (CHAT, {"messages": [say("user", "a" * (room + 1))]}),
        (CHAT, {"messages": [say("user", "a" * (room + 1))], "stream": True}),
        (COMPLETIONS, {"prompt": "a" * 128}),
    ]:
        assert refusal(server, path, body)["code"] == "context_length_exceeded"


def test_media_urls(hybrid_server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        url = f"http://127.0.0.1:{mock.getsockname()[1]}/a.png"
        for part in [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "image_url", "image_url": {"url": (tmp_path / "a.png").as_uri()}},
            {"image_url": url},
            {"type": "video_url", "video_url": {"url": url}},
            {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
            {"type": "file", "file": {"file_id": "a"}},
        ]:
            body = {"messages": [say("user", [{"type": "text", "text": "See:"}, part])]}
            for path in (CHAT, "/tokenize"):
                error = refusal(hybrid_server, path, body)
                assert error["param"] == "messages[0].content[1]"
                assert "not supported" in error["message"]
        beside = {"messages": [say("user", "See:") | {"images": [url]}]}
        assert refusal(hybrid_server, CHAT, beside)["param"] == "messages[0].images"
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_template_abuse(hybrid_server, start_server, tmp_path):
    for path in (CHAT, "/tokenize"):
        own = refusal(hybrid_server, path, HELLO | {"chat_template": "{{ 1 }}"})
        assert own["param"] == "chat_template"
        for name in ("chat_template", "messages"):
            shadow = {"chat_template_kwargs": {name: "{{ 1 }}"}}
            assert name in refusal(hybrid_server, path, HELLO | shadow)["message"]

    loops = "{% for a in text %}{% for b in text %}{% for c in text %}" + "{% endfor %}" * 3
    endless = tmp_path / "endless.jinja"
    endless.write_text("{% set text = messages[-1].content %}" + loops + "{{ text }}")
    server = start_server("--chat-template", endless)
    assert "template" in refusal(server, CHAT, {"messages": [say("user", "a" * 9999)]})["message"]
    assert server.post(CHAT, HELLO).status_code == 200


SHARED_FIELDS = {
    "model": "hybrid",
    "max_tokens": 1,
    "n": 1,
    "best_of": 1,
    "stream": False,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "temperature": 0.5,
    "top_p": 0.5,
    "top_k": 5,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "seed": 1,
    "stop": ["end"],
    "stop_token_ids": [1],
    "logit_bias": {"1": 0.5},
    "min_tokens": 0,
    "ignore_eos": False,
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
    "bad_words": ["bad"],
    "allowed_token_ids": [97, 98],
    "thinking_token_budget": 9,
    "repetition_detection": {"max_pattern_size": 4, "min_pattern_size": 1, "min_count": 2},
    "truncate_prompt_tokens": 9,
    "priority": 0,
    "cache_salt": "salt",
    "request_id": "id",
    "prompt_logprobs": 1,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "echo": False,
    "add_special_tokens": False,
    "response_format": {"type": "text"},
}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
CHAT_FIELDS = {
    "messages": [
        say("user", [{"type": "text", "text": "Hi"}], name="me"),
        say("assistant", "Well.", reasoning="Hm.", reasoning_content="Hm.", tool_calls=[CALL]),
        say("tool", "Seen.", tool_call_id="1"),
    ],
    "tools": [{"type": "function", "function": {"name": "look", "description": "Looks."}}],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning_effort": "low",
    "chat_template_kwargs": {},
    "add_generation_prompt": True,
    "continue_final_message": False,
}
REPLY_FIELDS = {
    "max_completion_tokens": 1,
    "logprobs": True,
    "top_logprobs": 1,
    "include_reasoning": True,
    "return_prompt_text": True,
}
NAMED = {"type": "function", "function": {"name": "look"}}
VALID_REQUESTS = [
    (CHAT, SHARED_FIELDS | CHAT_FIELDS | REPLY_FIELDS),
    (CHAT, HELLO | {"tools": [tool("look")], "tool_choice": NAMED}),
    (CHAT, HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}),
    (CHAT, HELLO | {"structured_outputs": {"choice": ["a"]}}),
    (CHAT, HELLO | {"guided_regex": "a"}),
    (COMPLETIONS, SHARED_FIELDS | {"prompt": [[1, 2]], "logprobs": 1}),
    ("/tokenize", CHAT_FIELDS | {"return_token_strs": True}),
    ("/tokenize", {"prompt": "Hi", "add_special_tokens": True}),
    ("/detokenize", {"tokens": [1, 2]}),
]
ODD_VALUES: list = [
    None,
    True,
    -1,
    0,
    2**31,
    2**64,
    -1e300,
    0.5,
    "",
    "\0",
    [],
    [None],
    [[]],
    {},
    {"": {}},
]


def places(value, path=()):
    """The path and the value of everything in a request, but for what is inside a schema."""
    if path:
        yield path, value
    if isinstance(value, dict | list) and path[-1:] != ("parameters",):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(member, (*path, key))


def replaced(body, path, value):
    body = inner = copy.deepcopy(body)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return body


@pytest.mark.parametrize("route, body", VALID_REQUESTS)
def test_a_wrong_type_in_any_field_is_a_400_that_names_it(hybrid_server, route, body):
    assert hybrid_server.post(route, body).status_code == 200
    for path, value in places(body):
        for wrong in (7 if isinstance(value, bool) else True, [True]):
            error = refusal(hybrid_server, route, replaced(body, path, wrong))
            assert error["param"].startswith(path[0]), (path, error)


@pytest.mark.parametrize("route, body", VALID_REQUESTS)
def test_no_odd_value_is_a_5xx(hybrid_server, route, body):
    chance = random.Random(4)
    for path, _ in places(body):
        if path in [("max_tokens",), ("max_completion_tokens",)]:
            continue  # nothing else would end the reply
        for value in chance.sample(ODD_VALUES, 3):
            response = hybrid_server.post(route, replaced(body, path, value))
            assert response.status_code in (200, 400, 404), (path, value, response.text)
